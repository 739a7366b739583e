import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.daemon_process import DaemonProcess
from support.synthetic_camera import Condition

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "pdaf.service"
    program = str(Path(sys.executable).with_name("pdaf"))
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/pdaf/bin/pdaf", program))
    result = subprocess.run(
        ["systemd-analyze", "verify", unit], capture_output=True, text=True, check=True
    )
    assert "pdaf.service" not in result.stderr


def test_installing_twice_and_uninstalling_twice_keep_the_users_files(tmp_path):
    root = tmp_path / "a root"

    def run_script(script):
        environment = os.environ | {"DESTDIR": str(root)}
        subprocess.run([DEPLOY / script], env=environment, check=True, capture_output=True)
        return {path.name: path.read_text() for path in root.rglob("*") if path.is_file()}

    installed = run_script("install.sh")
    assert set(installed) == {"pdaf.service", "70-pdaf.rules", "pdaf.toml"}
    (root / "etc/pdaf/pdaf.toml").write_text("mine")
    (root / "var/lib/pdaf").mkdir(parents=True)
    (root / "var/lib/pdaf/profile.json").write_text("measured")
    kept = {"pdaf.toml": "mine", "profile.json": "measured"}
    assert run_script("install.sh") == installed | kept
    assert run_script("uninstall.sh") == run_script("uninstall.sh") == kept


def test_the_installer_says_that_the_service_takes_the_camera(tmp_path):
    environment = os.environ | {"DESTDIR": str(tmp_path)}
    output = subprocess.check_output([DEPLOY / "install.sh"], env=environment, text=True)
    assert "takes the camera" in output
    assert "pdaf ctl standby" in output


def test_systemd_receives_ready_the_watchdog_faults_and_stopping():
    with DaemonProcess() as daemon, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(daemon.directory / "notify"))
        systemd.settimeout(20)
        daemon.start(
            environment={"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "1000000"}
        )

        def is_received(message):
            return any(systemd.recv(256) == message for _ in range(80))

        assert systemd.recv(256) == b"READY=1"
        assert is_received(b"WATCHDOG=1")
        daemon.set_camera(Condition.MISSING)
        assert is_received(b"STATUS=camera fault")
        assert is_received(b"WATCHDOG=1")  # waiting for a device is not a hang
        daemon.process.send_signal(signal.SIGTERM)
        assert is_received(b"STOPPING=1")

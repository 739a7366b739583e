"""`pdaf run --sim` and `pdaf ctl`, as a user with no file and no /run/pdaf runs them."""

import json
import os
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from support.daemon_process import HostPort

from pdaf_hw.module import load_module
from pdaf_hw.sim.rig import SimRig
from pdaf_service.client import Client

PDAF = Path(sys.executable).with_name("pdaf")


@pytest.fixture(scope="module")
def environment():
    with tempfile.TemporaryDirectory(prefix="pdaf-home-") as home:
        yield {"HOME": home, "TMPDIR": home, "PATH": os.environ["PATH"]} | {
            "PYTHONPATH": os.environ.get("PYTHONPATH", "")
        }


@contextmanager
def run_simulated_daemon(environment, protocol):
    with ExitStack() as stack:
        host = stack.enter_context(closing(HostPort()))
        command = [PDAF, "run", "--sim", "--controller", "linear", "--json"]
        command += ["--host-port", host.path, "--host-protocol", protocol]
        process = stack.enter_context(
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
        )
        stack.callback(process.terminate)
        yield host, Path(json.loads(process.stdout.readline())["socket"])
    assert process.returncode == 0


@pytest.fixture(scope="module")
def daemon(environment):
    with run_simulated_daemon(environment, "native") as running:
        yield running


@pytest.fixture
def ctl(run_cli, environment, daemon):
    def run_ctl(*arguments, status=0):
        result = run_cli("pdaf", "ctl", *arguments, "--json", env=environment)
        assert result.returncode == status, result.stderr
        return result.stderr if status == 2 else json.loads(result.stdout.splitlines()[-1])

    return run_ctl


def test_it_focuses_the_simulated_camera(ctl, daemon):
    ctl("mode", "AUTO")
    assert ctl("move", "--dioptres", "-0.5", "--wait")["lens"] == 3
    status = ctl("trigger", "--wait")
    with SimRig(load_module("chan2019")) as rig:
        assert status["lens"] == pytest.approx(rig.in_focus_code(), abs=37)
    assert f"state=focused fault=none cycle={status['cycle']}" in daemon[0].send_request("STATUS")


def test_ctl_sets_and_shows_each_setting(ctl, environment):
    assert ctl("window", "0.1,0.2", "0.3", "0.4")["window"] == [0.1, 0.2, 0.3, 0.4]
    assert ctl("limits", "0", "1")["limits"] == [0, 1]
    assert ctl("window", "default")["window"][0] == 0.25
    assert ctl("trigger", "--wait", status=1)["state"] == "failed"
    assert ctl("limits", "default")["limits"][1] > 10
    assert ctl("identify")["codes"] == [0, 600]
    assert ctl("counters")["frames"] > 0
    assert ctl("watch", "frame", "--count", "2")["event"] == "frame"
    assert (
        Path(environment["HOME"]) / ".local/state/pdaf/recordings" / ctl("save")["file"]
    ).exists()


def test_ctl_sets_the_tracking_settings_and_stores_them(ctl, environment):
    windows = ctl("windows", "0.1,0.1,0.2,0.2,3", "0.5,0.5,0.25,0.5")["windows"]
    assert [(entry["window"][3], entry["weight"]) for entry in windows] == [(0.2, 3), (0.5, 1)]
    for arguments in ("speed fast", "range macro", "transition 1.5", "priority centre", "track on"):
        ctl(*arguments.split())
    expected = {"speed": "fast", "range": "macro", "transition_s": 1.5, "hold_s": 0.7}
    expected |= {"priority": "centre", "track": True, "window_count": 2}
    assert ctl("hold", "0.7").items() >= expected.items()
    assert ctl("subjects")["subjects"] == []
    ctl("store")
    manifest = Path(environment["HOME"]) / ".local/state/pdaf/state-sim/state.json"
    assert json.loads(manifest.read_text())["settings"]["focus"]["priority"] == "centre"
    ctl("reset", "factory")
    assert ctl("settings")["priority"] == "default"


def test_ctl_sets_the_exposure_measures_sharpness_and_enters_standby(ctl):
    assert ctl("exposure", "5", "--gain", "2").items() >= {"exposure_ms": 5, "gain": 2}.items()
    assert ctl("standby")["state"] == "standby"
    assert "standby" in ctl("sharpness", status=2)
    ctl("standby", "off")
    assert ctl("sharpness", "0.4", "0.4", "0.2", "0.2")["sharpness"] > 0
    assert ctl("exposure", "auto")["exposure_ms"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["move"], "--dioptres and --code"),
        (["move", "--dioptres", "nan"], "plain decimal"),
        (["window", "1", "2"], "X Y WIDTH HEIGHT"),
        (["limits", "3", "1"], "smaller first"),
        (["windows", "0,0,1"], "X Y WIDTH HEIGHT WEIGHT"),
        (["hold", "99"], "hold_s"),
        (["capture", "--out", "still.png"], ".jpg or .dng"),
        (["upload", "profile", __file__], "allow_uploads"),
        (["status", "--socket", "nowhere"], "no daemon is listening on nowhere"),
    ],
)
def test_ctl_gives_one_line_for_bad_input(ctl, arguments, message):
    (line,) = ctl(*arguments, status=2).splitlines()
    assert message in line


def test_ctl_imports_nothing_heavy():
    heavy = "{'numpy', 'pydantic', 'rich', 'serial'} & set(sys.modules)"
    program = (
        f"import sys, pdaf_service.cli.main, pdaf_service.cli.commands.ctl; sys.exit(len({heavy}))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_socket_is_closed_to_others(daemon):
    assert stat.S_IMODE(daemon[1].stat().st_mode) == 0o660
    assert stat.S_IMODE(daemon[1].parent.stat().st_mode) == 0o700


def test_a_preview_shows_the_image_and_its_defocus(daemon):
    with Client(daemon[1], timeout_s=60) as client:
        client.set_mode("manual")
        client.move_to_code(100)
        client.subscribe("frame")
        for _ in range(5):
            event = client.next_event(20)
        preview = client.preview()
    assert len(preview.grey) == preview.width * preview.height > 70_000
    assert np.frombuffer(preview.grey, np.uint8).std() > 10
    assert np.shape(preview.shift) == np.shape(preview.confidence) == (9, 12)
    assert np.median(np.array(preview.shift)[3:6, 3:9]) == pytest.approx(
        event.status.shift, rel=0.4
    )


def test_a_daemon_on_another_port_runs_beside_it(daemon, environment):
    with run_simulated_daemon(environment, "visca") as (host, socket):
        assert socket != daemon[1]
        host.write(bytes.fromhex("81 09 04 38 FF"))
        assert host.read_exactly(7) == bytes.fromhex("90 38 FF 90 50 02 FF")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host-port", "no-such-port"], "no-such-port: No such file"),
        (["--config", "no-such.toml"], "no-such.toml: No such file"),
        (["--controller", "best"], "no controller 'best'"),
        (["--model", "taken"], "not an ONNX model"),
        (["--profile", "no-such.json"], "no-such.json: No such file"),
        (["--socket", "taken"], "not a socket"),
    ],
)
def test_run_gives_one_line_for_bad_input(run_cli, environment, tmp_path, arguments, message):
    (tmp_path / "taken").write_text("kept")
    arguments = ["--sim", "--socket", "control.sock", *arguments]
    result = run_cli("pdaf", "run", *arguments, env=environment, cwd=tmp_path, timeout=60)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, (tmp_path / "taken").read_text()) == (2, "kept")
    assert message in line

"""A daemon process whose host port, lens bridge and camera the test controls."""

import json
import mmap
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
import tty
from contextlib import ExitStack
from pathlib import Path

import tomli_w
from support.synthetic_camera import CONTROLS, Condition

from pdaf_hw.framing import LineReader, encode_line, get_next_sequence
from pdaf_hw.module import load_module
from pdaf_hw.sim.devices.lens_bridge import SimBridge
from pdaf_service.client import Client

IN_FOCUS = 700
DEFAULT_TIMEOUT_S = 20


def wait_until(predicate, timeout_s=DEFAULT_TIMEOUT_S):
    """Return the first true value of `predicate()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"{predicate.__name__} still false after {timeout_s} s"
        time.sleep(0.005)
    return value


def get_resident_mb(pid, key="VmRSS"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


class HostPort:
    """The host's end of a pseudo-terminal. The daemon opens `path`."""

    def __init__(self):
        self.descriptor, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.path = os.ttyname(self._slave)
        self.sequence, self.events, self._reader = 0, [], LineReader()

    def write(self, data):
        while data:
            data = data[os.write(self.descriptor, data) :]

    def read(self, timeout_s):
        ready = select.select([self.descriptor], [], [], max(timeout_s, 0))[0]
        return os.read(self.descriptor, 65536) if ready else b""

    def read_exactly(self, count):
        data = b""
        while len(data) < count:
            assert select.select([self.descriptor], [], [], DEFAULT_TIMEOUT_S)[0], (
                f"received only {data}"
            )
            data += os.read(self.descriptor, count - len(data))
        return data

    def send_request(self, text):
        self.sequence, reply = get_next_sequence(self.sequence), None
        self.write(encode_line(self.sequence, text))
        deadline = time.monotonic() + DEFAULT_TIMEOUT_S
        while reply is None:
            assert time.monotonic() < deadline, f"{text} was not answered"
            for sequence, line in filter(None, self._reader.feed(self.read(1))):
                if sequence == self.sequence:
                    reply = line
                elif line.startswith("EVT"):
                    self.events.append(line)
        return reply

    def close(self):
        os.close(self.descriptor)
        os.close(self._slave)


class DaemonProcess(ExitStack):
    """Keyword arguments are tables of the configuration."""

    def __init__(self, module="imx708", fps=200, condition=Condition.GOOD, **tables):
        super().__init__()
        # Not pytest's directory, whose path can be too long for a socket.
        self.directory = Path(tempfile.mkdtemp(prefix="pdaf-test-"))
        self.callback(shutil.rmtree, self.directory)
        self.socket, self.recordings = (
            self.directory / "control.sock",
            self.directory / "recordings",
        )
        self.log, self.config = self.directory / "log", self.directory / "pdaf.toml"
        self.lens_range, self.driven = load_module(module).lens_range, []
        self.bridge = self.host = self.process = None
        self.plug_lens()
        self.plug_host()
        self.callback(lambda: self.bridge.close())
        self.callback(lambda: self.host.close())
        (self.directory / "camera").write_bytes(CONTROLS.pack(condition, IN_FOCUS, fps))
        with (self.directory / "camera").open("r+b") as file:
            self._controls = self.enter_context(mmap.mmap(file.fileno(), 0))
        config = {
            "camera": {"module": module},
            "lens": {"port": str(self.directory / "lens")},
            "focus": {"controller": "linear"},
            "host": {"port": str(self.directory / "host"), "socket": "control.sock"},
            "recorder": {"folder": "recordings"},
            "state": {"directory": "state"},
            "capture": {"directory": "captures"},
        }
        self.config.write_text(
            tomli_w.dumps(
                {name: config.get(name, {}) | tables.get(name, {}) for name in config | tables}
            )
        )

    def spawn(self, *arguments, environment=(), **options):
        script = Path(__file__).with_name("daemon_entry_point.py")
        process = subprocess.Popen(
            [sys.executable, "-P", script, "--json", "--config", self.config, *arguments],
            env=os.environ
            | {"PDAF_TEST_CAMERA": str(self.directory / "camera")}
            | dict(environment),
            **{"stdout": subprocess.PIPE, "stderr": self.enter_context(self.log.open("a"))}
            | options,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start(self, *arguments, **options):
        self.process = self.spawn(*arguments, **options)
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        assert json.loads(line)["ready"]
        self.client = self.enter_context(Client(self.socket, DEFAULT_TIMEOUT_S))
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(DEFAULT_TIMEOUT_S)

    def set_camera(self, condition=None, in_focus=None, fps=None):
        old = CONTROLS.unpack_from(self._controls)
        new = (condition, in_focus, fps)
        self._controls[:] = CONTROLS.pack(
            *(before if after is None else after for before, after in zip(old, new, strict=True))
        )

    def _replace_symlink(self, name, target):
        (self.directory / name).unlink(missing_ok=True)
        (self.directory / name).symlink_to(target)

    def plug_lens(self):
        self.bridge = SimBridge(self.driven.append, self.lens_range, 0)
        self._replace_symlink("lens", self.bridge.port)

    def unplug_lens(self):
        (self.directory / "lens").unlink()
        self.bridge.close()

    def plug_host(self):
        """Replaces the host's port, as when a USB adapter is replugged."""
        old, self.host = self.host, HostPort()
        self._replace_symlink("host", self.host.path)
        if old:
            old.close()

    def wait_for_status(self, timeout_s=DEFAULT_TIMEOUT_S, **fields):
        def get_matching_status():
            status = self.client.status()
            return all(getattr(status, key) == value for key, value in fields.items()) and status

        return wait_until(get_matching_status, timeout_s)

    def wait_for_focus(self, code):
        def get_focused_status():
            status = self.client.status()
            return status.state == "focused" and abs(status.lens - code) < 5 and status

        return wait_until(get_focused_status)

    def pass_frames(self, count):
        expected_count = self.client.counters().frames + count
        wait_until(lambda: self.client.counters().frames >= expected_count)

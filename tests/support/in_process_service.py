"""The real daemon in this process, with no port or socket, stepped one frame at a time."""

import itertools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from support.daemon_process import DEFAULT_TIMEOUT_S, IN_FOCUS
from support.synthetic_camera import Condition, SyntheticCamera

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Lens
from pdaf_hw.framing import LineReader, encode_line
from pdaf_hw.module import load_module
from pdaf_service.daemon.config import load_config
from pdaf_service.daemon.device_factory import DeviceSource
from pdaf_service.daemon.service import Daemon
from pdaf_service.protocol.native import NativeSession

MODULE = load_module("imx708")
PROFILE = Profile.nominal(MODULE)


class RecordingLens(Lens):
    name, code_range = "recording", MODULE.lens_range

    def __init__(self, driven):
        self._driven, self.position, self.is_closed = driven, driven[-1], False

    def _drive(self, code):
        self._driven.append(code)

    def close(self):
        self.is_closed = True


class SyntheticSource(DeviceSource):
    """An IMX708: infinity is code 445, and a dioptre is 32 codes. `driven` lists the moves."""

    def __init__(self):
        self.condition, self.in_focus, self.driven = Condition.GOOD, IN_FOCUS, [0]

    def get_module(self):
        return MODULE

    def open_camera(self):
        self.camera = SyntheticCamera(
            MODULE, lambda: (self.condition, self.in_focus, 0), lambda: self.driven[-1]
        )
        return self.camera

    def open_lens(self):
        self.lens = RecordingLens(self.driven)
        return self.lens


class InProcessService(Daemon):
    """Keyword arguments are tables of the configuration. It starts in manual mode, with `linear`.

    It records only if `recorder={"folder": ...}` is given. Close it, or use it in a `with`.
    """

    def __init__(self, source=None, pinned_keys=(), **tables):
        self._cleanup = ExitStack()
        self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.source, self.frame_count = source or SyntheticSource(), 0
        defaults = {
            "focus": {"mode": "manual", "controller": "linear"},
            "state": {"directory": self.directory / "state"},
            "capture": {"directory": self.directory / "captures"},
        }
        tables = {name: defaults.get(name, {}) | tables.get(name, {}) for name in defaults | tables}
        with self._cleanup:
            super().__init__(load_config(None, tables), self.source, False, pinned_keys)
            self._cleanup = self._cleanup.pop_all()
        self._session, self._sequences = NativeSession(self), itertools.count(1)

    def run_frames(self, count=1):
        """Return the status after `count` frames."""
        for _ in range(count):
            self.frame_count += 1
            self.loop.run_iteration()
        return self.get_status()

    def run_session(self, session, frame_count):
        """Return what `session` sends during that many frames, at 30 fps."""
        return b"".join(
            session.handle_status(self.run_frames(), self.frame_count / 30, False)
            for _ in range(frame_count)
        )

    def send_request(self, text):
        """Return the reply to a native request. Frames run while a deferred one is pending."""
        reply = self._session.receive_bytes(encode_line(next(self._sequences), text))
        deadline_s = time.monotonic() + DEFAULT_TIMEOUT_S
        while not reply:
            assert time.monotonic() < deadline_s, f"{text} was not answered"
            time.sleep(0.002)
            reply = self.run_session(self._session, 1)
        return LineReader().feed(reply)[0][1]

    def run_cycle(self):
        """Trigger, and return the status when the cycle has ended."""
        assert self.send_request("TRIGGER").startswith("OK")
        return next(s for _ in range(300) if (s := self.run_frames()).state != "scanning")

    def close(self):
        with self._cleanup:
            super().close()

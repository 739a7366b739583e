"""A voice-coil motor that a kernel driver controls over I2C, as on Raspberry Pi's modules."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from videodev2 import V4L2_CID_FOCUS_ABSOLUTE

from pdaf_hw.devices import Lens
from pdaf_hw.drivers.settings import LensSettings, is_v4l2_node
from pdaf_hw.drivers.v4l2.device_node import DeviceNode
from pdaf_hw.drivers.v4l2.discovery import find_lens
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module


class V4l2Lens(Lens):
    """Keeps `path` open, because the driver parks the lens when its last handle is closed."""

    def __init__(self, path: Path):
        self.name = str(path)
        if not is_v4l2_node(path):
            raise InputError(f"{path} is not a V4L2 node such as /dev/v4l-subdev1")
        with ExitStack() as on_failure:
            self._node = on_failure.enter_context(DeviceNode(path))
            limits = self._node.query_control(V4L2_CID_FOCUS_ABSOLUTE)
            if limits is None or not limits.is_writable:
                raise InputError(f"{path} has no focus control", "`pdaf doctor` lists the lenses")
            # A plain video node is also the camera, which holds the lock.
            if path.resolve().name.startswith("v4l-subdev"):
                self._node.acquire_lock()
            self._limits = limits
            self.code_range = limits.minimum, limits.maximum
            self.position = self._node.get_control(V4L2_CID_FOCUS_ABSOLUTE)
            self._is_cache_valid = False
            self._write_time_ns = time.monotonic_ns()
            on_failure.pop_all()

    @classmethod
    def from_settings(cls, settings: LensSettings, camera_node: str | None, module: Module) -> Self:
        """Open `settings.device`, or else the VCM that is linked to the camera."""
        return cls(Path(settings.device) if settings.device else find_lens(camera_node, module))

    def get_move_age_ns(self) -> int:
        return time.monotonic_ns() - self._write_time_ns

    def _drive(self, code: int) -> None:
        value = self._limits.clamp_value(code)
        # The kernel skips a write that equals its cached value, which the chip may not hold
        # after a failed write or a power cycle. Writing an adjacent code first forces the write.
        if not self._is_cache_valid and self._node.get_control(V4L2_CID_FOCUS_ABSOLUTE) == value:
            step = self._limits.step
            self._write_code(value + step if value + step <= self.code_range[1] else value - step)
        self._write_code(value)

    def _write_code(self, code: int) -> None:
        self._is_cache_valid, self._write_time_ns = False, time.monotonic_ns()
        self._node.set_control(V4L2_CID_FOCUS_ABSOLUTE, code, "move the lens")
        self._is_cache_valid = True

    def _verify_position(self) -> None:
        code = self._node.get_control(V4L2_CID_FOCUS_ABSOLUTE)
        if code != self._limits.clamp_value(self.position):
            raise DeviceError(
                f"another program moved {self.name} from {self.position} to {code}", "stop it"
            )

    def close(self) -> None:
        self._node.close()

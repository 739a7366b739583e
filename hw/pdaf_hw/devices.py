"""The interfaces that the simulator, recorded sweeps and every hardware driver implement."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module
from pdaf_hw.window import FULL_FRAME, Window

Pixels = NDArray[np.uint16]
PacketCallback = Callable[[bytes, int, bool], None]
"""Receives an H.264 access unit in Annex B format, its timestamp in ns, and `is_keyframe`."""


class Resource(ABC):
    """A context manager that calls `close` on exit."""

    @abstractmethod
    def close(self) -> None:
        """Release the resource. Idempotent."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class PhaseGrid:
    """On-chip phase measurements in the sensor's raw scale, indexed [row, column]."""

    phase: NDArray[np.float32]
    confidence: NDArray[np.float32]


class Frame(Resource):
    """One exposure. Pixels are read on demand, and only until the frame is closed.

    Values are digital numbers from 0 to the module's white level, including the black level.
    Windows refer to the sensor's unflipped readout.
    """

    sequence: int
    """The exposure count. A gap means that frames were dropped."""
    timestamp_ns: int
    """When the readout of the first row began, on the camera's clock."""
    exposure_ns: int | None = None
    readout_ns: int | None = None
    """The row at fraction f of the height is exposed for `exposure_ns`, ending at
    `timestamp_ns + f * readout_ns`. Both are None if the source does not report them."""
    analogue_gain: float | None = None
    image_coverage: Window = FULL_FRAME
    """The region that has imaging pixels. `read_image` returns only a window's part inside it."""

    def read_planes(self, window: Window) -> Pixels | None:
        """Return the PD pixels of `layout.get_tile_slices(window)`, or None if there are none.

        The index order is [left or right, pair, row, column].
        """
        return None

    def read_grid(self) -> PhaseGrid | None:
        """Return the on-chip phase grid, or None if it is missing or invalid."""
        return None

    def read_image(self, window: Window) -> Pixels | None:
        """Return single-channel imaging pixels inside `window`, at any uniform scale."""
        return None

    def read_decimated_image(self, window: Window) -> Pixels | None:
        """Return `read_image(window)`, optionally decimated to bound the per-frame cost."""
        return self.read_image(window)

    def read_planes_and_image(self, window: Window) -> tuple[Pixels | None, Pixels | None]:
        """Return `read_planes` and `read_decimated_image`. A raw frame reads both in one pass."""
        return self.read_planes(window), self.read_decimated_image(window)

    def read_rgb(self) -> NDArray[np.uint8] | None:
        """Return the ISP's image of the full frame as [row, column, RGB], or None without an ISP.

        It is unflipped, and of any size.
        """
        return None

    def close(self) -> None:
        """Requeue the driver's buffer, if the frame maps one. Any thread may call this."""


class Camera(Resource):
    """A streaming camera. Methods must be called from one thread at a time."""

    module: Module
    has_full_size_mode = False
    """Whether `switch_to_full_size` changes the sensor mode."""
    phase_warning: str | None = None
    """Why frames currently lack the phase data that `module` describes, if they do."""

    def get_time_ns(self) -> int:
        """Return the current time on the clock of the frames' timestamps."""
        return time.monotonic_ns()

    def sleep_until(self, time_ns: int) -> None:
        """Block until `get_time_ns()` reaches `time_ns`."""
        time.sleep(max(time_ns - self.get_time_ns(), 0) / 1e9)

    @abstractmethod
    def capture(self, timeout_s: float = 1.0) -> Frame:
        """Return the newest frame not yet returned. Raises `DeviceError` after `timeout_s`."""

    def set_exposure(self, exposure_ms: float | None, gain: float | None = None) -> None:
        """Fix the exposure time and analogue gain, or select automatic exposure with None.

        `gain` defaults to the minimum. Raises `InputError`, and changes nothing, if the values
        are invalid for the frame rate or the camera has no exposure control.
        """
        raise InputError(f"the {self.module.name} camera has no exposure control")

    @contextmanager
    def switch_to_full_size(self) -> Iterator[None]:
        """Stream in the module's largest mode inside the `with` block.

        Frames that are open on entry or exit may be closed. `module` does not change; each
        frame carries its size. Raises `DeviceError`, after which the camera must be reopened.
        """
        yield

    def start_encoder(
        self,
        size: tuple[int, int],
        rotation_degrees: int,
        bitrate_bps: int,
        keyframe_interval: int,
        on_packet: PacketCallback,
    ) -> bool:
        """Encode the ISP's output as H.264 at `size` until the camera is closed.

        `rotation_degrees` is relative to the unflipped readout, and affects only the video.
        `on_packet` runs on the encoder's thread and must not block. Returns False, and changes
        nothing, if the camera has no encoder or cannot apply that rotation.
        """
        return False

    def capture_embedded_data(self) -> bytes | None:
        """Return one complete embedded-data buffer for diagnosis, or None if there is none."""
        return None


class Lens(Resource):
    """A focus actuator. Every `DeviceError` that it raises means that its position is unknown."""

    name: str
    code_range: tuple[int, int]
    position: int
    """The code of the last successful move, or the code read when the lens was opened."""
    is_position_known = True
    """False from a failed `move` or `check` until the next successful `move`."""

    def move(self, code: int) -> None:
        """Start an absolute move to `code`.

        Raises `InputError` if `code` is outside `code_range`, and `DeviceError` if the driver did
        not acknowledge the move or has restarted since the previous call.
        """
        low, high = self.code_range
        if not low <= code <= high:
            raise InputError(f"lens code {code} is outside the range {low} to {high}")
        try:
            self._drive(code)
        except DeviceError:
            self.is_position_known = False
            raise
        self.position, self.is_position_known = code, True

    def get_move_age_ns(self) -> int:
        """Return the time since the last move reached the actuator, if the driver records it.

        Subtracting it from the current time removes any scheduling delay after `move`.
        """
        return 0

    def check(self) -> None:
        """Raise `DeviceError` unless the lens responds and is known to be at `position`."""
        try:
            self._verify_position()
        except DeviceError:
            self.is_position_known = False
            raise
        if not self.is_position_known:
            raise DeviceError(f"the position of {self.name} is unknown since an earlier error")

    @abstractmethod
    def _drive(self, code: int) -> None:
        """Send `code` to the actuator. Raises `DeviceError`."""

    def _verify_position(self) -> None:
        """Raise `DeviceError` if the actuator's code differs from `position`."""

"""Blocking lens moves for calibration: move, wait until frames show the lens at rest, capture."""

import math
from collections.abc import Iterable, Iterator

from pdaf_calibration.lens_history import LensCommandHistory
from pdaf_calibration.profile import MAX_FRAME_DELAY, MAX_LENS_LATENCY_MS, Profile
from pdaf_hw.backlash import apply_backlash
from pdaf_hw.devices import Camera, Frame, Lens, PhaseGrid, Pixels
from pdaf_hw.errors import DeviceError
from pdaf_hw.module import Module
from pdaf_hw.window import FULL_FRAME, Window

MIN_SETTLE_MS = 80.0
"""An undamped VCM rings for about this long."""
EXTRA_DELAY_FRAMES = 1.0
"""The margin on a profile's delay."""
MAX_MOTION_CODES = 0.1
PRELOAD_FRACTION = 0.06
"""Of the lens range: the length of a preload move, which takes up backlash."""
MAX_GRID_ATTEMPTS = 10


class Snapshot(Frame):
    """A frame's PD data and the imaging pixels of `area`, copied out of the driver's buffer."""

    def __init__(self, frame: Frame, module: Module, area: Window | None):
        self.sequence, self.timestamp_ns = frame.sequence, frame.timestamp_ns
        self._layout, self._area = module.layout, area
        self._planes, self._grid = frame.read_planes(FULL_FRAME), frame.read_grid()
        self._image = frame.read_image(area) if area else None

    def read_planes(self, window: Window) -> Pixels | None:
        if self._planes is None or self._layout is None:
            return None
        return self._planes[:, :, *self._layout.get_tile_slices(window)]

    def read_grid(self) -> PhaseGrid | None:
        return self._grid

    def read_image(self, window: Window) -> Pixels | None:
        if self._image is None or window == self._area:
            return self._image
        if self._area != FULL_FRAME:
            return None
        row_count, column_count = self._image.shape
        return self._image[window.get_cell_slices(column_count, row_count, at_least=8)]


class LensPositioner:
    """Moves `lens` in front of `camera`. `timing` is as `set_timing` takes it."""

    def __init__(self, camera: Camera, lens: Lens, timing: Profile | None = None):
        self.camera, self.lens, self.module = camera, lens, camera.module
        self.hysteresis_codes = timing.hysteresis_codes if timing else 0.0
        self.position = float(lens.position)
        """The lens position in codes, corrected by `hysteresis_codes`."""
        self.set_timing(timing)

    def set_timing(self, profile: Profile | None) -> None:
        """Wait for `profile`'s delays, or, if it is None, for the longest that are supported."""
        worst_case = {"frame_delay": MAX_FRAME_DELAY, "lens_latency_ms": MAX_LENS_LATENCY_MS}
        profile = profile or Profile.nominal(self.module).model_copy(update=worst_case)
        settle_ms = max(profile.settle_ms, MIN_SETTLE_MS)
        self._timing = profile.model_copy(update={"settle_ms": settle_ms})

    def skip_frames(self, frame_count: int) -> None:
        for _ in range(frame_count):
            self.camera.capture().close()

    def send_move(self, position: float) -> None:
        """Command the code that gives `position`, clamped to the lens range, without waiting."""
        low, high = self.lens.code_range
        code = position + math.copysign(self.hysteresis_codes / 2, position - self.position)
        self.lens.move(code := round(min(max(code, low), high)))
        self.position = apply_backlash(self.position, code, self.hysteresis_codes)

    def move_and_wait(self, position: float) -> None:
        """Bring the lens to `position`, and return once a frame shows it at rest."""
        # The first move may start anywhere, so each is treated as at least a preload long.
        start = position - max(abs(position - self.position), self._preload_codes)
        history = LensCommandHistory(self._timing, start)
        with self.camera.capture() as frame:
            history.get_exposure(frame)
        self.send_move(position)
        history.record(position, self.camera.get_time_ns())
        motion_codes = math.inf
        while motion_codes > MAX_MOTION_CODES:
            with self.camera.capture() as frame:
                exposure = history.get_exposure(frame, FULL_FRAME)
            motion_codes = exposure.compute_motion(EXTRA_DELAY_FRAMES, self._timing.settle_ms / 1e3)

    def approach_position(self, position: float, direction: int = 1) -> None:
        """As `move_and_wait`, but arriving upward (1) or downward (-1) after a preload move."""
        self.move_and_wait(position - direction * self._preload_codes)
        self.move_and_wait(position)

    def scan_positions(self, positions: Iterable[float], direction: int = 1) -> Iterator[float]:
        """Stop at each of `positions` in the order of `direction`, and yield the lens position."""
        low, high = self.lens.code_range
        codes = sorted({round(min(max(position, low), high)) for position in positions})
        for index, code in enumerate(codes[::direction]):
            if index:
                self.move_and_wait(code)
            else:
                self.approach_position(code, direction)
            yield self.position

    def capture_snapshot(self, area: Window | None) -> Snapshot:
        """Return the next frame with valid PD data. Raises `DeviceError` if none has a grid."""
        for _ in range(MAX_GRID_ATTEMPTS):
            with self.camera.capture() as frame:
                snapshot = Snapshot(frame, self.module, area)
            if self.module.grid is None or snapshot.read_grid() is not None:
                return snapshot
        message = f"{MAX_GRID_ATTEMPTS} consecutive frames had no phase grid"
        raise DeviceError(message, "run `pdaf doctor`")

    @property
    def _preload_codes(self) -> float:
        low, high = self.lens.code_range
        return PRELOAD_FRACTION * (high - low)

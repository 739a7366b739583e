"""Frame rate, exposure time and analogue gain for raw V4L2 capture.

Automatic exposure regulates the image mean to 18% of full scale. It lengthens the exposure first
and adds gain only at the frame's limit. It has a deadband, because every change disturbs the
comparison of contrast between frames, and it waits for each change to take effect.
"""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import videodev2 as v4l2

from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.drivers.v4l2.device_node import ControlRange, DeviceNode
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import Lattice, RawFrame, get_image_lattice
from pdaf_hw.window import FULL_FRAME

TARGET_LEVEL = 0.18
DEADBAND_RATIO = 1.3
MAX_STEP_RATIO = 8.0
MAX_GAIN = 32.0
"""Some drivers accept codes at which the gain's formula has a pole."""
METERING_DELAY_FRAMES = 3
"""Sony's sensors apply exposure and gain two frames after the one in progress."""
METERING_POINT_COUNT = 24
"""Per axis."""
REQUIRED_CONTROLS = (
    v4l2.V4L2_CID_PIXEL_RATE,
    v4l2.V4L2_CID_HBLANK,
    v4l2.V4L2_CID_VBLANK,
    v4l2.V4L2_CID_EXPOSURE,
)
_MISSING_CONTROL = ControlRange(0, 0, 1, is_writable=False)


@dataclass(frozen=True)
class Exposure:
    duration_ns: int = 10_000_000
    gain: float = 1.0


def has_exposure_controls(sensor: DeviceNode) -> bool:
    return all(map(sensor.query_control, REQUIRED_CONTROLS))


class ExposureController:
    """Drives the controls of a sensor for which `has_exposure_controls` is true.

    Automatic exposure starts from `initial`.
    """

    def __init__(
        self, sensor: DeviceNode, module: Module, settings: CameraSettings, initial: Exposure
    ):
        self._sensor = sensor
        self._module = module
        self._lattice = get_metering_lattice(module)

        width, height = module.sensor
        hblank = sensor.set_clamped_control(v4l2.V4L2_CID_HBLANK, 0, "set the line length") or 0
        self._line_ns = (width + hblank) * 1e9 / sensor.get_control64(v4l2.V4L2_CID_PIXEL_RATE)
        blank_lines = 1e9 / settings.fps / self._line_ns - height
        vblank = sensor.set_clamped_control(v4l2.V4L2_CID_VBLANK, blank_lines, "set the frame rate")
        self.frame_ns = round((height + (vblank or 0)) * self._line_ns)
        self.readout_ns = round(height * self._line_ns)

        # The frame length determines the exposure's range, so these are queried afterwards.
        self._line_range = sensor.query_control(v4l2.V4L2_CID_EXPOSURE) or _MISSING_CONTROL
        self._gain_range = sensor.query_control(v4l2.V4L2_CID_ANALOGUE_GAIN) or _MISSING_CONTROL
        self._gain_model = module.gain_model if self._gain_range.is_writable else None
        self._history: deque[tuple[int, Exposure]] = deque(maxlen=8)
        self.apply_settings(settings)
        if self._is_automatic:
            self._write_exposure(initial)
        # Values that are written before streaming starts apply to the first frame.
        self._history = deque([(0, self.latest)], self._history.maxlen)
        self._metering_start_ns = 0

    @property
    def latest(self) -> Exposure:
        """The exposure that was written last."""
        return self._history[-1][1]

    def apply_settings(self, settings: CameraSettings) -> None:
        """Select a fixed or automatic exposure. Raises `InputError` if `gain` is unsupported."""
        if settings.gain is not None and self._gain_model is None:
            raise InputError(f"a fixed gain needs a gain_model in the module {self._module.name}")
        self._is_automatic = settings.exposure_ms is None
        self.is_converged = not self._is_automatic
        if settings.exposure_ms is not None:
            self._write_exposure(Exposure(round(settings.exposure_ms * 1e6), settings.gain or 1))

    def get_frame_exposure(self, timestamp_ns: int) -> Exposure:
        """Return the exposure of the frame whose readout began at `timestamp_ns`."""
        applied = [exposure for start_ns, exposure in self._history if start_ns < timestamp_ns]
        return applied[-1] if applied else self._history[0][1]

    def update(self, frame: RawFrame) -> None:
        """Meter `frame` and correct the automatic exposure."""
        if not self._is_automatic or frame.timestamp_ns < self._metering_start_ns:
            return
        black, white = self._module.black_level, self._module.white_level
        level = (float(frame.read([self._lattice]).mean()) - black) / (white - black)
        ratio = TARGET_LEVEL / max(level, TARGET_LEVEL / MAX_STEP_RATIO)
        total_ns = self.latest.duration_ns * self.latest.gain * ratio
        min_gain = self._convert_code_to_gain(self._gain_range.minimum)
        duration_ns = min(total_ns / min_gain, self._line_range.maximum * self._line_ns)
        gain = min(total_ns / max(duration_ns, 1), MAX_GAIN)
        requested = Exposure(round(duration_ns), gain)
        is_at_limit = self._quantise_exposure(requested) == self._quantise_exposure(self.latest)
        self.is_converged = is_at_limit or 1 / DEADBAND_RATIO < ratio < DEADBAND_RATIO
        if not self.is_converged:
            self._write_exposure(requested)

    def _quantise_exposure(self, exposure: Exposure) -> tuple[int, int]:
        """Return the line count and the gain code."""
        line_count = self._line_range.clamp_value(exposure.duration_ns / self._line_ns)
        if self._gain_model is None:
            return line_count, self._gain_range.minimum
        a, b, c, d = self._gain_model
        gain = max(exposure.gain, 1.0)
        return line_count, self._gain_range.clamp_value((d * gain - b) / (a - c * gain))

    def _write_exposure(self, exposure: Exposure) -> None:
        line_count, gain_code = self._quantise_exposure(exposure)
        applied = Exposure(round(line_count * self._line_ns), self._convert_code_to_gain(gain_code))
        self._sensor.set_control(v4l2.V4L2_CID_EXPOSURE, line_count, "set the exposure")
        if self._gain_range.is_writable:
            self._sensor.set_control(v4l2.V4L2_CID_ANALOGUE_GAIN, gain_code, "set the gain")
        now_ns = time.monotonic_ns()
        # The next frame starts within one period and still has the previous values.
        self._history.append((now_ns + self.frame_ns, applied))
        self._metering_start_ns = now_ns + METERING_DELAY_FRAMES * self.frame_ns

    def _convert_code_to_gain(self, code: int) -> float:
        if self._gain_model is None:
            return 1.0
        a, b, c, d = self._gain_model
        if c * code + d <= 0:
            raise InputError(f"{self._module.name}'s gain_model is invalid at code {code}")
        # Some drivers accept codes below unity gain, which the sensors treat as unity.
        return max((a * code + b) / (c * code + d), 1.0)


def get_metering_lattice(module: Module) -> Lattice:
    """Return a few hundred imaging pixels, evenly distributed over the frame."""
    full = get_image_lattice(module, FULL_FRAME, module.bayer or "RGGB")
    counts = np.array([full.columns, full.rows])
    step_x, step_y = np.maximum(counts // METERING_POINT_COUNT, 1).tolist()
    return Lattice(
        full.x + step_x // 2 * full.step_x,
        full.y + step_y // 2 * full.step_y,
        full.step_x * step_x,
        full.step_y * step_y,
        full.columns // step_x,
        full.rows // step_y,
    )

"""The simulator's clocks, and the frame timing of a rolling-shutter sensor."""

import math
import time
from dataclasses import dataclass

from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.scene import DAYLIGHT_ELECTRONS

DEFAULT_FPS = 30.0
MIN_FPS, MAX_FPS = 1.0, 240.0
DEFAULT_READOUT_MS = 25.0
"""For a module that does not state `readout_ms`."""
MAX_READOUT_FRACTION = 0.985
"""Of the frame period. The remainder is vertical blanking."""
DAYLIGHT_EXPOSURE_MS = 4.0
MAX_AUTO_EXPOSURE_MS = 30.0


class SimClock:
    """Virtual time, which advances only in `sleep_until`, or real time multiplied by `speed`.

    At a `speed` of 1 it equals `time.monotonic_ns`.
    """

    def __init__(self, speed: float | None = None):
        self.speed = speed
        self._origin_ns = time.monotonic_ns()
        self._virtual_ns = 10**9

    def get_time_ns(self) -> int:
        if self.speed is None:
            return self._virtual_ns
        return self._origin_ns + round((time.monotonic_ns() - self._origin_ns) * self.speed)

    def sleep_until(self, time_ns: int) -> None:
        if self.speed is None:
            self._virtual_ns = max(self._virtual_ns, time_ns)
        else:
            time.sleep(max(time_ns - self.get_time_ns(), 0) / self.speed / 1e9)


@dataclass(frozen=True)
class SensorTiming:
    """Frame timing settings. Raises `InputError` if `fps` or `exposure_ms` is out of range."""

    fps: float | None = None
    """Defaults to 30, or to the highest rate that the readout time allows. A higher rate than
    that shortens the readout, as a sensor mode with more lanes or binning would."""
    exposure_ms: float | None = None
    """Defaults to automatic exposure, which lengthens as the scene darkens."""
    readout_ms: float | None = None
    """Defaults to that of the module's sensor mode."""
    latency_ms: float = 3.0
    """Mean time from the end of readout until the frame is processed and a move can be sent."""
    jitter_ms: float = 1.0
    """Standard deviation of the exponentially distributed part of that latency."""
    drop_probability: float = 0.01
    has_exposure_times: bool = True
    """If false, frames carry neither `exposure_ns` nor `readout_ns`."""

    def __post_init__(self) -> None:
        if self.fps is not None and not MIN_FPS <= self.fps <= MAX_FPS:
            raise InputError(f"fps must be from {MIN_FPS:g} to {MAX_FPS:g}, got {self.fps:g}")
        period_ms = 1000 / (self.fps or MIN_FPS)
        if self.exposure_ms is not None and not 0 < self.exposure_ms <= period_ms:
            raise InputError(
                f"exposure_ms must be above 0 and at most the frame period of {period_ms:.1f} ms, "
                f"got {self.exposure_ms:g}"
            )

    def get_period_ns(self, module: Module) -> int:
        if self.fps:
            return round(1e9 / self.fps)
        min_period_ms = self._get_mode_readout_ms(module) / MAX_READOUT_FRACTION
        return round(max(1000 / DEFAULT_FPS, min_period_ms, self.exposure_ms or 0) * 1e6)

    def get_readout_ns(self, module: Module) -> int:
        max_readout_ns = self.get_period_ns(module) * MAX_READOUT_FRACTION
        return round(min(self._get_mode_readout_ms(module) * 1e6, max_readout_ns))

    def get_exposure_ns(self, module: Module, electrons: float) -> int:
        """Return the exposure time for a scene with a signal level of `electrons`."""
        if self.exposure_ms:
            return round(self.exposure_ms * 1e6)
        exposure_ms = DAYLIGHT_EXPOSURE_MS * DAYLIGHT_ELECTRONS / max(electrons, 1)
        return min(round(min(exposure_ms, MAX_AUTO_EXPOSURE_MS) * 1e6), self.get_period_ns(module))

    def get_min_frame_delay(self, module: Module, electrons: float) -> int:
        """Return the frame delay of a lens with no latency of its own.

        A frame shows a move that precedes the middle of its centre row's exposure.
        """
        readout_ns, exposure_ns = (
            self.get_readout_ns(module),
            self.get_exposure_ns(module, electrons),
        )
        lag_ns = (readout_ns + exposure_ns) / 2 + self.latency_ms * 1e6
        return max(math.ceil(lag_ns / self.get_period_ns(module)) - 1, 0)

    def get_actuator_latency_ns(
        self, module: Module, instance: ModuleInstance, electrons: float
    ) -> int:
        """Return the time from a command until the lens starts to move.

        With exposure times, each frame by which the instance's `frame_delay` exceeds the module's
        adds one frame period. Without them, whole periods are added until a move sent after frame
        n first shows in frame n + 1 + `instance.frame_delay`.
        """
        base_delay = (
            module.frame_delay
            if self.has_exposure_times
            else self.get_min_frame_delay(module, electrons)
        )
        extra_ns = max(instance.frame_delay - base_delay, 0) * self.get_period_ns(module)
        return round(instance.command_latency_ms * 1e6) + extra_ns

    def _get_mode_readout_ms(self, module: Module) -> float:
        if self.readout_ms is not None:
            return self.readout_ms
        return module.readout_ms or DEFAULT_READOUT_MS


DEFAULT_TIMING = SensorTiming()
FOCAL_STACK_TIMING = SensorTiming(
    exposure_ms=1, readout_ms=0, jitter_ms=0, drop_probability=0, has_exposure_times=False
)
"""With a `frame_delay` of 0 and no ringing, each frame shows the last move, as in a focal stack."""

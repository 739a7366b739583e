"""The simulated camera: when frames are exposed and delivered."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pdaf_hw.devices import Camera
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.sensor.raw_buffer import RawFormat
from pdaf_hw.sim.devices.frame import FrameSource, SimFrame
from pdaf_hw.sim.physics.exposure import Exposure
from pdaf_hw.sim.physics.moving_optics import make_optics
from pdaf_hw.sim.physics.optics import BaseOptics
from pdaf_hw.sim.physics.sensor import MAX_GAIN, Sensor, get_auto_gain
from pdaf_hw.sim.physics.voice_coil import VoiceCoil
from pdaf_hw.sim.timing import DEFAULT_TIMING, SensorTiming


class SimCamera(Camera):
    """A camera on `coil.clock`. On a virtual clock, `capture` advances the time without waiting."""

    def __init__(
        self,
        optics: BaseOptics,
        coil: VoiceCoil,
        seed: int = 0,
        timing: SensorTiming = DEFAULT_TIMING,
    ):
        self.module = optics.module
        self.coil, self.seed, self.timing = coil, seed, timing
        self.sensor = Sensor(optics.module, optics.instance)
        storage = "SRGGB10_CSI2P" if self.module.white_level < 1024 else "SRGGB16"
        self._storage, self.format = storage, RawFormat.parse(storage, self.module)
        self.has_full_size_mode = self.module.full_size != self.module.sensor
        self.period_ns = timing.get_period_ns(self.module)
        self.last_exposure: Exposure | None = None
        """The ground truth of the frame last captured, for scoring only."""
        self.set_optics(optics)
        self._readout_ns = timing.get_readout_ns(self.module)
        self._manual_exposure: tuple[int, float] | None = None
        self._rng = np.random.default_rng([seed, 6])
        self._sequence = -1
        self._first_timestamp_ns = self.get_time_ns() + self.period_ns
        self._is_closed = False

    def set_optics(self, optics: BaseOptics) -> None:
        """Render `optics.scene` from the next frame on. Its motion starts now."""
        self.optics = optics
        self.scene_start_ns = self.get_time_ns()

    def get_time_ns(self) -> int:
        return self.coil.clock.get_time_ns()

    def sleep_until(self, time_ns: int) -> None:
        self.coil.clock.sleep_until(time_ns)

    def set_exposure(self, exposure_ms: float | None, gain: float | None = None) -> None:
        if exposure_ms is None:
            self._manual_exposure = None
            return
        # This validates `exposure_ms` against the frame period.
        replace(self.timing, fps=1e9 / self.period_ns, exposure_ms=exposure_ms)
        if gain is not None and not 1 <= gain <= MAX_GAIN:
            raise InputError(f"gain must be from 1 to {MAX_GAIN}, got {gain:g}")
        self._manual_exposure = max(round(exposure_ms * 1e6), 1), gain or 1.0

    @contextmanager
    def switch_to_full_size(self) -> Iterator[None]:
        module = self.module.select_mode(self.module.full_size)
        previous = self.optics, self.sensor, self.format
        if module is not self.module:
            self.optics = make_optics(module, self.optics.instance, self.optics.scene)
            self.sensor = Sensor(module, self.optics.instance)
            self.format = RawFormat.parse(self._storage, module)
        try:
            yield
        finally:
            self.optics, self.sensor, self.format = previous

    def capture(self, timeout_s: float = 1.0) -> SimFrame:
        if self._is_closed:
            raise DeviceError("the simulated camera is closed")
        timestamp_ns = self._wait_for_frame()
        electrons = self.optics.scene.electrons
        exposure_ns = self.timing.get_exposure_ns(self.module, electrons)
        gain = get_auto_gain(electrons)
        if self._manual_exposure:
            electrons *= self._manual_exposure[0] / exposure_ns
            exposure_ns, gain = self._manual_exposure
        self.last_exposure = Exposure(
            timestamp_ns,
            exposure_ns,
            self._readout_ns,
            self.coil.trajectory.drop_settled_steps(timestamp_ns - exposure_ns),
            (timestamp_ns - self.scene_start_ns) / 1e9,
        )
        source = FrameSource(self.optics, self.sensor, self.format, self.seed, electrons, gain)
        return SimFrame(source, self.last_exposure, self._sequence, self.timing.has_exposure_times)

    def close(self) -> None:
        self._is_closed = True

    def _wait_for_frame(self) -> int:
        """Advance the sequence number, wait until that frame arrives, and return its timestamp."""
        timing, clock = self.timing, self.coil.clock
        elapsed_ns = clock.get_time_ns() - self._first_timestamp_ns - self._readout_ns
        is_dropped = self._sequence >= 0 and self._rng.random() < timing.drop_probability
        self._sequence = max(self._sequence + 1, elapsed_ns // self.period_ns) + is_dropped
        timestamp_ns = self._first_timestamp_ns + self._sequence * self.period_ns
        clock.sleep_until(timestamp_ns + self._readout_ns)
        if clock.speed is None:  # in real time, processing has a real latency
            jitter_ms = self._rng.exponential(timing.jitter_ms) - timing.jitter_ms
            latency_ns = round(max(timing.latency_ms + jitter_ms, 0) * 1e6)
            clock.sleep_until(clock.get_time_ns() + latency_ns)
        return timestamp_ns

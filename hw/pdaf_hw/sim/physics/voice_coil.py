"""A voice-coil motor in continuous time: command latency, backlash and a damped resonance."""

import math
from dataclasses import dataclass
from threading import Lock
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.backlash import apply_backlash
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.timing import SimClock

SETTLED_RATIO = 25
"""The factor by which the ringing has decayed after `settle_ms`."""
HISTORY_NS = 1_500_000_000
"""How long a step is kept after it has settled. Longer than any frame's exposure and readout."""


def compute_mean_step_response(
    start_s: Any, end_s: Any, resonance_hz: Any, settle_ms: Any, array_module: ModuleType = np
) -> Any:
    """Return the mean of the unit step response from `start_s` to `end_s`, in closed form.

    Times count from the step and may be negative; `end_s` must exceed `start_s`. The arguments
    broadcast. They are arrays of `array_module`, which may be numpy or torch.
    """
    decay, omega = math.log(SETTLED_RATIO) * 1000 / settle_ms, 2 * math.pi * resonance_hz

    def integrate(time_s: Any) -> Any:
        time_s = array_module.clip(time_s, 0, None)
        ringing = array_module.exp(-decay * time_s) * (
            2 * decay * array_module.cos(omega * time_s)
            + (decay**2 / omega - omega) * array_module.sin(omega * time_s)
        )
        return time_s + (ringing - 2 * decay) / (decay**2 + omega**2)

    return (integrate(end_s) - integrate(start_s)) / (end_s - start_s)


@dataclass(frozen=True)
class LensTrajectory:
    """The lens position over time: `base_code` plus the responses to `steps`."""

    instance: ModuleInstance
    base_code: float
    steps: tuple[tuple[int, float], ...] = ()
    """The start time in nanoseconds and the size in codes of each step, oldest first."""

    def drop_settled_steps(self, time_ns: int) -> "LensTrajectory":
        """Return the same trajectory from `time_ns` on, with settled steps in `base_code`."""
        settled_ns = time_ns - 3 * self.instance.settle_ms * 1e6
        settled = [size for start_ns, size in self.steps if start_ns < settled_ns]
        return LensTrajectory(
            self.instance, self.base_code + sum(settled), self.steps[len(settled) :]
        )

    def compute_mean_codes(
        self, reference_ns: int, start_s: NDArray[np.float64], end_s: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return the mean position in each interval, given in seconds from `reference_ns`."""
        if not self.steps:
            return np.full(start_s.shape, self.base_code)
        step_times_s = np.array([(start_ns - reference_ns) / 1e9 for start_ns, _ in self.steps])
        responses = compute_mean_step_response(
            start_s[..., None] - step_times_s,
            end_s[..., None] - step_times_s,
            self.instance.resonance_hz,
            self.instance.settle_ms,
        )
        codes: NDArray[np.float64] = self.base_code + responses @ [size for _, size in self.steps]
        return codes


class VoiceCoil:
    """Starts each move `latency_ns` after its command. `drive` may be called from any thread."""

    def __init__(self, instance: ModuleInstance, code: float, clock: SimClock, latency_ns: int = 0):
        self.clock, self.latency_ns = clock, latency_ns
        self.resting_code = float(code)
        """Where the lens is, or will be once it has stopped ringing."""
        self.trajectory = LensTrajectory(instance, self.resting_code)
        self._instance = instance
        self._lock = Lock()

    def drive(self, code: int) -> None:
        if self._instance.stuck:
            return
        with self._lock:
            target = apply_backlash(self.resting_code, code, self._instance.hysteresis_codes)
            if target == self.resting_code:
                return
            now_ns = self.clock.get_time_ns()
            recent = self.trajectory.drop_settled_steps(now_ns - HISTORY_NS)
            step = now_ns + self.latency_ns, target - self.resting_code
            self.trajectory = LensTrajectory(
                self._instance, recent.base_code, (*recent.steps, step)
            )
            self.resting_code = target

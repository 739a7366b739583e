"""A baseline: a constant-velocity Kalman filter on phase, which acts on every frame."""

from dataclasses import dataclass

from pdaf_models.observation import SHARP_UNITS, MeasurementFlags, Observation
from pdaf_models.policies.base import Policy, PolicyOutput, TravelLimits, make_terminal_output
from pdaf_models.tracking.motion_filter import KalmanFilter, MotionEstimate
from pdaf_models.tuning import FocusTuning


@dataclass(slots=True)
class KalmanCycle:
    position: float
    limits: TravelLimits
    estimate: MotionEstimate | None = None


class KalmanPolicy(Policy[KalmanCycle]):
    state_type = KalmanCycle
    motion_filter: KalmanFilter

    def __init__(self, tuning: FocusTuning):
        self.motion_filter = KalmanFilter(tuning.kalman)
        self._max_error_units = tuning.continuous.max_error_units

    def start(self, position: float, limits: TravelLimits) -> KalmanCycle:
        return KalmanCycle(position, limits)

    def step(self, cycle: KalmanCycle, observation: Observation) -> PolicyOutput:
        if observation.features is None:
            return PolicyOutput(cycle.position, MeasurementFlags.PHASE, reason="no phase data")
        cycle.estimate = estimate = self.motion_filter.update(cycle.estimate, observation)
        is_near = abs(estimate.position - observation.lens) <= SHARP_UNITS
        if is_near and not observation.pending and estimate.error < self._max_error_units:
            return make_terminal_output(cycle.position, True, "phase converged", estimate.error)
        cycle.position = cycle.limits.clip_to_margins(estimate.position)
        return PolicyOutput(
            cycle.position,
            MeasurementFlags.PHASE,
            uncertainty=estimate.error,
            reason="phase search",
        )

"""Watches the unfiltered phase while the lens rests on a lock.

The motion filter's estimate creeps on a still subject, for example towards the phase of a second
surface. A phase that reads as it did at the lock is therefore no reason to move the lens.
"""

import math
from dataclasses import dataclass

from pdaf_models.observation import Observation, PhaseStatus
from pdaf_models.tracking.scene_change import ALARM_LEVEL, CusumDetector
from pdaf_models.tuning import ContinuousTuning

GRID_MEAN_GAIN = 0.15


@dataclass(slots=True)
class RestingPhase:
    grid_mean: float | None = None
    """The running mean of a grid's defocus in units, or None if it may not refute the lock."""
    detector: CusumDetector | None = None

    def is_steady(
        self, observation: Observation, tuning: ContinuousTuning, is_change_expected: bool
    ) -> bool:
        """Add a frame, and return whether its phase is that of the first frames at rest."""
        if not observation.is_at_rest:
            return False
        value, error = observation.defocus, observation.get_feature("error")
        if self.detector is None:
            min_change = min(max(error, tuning.follow_units / 2), tuning.follow_units)
            self.detector = CusumDetector(value, value, min_change, (error / 2) ** 2)
        is_sensitive = is_change_expected or error < tuning.weak_phase_units
        return self.detector.update(value) <= (0 if is_sensitive else ALARM_LEVEL)

    def get_change(self, observation: Observation) -> float:
        """Return the change of phase in units since the lock; infinite if that is unknown."""
        if self.detector is None or not observation.is_at_rest:
            return math.inf
        return observation.defocus - self.detector.mean

    def is_lock_refuted(self, observation: Observation, tuning: ContinuousTuning) -> bool:
        """Add a frame, and return whether a grid that is too sparse to follow shows a defocus.

        Such a grid's reading shrinks towards zero, so it cannot confirm focus but can refute it.
        """
        is_usable = observation.is_at_rest and observation.phase_status != PhaseStatus.REJECTED
        if self.grid_mean is None or not (is_usable and observation.get_feature("is_grid")):
            return False
        self.grid_mean += GRID_MEAN_GAIN * (observation.defocus - self.grid_mean)
        return abs(self.grid_mean) > tuning.jump_units

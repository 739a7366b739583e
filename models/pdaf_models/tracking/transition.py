"""A smooth approach to the subject, for video."""

from dataclasses import dataclass

from pdaf_models.observation import Observation, PhaseStatus
from pdaf_models.policies.base import TravelLimits
from pdaf_models.tracking.motion_filter import get_interval_from, get_phase_correction

MIN_CONFIDENCE = 0.3
MAX_FRAMES_WITHOUT_PHASE = 4
DEFOCUS_FRACTION = 0.9
"""The goal stays short of each measurement, so that a DCC error causes no overshoot."""


@dataclass(slots=True)
class Transition:
    start_position: float
    duration_s: float
    elapsed_s: float = 0.0
    last_time_s: float | None = None
    frames_without_phase: int = 0


def _compute_progress(transition: Transition) -> float:
    fraction = min(transition.elapsed_s / transition.duration_s, 1)
    return fraction**2 * (3 - 2 * fraction)


def step_transition(
    transition: Transition, observation: Observation, position: float, limits: TravelLimits
) -> float | None:
    """Return the next lens position on an S-curve, or None once the transition has ended.

    It ends early if phase gives no direction.
    """
    progress = _compute_progress(transition)
    if progress >= 1:
        return position if observation.pending else None
    interval_s = get_interval_from(transition.last_time_s, observation)
    transition.last_time_s = observation.time_s
    transition.elapsed_s += interval_s
    if observation.confidence < MIN_CONFIDENCE or observation.phase_status == PhaseStatus.REJECTED:
        transition.frames_without_phase += 1
        return position if transition.frames_without_phase < MAX_FRAMES_WITHOUT_PHASE else None
    transition.frames_without_phase = 0
    defocus = DEFOCUS_FRACTION * observation.defocus * get_phase_correction(observation)
    goal = limits.clip_to_margins(observation.lens + defocus)
    if (goal - position) * (goal - transition.start_position) <= 0:
        return position
    return position + (goal - position) * (_compute_progress(transition) - progress) / (
        1 - progress
    )

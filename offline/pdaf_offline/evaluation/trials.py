"""Triggered focus cycles, scored against the ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdaf_models.observation import MISS_UNITS, SHARP_UNITS, TRAVEL_UNITS
from pdaf_offline.evaluation.environment import EvaluationEnvironment, EvaluationRun, PolicySpec
from pdaf_offline.evaluation.metrics import Metric, compute_p95, compute_percent
from pdaf_service.analysis.focus_trial import FocusTrial

AF_NET_STEP_UNITS = TRAVEL_UNITS / 48
AF_NET_MOVE_COUNT = 7
AF_NET_SUCCESS_STEPS = 3
MIN_START_DISTANCE_UNITS = 30.0


@dataclass(frozen=True, kw_only=True)
class EvaluationTrial(FocusTrial):
    seed: int
    kind: str
    exposure_errors_units: Sequence[float]
    """The error of the lens during each frame."""
    shifts: Sequence[float] = ()
    contrast_frame_count: int = 0

    @property
    def frame_count(self) -> int:
        return len(self.errors_units)

    @property
    def frames_to_stay(self) -> int:
        """The number, from 1, of the first frame from which the lens is within `MISS_UNITS`."""
        misses = np.flatnonzero(np.abs(self.exposure_errors_units) > MISS_UNITS)
        return int(misses[-1]) + 2 if len(misses) else 1

    @property
    def is_unconfirmed_lock(self) -> bool:
        """Whether it ended in `focused` on a frame that does not show the final lens position."""
        distance = abs(self.exposure_errors_units[-1] - self.final_error_units)
        return self.state == "focused" and distance > SHARP_UNITS

    def get_error_after(self, move_count: int) -> float:
        """Return the distance from focus in units after the first `move_count` moves."""
        return float(abs(self.start_error_units + self.moves_units[:move_count].sum()))


def run_trial(
    environment: EvaluationEnvironment, policy: PolicySpec, start_code: int
) -> EvaluationTrial:
    """Trigger one cycle from `start_code`."""
    run = EvaluationRun(environment, policy, start_code)
    run.engine.trigger()
    records = run.finish_cycle()
    observations = [record.result.observation for record in records]
    return EvaluationTrial(
        controller=policy.label,
        state=run.controller.state,
        start_error_units=records[0].exposure_error_units,
        errors_units=[record.resting_error_units for record in records],
        seed=environment.seed,
        kind=environment.kind,
        exposure_errors_units=[record.exposure_error_units for record in records],
        shifts=[observation.shift for observation in observations],
        contrast_frame_count=sum(observation.contrast is not None for observation in observations),
    )


def get_codes_from_focus(
    environment: EvaluationEnvironment, distances_units: Sequence[float]
) -> list[int]:
    """Return the codes at these signed distances from focus, if inside the focus range."""
    low, high = environment.profile.focus_range
    units_per_code = environment.lens_scale.units_per_code
    codes = (environment.focus_code + units / units_per_code for units in distances_units)
    return [round(code) for code in codes if low <= code <= high]


def sample_start_codes(environment: EvaluationEnvironment, count: int) -> list[int]:
    """Return `count` seeded codes, uniform over the focus range but not already in focus."""
    rng = np.random.default_rng([environment.seed, 20])
    distances = rng.uniform(-TRAVEL_UNITS, TRAVEL_UNITS, 20 * count + 60)
    distances = distances[np.abs(distances) > MIN_START_DISTANCE_UNITS]
    return get_codes_from_focus(environment, distances.tolist())[:count]


def get_af_net_start_codes(environment: EvaluationEnvironment) -> list[int]:
    distances = [steps * AF_NET_STEP_UNITS for steps in (-30, -20, -10, 10, 20, 30)]
    return get_codes_from_focus(environment, distances)


def _get_af_net_error_steps(trial: EvaluationTrial) -> float:
    return trial.get_error_after(AF_NET_MOVE_COUNT) / AF_NET_STEP_UNITS


def _count_af_net_moves(trial: EvaluationTrial) -> int | None:
    is_success = _get_af_net_error_steps(trial) <= AF_NET_SUCCESS_STEPS
    return min(len(trial.moves_units), AF_NET_MOVE_COUNT) if is_success else None


LIVE_METRICS: dict[str, Metric[EvaluationTrial]] = {
    "missed_percent": (lambda trial: trial.is_miss, compute_percent),
    "sharp_percent": (lambda trial: trial.is_sharp, compute_percent),
    "false_lock_percent": (lambda trial: trial.is_false_lock, compute_percent),
    "true_lock_percent": (lambda trial: trial.is_success, compute_percent),
    "unconfirmed_lock_percent": (lambda trial: trial.is_unconfirmed_lock, compute_percent),
    "frames_to_report_mean": (lambda trial: trial.frame_count, np.mean),
    "frames_to_report_median": (lambda trial: trial.frame_count, np.median),
    "frames_to_report_p95": (lambda trial: trial.frame_count, compute_p95),
    "frames_to_stay_mean": (lambda trial: None if trial.is_miss else trial.frames_to_stay, np.mean),
    "reversals_mean": (lambda trial: trial.reversal_count, np.mean),
    "contrast_frames_mean": (lambda trial: trial.contrast_frame_count, np.mean),
}
AF_NET_METRICS: dict[str, Metric[EvaluationTrial]] = {
    "success_percent": (lambda trial: _count_af_net_moves(trial) is not None, compute_percent),
    "within_one_step_percent": (lambda trial: _get_af_net_error_steps(trial) <= 1, compute_percent),
    "final_error_steps": (_get_af_net_error_steps, np.mean),
    "moves": (_count_af_net_moves, np.mean),
}

"""The experiment of Chan and Chen: success after each of five moves, on easy and hard scenes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_models.observation import MISS_UNITS, MeasurementFlags
from pdaf_models.policies.step_and_settle import PaperPolicy
from pdaf_offline.evaluation.environment import EvaluationEnvironment, PolicySpec
from pdaf_offline.evaluation.metrics import Metric, compute_percent
from pdaf_offline.evaluation.trials import EvaluationTrial, get_codes_from_focus, run_trial

TEST_SCENE_COUNT = 50
SLICE_COUNT = 49
START_RANGES = ((100, 200), (200, 300), (300, 400), (400, 500))
MOVE_COUNTS = range(1, PaperPolicy.max_moves + 1)
MIN_EASY_HEIGHT = 1.0
MAX_EASY_FLUCTUATION = 0.2
LOCAL_SLICE_COUNT = 5
"""The paper does not give the length of its local windows."""


@dataclass(frozen=True)
class SceneResult:
    distances_units: list[float]
    shifts: list[float]
    """The scene's phase shift profile, by the paper's estimator."""
    trials: list[EvaluationTrial]

    @property
    def is_easy(self) -> bool:
        shifts = np.array(self.shifts)
        windows = np.lib.stride_tricks.sliding_window_view(shifts, LOCAL_SLICE_COUNT).T
        line = np.vander(np.arange(LOCAL_SLICE_COUNT), 2)
        fluctuation = np.abs(windows - line @ np.linalg.lstsq(line, windows, rcond=None)[0]).max()
        height = abs(shifts[-5:].mean() - shifts[:5].mean())
        return bool(fluctuation < MAX_EASY_FLUCTUATION and height > MIN_EASY_HEIGHT)


def run_scene(environment: EvaluationEnvironment, policies: Sequence[PolicySpec]) -> SceneResult:
    """Measure the scene's phase shift profile, and run each policy from the paper's starts."""
    pipeline = ObservationPipeline(environment.module, environment.profile)
    distances, shifts = [], []
    for code in np.linspace(*environment.profile.focus_range, SLICE_COUNT).round().astype(int):
        frame = environment.open_devices(int(code))[0].capture()
        observation = pipeline.observe(frame, DEFAULT_WINDOW, code, MeasurementFlags.PAPER_PHASE)
        shifts.append(observation.shift)
        distances.append((code - environment.focus_code) * pipeline.lens_scale.units_per_code)
    start_codes = get_codes_from_focus(
        environment, [sign * units for sign in (-1, 1) for units in range(112, 500, 25)]
    )
    trials = [run_trial(environment, policy, code) for policy in policies for code in start_codes]
    return SceneResult(distances, shifts, trials)


def make_success_metric(move_count: int) -> Metric[EvaluationTrial]:
    """Return the percentage of trials that are within tolerance after `move_count` moves."""
    return (lambda trial: trial.get_error_after(move_count) <= MISS_UNITS), compute_percent


PAPER_METRICS = {f"after_move_{count}_percent": make_success_metric(count) for count in MOVE_COUNTS}

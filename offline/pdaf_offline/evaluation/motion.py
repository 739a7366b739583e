"""Continuous mode on the simulator's moving scenes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdaf_hw.sim.moving_scene import MovingScene
from pdaf_hw.sim.scenarios import make_scenario
from pdaf_models.observation import MISS_UNITS, SHARP_UNITS
from pdaf_offline.evaluation.environment import (
    EvaluationRun,
    FrameRecord,
    PolicySpec,
    SimulatedEnvironment,
)
from pdaf_offline.evaluation.metrics import Metric, compute_percent, restrict_metric
from pdaf_offline.evaluation.suite import CaseSpec
from pdaf_service.controller import FocusMode, State

VISIBLE_MOVE_UNITS = SHARP_UNITS / 2
DIM_ELECTRONS = 75.0
RECOVERY_S = 0.5
"""The time allowed after the scene comes to rest."""


@dataclass(frozen=True)
class MotionOutcome:
    """One run. Errors are of the lens during each exposure."""

    controller: str
    seed: int
    scenario: str
    is_dim: bool
    sharp_fraction: float
    within_tolerance_fraction: float
    """These two are of the frames in which the scene moves."""
    false_lock_fraction: float
    focused_fraction: float
    lens_span_units: float
    """These three are from the start of the motion to the end of the run."""
    resting_focused_error_units: float
    """The largest error reported as `focused`, from `RECOVERY_S` after the motion."""
    final_error_units: float


def start_continuous_run(
    environment: SimulatedEnvironment, policy: PolicySpec, start_code: int | None = None
) -> EvaluationRun:
    """Return a run in continuous mode. The lens starts in focus, unless `start_code` is given."""
    if start_code is None:
        start_code = round(np.clip(environment.focus_code, *environment.profile.lens_range))
    run = EvaluationRun(environment, policy, start_code)
    run.engine.set_mode(FocusMode.CONTINUOUS)
    return run


def load_scenario(environment: SimulatedEnvironment, name: str) -> SimulatedEnvironment:
    """Return a copy of `environment` in which its scene is the subject of the scenario `name`."""
    scene = make_scenario(name, environment.module, environment.seed, environment.source_scene)
    return environment.replace_scene(scene)


def run_scenario(environment: SimulatedEnvironment, policy: PolicySpec) -> list[FrameRecord]:
    """Return every frame of continuous mode on the environment's moving scene."""
    scene, run = environment.optics.scene, start_continuous_run(environment, policy)
    assert isinstance(scene, MovingScene)
    records = [run.step()]
    while records[-1].time_s < scene.duration_s:
        records.append(run.step())
    return records


def score_run(
    environment: SimulatedEnvironment, label: str, scenario: str, records: Sequence[FrameRecord]
) -> MotionOutcome:
    scene = environment.optics.scene
    assert isinstance(scene, MovingScene)
    start_s, end_s = scene.motion_interval_s
    first = max(sum(record.time_s < start_s for record in records) - 1, 0)
    lens_span = np.ptp([record.resting_units for record in records[first:]])
    times_s = np.array([record.time_s for record in records[first + 1 :]])
    errors: np.ndarray = np.abs([record.exposure_error_units for record in records[first + 1 :]])
    is_focused = np.array([record.result.state == State.FOCUSED for record in records[first + 1 :]])
    moving_errors = errors[times_s <= end_s]
    return MotionOutcome(
        label,
        environment.seed,
        scenario,
        scene.electrons < DIM_ELECTRONS,
        float(np.mean(moving_errors <= SHARP_UNITS)),
        float(np.mean(moving_errors <= MISS_UNITS)),
        float(np.mean(is_focused & (errors > MISS_UNITS))),
        float(is_focused.mean()),
        float(lens_span),
        float(errors[is_focused & (times_s >= end_s + RECOVERY_S)].max(initial=0)),
        float(errors[-1]),
    )


def run_scenarios(
    policies: Sequence[PolicySpec], names: Sequence[str], spec: CaseSpec
) -> list[MotionOutcome]:
    """Run each scenario on one case."""
    base, outcomes = SimulatedEnvironment(spec), []
    for name in names:
        environment = load_scenario(base, name)
        for policy in policies:
            records = run_scenario(environment, policy)
            outcomes.append(score_run(environment, policy.label, name, records))
    return outcomes


_SHARP: Metric[MotionOutcome] = (lambda run: run.sharp_fraction, compute_percent)
MOTION_METRICS: dict[str, Metric[MotionOutcome]] = {
    "sharp_frames_percent": _SHARP,
    "sharp_frames_in_ordinary_light_percent": restrict_metric(_SHARP, "is_dim", False),
    "frames_within_tolerance_percent": (lambda run: run.within_tolerance_fraction, compute_percent),
    "false_lock_frames_percent": (lambda run: run.false_lock_fraction, compute_percent),
    "focused_frames_percent": (lambda run: run.focused_fraction, compute_percent),
    "runs_without_visible_move_percent": (
        lambda run: run.lens_span_units <= VISIBLE_MOVE_UNITS,
        compute_percent,
    ),
    "runs_false_lock_at_rest_percent": (
        lambda run: run.resting_focused_error_units > MISS_UNITS,
        compute_percent,
    ),
    "runs_unsharp_and_focused_at_rest_percent": (
        lambda run: run.resting_focused_error_units > SHARP_UNITS,
        compute_percent,
    ),
    "runs_sharp_at_end_percent": (
        lambda run: run.final_error_units <= SHARP_UNITS,
        compute_percent,
    ),
}

"""Behaviour on scenes without motion: holding focus, following a step, and reporting failure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdaf_hw.sim.procedural import make_blank_scene, procedural_scene
from pdaf_models.observation import SHARP_UNITS
from pdaf_offline.datasets.simulated_cases import AROUND_WINDOW
from pdaf_offline.evaluation.environment import FrameRecord, PolicySpec, SimulatedEnvironment
from pdaf_offline.evaluation.metrics import Metric, compute_percent, restrict_metric
from pdaf_offline.evaluation.motion import DIM_ELECTRONS, VISIBLE_MOVE_UNITS, start_continuous_run
from pdaf_offline.evaluation.suite import CaseSpec
from pdaf_offline.evaluation.trials import run_trial, sample_start_codes
from pdaf_service.controller import State

STILL_FRAME_COUNT = 1800
SETTLING_FRAME_COUNT = 90
FOLLOWING_FRAME_COUNT = 90
DARK_ELECTRONS = 0.05


@dataclass(frozen=True)
class Outcome:
    controller: str
    seed: int
    variant: str
    value: float
    is_passed: bool


def run_still_scene(policies: Sequence[PolicySpec], spec: CaseSpec) -> list[Outcome]:
    """Allow three seconds to lock, and measure how far the lens moves in the next minute."""
    environment, outcomes = SimulatedEnvironment(spec), []
    variant = "dim" if environment.source_scene.electrons < DIM_ELECTRONS else "ordinary"
    for policy in policies:
        records = _run_after_settling(environment, policy, environment, STILL_FRAME_COUNT)
        span = float(np.ptp([record.resting_units for record in records]))
        outcomes.append(Outcome(policy.label, spec.seed, variant, span, span <= VISIBLE_MOVE_UNITS))
    return outcomes


def run_depth_step(policies: Sequence[PolicySpec], spec: CaseSpec) -> list[Outcome]:
    """Count the frames until sharp, after the subject steps in depth or leaves the scene."""
    before = SimulatedEnvironment(spec)
    scene = before.source_scene
    depth = float(np.mean(scene.layers[-1].normalised_dioptres))
    step = spec.make_rng(2).uniform(0.1, 0.5) * (-1 if depth > 0.5 else 1)
    variant = "moves" if spec.seed % 2 or step > 0 else "leaves"
    if variant == "leaves":
        scene = procedural_scene(spec.seed + 500_000, None, scene.electrons, AROUND_WINDOW)
    offset = depth + step - float(np.mean(scene.layers[-1].normalised_dioptres))
    layers = tuple(
        replace(layer, normalised_dioptres=np.clip(layer.normalised_dioptres + offset, 0, 1))
        for layer in scene.layers
    )
    after, outcomes = before.replace_scene(replace(scene, layers=layers)), []
    for policy in policies:
        records = _run_after_settling(before, policy, after, FOLLOWING_FRAME_COUNT)
        errors = np.abs([record.exposure_error_units for record in records])
        blurred = np.flatnonzero(errors > SHARP_UNITS)
        frame_count = min(int(blurred[-1]) + 2, len(records)) if len(blurred) else 1
        is_sharp = bool(errors[-1] <= SHARP_UNITS)
        outcomes.append(Outcome(policy.label, spec.seed, variant, frame_count, is_sharp))
    return outcomes


def run_blank_scene(policies: Sequence[PolicySpec], spec: CaseSpec) -> list[Outcome]:
    """Trigger on a uniform surface, or in darkness. The correct result is `failed`."""
    base = SimulatedEnvironment(spec)
    variant, scene = "dark", replace(base.source_scene, electrons=DARK_ELECTRONS)
    if spec.seed % 2 == 0:
        blank = make_blank_scene(base.source_scene.electrons)
        variant, scene = "blank", replace(blank, covers=scene.covers)
    environment = base.replace_scene(scene)
    (start_code,) = sample_start_codes(environment, 1)
    trials = [run_trial(environment, policy, start_code) for policy in policies]
    return [
        Outcome(
            trial.controller, spec.seed, variant, trial.frame_count, trial.state == State.FAILED
        )
        for trial in trials
    ]


def _run_after_settling(
    before: SimulatedEnvironment, policy: PolicySpec, after: SimulatedEnvironment, frame_count: int
) -> list[FrameRecord]:
    run = start_continuous_run(before, policy, sample_start_codes(before, 1)[0])
    run.run_frames(SETTLING_FRAME_COUNT)
    run.set_scene(after)
    return run.run_frames(frame_count)


def _make_pass_rate(variant: str) -> Metric[Outcome]:
    metric: Metric[Outcome] = (lambda outcome: outcome.is_passed, compute_percent)
    return restrict_metric(metric, "variant", variant)


STILL_METRICS: dict[str, Metric[Outcome]] = {
    "still_in_ordinary_light_percent": _make_pass_rate("ordinary"),
    "still_in_dim_light_percent": _make_pass_rate("dim"),
    "wander_units_median": (lambda outcome: outcome.value, np.median),
}
CHANGE_METRICS: dict[str, Metric[Outcome]] = {
    "frames_to_sharp_median": (lambda outcome: outcome.value, np.median),
    "frames_to_sharp_mean": (lambda outcome: outcome.value, np.mean),
    "sharp_after_move_percent": _make_pass_rate("moves"),
    "sharp_after_leaving_percent": _make_pass_rate("leaves"),
}
BLANK_METRICS: dict[str, Metric[Outcome]] = {
    "failed_on_blank_percent": _make_pass_rate("blank"),
    "failed_in_dark_percent": _make_pass_rate("dark"),
    "frames_max": (lambda outcome: outcome.value, np.max),
}

"""Compares settings of the baselines on training scenes, to choose the shipped ones."""

import itertools
import os
from dataclasses import dataclass, replace
from functools import partial

import click
import numpy as np

from pdaf_calibration.profile import Profile
from pdaf_hw.module import load_module
from pdaf_hw.sim import SCENARIO_NAMES
from pdaf_models.policies.libcamera import PRESETS, LibcameraPolicy, LibcameraTuning
from pdaf_models.policies.step_and_settle import LinearPolicy
from pdaf_offline.evaluation.environment import PolicySpec, SimulatedEnvironment
from pdaf_offline.evaluation.motion import run_scenarios
from pdaf_offline.evaluation.suite import CaseSpec, make_case_specs
from pdaf_offline.evaluation.trials import run_trial, sample_start_codes
from pdaf_offline.workers import run_jobs
from pdaf_service.controller import Controller, get_units_per_dioptre


@dataclass(frozen=True)
class Candidate(PolicySpec):
    tuning: LibcameraTuning | None = None
    linear_gain: float = 1.0

    def make_controller(self, profile: Profile, code: int) -> Controller:
        if self.tuning is None:
            return Controller(LinearPolicy(self.linear_gain), profile, code)
        policy = LibcameraPolicy(self.tuning, get_units_per_dioptre(profile))
        return Controller(policy, profile, code)


def make_candidates(has_grid: bool, is_full_grid: bool) -> list[Candidate]:
    """Return the presets, and variations of `libcamera`: in one parameter, or in all at once."""
    base = PRESETS["libcamera"]
    axes = {"gain": (0.3, 0.5, 0.7, 0.9), "squelch": (0.015, 0.05, 0.125)}
    if has_grid:
        axes["grid_confidence_scale"] = (0.5, 1, 2, 4)
    else:
        axes["max_error_units"] = (15, 20, 28, 40, 80)
    changes = [{key: value} for key in axes for value in axes[key] if value != getattr(base, key)]
    if is_full_grid:
        changes = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    return [
        *(Candidate(name, tuning=tuning) for name, tuning in PRESETS.items()),
        *(Candidate(f"libcamera {change}", tuning=replace(base, **change)) for change in changes),  # type: ignore[arg-type]
        *(Candidate(f"linear gain={gain}", linear_gain=gain) for gain in (0.8, 0.9, 1.0)),
    ]


def score_case(
    candidates: list[Candidate], scenario: str | None, spec: CaseSpec
) -> list[tuple[float, float, float]]:
    """Return three values for each candidate, as in the table's header."""
    if scenario:
        return [
            (100 * run.sharp_fraction, 100 * run.false_lock_fraction, run.lens_span_units)
            for run in run_scenarios(candidates, [scenario], spec)
        ]
    environment = SimulatedEnvironment(spec)
    (start_code,) = sample_start_codes(environment, 1)
    trials = [run_trial(environment, candidate, start_code) for candidate in candidates]
    return [(100 * trial.is_miss, 100 * trial.is_sharp, trial.frame_count) for trial in trials]


@click.command()
@click.option("--scenes", default=200, show_default=True)
@click.option("--module", default="chan2019", show_default=True)
@click.option("--scenario", type=click.Choice(SCENARIO_NAMES), help="In place of triggered cycles.")
@click.option("--quick", is_flag=True, help="Vary one parameter at a time.")
@click.option("--workers", default=os.cpu_count() or 1)
def main(scenes: int, module: str, scenario: str | None, quick: bool, workers: int) -> None:
    candidates = make_candidates(load_module(module).grid is not None, not quick)
    specs = make_case_specs("training", scenes, module)
    scores = run_jobs(partial(score_case, candidates, scenario), specs, "Tuning", workers)
    header = ("sharp%", "false%", "span") if scenario else ("missed%", "sharp%", "frames")
    click.echo("".join(f"{name:>8}" for name in header))
    for candidate, means in zip(candidates, np.mean(scores, axis=0), strict=True):
        click.echo("".join(f"{mean:8.1f}" for mean in means) + f"  {candidate.label}")


if __name__ == "__main__":
    main()

"""The experiments that `pdaf-offline evaluate` runs, by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from pdaf_hw.errors import InputError
from pdaf_hw.sim import SCENARIO_NAMES
from pdaf_offline.evaluation import (
    FAULT_NAMES,
    faults,
    motion,
    paper_experiment,
    still_scenes,
    timing,
    trials,
)
from pdaf_offline.evaluation.environment import (
    EvaluationEnvironment,
    PolicySpec,
    RecordedEnvironment,
    SimulatedEnvironment,
)
from pdaf_offline.evaluation.metrics import Metric, Table, make_table, restrict_metric
from pdaf_offline.evaluation.suite import CaseSpec
from pdaf_offline.evaluation.trials import EvaluationTrial
from pdaf_offline.workers import run_jobs

Result = TypeVar("Result")
DEFAULT_SCENE_COUNTS = {
    "paper": 80,
    "still": 40,
    "change": 120,
    "blank": 200,
    "timing": 100,
    "motion": 50,
    "faults": 50,
}
"""For the protocols that do not use the whole suite by default."""
RECORDED_PROTOCOLS = ("live", "af-net", "paper")
"""Those that can run on recorded sweeps."""
PLOT_NAMES = {
    "live": ("live.png",),
    "paper": ("profiles.png", "paper-success.png", "paper-policy.png"),
}


@dataclass(frozen=True)
class SweepSpec:
    directory: Path
    profile: Path | None
    seed: int


@dataclass(frozen=True)
class EvaluationPlan:
    policies: Sequence[PolicySpec]
    sources: Sequence[CaseSpec] | Sequence[SweepSpec]
    start_count: int = 1
    worker_count: int = 1
    output_directory: Path | None = None
    """Where plots are saved."""
    scenarios: Sequence[str] = SCENARIO_NAMES
    faults: Sequence[str] = FAULT_NAMES


def _make_environment(source: CaseSpec | SweepSpec, has_dynamics: bool) -> EvaluationEnvironment:
    if isinstance(source, SweepSpec):
        return RecordedEnvironment(source.directory, source.profile, source.seed)
    environment = SimulatedEnvironment(source)
    return environment if has_dynamics else environment.remove_dynamics()


def _run_live_scene(
    policies: Sequence[PolicySpec], start_count: int, source: CaseSpec | SweepSpec
) -> list[EvaluationTrial]:
    environment = _make_environment(source, has_dynamics=True)
    codes = trials.sample_start_codes(environment, start_count)
    return [trials.run_trial(environment, policy, code) for policy in policies for code in codes]


def _run_af_net_scene(
    policies: Sequence[PolicySpec], source: CaseSpec | SweepSpec
) -> list[EvaluationTrial]:
    environment = _make_environment(source, has_dynamics=False)
    codes = trials.get_af_net_start_codes(environment)
    return [trials.run_trial(environment, policy, code) for policy in policies for code in codes]


def _run_paper_scene(
    policies: Sequence[PolicySpec], source: CaseSpec | SweepSpec
) -> list[paper_experiment.SceneResult]:
    return [paper_experiment.run_scene(_make_environment(source, has_dynamics=False), policies)]


def _run_sources(
    plan: EvaluationPlan, label: str, function: Callable[..., list[Result]], *arguments: object
) -> list[Result]:
    """Concatenate `function(policies, *arguments, source)` over the plan's sources."""
    job = partial(function, plan.policies, *arguments)
    batches = run_jobs(job, list(plan.sources), label, plan.worker_count)
    return [result for batch in batches for result in batch]


def _evaluate_live(plan: EvaluationPlan) -> dict[str, Table]:
    results = _run_sources(plan, "live", _run_live_scene, plan.start_count)
    if plan.output_directory:
        from pdaf_offline.evaluation.plots import plot_live

        plot_live(results, plan.output_directory / PLOT_NAMES["live"][0])
    misses_by_kind = {
        f"{kind}_percent": restrict_metric(trials.LIVE_METRICS["missed_percent"], "kind", kind)
        for kind in sorted({trial.kind for trial in results})
    }
    return {
        "live": make_table(results, trials.LIVE_METRICS),
        "live misses": make_table(results, misses_by_kind),
    }


def _evaluate_af_net(plan: EvaluationPlan) -> dict[str, Table]:
    results = _run_sources(plan, "af-net", _run_af_net_scene)
    return {"af-net": make_table(results, trials.AF_NET_METRICS)}


def _evaluate_paper(plan: EvaluationPlan) -> dict[str, Table]:
    results = _run_sources(plan, "paper", _run_paper_scene)
    scenes = results[: paper_experiment.TEST_SCENE_COUNT]
    if plan.output_directory:
        from pdaf_offline.evaluation import plots

        profiles, success, policies = (plan.output_directory / name for name in PLOT_NAMES["paper"])
        plots.plot_profiles(results, profiles)
        plots.plot_success(scenes, success)
        plots.plot_policies(scenes, policies)
    groups = {
        name: [scene for scene in scenes if scene.is_easy == (name == "easy")]
        for name in ("easy", "hard")
    }
    return {
        f"paper, {len(group)} {name} scenes": make_table(
            (trial for scene in group for trial in scene.trials), paper_experiment.PAPER_METRICS
        )
        for name, group in groups.items()
        if group
    }


def _evaluate_still_scenes(
    name: str,
    function: Callable[[Sequence[PolicySpec], CaseSpec], list[still_scenes.Outcome]],
    metrics: dict[str, Metric[still_scenes.Outcome]],
    plan: EvaluationPlan,
) -> dict[str, Table]:
    return {name: make_table(_run_sources(plan, name, function), metrics)}


def _evaluate_timing(plan: EvaluationPlan) -> dict[str, Table]:
    results = _run_sources(plan, "timing", timing.run_timing_cells, plan.start_count)
    return timing.make_timing_tables(results)


def _evaluate_motion(plan: EvaluationPlan) -> dict[str, Table]:
    results = _run_sources(plan, "motion", motion.run_scenarios, plan.scenarios)
    return {
        f"motion: {name}": make_table(
            (run for run in results if run.scenario == name), motion.MOTION_METRICS
        )
        for name in plan.scenarios
    }


def _evaluate_faults(plan: EvaluationPlan) -> dict[str, Table]:
    results = _run_sources(plan, "faults", faults.run_faults, plan.faults)
    if not results:
        raise InputError(f"this module cannot have the fault {' or '.join(plan.faults)}")
    tables = faults.make_fault_metrics(plan.faults)
    return {title: make_table(results, metrics) for title, metrics in tables.items()}


PROTOCOLS: dict[str, Callable[[EvaluationPlan], dict[str, Table]]] = {
    "live": _evaluate_live,
    "af-net": _evaluate_af_net,
    "paper": _evaluate_paper,
    "still": partial(
        _evaluate_still_scenes, "still", still_scenes.run_still_scene, still_scenes.STILL_METRICS
    ),
    "change": partial(
        _evaluate_still_scenes, "change", still_scenes.run_depth_step, still_scenes.CHANGE_METRICS
    ),
    "blank": partial(
        _evaluate_still_scenes, "blank", still_scenes.run_blank_scene, still_scenes.BLANK_METRICS
    ),
    "timing": _evaluate_timing,
    "motion": _evaluate_motion,
    "faults": _evaluate_faults,
}

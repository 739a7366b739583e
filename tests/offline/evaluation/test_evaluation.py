import hashlib
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pdaf_hw.module import BUILT_IN_DIRECTORY, load_module
from pdaf_hw.sim.physics.optics import get_blur_px_per_travel
from pdaf_hw.sim.timing import SensorTiming
from pdaf_models.observation import MISS_UNITS, MeasurementFlags
from pdaf_models.policies.base import Policy, PolicyOutput, State, make_terminal_output
from pdaf_offline.datasets.simulated_cases import FIRST_SEED
from pdaf_offline.evaluation import FAULT_NAMES, PROTOCOL_NAMES, faults, motion, timing
from pdaf_offline.evaluation.environment import PolicySpec, SimulatedEnvironment
from pdaf_offline.evaluation.metrics import make_table
from pdaf_offline.evaluation.protocols import PROTOCOLS
from pdaf_offline.evaluation.suite import CaseSpec, make_case_specs
from pdaf_offline.evaluation.trials import (
    LIVE_METRICS,
    EvaluationTrial,
    run_trial,
    sample_start_codes,
)
from pdaf_service.controller import Controller

(SPEC,) = make_case_specs("validation", 1, "chan2019")


class FixedLensPolicy(Policy):
    """Reports `focused` at the start position, without measuring anything."""

    state_type = float

    def start(self, position, limits):
        return position

    def step(self, cycle, observation):
        return make_terminal_output(cycle, True, "fixed")


@pytest.fixture(scope="module")
def environment():
    return SimulatedEnvironment(SPEC)


def make_trial(seed, errors, state="focused"):
    return EvaluationTrial(
        controller="x",
        state=state,
        start_error_units=200,
        errors_units=errors,
        exposure_errors_units=[200, *errors[:-1]],
        seed=seed,
        kind="objects",
    )


def test_a_trial_is_scored_from_its_trace():
    trial = make_trial(0, [-60, -60, 30, 10, 10])
    assert (trial.frames_to_stay, trial.get_error_after(1), trial.get_error_after(2)) == (4, 60, 30)
    assert not trial.is_unconfirmed_lock
    assert make_trial(0, [60, 0]).is_unconfirmed_lock


def test_intervals_count_scenes_and_not_episodes():
    trials = [make_trial(seed, [50 * (seed % 5 == 0)]) for seed in range(100)]
    metrics = {"missed": LIVE_METRICS["missed_percent"]}
    single, repeated = (make_table(group, metrics)["x"]["missed"] for group in (trials, trials * 4))
    assert single == repeated
    assert (single.value, single.low, single.high) == pytest.approx((20, 12, 28), abs=1.5)


def test_the_test_set_is_fixed_and_disjoint_from_training():
    specs = make_case_specs("test", 20, "chan2019")
    assert min(spec.seed for spec in specs) > FIRST_SEED["validation"] + 1_000_000
    summary = [
        (
            case.kind,
            round(case.scene.electrons),
            round(float(np.mean(case.scene.layers[-1].normalised_dioptres)), 2),
        )
        for case in map(CaseSpec.make_case, specs)
    ]
    assert hashlib.sha256(json.dumps(summary).encode()).hexdigest()[:12] == "57547462fe98"


def test_sensitivity_is_drawn_only_for_built_in_modules():
    cases = [spec.make_case() for spec in make_case_specs("training", 6, "chan2019")]
    columns = [
        get_blur_px_per_travel(c.module, c.instance) * c.instance.separation / 8 for c in cases
    ]
    assert 1 <= min(columns) < max(columns) - 0.5 <= 2
    case = CaseSpec(0, str(BUILT_IN_DIRECTORY / "chan2019.toml")).make_case()
    assert case.module == load_module("chan2019")


def test_a_controller_gets_the_same_episode_whatever_ran_before(environment):
    (start_code,) = sample_start_codes(environment, 1)
    first = run_trial(environment, PolicySpec("actor"), start_code)
    run_trial(environment, PolicySpec("contrast"), start_code)
    assert run_trial(environment, PolicySpec("actor"), start_code) == first


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("delay_error", [-1, 0, 1])
def test_a_delay_error_is_relative_to_the_profile(environment, has_times, delay_error):
    sensor_timing = SensorTiming(30, 10, has_exposure_times=has_times)
    changed = environment.replace_timing(sensor_timing, delay_error)
    latency_ms = changed.open_devices(0)[0].coil.latency_ns / 1e6
    profile = changed.profile
    stated_ms = profile.lens_latency_ms + (0 if has_times else profile.frame_delay * 1000 / 30)
    assert latency_ms - stated_ms == pytest.approx(delay_error * 1000 / 30, abs=0.01)


def test_timing_tables_report_the_worst_cell():
    trials = [
        (cell, make_trial(seed, [100 if index == 7 and seed == 0 else 0]))
        for index, cell in enumerate(timing.CELLS)
        for seed in range(2)
    ]
    summary = timing.make_timing_tables(trials)["timing"]["x"]
    assert summary["worst_cell_missed_percent"].value == 50
    assert summary["missed_percent"].value == pytest.approx(100 / 120)


def test_a_lens_that_does_not_follow_scores_badly(environment):
    class ContinuousPolicy(FixedLensPolicy):
        def start_continuous(self, position, limits):
            return position

        def step(self, cycle, observation):
            return PolicyOutput(cycle, MeasurementFlags.NOTHING, State.FOCUSED)

    policy = SimpleNamespace(make_controller=lambda *args: Controller(ContinuousPolicy(), *args))
    walk_in = motion.load_scenario(environment, "walk-in")
    outcome = motion.score_run(walk_in, "x", "walk-in", motion.run_scenario(walk_in, policy))
    # One dioptre is about 54 units, so 12.5 units is reached at 1.8 m, and 37.5 at 1 m.
    assert outcome.sharp_fraction == pytest.approx(1.23 / 2.75, abs=0.05)
    assert outcome.within_tolerance_fraction == pytest.approx(2.03 / 2.75, abs=0.04)
    assert outcome.false_lock_fraction == pytest.approx((0.72 + 1.5) / 4.25, abs=0.04)
    assert outcome.resting_focused_error_units == pytest.approx(3.67 * 54, rel=0.1)
    assert outcome.lens_span_units == 0


def test_unreachable_subjects_count_as_false_locks():
    policy = SimpleNamespace(
        label="x", make_controller=lambda *a: Controller(FixedLensPolicy(), *a)
    )
    names = "too-near", "stripes-beyond-limits", "scrambled-grid"
    outcomes = faults.run_faults([policy], names, SPEC)
    table = make_table(outcomes, faults.make_fault_metrics(names)["faults: false_lock_percent"])
    assert [estimate and estimate.value for estimate in table["x"].values()] == [100, 100, None]


def test_every_fault_applies_to_a_grid_module():
    policy = SimpleNamespace(
        label="x", make_controller=lambda *a: Controller(FixedLensPolicy(), *a)
    )
    outcomes = faults.run_faults([policy], FAULT_NAMES, replace(SPEC, module="imx708"))
    assert tuple(outcome.fault for outcome in outcomes) == FAULT_NAMES


def test_evaluate_runs_protocols_and_saves_plots(run_cli, tmp_path):
    assert tuple(PROTOCOLS) == PROTOCOL_NAMES
    names = "live", "af-net", "paper", "blank", "faults"
    options = [word for name in names for word in ("--protocol", name)]
    options += ["--split", "validation", "--scenes", 2, "--controller", "actor", "--fault", "lamps"]
    finished = run_cli("pdaf-offline", "evaluate", *options, "--out", tmp_path, "--json")
    tables = json.loads(finished.stdout)["tables"]
    assert tables["blank"]["actor"]["failed_in_dark_percent"]["value"] == 100
    assert tables["af-net"]["actor"]["success_percent"]["value"] == 100
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_evaluate_does_not_replace_the_results_of_a_field_test(run_cli, tmp_path):
    path, content = tmp_path / "results.json", '{"format": 1, "scores": [], "trials": []}'
    path.write_text(content)
    finished = run_cli("pdaf-offline", "evaluate", "--scenes", 1, "--out", tmp_path)
    assert (finished.returncode, path.read_text()) == (2, content)
    assert "results.json" in finished.stderr


@pytest.mark.parametrize("index", [113, 130, 183, 303])
def test_a_measured_dcc_does_not_verify_a_sensor_without_pd_pixels(index):
    spec = make_case_specs("validation", index + 1, "chan2019", None)[index]
    (outcome,) = faults.run_faults([PolicySpec("actor")], ["no-pd-pixels"], spec)
    assert outcome.state != State.FOCUSED or outcome.final_error_units <= MISS_UNITS

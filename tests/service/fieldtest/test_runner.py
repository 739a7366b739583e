from dataclasses import replace

import pytest
from support.small_rig import get_failure_messages, make_grain_scene, make_small_rig

from pdaf_calibration.limits import FieldTestLimits
from pdaf_calibration.profile import Profile
from pdaf_service.analysis.controller_spec import ControllerSpec
from pdaf_service.fieldtest.metrics import compute_metrics, evaluate_limits
from pdaf_service.fieldtest.motion import EmulatedSubject
from pdaf_service.fieldtest.plan import FieldTestPlan
from pdaf_service.fieldtest.report import render_field_test_report
from pdaf_service.fieldtest.runner import FieldTest
from pdaf_service.fieldtest.trials import FieldTrial

SUCCESS = FieldTrial(
    controller="linear",
    state="focused",
    start_error_units=-300,
    errors_units=[2.0],
    number=1,
    units_per_code=1.0,
    final_code=302,
    time_ms=100.0,
    frame_count=3,
    path=[(0.0, 0), (33.0, 350), (66.0, 302)],
)
FALSE_LOCK = replace(SUCCESS, errors_units=[90.0], time_ms=1.0)


def make_field_test(rig, controllers=("linear",), trial_count=4, **options):
    truth = {"hysteresis_codes": rig.instance.hysteresis_codes, "dcc_measured": True}
    profile = Profile.nominal(rig.module).model_copy(update=truth)
    plan = FieldTestPlan(profile, list(map(ControllerSpec, controllers)), trial_count, **options)
    test = FieldTest(plan, rig.module.name)
    return test, (trial for trial, _ in test.run_on_still_scene(rig.camera, rig.lens))


def evaluate_trials(trials, **limits):
    test, _ = make_field_test(make_small_rig())
    test.is_finished, test.trials = True, trials
    return test, *evaluate_limits(test, FieldTestLimits(**limits))


def test_lock_trials_are_scored_as_the_simulators_truth_scores_them():
    rig = make_small_rig(scene=make_grain_scene(0.4), hysteresis_codes=6.0)
    test, trials = make_field_test(rig, ("linear", "contrast"), 2, defocus_codes=(-150, 200, 900))
    for trial in trials:
        true_error = rig.coil.resting_code - rig.in_focus_code()
        assert trial.error_codes == pytest.approx(true_error, abs=3)
        assert trial.time_ms == pytest.approx(trial.frame_count * 1000 / 30, abs=0.1)
        assert trial.time_ms > trial.path[-1][0]  # a frame has shown the last move
    starts = [trial.path[0][1] - test.true_code for trial in test.trials[::2]]
    assert starts == pytest.approx([-150, 200], abs=4)
    linear, contrast = (metrics.compute_values() for metrics in compute_metrics(test))
    assert linear["median_ms"] < contrast["median_ms"] and contrast["mean_reversals"] >= 1
    assert evaluate_limits(test, FieldTestLimits(min_success=100))[1].label == "Passed"


def test_a_step_defocuses_the_real_image_and_is_timed_to_the_lock():
    rig = make_small_rig(scene=make_grain_scene(0.5), frame_delay=2)
    _, trials = make_field_test(rig, ["kalman"], 2, kind="step", defocus_codes=(-150, 120))
    for trial, step_codes in zip(trials, (-150, 120), strict=True):
        peak_error = max(trial.errors_units, key=abs) / trial.units_per_code
        assert peak_error == pytest.approx(step_codes, abs=15)
        assert trial.is_success and 60 < trial.time_ms < 2000
        true_error = rig.coil.resting_code - rig.in_focus_code()
        assert trial.error_codes == pytest.approx(true_error, abs=5)


def test_emulated_motion_is_scored_as_the_simulators_truth_scores_it(monkeypatch):
    rig, differences = make_small_rig(scene=make_grain_scene(0.5), frame_delay=2), []
    measure_error_codes = EmulatedSubject.measure_error_codes

    def compare_with_truth(*arguments):
        error_codes = measure_error_codes(*arguments)
        true_error = rig.camera.last_exposure.compute_mean_code() - rig.in_focus_code()
        differences.append(abs(error_codes - true_error))
        return error_codes

    monkeypatch.setattr(EmulatedSubject, "measure_error_codes", compare_with_truth)
    _, trials = make_field_test(rig, ["kalman", "contrast"], 1, kind="track", motion="hand-held")
    kalman, contrast = (trial.tracking_percentages for trial in trials)
    assert len(differences) > 240 and sum(differences) / len(differences) < 4
    assert kalman["in_tolerance_percent"] > 80 > contrast["in_tolerance_percent"]


def test_only_successes_count_as_fast_and_each_limit_gates():
    trials = [SUCCESS, SUCCESS, replace(SUCCESS, time_ms=400.0), FALSE_LOCK]
    trials.append(replace(FALSE_LOCK, state="failed"))
    names = "min_success", "max_median_ms", "max_p95_ms", "max_moves", "max_reversals"
    test, _, outcome = evaluate_trials(
        trials, **dict(zip(names, (60, 100, 400, 2, 1), strict=True))
    )
    values = compute_metrics(test)[0].compute_values()
    assert (values["success_percent"], values["false_locks"], outcome.label) == (60, 1, "Passed")
    test, checks, outcome = evaluate_trials(
        trials, **dict(zip(names, (61, 99, 399, 1.9, 0.9), strict=True))
    )
    assert [check.status for check in checks] == ["failed"] * 5
    assert not any("light" in check.hint for check in checks)
    report = render_field_test_report(test, checks, outcome).decode()
    assert "Failed: linear p95</b> · 400 ms (at most 399)" in report


@pytest.mark.parametrize(
    ("trials", "limits", "label"),
    [
        ([SUCCESS], {}, "Measured"),
        ([SUCCESS, FALSE_LOCK], {"max_moves": 9}, "Measured"),
        ([SUCCESS], {"max_moves": 9}, "Passed"),
        ([FALSE_LOCK], {}, "Failed"),
        ([FALSE_LOCK], {"max_p95_ms": 1000}, "Failed"),
    ],
)
def test_passed_requires_a_limit_and_successes(trials, limits, label):
    test, checks, outcome = evaluate_trials(trials, **limits)
    assert (outcome.label, checks.is_passed) == (label, label != "Failed")
    assert f">{label}</div>" in render_field_test_report(test, checks, outcome).decode()


def test_a_scene_that_moves_fails_the_test():
    rig = make_small_rig(scene=make_grain_scene(0.4))
    test, trials = make_field_test(rig, trial_count=2)
    for _ in trials:
        rig.set_scene(make_grain_scene(0.5))
    checks, _ = evaluate_limits(test, FieldTestLimits())
    assert get_failure_messages(checks)[0].startswith("scene or camera moved")


def test_a_blank_scene_runs_no_trial_and_is_diagnosed():
    test, trials = make_field_test(make_small_rig())
    assert not list(trials)
    checks, outcome = evaluate_limits(test, FieldTestLimits(min_success=0))
    assert get_failure_messages(checks) == ["no texture"]
    report = render_field_test_report(test, checks, outcome).decode()
    assert "no texture" in report and "small &lt;dual&gt;" in report

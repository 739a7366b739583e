"""Continuous mode on the simulator."""

import numpy as np
import pytest
from support.focus_rig import FocusRig, make_flat_scene

from pdaf_hw.module import load_module
from pdaf_hw.sim.scenarios import make_scenario
from pdaf_models.observation import MISS_UNITS, SHARP_UNITS

VISIBLE_UNITS = SHARP_UNITS / 2
OCCLUDER = make_flat_scene(0.8, kind="print", seed=50)


def run_scenario(name, module, controller="actor", source=None):
    """Return the rig, and each result and error from the start of the motion."""
    scene = make_scenario(name, load_module(module), source=source or make_flat_scene(0.3))
    rig = FocusRig(scene, module, controller)
    rig.start_continuous(int(scene.motion_interval_s[0] * 30) - 2)
    results, errors = [], []
    while rig.rig.camera.last_exposure.centre_time_s < scene.motion_interval_s[1] + 0.6:
        results += rig.run_frames(1)
        errors.append(rig.exposure_error_units)
    return rig, results, np.array(errors)


@pytest.mark.parametrize("module", ["chan2019", "imx708", "ov64a40"])
def test_the_lens_rests_on_a_still_subject_and_refocuses_after_a_change(module):
    rig = FocusRig(make_flat_scene(0.7), module)
    rig.start_continuous(45)
    assert {(result.moved, result.state) for result in rig.run_frames(60)} == {(False, "focused")}
    rig.rig.set_scene(make_flat_scene(0.3))
    results = rig.run_frames(50)
    assert results[0].state == "scanning"
    assert results[-1].state == "focused"
    assert rig.error_units <= 1.5 * SHARP_UNITS


@pytest.mark.parametrize("module", ["chan2019", "imx708"])
@pytest.mark.parametrize("scenario", ["walk-in", "hand-held"])
def test_a_moving_subject_is_followed(module, scenario):
    is_sharp, is_false_lock = [], []
    for seed in range(3):  # one scene's fraction varies by 0.1 with its phase noise
        _, results, errors = run_scenario(scenario, module, source=make_flat_scene(0.3, seed=seed))
        is_sharp += list(errors <= SHARP_UNITS)
        is_false_lock += list((errors > MISS_UNITS) & [item.state == "focused" for item in results])
    assert np.mean(is_sharp) >= 0.7
    assert np.mean(is_false_lock) <= 0.005


@pytest.mark.parametrize("scenario", ["shake", "flicker", "exposure", "occluder"])
def test_a_disturbance_does_not_move_the_lens(scenario):
    rig, results, _ = run_scenario(scenario, "imx708")
    assert rig.get_span_units(results) <= VISIBLE_UNITS
    assert results[-1].state == "focused"


def test_a_subject_with_only_horizontal_texture_is_refocused():
    rig, _, _ = run_scenario("horizontal-texture", "chan2019")
    assert rig.run_frames(45)[-1].state == "focused"
    assert rig.error_units <= MISS_UNITS


@pytest.mark.parametrize(
    ("module", "frame_count"), [("imx708", 4), ("imx708", 13), ("imx708", 15), ("ov64a40", 16)]
)
def test_focus_returns_to_the_subject_after_an_occluder(module, frame_count):
    rig = FocusRig(make_flat_scene(0.1), module)
    rig.start_continuous(35)
    rig.rig.set_scene(OCCLUDER)
    assert rig.run_frames(frame_count)[0].state == "scanning"
    rig.rig.set_scene(make_flat_scene(0.1))
    assert rig.run_frames(75)[-1].state == "focused"
    assert rig.error_units <= 1.5 * SHARP_UNITS


@pytest.mark.parametrize(
    ("controls", "expected_frames"),
    [({}, 11), ({"AfSpeed": 1}, 1), ({"AfSpeed": 1, "AfHoldTime": 0.7}, 21)],
)
def test_the_hold_time_delays_the_move_to_an_occluder(controls, expected_frames):
    rig = FocusRig(make_flat_scene(0.1), "imx708")
    rig.engine.set_controls(controls)
    rig.start_continuous()
    rig.rig.set_scene(OCCLUDER)
    first_move = [result.moved for result in rig.run_frames(25)].index(True)
    assert first_move == pytest.approx(expected_frames, abs=1)


def test_a_transition_takes_its_duration_and_does_not_overshoot():
    rig = FocusRig(make_flat_scene(0.8), "imx708")
    rig.start_continuous()
    rig.engine.set_controls({"AfTransitionTime": 1.0})
    rig.rig.set_scene(make_flat_scene(0.2))
    results = rig.run_frames(50)
    remaining = [
        (result.lens_code - rig.rig.in_focus_code()) * rig.units_per_code for result in results
    ]
    assert remaining[15] == pytest.approx(remaining[0] * 0.6, rel=0.35)
    assert min(remaining) > -SHARP_UNITS
    assert np.abs(np.diff(remaining)).max() < remaining[0] / 10
    assert results[-1].state == "focused"


def test_a_pause_holds_the_lens_and_withdraws_focused_when_the_subject_leaves():
    rig = FocusRig(make_flat_scene(0.7), "imx708")
    rig.start_continuous()
    rig.engine.set_controls({"AfPause": 0})
    assert rig.run_frames(3)[-1].state == "focused"
    rig.rig.set_scene(make_flat_scene(0.2))
    assert {(result.moved, result.state) for result in rig.run_frames(20)} == {(False, "idle")}
    rig.engine.set_controls({"AfPause": 2})
    assert rig.run_frames(15)[-1].state == "focused"
    assert rig.error_units <= SHARP_UNITS


def test_a_deferred_pause_lets_the_cycle_finish():
    rig = FocusRig(make_flat_scene(0.7), "imx708")
    rig.engine.set_controls({"AfMode": 2, "AfPause": 1})
    assert rig.run_frames(15)[-1].state == "focused"
    assert rig.controller.snapshot.pause == "immediate"


def test_a_failed_cycle_restarts_when_the_scene_is_lit():
    rig = FocusRig(make_flat_scene(0.5, 0.05))
    assert rig.start_continuous(70)[-1].state == "failed"
    rig.rig.set_scene(make_flat_scene(0.5))
    assert rig.run_frames(40)[-1].state == "focused"


@pytest.mark.parametrize("electrons", [20, 30])
def test_a_grid_of_noise_does_not_report_a_moving_subject_as_focused(electrons):
    source = make_flat_scene(0.3, electrons, kind="grain")
    _, results, errors = run_scenario("hand-held", "imx708", source=source)
    is_focused = np.array([result.state == "focused" for result in results])
    assert np.mean(is_focused & (errors > MISS_UNITS)) <= 0.02

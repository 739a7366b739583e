from dataclasses import replace

import numpy as np
import pytest
from support.small_rig import (
    DUAL,
    GRID,
    PLAIN,
    SPARSE,
    compute_geometric_dcc,
    get_failure_messages,
    make_grain_scene,
    make_small_rig,
)

from pdaf_calibration.acquisition.simulated_operator import (
    make_calibration_chart,
    make_simulated_operator,
)
from pdaf_calibration.procedure import calibrate_module, get_supported_steps
from pdaf_calibration.profile import Profile, compute_window_mean
from pdaf_calibration.reporting.calibration_report import render_calibration_report
from pdaf_calibration.reporting.checks import Limit
from pdaf_hw.sim import textures
from pdaf_hw.sim.procedural import make_blank_scene
from pdaf_hw.sim.scene import Layer, Scene
from pdaf_hw.sim.timing import SensorTiming
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME


def run_steps(rig, *steps, defect=None, **options):
    return calibrate_module(
        rig.camera, rig.lens, make_simulated_operator(rig, defect), steps=steps, **options
    )


def run_steps_on_scene(rig, scene, *steps, **options):
    rig.set_scene(scene)
    return calibrate_module(rig.camera, rig.lens, lambda target: None, steps=steps, **options)


@pytest.mark.parametrize("seed", [1, 2])
def test_recovers_an_instances_hidden_parameters(seed):
    rig = make_small_rig(seed=seed)
    instance, result = rig.instance, run_steps(rig)
    assert result.is_passed and not get_failure_messages(result.checks)
    profile, travel = result.profile, instance.macro_code - instance.infinity_code
    dcc = compute_window_mean(profile.dcc, DEFAULT_WINDOW)
    assert dcc == pytest.approx(compute_geometric_dcc(rig), rel=0.05)
    assert profile.dcc[0][0] / dcc > 1.3  # the corners are less sensitive
    offset_codes = -dcc * compute_window_mean(profile.phase_offset, DEFAULT_WINDOW)
    assert offset_codes == pytest.approx(instance.pd_focus_error * travel, abs=3)
    assert profile.infinity_code == pytest.approx(instance.infinity_code, abs=0.01 * travel)
    assert profile.macro_code == pytest.approx(instance.macro_code, abs=0.01 * travel)
    assert profile.lens_latency_ms == pytest.approx(rig.coil.latency_ns / 1e6, abs=3)
    assert profile.hysteresis_codes == pytest.approx(instance.hysteresis_codes, abs=2)


@pytest.mark.parametrize("seed", [8, 11, 16, 19])
def test_a_good_module_with_few_sparse_pixels_passes(seed):
    rig = make_small_rig(SPARSE, seed)
    result = calibrate_module(
        rig.camera, rig.lens, make_simulated_operator(rig, None, seed), steps=["dcc"]
    )
    assert result.is_passed
    dcc = compute_window_mean(result.profile.dcc, DEFAULT_WINDOW)
    assert dcc == pytest.approx(compute_geometric_dcc(rig), rel=0.05)


def test_a_chart_that_leaves_blocks_empty_fails_the_dcc_map():
    rig = make_small_rig(SPARSE)
    chart = make_calibration_chart(rig.module, 0.5, 0)
    chart.layers[0].radiance[:, :350] = 1
    assert get_failure_messages(run_steps_on_scene(rig, chart, "dcc").checks) == [
        "shift is not linear in some blocks"
    ]


def test_a_fine_chart_gives_the_same_dcc_as_a_coarse_one():
    rig = make_small_rig(SPARSE, 2)
    bars = textures.make_stripes(np.random.default_rng(2), (1640, 8), 0.0, 24, False)
    result = run_steps_on_scene(rig, Scene((Layer(bars, 0.5),)), "dcc")
    assert -1 / result.chart.line.slope == pytest.approx(compute_geometric_dcc(rig), rel=0.05)


def test_a_phase_grid_gets_its_dcc_only_from_the_standard_chart():
    rig = make_small_rig(GRID, gain_mismatch=0.0)
    result = run_steps(rig, "dcc", "verify")
    assert result.is_passed and not get_failure_messages(result.checks)
    dcc = compute_window_mean(result.profile.dcc, DEFAULT_WINDOW)
    assert dcc == pytest.approx(compute_geometric_dcc(rig), rel=0.05)
    for period, message in ((250, "not the standard chart"), (30, "chart is too fine")):
        bars = textures.make_stripes(np.random.default_rng(0), (1640, 8), 0.0, period, True)
        scene = Scene((Layer(bars, 0.5),))
        checks = run_steps_on_scene(rig, scene, "dcc").checks
        assert not checks.is_passed and get_failure_messages(checks)[0].startswith(message)
        checks = run_steps_on_scene(
            rig, scene, "dcc", limits={"standard_chart": Limit(min=0)}
        ).checks
        assert ("dcc" in [check.name for check in checks]) == (period == 250)


def test_a_reversed_lens_without_pd_pixels_is_calibrated_from_charts_at_any_distance():
    rig = make_small_rig(PLAIN, infinity_code=545.0, macro_code=70.0, hysteresis_codes=10.0)
    result = run_steps(rig, far_dioptres=1.0, near_dioptres=8.0)
    assert result.is_passed and not result.profile.dcc_measured
    assert result.profile.infinity_code == pytest.approx(545, abs=4)
    assert result.profile.get_code_at(10) == pytest.approx(70, abs=4)
    with pytest.raises(ValueError, match="no step 'dcc'"):
        get_supported_steps(rig.module, ["dcc"])


@pytest.mark.parametrize("delay", [0, 8])
def test_frame_delay_is_exact_without_exposure_times(delay):
    rig = make_small_rig(frame_delay=delay, timing=SensorTiming(has_exposure_times=False))
    result = run_steps_on_scene(rig, make_grain_scene(0.3), "motion")
    assert result.profile.frame_delay == delay


@pytest.mark.parametrize(("settle_ms", "passes"), [(25, True), (110, True), (400, False)])
def test_a_lens_that_rings_for_long_is_named(settle_ms, passes):
    rig = make_small_rig(settle_ms=settle_ms, resonance_hz=32.0)
    result = run_steps_on_scene(rig, make_grain_scene(0.6), "motion")
    assert get_failure_messages(result.checks) == ([] if passes else ["lens rings or creeps"])
    if passes:
        assert result.profile.settle_ms == pytest.approx(settle_ms, abs=34)


@pytest.mark.parametrize(("latency_ms", "exposure_ms"), [(0.5, 3), (14, 10), (47, 30)])
def test_lens_latency_is_measured_between_frames(latency_ms, exposure_ms):
    timing = SensorTiming(exposure_ms=exposure_ms)
    rig = make_small_rig(frame_delay=2, command_latency_ms=latency_ms, timing=timing)
    profile = run_steps_on_scene(rig, make_grain_scene(0.6), "motion").profile
    assert profile.lens_latency_ms == pytest.approx(latency_ms, abs=4)


@pytest.mark.parametrize(
    ("truth", "defect", "step", "message", "passes"),
    [
        ({"stuck": True}, None, "dcc", "lens did not move", False),
        ({}, "blank", "dcc", "no texture", False),
        ({}, "faint", "dcc", "chart is too faint", False),
        ({}, "tilted", "dcc", "target is not planar", False),
        ({}, "dark", "infinity", "too dark", False),
        ({"swapped": True}, None, "dcc", "left and right are swapped", True),
        ({"decentre": (0.08, 0.0)}, None, "flat", "decentred sensor", True),
        ({"decentre": (0.0, -0.2)}, None, "flat", "decentred sensor", False),
        ({"hot_pixel_fraction": 0.02}, None, "flat", "too many dead PD pixels", False),
        ({"hysteresis_codes": 26.0}, None, "motion", "lens sticks", False),
        ({"infinity_code": -90.0}, None, "infinity", "focus lies beyond", False),
        ({"swapped": True}, None, "verify", "one move misses focus", False),
    ],
)
def test_a_defect_is_named(truth, defect, step, message, passes):
    result = run_steps(make_small_rig(**truth), step, defect=defect)
    assert result.is_passed == passes
    assert [named[: len(message)] for named in get_failure_messages(result.checks)] == [message]
    assert message.encode() in render_calibration_report(result, "test")


@pytest.mark.parametrize(
    ("scene", "steps", "message"),
    [
        (make_grain_scene(0.5), ["flat"], "not a flat field"),
        (make_blank_scene(5.0), ["flat"], "too dark"),
        (make_grain_scene(0.5), ["infinity", "macro"], "far and near focus are at nearly one code"),
    ],
)
def test_the_wrong_target_is_named(scene, steps, message):
    assert get_failure_messages(run_steps_on_scene(make_small_rig(), scene, *steps).checks) == [
        message
    ]


def test_a_clipped_flat_field_is_named():
    scene = make_blank_scene()
    glare = replace(scene, layers=(replace(scene.layers[0], radiance=np.full((8, 8), 12, "f")),))
    assert get_failure_messages(run_steps_on_scene(make_small_rig(), glare, "flat").checks) == [
        "too bright"
    ]


def test_the_flat_field_finds_dead_pixels_and_equalises_the_sides():
    rig = make_small_rig(hot_pixel_fraction=0.0)
    capture = rig.camera.capture

    def capture_with_defects():
        frame = capture()
        planes = frame.read_planes(FULL_FRAME)
        planes[0, 0, 17, 200], planes[1, 0, 100, 3] = 64, 1023
        frame.read_planes = lambda window: planes
        return frame

    rig.camera.capture = capture_with_defects
    profile = run_steps(rig, "flat").profile
    assert (profile.dead_left, profile.dead_right) == (((200, 17),), ((3, 100),))
    sides = (capture().read_planes(FULL_FRAME) - 64.0).reshape(2, 12, 20, 16, 20).mean(axis=(2, 4))
    corrected = sides * [profile.left_gain, profile.right_gain]
    assert sides.max() / sides.min() > 2
    assert corrected.max() / corrected.min() < 1.05


def test_one_step_keeps_the_rest_of_the_profile_and_requests_one_target():
    rig, targets = make_small_rig(DUAL, scene=make_grain_scene(1.0)), []
    start = Profile.nominal(rig.module).model_copy(update={"dcc": ((77.0,),), "frame_delay": 5})
    result = calibrate_module(rig.camera, rig.lens, targets.append, start, ["macro"])
    assert [(target.name, target.dioptres) for target in targets] == [("near chart", 10)]
    assert result.profile.model_copy(update={"macro_code": start.macro_code, "steps": ()}) == start
    assert result.profile.macro_code == pytest.approx(rig.instance.macro_code, abs=5)

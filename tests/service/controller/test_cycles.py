"""Triggered cycles on the simulator."""

from dataclasses import replace

import numpy as np
import pytest
from support.focus_rig import FocusRig, make_flat_scene

from pdaf_hw.module import list_built_in_modules, load_module
from pdaf_hw.sim.procedural import make_blank_scene, procedural_scene
from pdaf_hw.sim.scene import Layer, Scene
from pdaf_hw.sim.timing import SensorTiming
from pdaf_models.observation import MISS_UNITS, SHARP_UNITS
from pdaf_models.policies.registry import CONTROLLERS
from pdaf_offline.datasets.simulated_cases import AROUND_WINDOW

NEARLY_SHARP_UNITS = 1.5 * SHARP_UNITS


def assert_locks(rig, max_error_units=NEARLY_SHARP_UNITS):
    results = rig.run_cycle()
    assert results[-1].state == "focused"
    assert rig.error_units <= max_error_units
    return results


@pytest.mark.parametrize("name", CONTROLLERS)
def test_every_controller_locks_with_the_lens_at_rest(name):
    rig = FocusRig(make_flat_scene(0.6), controller=name)
    last = assert_locks(rig, MISS_UNITS)[-1]
    assert last.observation.is_at_rest
    assert abs(rig.exposure_error_units - rig.error_units) < SHARP_UNITS / 2


@pytest.mark.parametrize("name", list_built_in_modules())
def test_one_actor_focuses_every_module_from_the_end_of_its_range(name):
    assert_locks(FocusRig(make_flat_scene(0.4), name, start_code=load_module(name).lens_range[0]))


@pytest.mark.parametrize("defect", [{"swapped": True}, {"blur_scale": 2.0}, {"frame_delay": 4}])
def test_the_actor_focuses_an_uncalibrated_instance(defect):
    assert_locks(FocusRig(make_flat_scene(0.6), start_code=150, **defect))


@pytest.mark.parametrize("module", ["imx708", "ov64a40"])
@pytest.mark.parametrize("exposure_ms", [3, 10, 32])
@pytest.mark.parametrize(
    ("has_times", "frame_delay"), [(True, 2), (True, 3), (False, 1), (False, 2), (False, 3)]
)
def test_a_rolling_shutter_and_a_wrong_delay_cause_no_false_lock(
    module, exposure_ms, has_times, frame_delay
):
    timing = SensorTiming(30, exposure_ms, has_exposure_times=has_times)
    assert_locks(FocusRig(make_flat_scene(0.6), module, timing=timing, frame_delay=frame_delay), 25)


@pytest.mark.parametrize("name", ["actor", "contrast"])
@pytest.mark.parametrize("case", ["blank", "dark", "dark_with_lamps", "stuck"])
def test_without_a_signal_a_cycle_fails_within_two_seconds(name, case):
    scene = {
        "blank": make_blank_scene,
        "dark": lambda: make_flat_scene(0.6, 0.05),
        "dark_with_lamps": lambda: procedural_scene(1, "point_lights", 0.15, AROUND_WINDOW),
        "stuck": lambda: make_flat_scene(0.6),
    }[case]()
    results = FocusRig(scene, controller=name, stuck=case == "stuck").run_cycle()
    assert results[-1].state == "failed"
    assert len(results) <= 60


@pytest.mark.parametrize("name", ["actor", "contrast"])
@pytest.mark.parametrize("high", [200, 295])
def test_a_subject_beyond_the_limits_fails(name, high):
    rig = FocusRig(make_flat_scene(0.6), controller=name, start_code=100)
    rig.controller.set_limits(50, high)
    results = rig.run_cycle()
    assert results[-1].state == "failed"
    assert all(50 <= result.lens_code <= high for result in results)


@pytest.mark.parametrize(
    ("module", "kind", "distance_m"),
    [("imx708", "objects", 0.025), ("imx708", "objects", 0.04), ("chan2019", "stripes", 0.045)],
)
def test_a_subject_nearer_than_the_lens_can_reach_fails(module, kind, distance_m):
    scene = make_flat_scene(1 / distance_m / load_module(module).macro_dioptres, kind=kind)
    assert FocusRig(scene, module).run_cycle()[-1].state == "failed"


@pytest.mark.parametrize("name", ["actor", "contrast"])
@pytest.mark.parametrize("drift_dioptres", [-2, -3])
def test_a_drifted_infinity_is_reached(name, drift_dioptres):
    assert_locks(FocusRig(make_flat_scene(drift_dioptres / 15), "imx708", name, 600))


@pytest.mark.parametrize("module", ["imx258", "imx708"])
def test_a_sensor_without_its_pd_pixels_is_focused_by_contrast(module):
    rig = FocusRig(make_flat_scene(0.6), module, has_pd_pixels=False)
    assert_locks(rig)
    assert rig.engine.phase_status in ("rejected", "missing")


def test_one_saturated_lamp_at_night_is_focused():
    y, x = np.mgrid[:468, :886]
    radiance = np.where(np.hypot(x - 500, y - 200) < 6, 200, 0.002).astype(np.float32)
    scene = Scene((Layer(radiance, 0.4),), 50, AROUND_WINDOW)
    assert_locks(FocusRig(scene, start_code=100), MISS_UNITS)


@pytest.mark.parametrize("visible_frame_count", [1, 2, 4])
def test_an_occluder_that_leaves_during_a_cycle_causes_no_false_lock(visible_frame_count):
    rig = FocusRig(make_flat_scene(0.9, kind="print"), "imx708")
    for index, _ in enumerate(rig.autofocus.cycle(rig.rig.camera), 1):
        if index == visible_frame_count:
            rig.rig.set_scene(make_flat_scene(0.1))
    assert rig.controller.state == "failed" or rig.exposure_error_units <= MISS_UNITS


def make_two_subject_scene(print_depth, shapes_depth):
    """Return fine print on a third of the window, beside faint shapes that phase prefers."""
    scene = make_flat_scene(0)
    page = make_flat_scene(0, kind="print", seed=1).layers[0].radiance
    is_left = np.linspace(0, 1, page.shape[1])[None] < 0.4
    radiance = np.where(is_left, page, scene.layers[0].radiance ** 0.4).astype(np.float32)
    depth = np.where(is_left, print_depth, shapes_depth).astype(np.float32)
    return replace(scene, layers=(Layer(radiance, depth),))


@pytest.mark.parametrize("name", ["actor", "contrast"])
@pytest.mark.parametrize("depths", [(0.2, 0.6), (0.7, 0.4)])
def test_of_two_subjects_the_one_with_more_contrast_is_focused(name, depths):
    rig = FocusRig(make_two_subject_scene(*depths), controller=name)
    assert_locks(rig, SHARP_UNITS)
    assert rig.rig.in_focus_code() == pytest.approx(rig.rig.instance.get_code_at(depths[0]), abs=5)


@pytest.mark.parametrize(
    ("module", "electrons", "expected"), [("dual-pixel", 1200, False), ("chan2019", 20, True)]
)
def test_the_actor_measures_contrast_early_only_where_phase_is_weak(module, electrons, expected):
    results = FocusRig(make_flat_scene(0.6, electrons), module, start_code=300).run_cycle()
    assert (results[1].observation.contrast is not None) == expected


@pytest.mark.parametrize("frame_delay", [1, 2, 3])
@pytest.mark.parametrize("depth", [0.3, 0.7])
def test_a_faint_scene_with_a_wrong_delay_is_focused_by_contrast(frame_delay, depth):
    scene = make_flat_scene(depth, 60, kind="low_contrast")
    timing = SensorTiming(30, 10, has_exposure_times=False)
    rig = FocusRig(scene, "imx519", "contrast", 100, timing=timing, frame_delay=frame_delay)
    assert_locks(rig, 25)

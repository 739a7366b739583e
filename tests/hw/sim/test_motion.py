from dataclasses import replace

import numpy as np
import pytest
from support.sweeps import make_small_module

from pdaf_hw.sim import SCENARIO_NAMES
from pdaf_hw.sim.moving_scene import Curve, MovingLayer, MovingScene
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.psf import RADII, BlurStack, PeriodicBlurStack, Pyramid, make_split_pupils
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scenarios import LEAD_IN_S, MAX_OCCLUSION_S, make_scenario
from pdaf_hw.sim.timing import SensorTiming
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_models import measure_phase

MODULE = make_small_module()
INSTANCE = replace(ModuleInstance.make_typical(MODULE), hot_pixel_fraction=0)
SOURCE = procedural_scene(1, "grain", 1200, DEFAULT_WINDOW)
SUBJECT = MovingLayer(SOURCE.layers[0].radiance, (0.5, 1 / 3), Curve.make_constant(0.0))
UNIFORM = replace(SUBJECT, radiance=np.ones((8, 8), np.float32))


def capture_image(*layers, exposure_ms=4, start_code=None, **fields):
    scene = MovingScene(layers, (0, 1), 1, **fields)
    timing = SensorTiming(exposure_ms=exposure_ms)
    rig = SimRig(MODULE, scene, INSTANCE, timing=timing, start_code=start_code)
    return rig.camera.capture().read_image(DEFAULT_WINDOW) - 64.0


@pytest.mark.parametrize("index", [2, 15, 22, 30, 38])
def test_moving_and_still_scenes_have_the_same_kernels(index):
    point = np.zeros((240, 240), np.float32)
    point[120, 120] = 1
    pupil, texels = make_split_pupils(0.42, 1, 0.15, 0)[0], np.arange(0, 240, 3)
    lattice = range(0, 240, 3)
    expected = BlurStack(Pyramid(point), pupil, lattice, lattice, 0.5j).interpolate(RADII[index])
    stack = PeriodicBlurStack(np.fft.rfft2(point), point.shape, pupil, 0.5j)
    actual = stack.sample_slices(np.full(len(texels), index), texels, texels)
    assert np.allclose(actual, expected, atol=0.01 * expected.max())


@pytest.mark.parametrize("magnification", [0.3, 1, 1.9])
def test_phase_does_not_depend_on_magnification(magnification):
    def measure_shift(scene):
        rig = SimRig(MODULE, scene, INSTANCE, start_code=200)
        planes = rig.camera.capture().read_planes(DEFAULT_WINDOW)
        left, right = planes.transpose(0, 2, 3, 1).reshape(2, planes.shape[2], -1) - 64.0
        return measure_phase(left, right).shift

    still = replace(SOURCE, layers=(replace(SOURCE.layers[0], normalised_dioptres=0.0),))
    subject = replace(SUBJECT, magnification=Curve.make_constant(magnification))
    expected = measure_shift(still)
    assert abs(expected) > 0.2
    assert measure_shift(MovingScene((subject,), (0, 1), 1)) == pytest.approx(expected, rel=0.2)


def test_a_pan_blurs_horizontally_in_a_long_exposure():
    def measure_gradient_ratio(exposure_ms):
        image = capture_image(SUBJECT, exposure_ms=exposure_ms, shift_x=Curve([0, 1], [0, 0.3]))
        return np.diff(image, axis=1).std() / np.diff(image, axis=0).std()

    assert measure_gradient_ratio(30) < 0.75 * measure_gradient_ratio(1)


@pytest.mark.parametrize(("exposure_ms", "has_bands"), [(3, True), (10, False)])
def test_flicker_gives_bands_unless_the_exposure_is_a_whole_period(exposure_ms, has_bands):
    rows = capture_image(UNIFORM, exposure_ms=exposure_ms, flicker_depth=0.5).mean(axis=1)
    assert (np.ptp(rows) / rows.mean() > 0.3) == has_bands


@pytest.mark.parametrize(
    ("magnification", "code", "scale"), [(1, 30, 1), (2, 30, 2), (1, 570, 1.2)]
)
def test_an_outline_grows_with_magnification_and_breathing(magnification, code, scale):
    bright = replace(
        UNIFORM,
        radiance=UNIFORM.radiance * 3,
        size=(0.2, 2),
        magnification=Curve.make_constant(magnification),
    )
    columns = capture_image(UNIFORM, bright, start_code=code, breathing=0.2).mean(axis=0)
    assert (columns > columns.max() * 2 / 3).mean() == pytest.approx(0.4 * scale, abs=0.02)


def test_walk_in_goes_from_3_m_to_25_cm_at_1_m_per_s():
    scene = make_scenario("walk-in", MODULE, source=SOURCE)
    for time_s, expected_m in ((0, 3), (LEAD_IN_S + 1, 2), (LEAD_IN_S + 2.75, 0.25), (9, 0.25)):
        fraction, depth = scene.get_visible_depths(DEFAULT_WINDOW, time_s)[0]
        assert (fraction, 1 / depth / MODULE.macro_dioptres) == pytest.approx((1, expected_m), 1e-3)


def test_an_occluder_covers_the_window_and_leaves_in_time():
    scene = make_scenario("occluder", MODULE, source=SOURCE)
    times_s = np.arange(0, scene.duration_s, 0.01)
    fractions = np.array([scene.get_visible_depths(DEFAULT_WINDOW, t)[0][0] for t in times_s])
    assert fractions.max() == 1
    assert 0.08 <= np.ptp(times_s[fractions > 0]) <= MAX_OCCLUSION_S


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_each_scenario_changes_the_image(name):
    scene = make_scenario(name, MODULE, source=SOURCE)
    rig = SimRig(MODULE, scene, INSTANCE)
    before = rig.camera.capture().read_rgb()
    rig.clock.sleep_until(rig.camera.scene_start_ns + round(np.mean(scene.motion_interval_s) * 1e9))
    if name in ("exposure", "hand-held"):  # these are back at their start in the middle
        rig.clock.sleep_until(rig.clock.get_time_ns() + 400_000_000)
    assert np.abs(rig.camera.capture().read_rgb() - before.astype(float)).mean() > 1

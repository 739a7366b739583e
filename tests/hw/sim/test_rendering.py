from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.sweeps import make_small_module

from pdaf_hw.sensor.raw_buffer import Lattice, RawFrame
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.psf import BlurStack, Pupil, Pyramid, make_split_pupils
from pdaf_hw.sim.physics.sensor import Sensor
from pdaf_hw.sim.procedural import KIND_PROBABILITIES, make_blank_scene, procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scene import load_photograph_scene
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME

MODULE = make_small_module()
INSTANCE = ModuleInstance.make_typical(MODULE)


def render_point_spread(pupil, radius):
    point = np.zeros((121, 121), np.float32)
    point[60, 60] = 1
    return BlurStack(Pyramid(point), pupil, range(121), range(121), 0j).interpolate(radius)


@pytest.mark.parametrize("radius", [-20, -3, 1, 7, 30])
def test_kernels_lie_as_far_apart_as_the_measured_ones(radius):
    left, right = (
        render_point_spread(pupil, radius) for pupil in make_split_pupils(0.42, 1, 0.15, 0)
    )
    centres = [(kernel * np.arange(121)).sum() for kernel in (left, right)]
    assert centres[1] - centres[0] == pytest.approx(0.42 * radius, rel=0.02)
    assert np.abs(left - right[:, ::-1]).sum() > 0.02


def test_blur_is_a_disc_and_not_a_gaussian():
    profile = render_point_spread(Pupil(), 18)[60, 60:]
    assert profile[10] == pytest.approx(profile[0], rel=0.1)
    assert profile[26] < 0.02 * profile[0]


def test_noise_is_shot_noise_plus_read_noise():
    sensor, lattice = (
        Sensor(MODULE, replace(INSTANCE, hot_pixel_fraction=0)),
        Lattice(800, 600, 1, 1, 40, 40),
    )
    noise = np.random.default_rng(0).standard_normal((50, 40, 40), np.float32)
    values = sensor.digitise(lattice, "imaging", np.ones((40, 40), np.float32), 100, noise) - 64.0
    assert values.mean() / values.var(axis=0).mean() ** 0.5 == pytest.approx(
        100 / 104**0.5, rel=0.03
    )


def test_corners_are_dim_sides_differ_and_some_pixels_are_hot():
    with SimRig(MODULE, make_blank_scene(), replace(INSTANCE, hot_pixel_fraction=0.01)) as rig:
        left, right = rig.camera.capture().read_planes(FULL_FRAME)[:, 0] - 64.0
    assert np.median(left[:4, :4] + right[:4, :4]) / np.median(left[36:40] + right[36:40]) < 0.5
    assert np.ptp(np.median(left / right, axis=0)) > 0.15
    assert (left > 2 * np.median(left)).sum() > 10


def test_the_whole_raw_frame_holds_the_same_pixels():
    with SimRig(MODULE) as rig:
        frame = rig.camera.capture()
        copy = RawFrame(frame.render_raw_buffer(), rig.camera.format, MODULE)
        assert np.array_equal(copy.read_planes(FULL_FRAME), frame.read_planes(FULL_FRAME))
        assert copy.read([Lattice(3, 3, 4, 4, 400, 300)]).min() > 64


@pytest.mark.parametrize("kind", KIND_PROBABILITIES)
def test_scenes_are_seeded(kind):
    first, again, other = (
        procedural_scene(seed, kind, covers=DEFAULT_WINDOW) for seed in (1, 1, 2)
    )
    assert np.array_equal(first.layers[-1].radiance, again.layers[-1].radiance)
    assert not np.array_equal(first.layers[-1].radiance, other.layers[-1].radiance)


def test_of_two_depths_the_truth_is_the_one_with_more_contrast():
    scene = procedural_scene(4, "two_depths", covers=DEFAULT_WINDOW)
    for plain, detailed in ((0, 1), (1, 0)):
        layers = list(scene.layers)
        layers[plain] = replace(layers[plain], radiance=np.ones_like(layers[plain].radiance))
        with SimRig(MODULE, replace(scene, layers=tuple(layers))) as rig:
            assert rig.in_focus_code() == pytest.approx(
                INSTANCE.get_code_at(layers[detailed].normalised_dioptres), abs=6
            )


def test_disparity_and_distance_files_give_the_same_depths(tmp_path):
    distance = np.tile(np.linspace(500, 4000, 60), (40, 1))
    Image.new("RGB", (120, 80), "grey").save(tmp_path / "photo.jpg")
    Image.fromarray(distance.astype(np.uint16)).save(tmp_path / "depth.png")
    Image.fromarray((1 / distance).astype(np.float32)).save(tmp_path / "depth.pfm")
    png, pfm = (
        load_photograph_scene(tmp_path / "photo.jpg", tmp_path / name).layers[0].normalised_dioptres
        for name in ("depth.png", "depth.pfm")
    )
    assert np.allclose(png, pfm, atol=1e-3)
    assert png[0, 0] > png[0, -1]


def test_bayer_pixels_have_the_colour_of_a_photograph(tmp_path):
    Image.new("RGB", (120, 80), (200, 140, 90)).save(tmp_path / "photo.png")
    frame = SimRig(MODULE, load_photograph_scene(tmp_path / "photo.png")).camera.capture()
    lattices = [Lattice(800 + x, 600 + y, 2, 2, 20, 20) for x, y in ((0, 0), (1, 0), (1, 1))]
    red, green, blue = np.median(frame.read(lattices), axis=(1, 2)) - 64
    expected = 0.55 * (200 / 140) ** 2.2, 0.6 * (90 / 140) ** 2.2
    assert (red / green, blue / green) == pytest.approx(expected, rel=0.06)
    red, green, blue = frame.read_rgb()[50, 50].astype(float)
    assert (red / green, blue / green) == pytest.approx((200 / 140, 90 / 140), rel=0.03)


def test_without_pd_pixels_both_sides_are_imaging_pixels():
    instance = replace(INSTANCE, has_pd_pixels=False)
    frame = SimRig(MODULE, make_blank_scene(), instance).camera.capture()
    expected = np.median(frame.read_image(DEFAULT_WINDOW))
    sides = np.median(frame.read_planes(DEFAULT_WINDOW), axis=(1, 2, 3))
    assert sides == pytest.approx([expected] * 2, rel=0.02)


def test_manual_exposure_and_gain_scale_the_signal():
    camera, levels = SimRig(MODULE, make_blank_scene()).camera, []
    for exposure_ms, gain in ((2, None), (4, 1.5)):
        camera.set_exposure(exposure_ms, gain)
        frame = camera.capture()
        levels.append(np.median(frame.read_image(DEFAULT_WINDOW)) - 64)
    assert (frame.exposure_ns, levels[1] / levels[0]) == pytest.approx((4e6, 3), rel=0.03)

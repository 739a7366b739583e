"""Reading and developing Bayer mosaics."""

import io

import numpy as np
import pytest
import rawpy
from support.colour_frames import (
    GAINS,
    MODULE,
    classify_quadrants,
    make_mosaic,
    make_quadrant_scene,
    make_raw_frame,
)

from pdaf_hw.layout import Layout
from pdaf_hw.sensor import bayer

PATTERNS = ["RGGB", "GRBG", "GBRG", "BGGR"]


def test_a_region_and_a_step_select_whole_cells():
    mosaic = np.random.default_rng(0).integers(0, 1024, (128, 192)).astype(np.uint16)
    frame = make_raw_frame(mosaic)
    assert np.array_equal(bayer.read_bayer(frame).pixels, mosaic)
    assert np.array_equal(bayer.read_bayer(frame, (11, 5, 33, 20)).pixels, mosaic[4:24, 10:42])
    decimated = bayer.read_bayer(frame, step=5)
    assert np.array_equal(decimated.get_plane(3), mosaic[1::10, 1::10])


@pytest.mark.parametrize(("region", "step"), [(None, 1), ((30, 10, 64, 64), 1), (None, 3)])
def test_shielded_pixels_leave_no_dots(region, step):
    left, right = ((0, 0), (8, 8)), ((0, 2), (8, 10))
    layout = Layout(sensor=MODULE.sensor, tile=(16, 16), left=left, right=right, origin=(4, 6))
    module = MODULE.model_copy(update={"layout": layout})
    mosaic = np.tile(np.uint16([[300, 500], [510, 200]]), (64, 96))
    expected = bayer.read_bayer(make_raw_frame(mosaic), region, step).pixels
    for x, y in left + right:
        mosaic[6 + y : 6 + 7 * 16 : 16, 4 + x : 4 + 11 * 16 : 16] = 70
    actual = bayer.read_bayer(make_raw_frame(mosaic, module), region, step).pixels
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_development_recovers_the_scene(pattern):
    scene = make_quadrant_scene()
    image = bayer.read_bayer(make_raw_frame(pattern=pattern))
    assert bayer.estimate_white_balance(image) == pytest.approx(GAINS, rel=0.01)
    assert np.abs(bayer.bin_linear(image) - scene[::2, ::2]).max() < 0.01
    centres = np.s_[32::64, 48::96]
    assert np.abs(bayer.develop(image, linear=True)[centres] / 65535 - scene[centres]).max() < 0.01
    full_size, binned = bayer.develop(image), bayer.develop_binned(image)
    assert full_size.shape == scene.shape
    assert classify_quadrants(full_size) == "RGB-"
    assert np.abs(full_size[centres].astype(int) - binned[16::32, 24::48]).max() <= 3


def test_brightness_is_not_normalised():
    dark = bayer.read_bayer(make_raw_frame(make_mosaic(make_quadrant_scene() / 4)))
    assert bayer.develop(dark, GAINS, linear=True)[96, 144] / 65535 == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize("value", [0, 64, 1023])
def test_a_black_or_saturated_frame_has_unit_gains(value):
    image = bayer.read_bayer(make_raw_frame(np.full((128, 192), value, np.uint16)))
    assert bayer.estimate_white_balance(image) == (1, 1, 1)


@pytest.mark.parametrize(
    ("rotation_degrees", "expected"), [(0, "RGB-"), (90, "BR-G"), (180, "-BGR"), (270, "G-RB")]
)
def test_libraw_reads_the_dng_losslessly_and_upright(rotation_degrees, expected):
    image = bayer.read_bayer(make_raw_frame(pattern="GBRG"))
    content = bayer.encode_dng(image, GAINS, rotation_degrees=rotation_degrees)
    with rawpy.imread(io.BytesIO(content)) as raw:
        assert np.array_equal(raw.raw_image, image.pixels)
        assert (raw.black_level_per_channel, raw.white_level) == ([64] * 4, 1023)
        assert classify_quadrants(raw.postprocess(use_camera_wb=True)) == expected

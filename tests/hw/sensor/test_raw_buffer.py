from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdaf_hw.errors import InputError
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module, load_module
from pdaf_hw.sensor.raw_buffer import Lattice, RawFormat, RawFrame, get_image_lattice
from pdaf_hw.storage.sweep import assemble_planes
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME, Window


def pack_pixels(pixels, name, padding):
    """Packs as the CSI-2 standard says, independently of the reader."""
    if name.endswith("CSI2P"):
        groups = pixels.reshape(len(pixels), -1, 4)
        low = ((groups & 3) << np.array([0, 2, 4, 6])).sum(axis=2, keepdims=True)
        rows = np.concatenate([groups >> 2, low], axis=2).astype(np.uint8).reshape(len(pixels), -1)
    else:
        rows = (pixels << (6 if name.endswith("16") else 0)).astype("<u2").view(np.uint8)
    return np.pad(rows, ((0, 0), (0, padding)), constant_values=255)


@st.composite
def draw_layout(draw):
    tile = draw(st.integers(2, 17)), draw(st.integers(1, 9))
    sites = st.tuples(st.integers(0, tile[0] - 1), st.integers(0, tile[1] - 1))
    pairs = draw(st.integers(1, 2))
    left, right = (draw(st.lists(sites, min_size=pairs, max_size=pairs, unique=True)) for _ in "lr")
    origin = draw(st.integers(0, 7)), draw(st.integers(0, 3))
    return Layout(sensor=(96, 40), tile=tile, left=left, right=right, origin=origin)


@given(
    draw_layout(),
    st.sampled_from(["SRGGB10_CSI2P", "SBGGR10", "SRGGB16"]),
    st.sampled_from([0, 6, 32]),
)
def test_pd_sites_are_read_exactly(layout, name, padding):
    module = Module(name="test", sensor=layout.sensor, layout=layout)
    pixels = np.random.default_rng(0).integers(1024, size=(40, 96))
    rows = pack_pixels(pixels, name, padding)
    planes = RawFrame(rows, RawFormat.parse(name, module, rows.shape[1]), module).read_planes(
        FULL_FRAME
    )
    column_count, row_count = layout.tile_counts
    for plane, (x, y) in zip(
        planes.reshape(-1, row_count, column_count), layout.left + layout.right, strict=True
    ):
        sites = pixels[
            layout.origin[1] + y :: layout.tile[1], layout.origin[0] + x :: layout.tile[0]
        ]
        assert np.array_equal(plane, sites[:row_count, :column_count])


def test_the_papers_layout_assembles_to_its_image_size():
    module = load_module("chan2019")
    raw_format = RawFormat.parse("SRGGB10_CSI2P", module)
    frame = RawFrame(np.zeros(raw_format.frame_bytes, np.uint8), raw_format, module)
    assert assemble_planes(frame.read_planes(FULL_FRAME)).shape == (2, 154, 410)


def test_imaging_pixels_are_green_and_clear_of_pd_sites():
    lattice = get_image_lattice(load_module("chan2019"), DEFAULT_WINDOW)
    assert (lattice.x % 4, lattice.y % 4) == (1, 0)


def test_only_a_large_window_is_decimated():
    module = load_module("chan2019")
    raw_format = RawFormat.parse("SRGGB10_CSI2P", module)
    noise = np.random.default_rng(0).integers(256, size=raw_format.frame_bytes, dtype=np.uint8)
    frame = RawFrame(noise, raw_format, module)
    for window, step in ((DEFAULT_WINDOW, 1), (FULL_FRAME, 3)):
        assert np.array_equal(
            frame.read_decimated_image(window), frame.read_image(window)[::step, ::step]
        )


def test_a_wrong_size_names_the_likely_stride():
    module = load_module("chan2019")
    with pytest.raises(InputError, match="is the stride 4128"):
        RawFrame(np.zeros(4128 * 2464, np.uint8), RawFormat.parse("SRGGB10_CSI2P", module), module)


@given(
    st.sampled_from(["SRGGB10_CSI2P", "SRGGB16"]),
    st.lists(st.tuples(*[st.integers(0, 9)] * 2, *[st.integers(1, 9)] * 2), min_size=1, max_size=4),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_lattice_is_read_and_written_exactly(name, geometries, flags):
    hflip, vflip, uncached = flags
    module = Module(name="test", sensor=(96, 40))
    pixels = np.random.default_rng(0).integers(1024, size=(40, 96), dtype=np.uint16)
    lattices = [Lattice(*geometry, 10, 4) for geometry in geometries]
    expected = [pixels[y::step_y, x::step_x][:4, :10] for x, y, step_x, step_y in geometries]
    raw_format = RawFormat.parse(name, module)
    flipped = pack_pixels(pixels[:: -1 if vflip else 1, :: -1 if hflip else 1].copy(), name, 0)
    flipped_format = replace(raw_format, hflip=hflip, vflip=vflip, uncached=uncached)
    assert np.array_equal(RawFrame(flipped, flipped_format, module).read(lattices), expected)

    buffer = np.zeros_like(flipped)
    for lattice, plane in zip(lattices, expected, strict=True):
        raw_format.write(buffer, lattice, plane)
    assert np.array_equal(RawFrame(buffer, raw_format, module).read(lattices), expected)


def test_one_pass_gives_the_same_planes_and_image():
    module = load_module("chan2019")
    raw_format = RawFormat.parse("SRGGB10_CSI2P", module)
    noise = np.random.default_rng(0).integers(256, size=raw_format.frame_bytes, dtype=np.uint8)
    frame = RawFrame(noise, raw_format, module)
    for window in DEFAULT_WINDOW, FULL_FRAME, Window(0.99, 0.99, 0.01, 0.01):
        planes, image = frame.read_planes_and_image(window)
        assert np.array_equal(planes, frame.read_planes(window))
        assert np.array_equal(image, frame.read_decimated_image(window))


@pytest.mark.parametrize(
    "lattice",
    [Lattice(-1, 0, 1, 1, 2, 2), Lattice(0, 0, 4, 1, 25, 1), Lattice(0, 39, 1, 1, 2, 2)],
)
def test_a_lattice_outside_the_frame_is_rejected(lattice):
    module = Module(name="test", sensor=(96, 40))
    raw_format = RawFormat.parse("SRGGB10_CSI2P", module)
    frame = RawFrame(np.zeros(raw_format.frame_bytes, np.uint8), raw_format, module)
    with pytest.raises(ValueError, match="outside the 96x40 frame"):
        frame.read([lattice])

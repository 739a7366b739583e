import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdaf_hw.devices import PhaseGrid
from pdaf_hw.module import load_module
from pdaf_hw.sensor.embedded_data import GridLocator, decode_grid, encode_grid, get_grid_offset


def make_line(cell, index=0):
    return bytes(10 + 5 * index) + cell + bytes(5 * (191 - index))


@pytest.mark.parametrize(
    ("cell", "confidence", "phase"),
    [
        ("0c9f6c0000", 100, -37),
        ("0c9f6fffff", 100, -37),
        ("ffeffc0000", 2047, 1023),
        ("0030000000", 1, -1024),
        ("001f6c0000", 0, 0),
    ],
)
def test_a_cell_decodes_to_its_worked_values(cell, confidence, phase):
    grid = decode_grid(make_line(bytes.fromhex(cell), index=2 * 16 + 5))
    assert (grid.confidence[2, 5], grid.phase[2, 5]) == (confidence, phase)
    assert grid.confidence.sum() == confidence


@pytest.mark.parametrize("line", [b"", bytes(969), b"\x01" + bytes(969), b"\0\x40" + bytes(968)])
def test_a_short_line_or_a_wrong_header_gives_no_grid(line):
    assert decode_grid(line) is None


@given(st.integers(0, 2**32))
def test_encoding_keeps_values_and_saturates_beyond_11_bits(seed):
    rng = np.random.default_rng(seed)
    phase, confidence = rng.integers(-1500, 1500, (12, 16)), rng.integers(1, 3000, (12, 16))
    grid = decode_grid(encode_grid(PhaseGrid(phase, confidence)) + b"padding")
    np.testing.assert_array_equal(grid.phase, phase.clip(-1024, 1023))
    np.testing.assert_array_equal(grid.confidence, confidence.clip(max=2047))


@pytest.mark.parametrize(
    ("width", "alignment", "offset"),
    [(4608, 16, 11520), (2304, 1, 5760), (1536, 16, 3840), (2328, 16, 5824), (2328, 1, 5820)],
)
def test_the_grid_is_on_the_third_line(width, alignment, offset):
    assert get_grid_offset(width, 2, alignment) == offset


@given(st.integers(0, 2**32), st.sampled_from([1, 16, 64]), st.sampled_from([1, 16]))
def test_zero_padding_never_decodes_as_a_misaligned_grid(seed, alignment, expected_alignment):
    rng = np.random.default_rng(seed)
    phase = rng.integers(-900, 900) + rng.integers(-20, 20, (12, 16))
    grid = PhaseGrid(phase, rng.integers(1, rng.integers(2, 2048), (12, 16)))
    buffer = bytes(get_grid_offset(2328, 2, alignment)) + encode_grid(grid) + bytes(200)
    locator = GridLocator(load_module("imx519"), expected_alignment)
    for _ in range(4):
        np.testing.assert_array_equal(locator.decode(buffer[locator.byte_range]).phase, phase)


def test_noise_with_a_valid_header_is_not_a_grid():
    buffer = bytes(5826) + np.random.default_rng(0).bytes(2000)
    locator = GridLocator(load_module("imx519"), 1)
    assert locator.decode(buffer[locator.byte_range]) is None

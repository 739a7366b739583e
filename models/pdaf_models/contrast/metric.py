"""The contrast of an image: gradient energy over squared brightness, at three scales."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from pdaf_models.arrays import convert_pixels
from pdaf_models.contrast.contrast_kernels import measure_energies
from pdaf_models.observation import TILE_COLUMNS, TILE_ROWS, TILES, Contrast

BINNING = 3
"""The side, in pixels, of the blocks that one scale averages for the next."""
BLOCK_SIDE = 12
TRIMMED_FRACTION = 0.6
"""The fraction of blocks, of the lowest energy, that the trimmed mean keeps."""
MAX_HOT_PIXEL_FRACTION = 2e-4
"""A larger fraction of pixels at the white level is a saturated highlight."""
MIN_SIGNAL_FRACTION = 1 / 64
"""A signal below this fraction of the black level is darkness: 1 DN on a 10-bit sensor."""
FIELD_OF_VIEW_DEGREES = 75.0
"""Diagonal, as on the standard Camera Module 3."""
NOISE_FACTOR = 1.8
"""The relative standard deviation of the energy of white noise, times sqrt(pixel count)."""

_UNIFORM_TILE_WEIGHTS = (1 / TILES,) * TILES


def measure_contrast(
    pixels: np.ndarray,
    black_level: float = 0.0,
    white_level: float = math.inf,
    tile_weights: Sequence[float] = _UNIFORM_TILE_WEIGHTS,
) -> Contrast:
    """Return the contrast of `pixels`, as [..., row, column]. Each leading index is one image.

    `tile_weights`, from `compute_shading_weights`, gives the shading-corrected energy.
    """
    fine, coarse, very_coarse, trimmed, tiles, clipped_count, mean, brightness = measure_energies(
        convert_pixels(pixels),
        black_level,
        white_level,
        BINNING,
        BLOCK_SIDE,
        TRIMMED_FRACTION,
        TILE_COLUMNS,
        TILE_ROWS,
    )
    return Contrast(
        fine,
        coarse,
        very_coarse,
        trimmed,
        sum(map(operator.mul, tiles, tile_weights)),
        tuple(tiles),
        clipped_count > MAX_HOT_PIXEL_FRACTION * pixels.size,
        pixels.size,
        brightness,
        mean < black_level * (1 + MIN_SIGNAL_FRACTION),
    )


def compute_shading_weights(left: float, top: float, right: float, bottom: float) -> list[float]:
    """Return the tile weights that correct a window's energy for cos⁴ shading.

    The window's sides are in half diagonals from the optical axis.
    """
    scale = math.tan(math.radians(FIELD_OF_VIEW_DEGREES / 2))
    xs = [(left + (right - left) * (n + 0.5) / TILE_COLUMNS) * scale for n in range(TILE_COLUMNS)]
    ys = [(top + (bottom - top) * (n + 0.5) / TILE_ROWS) * scale for n in range(TILE_ROWS)]
    illuminations = [(1 + x * x + y * y) ** -2 for y in ys for x in xs]
    normalisation = (sum(illuminations) / TILES) ** 2 / TILES
    return [normalisation / (value * value) for value in illuminations]

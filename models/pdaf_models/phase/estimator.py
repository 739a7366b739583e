"""The shift between left and right pixels, by weighted phase correlation.

Odd and even columns are correlated separately and the results averaged, as in the paper. Standard
phase correlation then weights all frequencies equally, so that noise dominates. Here the weight of
a frequency rises with its power and with the squared coherence of the two sides, and falls as the
frequency rises: sparse pixels alias there, and processed images have correlated noise there. The
same coherence gives the expected error, and so the confidence.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pdaf_models.arrays import convert_pixels
from pdaf_models.errors import ModelInputError
from pdaf_models.phase.tables import MIN_COLUMNS, TAPER_FRACTION, get_phase_kernel

MAX_INTERLEAVE = 1024


@dataclass(slots=True)
class Phase:
    shift: float
    """In columns; positive when a feature lies further right in the right image."""
    confidence: float
    """The probability that the error of `shift` is within 0.25 columns plus 20% of `shift`."""
    error: float
    """The expected standard error of `shift`, in columns."""


def measure_phase(
    left: ArrayLike, right: ArrayLike, interleave: int = 2, row_offset: float = 0.0
) -> Phase:
    """Return the shift of `right` relative to `left`. Black level and gain have no effect.

    `interleave` is the number of interleaved sub-images: 2 for the paper's odd and even columns,
    1 for dense pixels. `row_offset` is how far each right pixel is below its left pixel, in rows.
    Raises `ModelInputError` if the images differ in size, are too narrow or are not finite.
    """
    left, right = validate_pair(left, right, interleave)
    if not math.isfinite(row_offset):
        raise ModelInputError(f"row_offset must be finite, got {row_offset}")
    height, width = left.shape
    kernel = get_phase_kernel(height, width // interleave, ((0.0, row_offset),) * interleave)
    result = kernel.measure_pair(convert_pixels(left), convert_pixels(right))
    if result is None:
        raise ModelInputError("left and right must hold only finite values")
    return Phase(*result)


def measure_phase_grid(
    left: ArrayLike, right: ArrayLike, columns: int, rows: int, interleave: int = 2
) -> list[list[Phase]]:
    """Return `measure_phase` of each of `columns` by `rows` equal cells, as rows of cells.

    Raises `ModelInputError` if the cells would be too small.
    """
    left, right = validate_pair(left, right, interleave)
    height, group_count = left.shape[0], left.shape[1] // interleave
    if not (0 < columns <= group_count // MIN_COLUMNS and 0 < rows <= height):
        raise ModelInputError(
            f"the finest grid for these images is {group_count // MIN_COLUMNS}x{height}, "
            f"got {columns}x{rows}"
        )
    # Cells overlap by what the taper and the row filter attenuate, so that every pixel counts.
    column_spans = _split_axis(group_count, columns, TAPER_FRACTION * 2 / 3, interleave)
    return [
        [measure_phase(left[y, x], right[y, x], interleave) for x in column_spans]
        for y in _split_axis(height, rows, 0.1, 1)
    ]


def validate_pair(
    left: ArrayLike, right: ArrayLike, interleave: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return both images as arrays. Raises `ModelInputError` unless they can be correlated."""
    left, right = np.asarray(left), np.asarray(right)
    if left.ndim != 2 or left.shape != right.shape or left.size == 0:
        shapes = " and ".join("x".join(map(str, side.shape[::-1])) for side in (left, right))
        raise ModelInputError(f"left and right must be grey images of one size, got {shapes}")
    if not 1 <= interleave <= MAX_INTERLEAVE:
        raise ModelInputError(f"interleave must be from 1 to {MAX_INTERLEAVE}, got {interleave}")
    return left, right


def _split_axis(size: int, count: int, overlap: float, multiple: int) -> list[slice]:
    edges, margin = np.linspace(0, size, count + 1), overlap * size / count
    return [
        slice(max(round(start - margin), 0) * multiple, round(stop + margin) * multiple)
        for start, stop in itertools.pairwise(edges)
    ]

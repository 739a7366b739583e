"""Validation of the phase grid that a sensor computes on the chip."""

from pdaf_models.arrays import Floats
from pdaf_models.phase.grid_kernels import count_discontinuities

MAX_CELL_WEIGHT = 512
"""The raw confidence at which a cell's weight saturates, as in libcamera's IMX708 tuning."""
MIN_DISCONTINUITY_CONFIDENCE = 64
MIN_DISCONTINUITY_COUNTS = 256
"""An eighth of the 11-bit range of phase. Three in four pairs of random values differ by more."""
MIN_SCRAMBLED_FRACTION = 0.4
MIN_SCRAMBLED_COUNT = 5


def is_grid_scrambled(phase: Floats, confidence: Floats, rows: slice) -> bool:
    """Return whether one of `rows` holds random bits. The grid's line has no checksum.

    A scene has few depth edges in a row, and the cells on them have low confidence. In a scrambled
    row most adjacent cells have high confidence and very different phases.
    """
    count = count_discontinuities(
        phase, confidence, rows, MIN_DISCONTINUITY_CONFIDENCE, MIN_DISCONTINUITY_COUNTS
    )
    return count >= MIN_SCRAMBLED_COUNT and count >= MIN_SCRAMBLED_FRACTION * (phase.shape[1] - 1)

"""The constant tables of the phase estimator. They depend on a window's size, not its position."""

import math
from functools import lru_cache

import numpy as np

from pdaf_models.errors import ModelInputError
from pdaf_models.observation import BANDS
from pdaf_models.phase.pixel_kernels import PhaseKernel

MIN_COLUMNS = 8
MIN_SEGMENTED_COLUMNS = 144
"""A window of fewer assembled columns is transformed as one segment."""
MAX_SEGMENT_LENGTH = 128
TARGET_PIXEL_COUNT = 1000
"""Rows are decimated until about this many pixels of each side remain."""
MIN_FILTERED_ROWS = 16
MAX_ROW_STEP = 8
MAX_UNALIGNED_ROWS = 72
"""A taller window is filtered to a multiple of four rows."""
TAPER_FRACTION = 0.3
DENSE_FREQUENCY_LIMIT = 0.3
"""In cycles per column. Every frequency below it is used, and every third above it."""
DENSE_BANDWIDTH = 0.06
"""The frequency, in cycles per assembled column, at which the prior weight is 1/e."""
SPARSE_BANDWIDTH = 2 * DENSE_BANDWIDTH
"""Sparse pixels measure such small shifts that they need the higher frequencies."""
BAND_EDGES = (0.0, 0.075, 0.165, 0.3, 0.5)
"""The limits of the actor's frequency bands, in cycles per plane column."""
LAG_STEP = 0.25


class RowFilter:
    """A vertical Gaussian low-pass filter with decimation.

    It also resamples both sides onto the same sensor rows, so that diagonal texture does not read
    as a shift. `row_offsets` is how far each pair's right site is below its left site, in rows.
    """

    def __init__(self, row_count: int, assembled_width: int, row_offsets: tuple[float, ...]):
        step = max(round(row_count * assembled_width / TARGET_PIXEL_COUNT), 1)
        step = min(step, max(row_count // MIN_FILTERED_ROWS, 1), MAX_ROW_STEP)
        sigma = 0.3 + 0.35 * step
        max_half_offset = max(map(abs, row_offsets)) / 2
        margin = min(int(2 * sigma + max_half_offset), (row_count - 1) // 2)
        self.input_row_count, self.row_step = row_count, step
        self.row_count = (row_count - 1 - 2 * margin) // step + 1
        if row_count > MAX_UNALIGNED_ROWS:
            self.row_count = max(self.row_count // 4 * 4, 1)
        self.first_row = (row_count - 1 - 2 * margin - (self.row_count - 1) * step) // 2
        self.independent_row_count = self.row_count * min(step / (2.5 * sigma), 1)
        self.diagonal_gain = sum(row_offsets) / len(row_offsets) / step

        half_offsets = np.array(row_offsets)[:, None] / 2
        distances = np.arange(-margin, margin + 1) + np.stack([-half_offsets, half_offsets])
        edge = max(margin + 1 - max_half_offset, 0.6)
        gaussian = np.exp(-0.5 * (distances / sigma) ** 2)
        weights = np.maximum(gaussian - math.exp(-0.5 * (edge / sigma) ** 2), 1e-30)
        weights /= weights.sum(axis=-1, keepdims=True)
        # Truncating the tails moves the centroid; a linear tilt restores it.
        centred = distances - (weights * distances).sum(axis=-1, keepdims=True)
        variance = (weights * centred**2).sum(axis=-1, keepdims=True)
        weights *= 1 - (distances - centred) * centred / variance.clip(0.1)
        weights[abs(weights) < 1e-9] = 0
        self.weights = weights.astype(np.float32)
        """As [side, pair, tap]."""


class SegmentTransform:
    """Differentiates, tapers and Fourier-transforms overlapping segments of a row, as one matrix.

    `column_offsets` is how far each pair's right site is right of its left site, in plane columns.
    """

    def __init__(self, column_count: int, column_offsets: tuple[float, ...]):
        self.column_count, self.pair_count = column_count, len(column_offsets)
        is_segmented = column_count * self.pair_count >= MIN_SEGMENTED_COLUMNS
        length = min(column_count // 2, MAX_SEGMENT_LENGTH) if is_segmented else column_count
        self.length, self.segment_count = length, max(round(2 * column_count / length) - 1, 1)
        self.segment_step = (column_count - length) // max(self.segment_count - 1, 1)
        covered_count = length + self.segment_step * (self.segment_count - 1)
        self.first_column = (column_count - covered_count) // 2
        self.independent_segment_count = (self.segment_count + 0.5) / 1.5

        bins = np.arange(1, (length + 1) // 2)
        self.frequencies = bins[(bins <= DENSE_FREQUENCY_LIMIT * length) | (bins % 3 == 0)] / length
        """In cycles per plane column."""
        radians = 2 * np.pi * self.frequencies
        self.radians = radians.astype(np.float32)
        positions = np.arange(length - 1) - (length - 2) / 2
        edge_distances = 0.5 - abs(positions) / (length - 1)
        taper = np.sin(np.pi / 2 * (edge_distances / TAPER_FRACTION).clip(max=1))[:, None]
        waves = taper * np.exp(-1j * positions[:, None] * radians)
        # Shading is nearly a parabola, whose derivative is a line: project lines out.
        lines = np.stack([np.ones_like(positions), positions], axis=1)
        waves -= (taper * lines) @ np.linalg.solve(lines.T @ (taper * lines), lines.T @ waves)
        matrix = -np.diff(waves, axis=0, prepend=0, append=0)
        self.noise_gain = (abs(matrix) ** 2).sum(axis=0)
        """The power of white noise of unit variance at each frequency."""

        # About the segment's centre the real part is odd and the imaginary part even.
        half = matrix[: (length + 1) // 2]
        half[-1] /= 1 + length % 2
        padded_count = -(-len(radians) // 4) * 4
        self.folded_matrices = np.zeros((2, len(half), padded_count), np.float32)
        self.folded_matrices[..., : len(radians)] = half.real, half.imag
        self.has_column_offsets = any(column_offsets)
        rotations = np.exp(-1j * np.outer(column_offsets, radians))
        self.column_rotations = rotations.astype(np.complex64).view(np.float32)


class SpectralWeighting:
    """The prior weight of each frequency and lag, and the actor's frequency bands."""

    def __init__(self, transform: SegmentTransform, bandwidth: float):
        frequencies = transform.frequencies / transform.pair_count
        self.priors = np.exp(-((frequencies / bandwidth) ** 2)).clip(1e-6).astype(np.float32)
        # Evidence also counts at frequencies of low weight, so that a fine pattern is trusted.
        evidence_bandwidth = max(bandwidth, SPARSE_BANDWIDTH)
        self.evidence_weights = np.exp(-((frequencies / evidence_bandwidth) ** 2), dtype=np.float32)

        self.lag_step = LAG_STEP
        lags = np.arange(math.ceil(transform.length / 3 / LAG_STEP) + 2) * LAG_STEP
        angles = np.outer(transform.radians, lags)
        self.lag_waves = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
        # With log(1 + shift^2), a weak or periodic correlation resolves to the smallest shift.
        self.lag_penalties = np.log1p((lags * transform.pair_count) ** 2).astype(np.float32)

        band_indices = np.digitize(transform.frequencies, BAND_EDGES) - 1
        members = np.equal.outer(np.arange(BANDS), band_indices)
        # White noise of unit variance has a power of 1 in every band.
        weights = members / (members @ transform.noise_gain).clip(1e-9)[:, None]
        self.band_weights = weights.astype(np.float32)
        band_radians = weights @ (transform.noise_gain * transform.radians)
        self.band_radians = band_radians.clip(0.1).astype(np.float32)


@lru_cache(maxsize=128)
def _get_column_tables(
    column_count: int, column_offsets: tuple[float, ...], bandwidth: float
) -> tuple[SegmentTransform, SpectralWeighting]:
    transform = SegmentTransform(column_count, column_offsets)
    return transform, SpectralWeighting(transform, bandwidth)


@lru_cache(maxsize=256)
def get_phase_kernel(
    row_count: int,
    column_count: int,
    offsets: tuple[tuple[float, float], ...],
    bandwidth: float = DENSE_BANDWIDTH,
) -> PhaseKernel:
    """Return the cached kernel for planes of this size.

    `offsets` is the (x, y) of each pair's right site relative to its left site, in tiles. Raises
    `ModelInputError` if `column_count` is below `MIN_COLUMNS`.
    """
    if column_count < MIN_COLUMNS:
        raise ModelInputError(
            f"a shift needs at least {MIN_COLUMNS * len(offsets)} columns, "
            f"got {column_count * len(offsets)}"
        )
    column_offsets, row_offsets = zip(*offsets, strict=True)
    row_filter = RowFilter(row_count, column_count * len(offsets), row_offsets)
    return PhaseKernel(row_filter, *_get_column_tables(column_count, column_offsets, bandwidth))

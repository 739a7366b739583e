"""Compiled: resamples an image, and finds a template in it by normalised cross-correlation."""

import cython
import numpy as np

if not cython.compiled:
    from math import ceil, fabs, floor, sqrt

    from pdaf_models.kernel_support import (
        Float32,
        FloatBlock,
        Floats,
        Index,
        Words,
        advance,
        allocate_floats,
        view_floats,
        view_words,
    )

TEMPLATE_SIDE = 32
"""The inner loops have this length as a constant."""


def resample_image(
    pixels: np.ndarray,
    black_level: Float32,
    centre_x: float,
    centre_y: float,
    pitch_x: float,
    pitch_y: float,
    column_count: Index,
    row_count: Index,
) -> tuple[np.ndarray, float]:
    """Return samples above `black_level` of C-contiguous uint16 `pixels`, and their mean.

    The samples are float32, as [row, column], with a triangular kernel. The centre and the pitches
    are in pixels. Samples outside the image repeat its edge.
    """
    height: Index = pixels.shape[0]
    width: Index = pixels.shape[1]
    if not (min(height, width, column_count, row_count) > 0 and 0 < pitch_x < 1e9 > pitch_y > 0):
        raise ValueError(f"cannot resample {pixels.shape} at the pitches {pitch_x}, {pitch_y}")
    source: Words = view_words(pixels, height * width)
    arena: list[object] = []
    weights: Floats = allocate_floats(arena, max(width, height))
    line: Floats = allocate_floats(arena, max(width, row_count))
    transposed: Floats = allocate_floats(arena, width * row_count)
    first_x: Index = _get_first_tap(
        _locate_sample(0, column_count, centre_x, pitch_x, width), pitch_x
    )
    position: float = _locate_sample(column_count - 1, column_count, centre_x, pitch_x, width)
    end_x: Index = _get_end_tap(position, pitch_x, width)
    for row in range(row_count):
        position = _locate_sample(row, row_count, centre_y, pitch_y, height)
        first: Index = _get_first_tap(position, pitch_y)
        for x in range(first_x, end_x):
            line[x] = 0
        for tap in range(_compute_weights(position, pitch_y, height, weights)):
            weight: Float32 = weights[tap]
            start: Index = (first + tap) * width
            for x in range(first_x, end_x):
                line[x] += weight * source[start + x]
        for x in range(first_x, end_x):
            transposed[x * row_count + row] = line[x]

    samples = np.empty((row_count, column_count), np.float32)
    output: Floats = view_floats(samples, row_count * column_count)
    total: float = 0
    for column in range(column_count):
        position = _locate_sample(column, column_count, centre_x, pitch_x, width)
        first = _get_first_tap(position, pitch_x)
        for y in range(row_count):
            line[y] = -black_level
        for tap in range(_compute_weights(position, pitch_x, width, weights)):
            weight = weights[tap]
            start = (first + tap) * row_count
            for y in range(row_count):
                line[y] += weight * transposed[start + y]
        column_total: Float32 = 0
        for y in range(row_count):
            value: Float32 = line[y] if line[y] > 0 else 0
            output[y * column_count + column] = value
            column_total += value
        total += column_total
    return samples, total / (row_count * column_count)


def match_template(
    patch: np.ndarray, template: np.ndarray, profile: np.ndarray, edge_penalty: float
) -> tuple[float, float, float]:
    """Return the interpolated (column, row) of `template` in `patch`, and its correlation there.

    Arrays are C-contiguous float32. The correlation is weighted by the outer product of `profile`,
    which sums to 1, and under which `template` has zero mean and unit variance. The choice
    subtracts a penalty that rises quadratically to `edge_penalty` at the middle of each edge.
    """
    height: Index = patch.shape[0]
    width: Index = patch.shape[1]
    row_count: Index = height - 31
    column_count: Index = width - 31
    if min(row_count, column_count) < 2:
        raise ValueError(f"patch must be larger than the template, got the shape {patch.shape}")
    values: Floats = view_floats(patch, height * width)
    taper: Floats = view_floats(profile, 32)
    unweighted: Floats = view_floats(template, 32 * 32)
    arena: list[object] = []
    weighted: Floats = allocate_floats(arena, 32 * 32)
    for y in range(32):
        for x in range(32):
            weighted[32 * y + x] = unweighted[32 * y + x] * taper[y] * taper[x]

    scores: Floats = allocate_floats(arena, row_count * column_count)
    means: Floats = allocate_floats(arena, width)
    mean_squares: Floats = allocate_floats(arena, width)
    best: Index = 0
    best_score: float = -1e30
    for row in range(row_count):
        for x in range(width):
            means[x] = mean_squares[x] = 0
        for y in range(32):
            weight: Float32 = taper[y]
            line: Floats = advance(values, (row + y) * width)
            for x in range(width):
                value: Float32 = line[x]
                means[x] += weight * value
                mean_squares[x] += weight * value * value
        for column in range(column_count):
            mean: Float32 = 0
            mean_square: Float32 = 0
            for x in range(32):
                mean += taper[x] * means[column + x]
                mean_square += taper[x] * mean_squares[column + x]
            covariance = _compute_product(advance(values, row * width + column), width, weighted)
            score: float = covariance / sqrt(max(mean_square - mean * mean, 1e-6))
            scores[row * column_count + column] = score
            offset_x: float = 2.0 * column / (column_count - 1) - 1
            offset_y: float = 2.0 * row / (row_count - 1) - 1
            score -= edge_penalty * (offset_x * offset_x + offset_y * offset_y)
            if score > best_score:
                best, best_score = row * column_count + column, score
    row, column = best // column_count, best % column_count
    return (
        column + (_interpolate_peak(scores, best, 1) if 0 < column < column_count - 1 else 0.0),
        row + (_interpolate_peak(scores, best, column_count) if 0 < row < row_count - 1 else 0.0),
        float(scores[best]),
    )


@cython.cfunc
@cython.exceptval(check=False)
def _compute_product(values: Floats, width: Index, template: Floats) -> Float32:
    sums: FloatBlock = [0.0] * 32
    for y in range(32):
        for x in range(32):
            sums[x] += values[y * width + x] * template[32 * y + x]
    total: Float32 = 0
    for x in range(32):
        total += sums[x]
    return total


@cython.cfunc
@cython.exceptval(check=False)
def _interpolate_peak(scores: Floats, index: Index, step: Index) -> float:
    before: float = scores[index - step]
    after: float = scores[index + step]
    offset: float = 0.5 * (before - after) / min(before - 2 * scores[index] + after, -1e-9)
    return min(max(offset, -0.5), 0.5)


@cython.cfunc
@cython.exceptval(check=False)
def _locate_sample(index: Index, count: Index, centre: float, pitch: float, size: Index) -> float:
    position: float = centre - 0.5 + (index - (count - 1) / 2.0) * pitch
    return min(position, size - 1.0) if position > 0 else 0.0


@cython.cfunc
@cython.exceptval(check=False)
def _get_first_tap(position: float, pitch: float) -> Index:
    return max(cython.cast(Index, floor(position - max(pitch, 1.0))) + 1, 0)


@cython.cfunc
@cython.exceptval(check=False)
def _get_end_tap(position: float, pitch: float, size: Index) -> Index:
    return min(cython.cast(Index, ceil(position + max(pitch, 1.0))), size)


@cython.cfunc
@cython.exceptval(check=False)
def _compute_weights(position: float, pitch: float, size: Index, weights: Floats) -> Index:
    """Store the weights of the pixels from `_get_first_tap`, and return their count."""
    radius: float = max(pitch, 1.0)
    first: Index = _get_first_tap(position, pitch)
    count: Index = _get_end_tap(position, pitch, size) - first
    total: Float32 = 0
    for tap in range(count):
        weights[tap] = radius - fabs(first + tap - position)
        total += weights[tap]
    for tap in range(count):
        weights[tap] /= total
    return count

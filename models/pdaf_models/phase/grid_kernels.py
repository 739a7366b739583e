"""Compiled: statistics of grids of cells, which are a sensor's phase grid or a calibration map.

Arrays are C-contiguous float32, as [row, column].
"""

import cython
import numpy as np

if not cython.compiled:
    from math import cbrt, erf, fabs, log, log1p, sqrt

    from pdaf_models.kernel_support import Float32, Floats, Index, allocate_floats, view_floats

UNIT_WEIGHT_ERROR_UNITS = cython.declare(cython.double, 400)
"""The pooled error times the norm of the cells' weights; fitted on the simulator."""
CELL_MODEL_ERROR_UNITS = cython.declare(cython.double, 350)
"""The further error that defocus and texture cause, times the root of the total weight."""
TOLERANCE_UNITS = cython.declare(cython.double, 60)
TOLERANCE_FRACTION = cython.declare(cython.double, 0.2)


def pool_cells(
    phase: np.ndarray,
    confidence: np.ndarray,
    rows: slice,
    columns: slice,
    min_confidence: Float32,
    max_weight: Float32,
    units_per_shift: float,
    shift_offset: float,
    is_calibrated: cython.bint,
) -> tuple[float, float, tuple[float, ...]]:
    """Pool the cells in `rows` and `columns` whose confidence is at least `min_confidence`.

    Returns the pooled phase, the probability that its defocus is within tolerance, and the values
    that `pdaf_models.observation.FEATURES` names. The bands' indices hold the median, the midhinge,
    the mean by squared weight and the most confident cell. The `confidence` feature keeps the
    definition that actors are trained on: it omits the model error, and is halved for one cell.
    """
    width: Index = phase.shape[1]
    first_row: Index = rows.start
    end_row: Index = rows.stop
    first_column: Index = columns.start
    end_column: Index = columns.stop
    if not (0 <= first_row < end_row and 0 <= first_column < end_column <= width):
        raise ValueError(f"rows {rows} and columns {columns} must lie in the shape {phase.shape}")
    phases: Floats = view_floats(phase, end_row * width)
    confidences: Floats = view_floats(confidence, end_row * width)
    cell_count: Index = (end_row - first_row) * (end_column - first_column)
    arena: list[object] = []
    shifts: Floats = allocate_floats(arena, cell_count)
    weights: Floats = allocate_floats(arena, cell_count)
    count: Index = 0
    strongest: Index = 0
    confidence_sum: float = 0
    max_confidence: float = 0
    for row in range(first_row, end_row):
        for index in range(row * width + first_column, row * width + end_column):
            confidence_sum += confidences[index]
            max_confidence = max(max_confidence, float(confidences[index]))
            if confidences[index] >= min_confidence and confidences[index] > 0:
                shifts[count], weights[count] = phases[index], min(confidences[index], max_weight)
                if weights[count] > weights[strongest]:
                    strongest = count
                count += 1

    weight_sum: float = 0
    square_sum: float = 0
    shift: float = 0
    square_weighted_shift: float = 0
    for index in range(count):
        weight: float = weights[index]
        weight_sum += weight
        square_sum += weight * weight
        shift += weight * shifts[index]
        square_weighted_shift += weight * weight * shifts[index]
    shift = shift / weight_sum if count else shift_offset
    defocus: float = units_per_shift * (shift - shift_offset)
    second_moment: float = 0
    third_moment: float = 0
    for index in range(count):
        residual: float = units_per_shift * (shifts[index] - shift)
        second_moment += weights[index] / weight_sum * residual * residual
        third_moment += weights[index] / weight_sum * residual * residual * residual

    bands: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    error: float = 1000
    probability: float = 0
    pooled_confidence: float = 0
    if count:
        sign: Float32 = 1 if units_per_shift > 0 else -1
        midhinge: float = _find_quantile(shifts, weights, count, sign, weight_sum / 4) / 2
        midhinge += _find_quantile(shifts, weights, count, sign, weight_sum * 3 / 4) / 2
        median: float = _find_quantile(shifts, weights, count, sign, weight_sum / 2)
        bands = (
            units_per_shift * (median - shift_offset),
            units_per_shift * (midhinge - shift_offset),
            units_per_shift * (square_weighted_shift / square_sum - shift_offset),
            units_per_shift * (shifts[strongest] - shift_offset),
        )
        noise_variance: float = UNIT_WEIGHT_ERROR_UNITS * UNIT_WEIGHT_ERROR_UNITS / square_sum
        error = sqrt(noise_variance + second_moment / count)
        tolerance: float = (TOLERANCE_UNITS + TOLERANCE_FRACTION * fabs(defocus)) / sqrt(2)
        pooled_confidence = erf(tolerance / error) * min(count / 2.0, 1.0)
        model_variance: float = CELL_MODEL_ERROR_UNITS * CELL_MODEL_ERROR_UNITS / weight_sum
        probability = erf(tolerance / sqrt(error * error + model_variance))
    features = (
        defocus,
        bands[0],
        bands[1],
        bands[2],
        bands[3],
        cbrt(third_moment),
        0.0,
        error,
        sqrt(second_moment),
        1.0,
        pooled_confidence,
        float(count) / cell_count,
        0.0,
        0.0,
        0.0,
        log1p(confidence_sum / cell_count) - 6,
        log1p(max_confidence) - 6,
        0.0,
        0.0,
        0.0,
        0.0,
        log(cell_count),
        1.0,
        1.0 if is_calibrated else 0.0,
    )
    return shift, probability, features


def count_discontinuities(
    phase: np.ndarray,
    confidence: np.ndarray,
    rows: slice,
    min_confidence: Float32,
    min_difference: Float32,
) -> int:
    """Return the largest count, in any one of `rows`, of discontinuities in phase.

    A discontinuity is two adjacent cells that both have `min_confidence` and differ by
    `min_difference`.
    """
    width: Index = phase.shape[1]
    first_row: Index = max(rows.start, 0)
    end_row: Index = rows.stop
    phases: Floats = view_floats(phase, end_row * width)
    confidences: Floats = view_floats(confidence, end_row * width)
    max_count: Index = 0
    for row in range(first_row, end_row):
        count: Index = 0
        for index in range(row * width + 1, (row + 1) * width):
            if min(confidences[index - 1], confidences[index]) >= min_confidence:
                count += fabs(phases[index] - phases[index - 1]) >= min_difference
        max_count = max(max_count, count)
    return max_count


def compute_area_mean(cells: np.ndarray, x: float, y: float, width: float, height: float) -> float:
    """Return the mean of `cells` in a rectangle given in fractions, weighted by overlap."""
    row_count: Index = cells.shape[0]
    column_count: Index = cells.shape[1]
    values: Floats = view_floats(cells, row_count * column_count)
    total: float = 0
    area: float = 0
    for row in range(row_count):
        row_overlap: float = _compute_overlap(row, row_count, y, height)
        if row_overlap > 0:
            for column in range(column_count):
                overlap: float = row_overlap * _compute_overlap(column, column_count, x, width)
                total += overlap * values[row * column_count + column]
                area += overlap
    return total / area


@cython.cfunc
@cython.exceptval(check=False)
def _compute_overlap(index: Index, count: Index, start: float, size: float) -> float:
    """Return the overlap of cell `index` with an interval, which is widened to be not empty."""
    start = min(start, 1 - 1e-9)
    end: float = start + max(size, 1e-9)
    return max(min(end * count, index + 1.0) - max(start * count, float(index)), 0.0)


@cython.cfunc
@cython.exceptval(check=False)
def _find_quantile(
    values: Floats, weights: Floats, count: Index, sign: Float32, min_weight: float
) -> Float32:
    """Return the first value, in the order of `sign` times value, to accumulate `min_weight`."""
    best: Index = -1
    for candidate in range(count):
        limit: Float32 = sign * values[candidate]
        if best < 0 or limit < sign * values[best]:
            total: Float32 = 0
            for index in range(count):
                weight: Float32 = weights[index]
                total += weight if sign * values[index] <= limit else 0
            if total >= min_weight:
                best = candidate
    quantile: Float32 = values[max(best, 0)]
    return quantile

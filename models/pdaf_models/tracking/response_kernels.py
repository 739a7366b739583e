"""Compiled: the lens position during an exposure, and the likelihood of each lens response.

A hypothesis is an extra delay in frames and a phase gain. Arrays are C-contiguous float32.
"""

from collections.abc import Sequence

import cython
import numpy as np

if not cython.compiled:
    from math import exp, fabs, sqrt

    from pdaf_models.kernel_support import Floats, Index, view_floats

Moves = list[tuple[float, float, float]]
"""The step, the lead, and a bound on the size of the step, of each recent move."""

PHASE_MODEL_ERROR = cython.declare(cython.double, 0.15)
"""As a fraction of the travel and of the defocus."""
SATURATED_DEFOCUS_UNITS = cython.declare(cython.double, 400)
"""The defocus from which saturation adds half of the travel to the model error."""
OUTLIER_PROBABILITY = cython.declare(cython.double, 0.1)
OUTLIER_UNITS = cython.declare(cython.double, 150)
LOG_CONTRAST_PER_UNIT = cython.declare(cython.double, 0.004)
MAX_CONTRAST_TRAVEL_UNITS = cython.declare(cython.double, 120)
INVISIBLE_MOVE_PROBABILITY = cython.declare(cython.double, 0.4)


@cython.ccall
def compute_exposed_fraction(lead: float, exposure: float, row_span: float) -> float:
    """Return the fraction of a window's exposure that follows a move.

    The last row's exposure ends `lead` after the move, and the first row's `row_span` earlier.
    The arguments share one time unit.
    """
    if lead >= exposure + row_span:
        return 1.0
    area: float = _integrate_ramp(lead) - _integrate_ramp(lead - exposure)
    return (area - _integrate_ramp(lead - row_span)) / (exposure * row_span)


def compute_mean_positions(
    position: float, moves: Moves, exposure: float, row_span: float, delays: Sequence[float]
) -> list[float]:
    """Return, for each of `delays`, the mean position of a lens that `moves` take to `position`."""
    positions = []
    step: float
    lead: float
    delay: float
    for delay in delays:
        mean: float = position
        for step, lead, _ in moves:
            mean -= step * (1 - compute_exposed_fraction(lead - delay, exposure, row_span))
        positions.append(mean)
    return positions


def compute_motion_bound(
    moves: Moves, exposure: float, row_span: float, delay: float, decay: float
) -> float:
    """Return a bound on the mean distance from the last position, with ringing at rate `decay`."""
    total: float = exposure + row_span
    motion: float = 0
    lead: float
    size: float
    for _, lead, size in moves:
        end: float = max(lead - delay, 0.0)
        start: float = max(end - total, 0.0)
        fraction: float = (exp(-decay * start) - exp(-decay * end)) / (decay * total)
        motion += size * (fraction + 1 - compute_exposed_fraction(end, exposure, row_span))
    return motion


def weigh_contrast_change(
    likelihood: np.ndarray, travels: list[float], change: float, variance: float
) -> None:
    """Multiply `likelihood`, as [delay, gain], by that of a `change` of log contrast.

    `travels` is the lens travel in units at each delay, and `variance` the noise of `change`.
    """
    gain_count: Index = likelihood.shape[1]
    values: Floats = view_floats(likelihood, len(travels) * gain_count)
    unexplained: float = INVISIBLE_MOVE_PROBABILITY * _compute_student_density(change, variance)
    unexplained += 0.02 * _compute_student_density(change, 0.25)
    for delay in range(len(travels)):
        travel: float = travels[delay]
        expected: float = LOG_CONTRAST_PER_UNIT * min(fabs(travel), MAX_CONTRAST_TRAVEL_UNITS)
        density: float = _compute_student_density(change, variance + expected * expected)
        for index in range(delay * gain_count, (delay + 1) * gain_count):
            values[index] *= (1 - INVISIBLE_MOVE_PROBABILITY) * density + unexplained


def weigh_phase_change(
    likelihood: np.ndarray,
    travels: list[float],
    gains: np.ndarray,
    change: float,
    variance: float,
    defocus: float,
) -> None:
    """Multiply `likelihood`, as [delay, gain], by that of a `change` of measured defocus.

    `defocus` is the larger magnitude of the two measurements. All lengths are in units.
    """
    gain_count: Index = gains.size
    values: Floats = view_floats(likelihood, len(travels) * gain_count)
    gain_values: Floats = view_floats(gains, gain_count)
    outlier: float = _compute_student_density(change, variance + OUTLIER_UNITS * OUTLIER_UNITS)
    saturation: float = min(defocus, SATURATED_DEFOCUS_UNITS) / (2 * SATURATED_DEFOCUS_UNITS)
    for delay in range(len(travels)):
        travel: float = travels[delay]
        # Far from focus, phase is not proportional to defocus.
        nonlinearity: float = min(fabs(travel), defocus) * (PHASE_MODEL_ERROR + saturation)
        for gain in range(gain_count):
            expected: float = -travel * gain_values[gain]
            model_error: float = PHASE_MODEL_ERROR * expected
            total: float = variance + model_error * model_error + nonlinearity * nonlinearity
            inlier: float = _compute_student_density(change - expected, total)
            values[delay * gain_count + gain] *= inlier + OUTLIER_PROBABILITY * outlier


def compute_marginals(
    likelihood: np.ndarray, prior: np.ndarray, min_likelihood: float, first_delay: Index
) -> tuple[list[float], list[float]]:
    """Return the posterior by delay and by gain, without the delays before `first_delay`.

    `likelihood` is first scaled in place to a maximum of 1, and raised to `min_likelihood`.
    """
    delay_count: Index = likelihood.shape[0]
    gain_count: Index = likelihood.shape[1]
    values: Floats = view_floats(likelihood, delay_count * gain_count)
    priors: Floats = view_floats(prior, delay_count * gain_count)
    maximum: float = 1e-37
    for index in range(delay_count * gain_count):
        maximum = max(maximum, float(values[index]))
    total: float = 0
    for index in range(delay_count * gain_count):
        values[index] = max(values[index] / maximum, min_likelihood)
        if index >= first_delay * gain_count:
            total += values[index] * priors[index]
    by_delay, by_gain = [0.0] * delay_count, [0.0] * gain_count
    for delay in range(max(first_delay, 0), delay_count):
        by_delay[delay] = _sum_products(values, priors, delay * gain_count, 1, gain_count) / total
    for gain in range(gain_count):
        start: Index = max(first_delay, 0) * gain_count + gain
        count: Index = delay_count - max(first_delay, 0)
        by_gain[gain] = _sum_products(values, priors, start, gain_count, count) / total
    return by_delay, by_gain


@cython.cfunc
@cython.exceptval(check=False)
def _sum_products(first: Floats, second: Floats, start: Index, step: Index, count: Index) -> float:
    total: float = 0
    for index in range(count):
        total += first[start + index * step] * second[start + index * step]
    return total


@cython.cfunc
@cython.exceptval(check=False)
def _integrate_ramp(time: float) -> float:
    return time * time / 2 if time > 0 else 0.0


@cython.cfunc
@cython.exceptval(check=False)
def _compute_student_density(residual: float, variance: float) -> float:
    """Return Student's t density with three degrees of freedom, up to a constant factor."""
    base: float = 1 + residual * residual / (3 * variance)
    return 1 / (sqrt(variance) * base * base)

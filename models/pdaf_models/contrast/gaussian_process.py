"""Finds the highest of several local maxima of a strong contrast curve.

Two surfaces give two peaks and a deep scene gives a plateau, so no single shape fits. The curve's
logarithm is modelled as a Gaussian process, and the argmax of each posterior sample is collected.
A secondary peak keeps its probability until a lens position near it has been sampled.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pdaf_models.contrast.peak_fit import Curve, PositionHypotheses

STEP_UNITS = 5.0
MAX_POSITIONS = 128
LENGTHS_UNITS = (70.0, 140.0, 280.0)
"""Over such a distance, a curve changes by much of its range. A soft scene's is long."""
LOG_ODDS_OF_LONGER = -2.0
"""A long length scale could smooth a narrow peak away, so it needs clear evidence."""
AMPLITUDE_FRACTION = 0.4
MIN_NOISE = 0.004
SCAN_TRAVEL_UNITS, MIXING_UNITS = 30.0, 150.0
"""A sample has noise of one amplitude if the lens travelled the sum of these during its frame."""
SAMPLE_COUNT = 400
PEAK_RADIUS_UNITS = 16.0
"""Posterior maxima this near to each other belong to one peak."""
MIN_PEAK_PROBABILITY = 0.01


@dataclass(frozen=True)
class PeakPosteriorSamples:
    positions: np.ndarray
    """The argmax of each sampled curve."""
    hypothesis_index: int
    """The most probable of the `PositionHypotheses`."""

    def get_fraction_near(self, position: float, distance: float) -> float:
        return float(np.mean(np.abs(self.positions - position) <= distance))

    def find_local_maxima(self, max_count: int) -> list[float]:
        """Return up to `max_count` positions, the most probable first."""
        remaining, found = self.positions, list[float]()
        while len(found) < max_count and len(remaining):
            near = np.abs(remaining[:, None] - remaining) <= PEAK_RADIUS_UNITS
            members = remaining[near[near.sum(axis=1).argmax()]]
            if len(members) < MIN_PEAK_PROBABILITY * SAMPLE_COUNT:
                break
            found.append(float(members.mean()))
            remaining = remaining[np.abs(remaining - found[-1]) > 1.5 * PEAK_RADIUS_UNITS]
        return found


def _compute_matern_kernel(first: np.ndarray, second: np.ndarray, length: float) -> np.ndarray:
    """Return the Matérn 5/2 kernel."""
    distance = np.abs(first[:, None] - second) * (5**0.5 / length)
    kernel: np.ndarray = (1 + distance + distance**2 / 3) * np.exp(-distance)
    return kernel


@cache
def _get_normals() -> np.ndarray:
    """Return fixed normals, so that a recording replays to the same decisions."""
    return np.random.default_rng(0).standard_normal((MAX_POSITIONS, SAMPLE_COUNT))


def sample_peak_posterior(
    curve: Curve,
    low: float,
    high: float,
    min_noise: float = MIN_NOISE,
    hypotheses: PositionHypotheses | None = None,
) -> PeakPosteriorSamples:
    """Return samples of the position of the maximum of `curve`, from `low` to `high` units.

    Each of `hypotheses` contributes samples in proportion to its posterior probability.
    """
    hypotheses = hypotheses or PositionHypotheses.from_positions(curve.positions)
    values = np.maximum(curve.values, curve.noise)
    logs = np.log(values)
    amplitude = max(AMPLITUDE_FRACTION * np.ptp(logs), MIN_NOISE)
    heights = (logs - (logs.min() + logs.mean()) / 2) / amplitude
    # An exposure that mixes distant positions does not have the contrast of their mean.
    mixing = np.maximum(hypotheses.travels - SCAN_TRAVEL_UNITS, 0) / MIXING_UNITS
    variances = (np.hypot(curve.noise / values, min_noise) / amplitude) ** 2 + mixing.clip(
        0, 1
    ) ** 2
    grid = np.linspace(low, high, min(int((high - low) / STEP_UNITS) + 2, MAX_POSITIONS))

    def compute_covariance(index: int, length: float) -> np.ndarray:
        positions = hypotheses.positions[index]
        covariance = _compute_matern_kernel(positions, positions, length)
        covariance += np.diag(variances[index])
        return covariance

    def compute_log_likelihood(index: int, length: float) -> float:
        expected = compute_covariance(index, length)
        cost = heights @ np.linalg.solve(expected, heights) + np.linalg.slogdet(expected)[1]
        return float(LOG_ODDS_OF_LONGER * LENGTHS_UNITS.index(length) - cost / 2)

    def sample_maxima(index: int, length: float, count: int) -> np.ndarray:
        to_samples = _compute_matern_kernel(grid, hypotheses.positions[index], length)
        weights = np.linalg.solve(compute_covariance(index, length), to_samples.T).T
        covariance = _compute_matern_kernel(grid, grid, length) - weights @ to_samples.T
        factor = np.linalg.cholesky(covariance + 1e-8 * np.eye(len(grid)))
        curves = (weights @ heights)[:, None] + factor @ _get_normals()[: len(grid), :count]
        maxima: np.ndarray = grid[curves.argmax(axis=0)]
        return maxima

    fits = [
        max((compute_log_likelihood(index, length), length) for length in LENGTHS_UNITS)
        for index in range(len(variances))
    ]
    log_posteriors = hypotheses.log_priors + [log_likelihood for log_likelihood, _ in fits]
    fractions = np.exp(log_posteriors - np.logaddexp.reduce(log_posteriors))
    maxima = [
        sample_maxima(index, length, round(fraction * SAMPLE_COUNT))
        for index, ((_, length), fraction) in enumerate(zip(fits, fractions, strict=True))
        if fraction >= MIN_PEAK_PROBABILITY
    ]
    return PeakPosteriorSamples(np.concatenate(maxima), int(fractions.argmax()))

"""The estimator of Chan, Huang and Chen (2017), as the paper's agent uses it.

Each sub-image pair gets a fully whitened 2-D phase correlation. The row of zero vertical shift is
smoothed with a Gaussian and its peak interpolated; the sub-images' shifts are then averaged.

The Gaussian's width is not published. This width, no taper, and a search limited to the shifts
that the optics can give, were the most accurate choices on training scenes.
"""

import math

import numpy as np

SMOOTHING_COLUMNS = 1.0


def measure_paper_shift(planes: np.ndarray, max_shift: float = math.inf) -> float:
    """Return the shift in assembled columns of `planes`, as [side, pair, row, column]."""
    _, pairs, _, columns = planes.shape
    left, right = np.fft.rfft2(planes.astype(np.float32))
    cross = left.conj() * right
    zero_row = (cross / (np.abs(cross) + 1e-12)).mean(axis=1)
    gaussian = np.exp(-2 * (np.pi * SMOOTHING_COLUMNS * np.fft.rfftfreq(columns)) ** 2)
    correlation = np.fft.irfft(zero_row * gaussian, columns)
    max_lag = math.ceil(min(max_shift / pairs, (columns - 1) // 2))
    lags = np.arange(-max_lag, max_lag + 1)
    peaks = lags[correlation[:, lags].argmax(axis=1)]
    neighbours = (peaks[:, None] + [-1, 0, 1]) % columns
    before, top, after = np.take_along_axis(correlation, neighbours, axis=1).T
    fraction = 0.5 * (before - after) / np.minimum(before - 2 * top + after, -1e-12)
    return float((peaks + np.clip(fraction, -1, 1)).mean() * pairs)

"""Locates the contrast peak, with its probability, from samples at several lens positions.

Peaks of several widths are fitted at every position, and each position is weighted by the
likelihood ratio against a flat curve. A few samples of a strong peak suffice, many samples of a
faint one accumulate, and a blank wall leaves the prior unchanged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pdaf_models.contrast.metric import BINNING, NOISE_FACTOR, TRIMMED_FRACTION
from pdaf_models.observation import Contrast

Samples = Sequence[tuple[float, Contrast]]

WIDTHS_UNITS = np.array([10.0, 20.0, 40.0, 80.0, 160.0])
STEP_UNITS = 3.0
OVERRUN_UNITS = 150.0
"""How far beyond the samples a peak may be."""
RELATIVE_NOISE = 0.001
"""Flicker and exposure drift cause at least this much, for any pixel count."""
SHAPE_ERROR = 0.03
"""Real peaks deviate from the fitted shape by about this fraction of their height."""
STRONG_SIGMAS = 25.0
NEAR_TOP_UNITS = 80.0
PEAK_LOG_PRIOR_ODDS = -2.0
"""Log prior odds of a peak against a flat curve. Penalises the fitted amplitude."""
CLEAR_SIGMAS = 5.0
DETAIL_GAIN = 1.6
"""Binning retains at least this many times more of real detail than of noise."""
MAX_VARIANCE_INFLATION = 4.0
HIGHLIGHT_BLOOM_RATIO = 1.01
HIGHLIGHT_ENERGY = 3.0
"""Ten times the binned gradient energy of a high-contrast scene."""
HIGHLIGHT_EDGE_PIXELS = 4000


@dataclass(frozen=True)
class Curve:
    positions: np.ndarray
    values: np.ndarray
    pixels: float

    @property
    def noise(self) -> float:
        fraction = max(NOISE_FACTOR / math.sqrt(self.pixels), RELATIVE_NOISE)
        return max(float(self.values.min()) * fraction, 1e-12)


@dataclass(frozen=True)
class PositionHypotheses:
    """Where the samples may have been taken, given an uncertain lens delay."""

    positions: np.ndarray
    """As [hypothesis, sample]."""
    log_priors: np.ndarray
    travels: np.ndarray
    """How far the lens moved during or just before each exposure, as [hypothesis, sample]."""

    @classmethod
    def from_positions(cls, positions: np.ndarray) -> Self:
        return cls(positions[None], np.zeros(1), np.zeros((1, len(positions))))


@dataclass(frozen=True)
class Peak:
    positions: np.ndarray
    probabilities: np.ndarray
    """That focus is at each position."""
    sigmas: float
    """The height of the best fit, in standard deviations of the noise."""
    hypothesis_index: int
    """The most probable of the `PositionHypotheses`."""

    @property
    def position(self) -> float:
        """The mean around the mode, which a distant secondary peak does not shift."""
        mode_index = np.convolve(self.probabilities, np.hanning(21), "same").argmax()
        near = slice(max(mode_index - 10, 0), mode_index + 11)
        return float(np.average(self.positions[near], weights=self.probabilities[near]))

    def get_probability_between(self, low: float, high: float) -> float:
        return float(self.probabilities[(self.positions >= low) & (self.positions <= high)].sum())

    def get_credible_interval(self, excluded: float) -> tuple[float, float]:
        """Return the interval that holds all but `excluded` of the probability."""
        ends = np.searchsorted(np.cumsum(self.probabilities), (excluded / 2, 1 - excluded / 2))
        low, high = self.positions.take(ends, mode="clip").tolist()
        return low, high


@dataclass(frozen=True)
class Prior:
    """An estimate from phase: Student's t around `centre`, plus a small uniform part."""

    centre: float
    error: float
    below: float
    above: float
    """How far focus may be to each side."""

    def compute_density(self, positions: np.ndarray) -> np.ndarray:
        density: np.ndarray = (1 + ((positions - self.centre) / self.error) ** 2 / 3) ** -2
        density += 2e-5 * self.error
        return density


def is_dominated_by_highlights(contrast: Contrast) -> bool:
    """Return whether nearly all the signal is from a few lamps on black."""
    return contrast.very_coarse > HIGHLIGHT_ENERGY


def build_sharpness_curve(samples: Samples) -> Curve:
    """Return fine contrast, or a metric that saturated highlights do not distort."""
    positions, fine, coarse, very_coarse, trimmed = np.array(
        [(lens, c.shading_corrected, c.coarse, c.very_coarse, c.trimmed) for lens, c in samples]
    ).T
    pixels, top = samples[0][1].pixels, trimmed.argmax()
    if not _has_clipping(samples):
        return Curve(positions, fine, pixels)
    if all(is_dominated_by_highlights(contrast) for _, contrast in samples):
        return Curve(positions, fine / very_coarse, HIGHLIGHT_EDGE_PIXELS)
    # A saturated highlight grows as it blurs, and so gains coarse contrast on both sides of focus.
    sides = positions < positions[top], positions > positions[top]
    if min(coarse[side].max(initial=0) for side in sides) > HIGHLIGHT_BLOOM_RATIO * coarse[top]:
        return Curve(positions, trimmed, pixels * TRIMMED_FRACTION)
    return Curve(positions, fine, pixels)


def find_peak(
    samples: Samples,
    prior: Prior | None = None,
    within: tuple[float, float] | None = None,
    hypotheses: PositionHypotheses | None = None,
) -> Peak:
    """Return the posterior of focus `within` two positions; by default, around the samples."""
    curve = build_sharpness_curve(samples)
    hypotheses = hypotheses or PositionHypotheses.from_positions(curve.positions)
    low, high = within or (
        curve.positions.min() - OVERRUN_UNITS,
        curve.positions.max() + OVERRUN_UNITS,
    )
    positions = np.arange(low, high + STEP_UNITS, STEP_UNITS)
    coarse = np.array([contrast.coarse for _, contrast in samples])
    # Hot pixels flicker far more than other noise, but binning reduces them as it does any noise.
    has_detail = np.ptp(coarse) * BINNING**2 > DETAIL_GAIN * np.ptp(curve.values)
    evidence, sigmas = _compute_evidence(curve, hypotheses, positions, has_detail)
    if sigmas < STRONG_SIGMAS and has_detail and not _has_clipping(samples):
        binned = Curve(curve.positions, coarse, curve.pixels / BINNING**2)
        more, coarse_sigmas = _compute_evidence(binned, hypotheses, positions, has_detail)
        evidence, sigmas = evidence + more, max(sigmas, coarse_sigmas)
    return _make_peak(positions, evidence + hypotheses.log_priors[:, None], sigmas, prior)


def find_wide_peak(samples: Samples, prior: Prior | None, within: tuple[float, float]) -> Peak:
    """Return the posterior from the 9x binned contrast, which a very faint scene still has."""
    lenses, values = np.array([(lens, contrast.very_coarse) for lens, contrast in samples]).T
    positions = np.arange(within[0], within[1] + STEP_UNITS, STEP_UNITS)
    curve = Curve(lenses, values, samples[0][1].pixels / BINNING**4)
    hypotheses = PositionHypotheses.from_positions(lenses)
    return _make_peak(positions, *_compute_evidence(curve, hypotheses, positions, True), prior)


def _make_peak(
    positions: np.ndarray, evidence: np.ndarray, sigmas: float, prior: Prior | None
) -> Peak:
    joint = np.exp(evidence - evidence.max()) * (prior.compute_density(positions) if prior else 1)
    return Peak(positions, joint.sum(axis=0) / joint.sum(), sigmas, int(joint.sum(axis=1).argmax()))


def _has_clipping(samples: Samples) -> bool:
    return any(contrast.clipped for _, contrast in samples)


def _compute_evidence(
    curve: Curve, hypotheses: PositionHypotheses, positions: np.ndarray, has_detail: bool
) -> tuple[np.ndarray, float]:
    """Return the log likelihood of a peak, as [hypothesis, position], and its best significance."""
    at, values, noise = curve.positions, curve.values, curve.noise
    height = float(np.ptp(values)) * has_detail
    deviations = np.full_like(values, math.hypot(noise, SHAPE_ERROR * height))
    if height > STRONG_SIGMAS * noise:
        # Far from its top, a strong curve is dominated by other surfaces.
        deviations *= 1 + ((at - at[values.argmax()]) / NEAR_TOP_UNITS) ** 2
    weights = deviations**-2
    distances = hypotheses.positions[:, None] - positions[:, None]
    shapes = 1 / (1 + distances**2 / WIDTHS_UNITS[:, None, None, None] ** 2)
    shapes -= (shapes @ weights / weights.sum())[..., None]
    centred = values - values @ weights / weights.sum()
    explained = np.maximum(shapes @ (weights * centred), 0) ** 2 / (shapes**2 @ weights + 1e-30)
    misfit = max((centred**2 @ weights - explained.max()) / max(len(at) - 4, 1), 1)
    if not has_detail:  # excess noise is estimated from few samples, and may be larger
        misfit *= min(misfit, MAX_VARIANCE_INFLATION)
    fits = np.logaddexp.reduce(explained / misfit / 2) - math.log(len(WIDTHS_UNITS))
    sigmas = math.sqrt(explained.max() / misfit) * deviations.min() / noise
    return np.logaddexp(fits + PEAK_LOG_PRIOR_ODDS, 0), sigmas

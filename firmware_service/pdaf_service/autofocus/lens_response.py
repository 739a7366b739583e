"""Estimates, while running, how late and how strongly the frames respond to lens moves.

A profile's delay may be wrong, a nominal DCC may have any size or sign, and a sensor may lack its
PD pixels. A grid of (extra delay, phase gain) hypotheses is weighed by each pair of consecutive
frames: phase must change by gain times the lens travel, and contrast only if the lens moved.
"""

import bisect
import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np

from pdaf_calibration.lens_history import Exposure
from pdaf_models.observation import DELAYS, INDEX, Observation, PhaseStatus
from pdaf_models.tracking.response_kernels import (
    compute_marginals,
    weigh_contrast_change,
    weigh_phase_change,
)

DELAY_PRIOR = (
    0.004,
    0.03,
    0.01,
    0.08,
    0.03,
    0.6,
    0.05,
    0.04,
    0.02,
    0.08,
    0.01,
    0.005,
    0.008,
    0.002,
)
"""Of each of `DELAYS`."""
GAINS = (-2.0, -1.0, -0.5, 0.0, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0)
NOMINAL_GAIN_PRIOR = np.array([0.01, 0.03, 0.01, 0.03, 0.04, 0.1, 0.2, 0.3, 0.18, 0.08, 0.02])
MEASURED_GAIN_PRIOR = np.array([1e-4, 1e-4, 1e-4, 1e-3, 0.003, 0.03, 0.2, 0.55, 0.19, 0.02, 0.003])
ZERO_GAIN_INDEX = GAINS.index(0.0)
PLAUSIBLE_PROBABILITY = 0.05
MAX_LOG_EVIDENCE = 12.0
"""Caps the accumulated evidence, so that a wrong estimate is corrected within a few moves."""
MIN_TRAVEL_UNITS = 15.0
VERIFIED_MAX_PROBABILITY, UNVERIFIED_MIN_PROBABILITY, REJECTED_MIN_PROBABILITY = 0.003, 0.02, 0.9
"""Of a gain of zero."""
LOG_CONTRAST_NOISE, MIN_CHANGE_SIGMAS = 0.02, 2.0
MAX_ERROR_UNITS = 100.0
MIN_CHANGE_ERRORS, MIN_CHANGE_UNITS = 2.3, 25.0
"""Phase has changed once a reading differs from the subject's first by both."""
WEAK_ERROR_UNITS = 40.0
"""With a larger error, a lock rests on contrast, and phase need not be seen to change."""
_GAIN_ARRAY = np.array(GAINS, np.float32)
_BAND_INDICES = INDEX["band0_log_contrast"], INDEX["band1_log_contrast"]


@dataclass(slots=True)
class _Sample:
    exposure: Exposure
    observation: Observation


class LensResponseEstimator:
    def __init__(self, units_per_code: float, is_dcc_measured: bool):
        self.extra_delay = 0.0
        """The most probable delay beyond the profile's, in frames."""
        self.max_extra_delay = 1.0
        """The longest that is still plausible."""
        self.delay_probabilities: tuple[float, ...] = DELAY_PRIOR
        self.phase_gain = 1.0
        self._status = PhaseStatus.UNVERIFIED
        self._units_per_code = units_per_code
        gain_prior = MEASURED_GAIN_PRIOR if is_dcc_measured else NOMINAL_GAIN_PRIOR
        self._prior = np.outer(DELAY_PRIOR, gain_prior).astype(np.float32)
        self._likelihood = np.ones_like(self._prior)
        self._previous: _Sample | None = None
        self._is_converged = False
        self._first_defocus: float | None = None
        self._has_phase_changed = self._is_phase_weak = False

    @property
    def phase_status(self) -> PhaseStatus:
        """A measured DCC makes a gain of zero improbable, but only a reading can verify phase."""
        is_credible = self._has_phase_changed or self._is_phase_weak
        if self._status == PhaseStatus.VERIFIED and not is_credible:
            return PhaseStatus.UNVERIFIED
        return self._status

    def discard_previous_frame(self) -> None:
        """Call this when the next frame may show another subject."""
        self._previous = self._first_defocus = None

    def update(self, exposure: Exposure, observation: Observation) -> None:
        """Weigh the hypotheses by the change since the previous frame of a still subject."""
        if observation.features and not self._has_phase_changed:
            self._compare_with_first(observation.defocus, observation.get_feature("error"))
        previous, self._previous = self._previous, _Sample(exposure, observation)
        if previous is None or not (exposure.moves or previous.exposure.moves):
            return
        if self._is_converged and self._is_predicted(previous, self._previous):
            return
        starts, ends = (
            previous.exposure.compute_positions(DELAYS),
            exposure.compute_positions(DELAYS),
        )
        travels = [(b - a) * self._units_per_code for a, b in zip(starts, ends, strict=True)]
        if max(map(abs, travels)) < MIN_TRAVEL_UNITS:
            return
        before = previous.observation
        if contrast_change := _measure_contrast_change(before, observation):
            weigh_contrast_change(self._likelihood, travels, *contrast_change)
        if _has_clear_phase(before) and _has_clear_phase(observation):
            start, end = before.defocus, observation.defocus
            variance = before.get_feature("error") ** 2 + observation.get_feature("error") ** 2 + 9
            defocus = max(abs(start), abs(end))
            weigh_phase_change(
                self._likelihood, travels, _GAIN_ARRAY, end - start, variance, defocus
            )
        self._summarise(exposure.min_extra_delay)

    def _compare_with_first(self, defocus: float, error: float) -> None:
        if self._first_defocus is None:
            self._first_defocus = defocus
        self._is_phase_weak = error > WEAK_ERROR_UNITS
        min_change = max(MIN_CHANGE_ERRORS * error, MIN_CHANGE_UNITS)
        self._has_phase_changed = abs(defocus - self._first_defocus) > min_change

    def _is_predicted(self, previous: _Sample, current: _Sample) -> bool:
        before, after = previous.observation, current.observation
        if not (before.features and after.features):
            return False
        expected = self.phase_gain * (before.lens - after.lens)
        noise = before.get_feature("error") + after.get_feature("error")
        return abs(after.defocus - before.defocus - expected) < 0.4 * abs(expected) + 2 * noise + 10

    def _summarise(self, min_extra_delay: float) -> None:
        first_delay = bisect.bisect_left(DELAYS, min_extra_delay - 0.2)
        by_delay, by_gain = compute_marginals(
            self._likelihood, self._prior, math.exp(-MAX_LOG_EVIDENCE), first_delay
        )
        self.extra_delay = DELAYS[by_delay.index(max(by_delay))]
        cumulative = list(itertools.accumulate(by_delay))
        late_index = bisect.bisect_left(cumulative, 1 - PLAUSIBLE_PROBABILITY)
        self.max_extra_delay = max(DELAYS[late_index], self.extra_delay)
        self.delay_probabilities = tuple(by_delay)
        zero_probability = by_gain[ZERO_GAIN_INDEX]
        if zero_probability > REJECTED_MIN_PROBABILITY:
            self._status = PhaseStatus.REJECTED
        elif zero_probability < VERIFIED_MAX_PROBABILITY:
            self._status = PhaseStatus.VERIFIED
        elif zero_probability > UNVERIFIED_MIN_PROBABILITY or self._status == PhaseStatus.REJECTED:
            self._status = PhaseStatus.UNVERIFIED
        is_negative = sum(by_gain[:ZERO_GAIN_INDEX]) >= 0.9
        start, stop = (0, ZERO_GAIN_INDEX) if is_negative else (ZERO_GAIN_INDEX + 1, len(GAINS))
        weights = by_gain[start:stop]
        self.phase_gain = sum(map(operator.mul, GAINS[start:stop], weights)) / sum(weights)
        self._is_converged = (
            self.phase_status == PhaseStatus.VERIFIED
            and self.max_extra_delay - self.extra_delay <= 0.5
        )


def _has_clear_phase(observation: Observation) -> bool:
    """Weak phase shrinks towards zero, which would be taken for a lens that has not moved."""
    is_precise = observation.get_feature("error") < MAX_ERROR_UNITS
    return observation.has_trusted_phase and (
        is_precise or bool(observation.get_feature("is_grid"))
    )


def _measure_contrast_change(before: Observation, after: Observation) -> tuple[float, float] | None:
    """Return a significant change of log contrast and its noise variance.

    No change is no evidence, because a faint scene changes little when the lens moves.
    """
    if before.contrast and after.contrast:
        change = math.log((after.contrast.coarse + 1e-9) / (before.contrast.coarse + 1e-9)) / 2
        noise = 4 / math.sqrt(after.contrast.pixels)
    elif before.features and after.features:
        change = max((after.features[i] - before.features[i] for i in _BAND_INDICES), key=abs)
        is_grid = after.get_feature("is_grid")
        noise = 0.05 if is_grid else math.exp(-after.get_feature("log_samples") / 2) / 2
    else:
        return None
    variance = noise**2 + LOG_CONTRAST_NOISE**2
    return (change, variance) if change**2 > MIN_CHANGE_SIGMAS**2 * variance else None

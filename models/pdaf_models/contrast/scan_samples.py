"""The contrast samples of a cycle, whose lens positions depend on an uncertain delay."""

from dataclasses import dataclass, field

import numpy as np

from pdaf_models.contrast.peak_fit import PositionHypotheses
from pdaf_models.observation import DELAYS, Contrast, Observation

PRIOR_EXPONENT = 0.6
"""Tempers the engine's probabilities, which weak phase makes overconfident."""
MIN_PRIOR_RATIO = 0.02
"""To the most probable hypothesis."""
TRAVEL_DELAYS = -0.3, 0.8
"""A move this many frames from an exposure still disturbs it, by timing error or by ringing."""


@dataclass(slots=True)
class ScanSamples:
    samples: list[tuple[float, Contrast]] = field(default_factory=list)
    """With the positions of the most probable delay."""
    lenses_by_delay: list[tuple[float, ...]] = field(default_factory=list)
    delay_probabilities: tuple[float, ...] = ()

    def add(self, observation: Observation) -> None:
        """Append the observation's contrast, unless it is a recorded sweep's repeat of a frame."""
        contrast = observation.contrast
        if contrast and all(contrast != earlier for _, earlier in self.samples):
            self.samples.append((observation.lens, contrast))
            self.lenses_by_delay.append(
                observation.lens_by_delay or (observation.lens,) * len(DELAYS)
            )
            self.delay_probabilities = observation.delay_probabilities

    def get_hypotheses(self) -> PositionHypotheses:
        """Return the samples' positions under each plausible delay."""
        if not self.delay_probabilities:
            return PositionHypotheses.from_positions(np.array([lens for lens, _ in self.samples]))
        priors = np.array(self.delay_probabilities) ** PRIOR_EXPONENT
        is_plausible = priors > MIN_PRIOR_RATIO * priors.max()
        delays = np.array(DELAYS)[is_plausible]

        def interpolate_positions(offset: float) -> np.ndarray:
            rows = [np.interp(delays + offset, DELAYS, lenses) for lenses in self.lenses_by_delay]
            return np.transpose(rows)

        positions = interpolate_positions(0)
        early, late = map(interpolate_positions, TRAVEL_DELAYS)
        travels = np.maximum(abs(early - positions), abs(late - positions))
        return PositionHypotheses(positions, np.log(priors[is_plausible]), travels)

    def set_positions(self, positions: np.ndarray) -> None:
        pairs = zip(positions.tolist(), self.samples, strict=True)
        self.samples = [(lens, contrast) for lens, (_, contrast) in pairs]

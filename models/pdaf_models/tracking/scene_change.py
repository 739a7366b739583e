"""Detects that the window's contrast or brightness differs from its value at the last lock.

The reference starts from the frame that supported the lock, and stops learning after a few frames,
so that a slow defocus cannot be absorbed into it. The noise is estimated from consecutive frames.
"""

import math
from dataclasses import dataclass, field

from pdaf_models.contrast.metric import BINNING
from pdaf_models.observation import BANDS, INDEX, Observation

MIN_LOG_BAND_CHANGE = 0.12
MIN_LOG_DETAIL_CHANGE, MIN_LOG_CONTRAST_CHANGE = 0.08, 0.01
"""In a faint image most of the contrast is noise, which neither focus nor shake changes."""
MIN_LOG_CONTRAST_TOLERANCE = 0.004
MIN_LOG_BRIGHTNESS_CHANGE = 0.35
NOISE_SIGMAS = 3.5
SUSTAINED_SIGMAS = 1.5
"""A change this small raises an alarm if it is sustained."""
SUSPECT_LEVEL, ALARM_LEVEL, MAX_LEVEL = 0.6, 2.0, 2.5
"""Accumulated excess, in thresholds."""
ABRUPT_FACTOR, ABRUPT_SIGMAS = 2.0, 4.0
STEADY_FRACTION = 0.4
REFERENCE_FRAMES = 10
NOISE_PRIOR_FRAMES, MAX_NOISE_FRAMES = 3, 60
INITIAL_NOISE_FRACTION = 0.5
MIN_LOG_RECOVERY_STEP, RECOVERY_FRAMES = 0.015, 5
_BAND_INDICES = [INDEX[f"band{band}_log_contrast"] for band in range(BANDS)]


@dataclass(slots=True)
class CusumDetector:
    """A two-sided cumulative sum on one quantity."""

    mean: float
    last_value: float
    min_change: float
    variance: float
    count: int = 1
    reference_count: int = 1
    """The frames in `mean`. It leaves out those that may be the start of a change."""
    rise: float = 0.0
    fall: float = 0.0

    def update(self, value: float) -> float:
        """Return the accumulated excess, in thresholds."""
        deviation = math.sqrt(self.variance * (1 + 1 / self.reference_count))
        threshold = max(self.min_change, NOISE_SIGMAS * deviation)
        allowance = max(self.min_change, SUSTAINED_SIGMAS * deviation)
        change = value - self.mean
        self.rise = min(max(self.rise + (change - allowance) / threshold, 0), MAX_LEVEL)
        self.fall = min(max(self.fall - (change + allowance) / threshold, 0), MAX_LEVEL)
        level = max(self.rise, self.fall)
        if level < SUSPECT_LEVEL:
            self.count += 1
            if self.reference_count < REFERENCE_FRAMES and not level:
                self.reference_count += 1
                self.mean += change / self.reference_count
            weight = 1 / min(self.count + NOISE_PRIOR_FRAMES, MAX_NOISE_FRAMES)
            self.variance += weight * ((value - self.last_value) ** 2 / 2 - self.variance)
            self.last_value = value
        return level


@dataclass(slots=True)
class SceneChangeDetector:
    contrast_tolerances: tuple[float, ...] = ()
    """The changes of fine and coarse log contrast that mean a defocus, if a cycle measured them."""
    detectors: dict[str, CusumDetector] = field(default_factory=dict)
    level: float = 0.0
    is_abrupt: bool = False
    """The scene changed within the last frame, as when an occluder enters."""
    is_contrast_steady: bool = False
    """The image's contrast was measured, and is within its noise of the reference."""
    drift_detector: CusumDetector | None = None
    brightness_offset: float = 0.0
    recovery_frames: int = 0
    """Counts down once brightness stops returning to the reference, as auto-exposure makes it."""

    @property
    def has_drifted(self) -> bool:
        """Contrast has changed measurably, though perhaps by no more than shake changes it."""
        drift = self.drift_detector
        return drift is not None and max(drift.rise, drift.fall) > SUSPECT_LEVEL

    @property
    def is_suspect(self) -> bool:
        return self.level > SUSPECT_LEVEL

    def update(self, observation: Observation) -> bool:
        """Return whether the scene differs from the reference, which the first call sets."""
        was_suspect, self.level, self.is_abrupt = self.is_suspect, 0.0, False
        self.is_contrast_steady = False
        quantities = _get_quantities(observation)
        if "scale1" in quantities:
            self._update_drift(quantities["scale1"][0], quantities["scale1"][2])
            self._update_recovery(quantities["brightness"][0])
        for name, (value, min_change, noise) in quantities.items():
            if detector := self.detectors.get(name):
                deviation = math.sqrt(detector.variance)
                max_step = max(ABRUPT_FACTOR * min_change, ABRUPT_SIGMAS * deviation)
                self.is_abrupt |= not was_suspect and abs(value - detector.last_value) > max_step
                if name == "scale1":
                    tolerance = max(STEADY_FRACTION * min_change, SUSTAINED_SIGMAS * deviation)
                    self.is_contrast_steady = abs(value - detector.mean) < tolerance
                self.level = max(self.level, detector.update(value))
            else:
                tolerances = dict(zip(("scale0", "scale1"), self.contrast_tolerances, strict=False))
                tolerance = max(tolerances.get(name, math.inf), MIN_LOG_CONTRAST_TOLERANCE)
                min_change = min(min_change, tolerance)
                variance = max(noise, INITIAL_NOISE_FRACTION * min_change) ** 2
                self.detectors[name] = CusumDetector(value, value, min_change, variance)
        return self.level > ALARM_LEVEL

    def _update_recovery(self, brightness: float) -> None:
        reference = self.detectors.get("brightness")
        offset = abs(brightness - reference.mean) if reference else 0.0
        is_returning = self.brightness_offset - offset > MIN_LOG_RECOVERY_STEP
        self.recovery_frames = RECOVERY_FRAMES if is_returning else max(self.recovery_frames - 1, 0)
        self.brightness_offset = offset

    def _update_drift(self, value: float, noise: float) -> None:
        if self.drift_detector is None:
            self.drift_detector = CusumDetector(value, value, MIN_LOG_CONTRAST_TOLERANCE, noise**2)
        self.drift_detector.update(value)


def _get_quantities(observation: Observation) -> dict[str, tuple[float, float, float]]:
    """Return each quantity's value, smallest visible change, and expected noise."""
    quantities = {}
    if features := observation.features:
        noise = 0.5 * math.exp(-features[INDEX["log_samples"]] / 2)
        brightness = features[INDEX["log_brightness"]]
        quantities["pd_brightness"] = brightness, MIN_LOG_BRIGHTNESS_CHANGE, 0.0
        for band, index in enumerate(_BAND_INDICES):
            quantities[f"band{band}"] = features[index], MIN_LOG_BAND_CHANGE, noise
    if contrast := observation.contrast:
        # Binning divides the energy of noise by a known factor, so the remainder is detail.
        coarse_detail = contrast.coarse - contrast.fine / BINNING**2
        scales = (
            (contrast.fine, coarse_detail),
            (contrast.coarse, coarse_detail),
            (contrast.very_coarse, contrast.very_coarse - contrast.fine / BINNING**4),
        )
        for level, (energy, detail) in enumerate(scales):
            min_change = MIN_LOG_DETAIL_CHANGE * min(detail / (energy + 1e-9), 1)
            quantities[f"scale{level}"] = (
                math.log(energy + 1e-9) / 2,
                max(min_change, MIN_LOG_CONTRAST_CHANGE),
                BINNING**level / math.sqrt(contrast.pixels),
            )
        quantities["brightness"] = math.log(contrast.brightness), MIN_LOG_BRIGHTNESS_CHANGE, 0.0
    return quantities

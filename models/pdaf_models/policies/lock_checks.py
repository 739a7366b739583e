"""Checks of a contrast peak against one frame with the lens at rest on it."""

import math
import operator
import statistics

from pdaf_models.contrast.metric import BINNING
from pdaf_models.contrast.peak_fit import Samples, build_sharpness_curve
from pdaf_models.observation import MISS_UNITS, Contrast, Observation, PhaseStatus
from pdaf_models.policies.base import TravelLimits
from pdaf_models.tracking.motion_filter import get_corrected_phase
from pdaf_models.tuning import SearchTuning

NOISE_SIGMAS, PHASE_SIGMAS = 3.0, 2.0
MAX_BRIGHTNESS_RATIO = 2.0
END_UNITS = 25.0
"""A peak this near to a limit has no slope on that side."""
SLOPE_UNITS = 130.0
MIN_SLOPE_UNITS = 25.0
TOLERANCE_UNITS = 25.0
MAX_SLOPE_RATIO, MIN_STEP_SLOPE = 4.0, 0.008
"""Log contrast for each unit. A scene that changed during a scan leaves a step on one side."""
MAX_WEAK_PEAK_RATIO = 1.25
MIN_VERY_COARSE_RATIO = 1.03
SEARCH_END_UNITS = 60.0


def is_peak_reproduced(samples: Samples, lens: float, rest: Contrast, tuning: SearchTuning) -> bool:
    """Return whether `rest`, at `lens` units, shows the scanned scene at its highest contrast."""
    curve = build_sharpness_curve([*samples, (lens, rest)])
    low, high = float(curve.values[:-1].min()), float(curve.values[:-1].max())
    required = low + tuning.min_rest_contrast_fraction * (high - low) - NOISE_SIGMAS * curve.noise
    ratio = rest.brightness / statistics.median(contrast.brightness for _, contrast in samples)
    return curve.values[-1] >= required and abs(math.log(ratio)) < math.log(MAX_BRIGHTNESS_RATIO)


def _find_neighbours(samples: Samples, lens: float) -> list[tuple[float, Contrast]]:
    """Return the distance and the contrast of the nearest sample on each slope of a peak."""
    neighbours = []
    for side in -1, 1:
        candidates = [
            (distance, contrast)
            for position, contrast in samples
            if MIN_SLOPE_UNITS < (distance := side * (position - lens)) < SLOPE_UNITS
        ]
        neighbours += sorted(candidates, key=operator.itemgetter(0))[:1]
    return neighbours


def _compute_log_ratio(first: float, second: float) -> float:
    return math.log((first + 1e-9) / (second + 1e-9))


def is_peak_one_sided(samples: Samples, lens: float, rest: Contrast) -> bool:
    """Return whether contrast falls far more steeply on one side of `lens` units."""
    slopes = [
        _compute_log_ratio(rest.coarse, contrast.coarse) / distance
        for distance, contrast in _find_neighbours(samples, lens)
    ]
    return len(slopes) == 2 and max(slopes) > max(MIN_STEP_SLOPE, MAX_SLOPE_RATIO * min(slopes))


def estimate_contrast_tolerances(
    samples: Samples, lens: float, rest: Contrast
) -> tuple[float, ...]:
    """Return the drop of fine and of coarse log amplitude at `TOLERANCE_UNITS` from the peak.

    The peak is taken as a parabola. The result is empty if no sample is on its slopes.
    """
    drops = [
        [
            _compute_log_ratio(*energies) / 2 * (TOLERANCE_UNITS / distance) ** 2
            for energies in ((rest.fine, contrast.fine), (rest.coarse, contrast.coarse))
        ]
        for distance, contrast in _find_neighbours(samples, lens)
    ]
    return tuple(map(statistics.fmean, zip(*drops, strict=True)))


def is_subject_beyond_limits(
    samples: Samples, observation: Observation, limits: TravelLimits, tuning: SearchTuning
) -> bool:
    """Return whether the peak is only the best that a subject beyond the limits allows.

    Such a subject gives a slow rise towards a limit or, if it is periodic, spurious local peaks.
    """
    lens = observation.lens
    is_at_end = any(
        abs(limits.clip_to_margins(lens + side * END_UNITS) - lens) < END_UNITS - 1
        for side in (-1, 1)
    )
    if observation.features and observation.phase_status != PhaseStatus.REJECTED:
        defocus, error = get_corrected_phase(observation)
        focus = lens + defocus
        if abs(focus - limits.clip_to_margins(focus)) > MISS_UNITS + PHASE_SIGMAS * error:
            return True
    if observation.contrast is None:
        return False
    if _is_very_coarse_contrast_highest_at_end(samples, observation.contrast, limits):
        return True
    highest_lens, highest = max(
        [*samples, (lens, observation.contrast)], key=lambda sample: sample[1].fine
    )
    is_outside = not limits.low + END_UNITS < highest_lens < limits.high - END_UNITS
    if (
        is_outside
        and not highest.clipped
        and highest.fine > MAX_WEAK_PEAK_RATIO * observation.contrast.fine
    ):
        return True
    if not is_at_end:
        return False
    nearby = [contrast for position, contrast in samples if abs(position - lens) < SLOPE_UNITS]
    fine = [contrast.fine for contrast in nearby]
    # Binning divides the energy of noise by a known factor, so the remainder is detail.
    noise = min(contrast.fine for _, contrast in samples) / BINNING**2
    detail = [contrast.coarse - noise for contrast in nearby]
    return not any(
        min(values, default=math.inf) < tuning.max_end_slope_ratio * peak
        for values, peak in (
            (fine, observation.contrast.fine),
            (detail, observation.contrast.coarse - noise),
        )
    )


def _is_very_coarse_contrast_highest_at_end(
    samples: Samples, rest: Contrast, limits: TravelLimits
) -> bool:
    """Return whether a weak peak lies on a slope of the 9x binned contrast that reaches a limit."""
    if not samples:
        return False
    positions = [position for position, _ in samples]
    lens, highest = max(samples, key=lambda sample: sample[1].very_coarse)
    min_ratio = MIN_VERY_COARSE_RATIO + NOISE_SIGMAS * BINNING**2 / math.sqrt(rest.pixels) * (
        rest.fine / BINNING**4 / max(rest.very_coarse, 1e-12)
    )
    return (
        not highest.clipped
        and max(positions) - min(positions) > 2 * SLOPE_UNITS
        and highest.very_coarse > min_ratio * rest.very_coarse
        and min(lens - limits.low, limits.high - lens) < SEARCH_END_UNITS
        and rest.fine < MAX_WEAK_PEAK_RATIO * min(contrast.fine for _, contrast in samples)
    )

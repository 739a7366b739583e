"""Best focus by contrast, to a fraction of the sweep's step.

A focus curve is symmetric about its peak, so the peak is midway between its two slopes at any
height. The slopes are steep where the top is flat, so they locate it more precisely.
"""

from dataclasses import dataclass

import numpy as np

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.analysis.exposure_checks import (
    MIN_TEXTURE,
    measure_texture,
    read_pixels,
    require_exposure,
)
from pdaf_calibration.analysis.robust_fit import MAD_TO_SIGMA
from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile
from pdaf_calibration.reporting.checks import Checklist
from pdaf_hw.devices import Frame, Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.window import DEFAULT_WINDOW, Window
from pdaf_models.contrast.peak_fit import CLEAR_SIGMAS, find_peak
from pdaf_models.observation import TRAVEL_UNITS, Contrast, MeasurementFlags

MIN_CHART_LEVEL = 0.02
MAX_CHART_CLIPPED_FRACTION = 0.6
MIN_STRONG_PEAK_RATIO = 1.3
"""A smaller ratio of highest to lowest contrast could be flicker or drift."""
MAX_APEX_OVERRUN = 0.06
"""How far outside the sweep its fitted apex may lie, as a fraction of the sweep."""
MAX_PEAK_ERROR = 0.012
"""The standard error of best focus, as a fraction of the travel."""
BOOTSTRAP_COUNT = 40
COARSE_POSITION_COUNT, FINE_POSITION_COUNT = 25, 13

NO_TEXTURE = "no texture: the chart is too faint or absent, so fill the image with vertical bars"
FAINT_CHART = "chart is too faint: use one with more contrast, or add light"
LENS_STUCK = "lens did not move: check its wiring and supply, and that nothing obstructs it"
OUT_OF_RANGE = "focus lies beyond the lens positions tried: move the target, or widen the range"


@dataclass(frozen=True)
class FocusCurve:
    codes: np.ndarray
    contrast: np.ndarray
    """Normalised: 0 at its lowest and 1 at its highest."""
    best_code: float
    error_codes: float
    """An approximate standard error of `best_code`."""
    peak_sigmas: float
    peak_ratio: float
    """The highest contrast divided by the lowest."""
    has_both_slopes: bool
    is_at_end: bool
    """The sharpest frame is the first or the last, so the true peak may lie outside."""
    is_still_rising: bool
    """The curve does not level off at that end."""

    @property
    def has_clear_peak(self) -> bool:
        return self.peak_sigmas >= CLEAR_SIGMAS

    @property
    def has_strong_peak(self) -> bool:
        return self.has_clear_peak and self.peak_ratio >= MIN_STRONG_PEAK_RATIO

    @property
    def percent_of_peak(self) -> np.ndarray:
        return np.asarray(100 * (1 + self.contrast * (self.peak_ratio - 1)) / self.peak_ratio)

    @property
    def secondary_peak(self) -> float:
        """The prominence of the highest other local maximum, in normalised contrast."""
        top = int(self.contrast.argmax())
        slopes = self.contrast[top::-1], self.contrast[top:]
        return max(float((slope - np.minimum.accumulate(slope)).max()) for slope in slopes)

    def require_precise_peak(self, checks: Checklist, target: str, travel: float) -> None:
        """Fail if noise leaves `best_code` uncertain. A truncated peak has its own check."""
        if self.has_both_slopes and self.error_codes > (limit := MAX_PEAK_ERROR * travel):
            summary = (
                f"best focus is uncertain by {self.error_codes:.1f} codes (at most {limit:.1f})"
            )
            checks.require_check(f"{target} peak", False, summary, self.error_codes, FAINT_CHART)


def fit_focus_curve(samples: list[tuple[float, Contrast]], bootstrap: bool = True) -> FocusCurve:
    """Return the curve through `(code, contrast)` samples. `bootstrap` refines its error."""
    samples = sorted(samples, key=lambda sample: sample[0])
    codes = np.array([code for code, _ in samples])
    units_per_code = TRAVEL_UNITS / max(np.ptp(codes), 1)
    peak = find_peak([(code * units_per_code, contrast) for code, contrast in samples])
    fine, coarse = np.array([(contrast.fine, contrast.coarse) for _, contrast in samples]).T + 1e-12
    # The fine scale has the narrower peak, but also most of the noise.
    fine_ratio, coarse_ratio = (float(scale.max() / scale.min()) for scale in (fine, coarse))
    is_fine = fine_ratio > min(2, coarse_ratio)
    values, peak_ratio = (fine, fine_ratio) if is_fine else (coarse, coarse_ratio)
    heights = (values - values.min()) / max(np.ptp(values), 1e-30)
    best_code = _find_slope_midpoint(codes, heights)
    # The width of the peak's posterior, beyond the sample spacing.
    posterior_codes = float(
        np.ptp(peak.get_credible_interval(0.05)) / units_per_code - np.diff(codes).max()
    )
    error_codes = max(posterior_codes, 0) / (2 if best_code is None else 8)
    has_both_slopes = best_code is not None
    is_at_end, is_still_rising = int(heights.argmax()) in (0, len(codes) - 1), False
    if best_code is None:
        # The top samples locate the apex; the whole slope says whether it is inside the sweep.
        apexes = [_fit_apex(codes, heights, *part) for part in ((0.88, 8), (0.7, 5), (0.4, 5))]
        best_code = next(
            (apex for apex in apexes[:2] if apex is not None), peak.position / units_per_code
        )
        sweep_units = codes[[0, -1]] * units_per_code + [-20, 20]
        is_still_rising = peak.get_probability_between(*sweep_units) < 0.5
        if apexes[2] is not None:
            overrun = max(codes[0] - apexes[2], apexes[2] - codes[-1])
            is_still_rising = bool(overrun > MAX_APEX_OVERRUN * np.ptp(codes))
        best_code = float(np.clip(best_code, codes[0], codes[-1]))
        is_at_end |= best_code in (codes[0], codes[-1])
    elif bootstrap:
        error_codes = max(error_codes, _bootstrap_midpoint_error(codes, heights, best_code))
    return FocusCurve(
        codes,
        heights,
        best_code,
        error_codes,
        peak.sigmas,
        peak_ratio,
        has_both_slopes,
        is_at_end,
        is_still_rising,
    )


def _find_slope_midpoint(codes: np.ndarray, heights: np.ndarray) -> float | None:
    """Return the code midway between the slopes, or None if the sweep's end truncates one."""
    top = int(heights.argmax())
    if top in (0, len(codes) - 1):
        return None
    sides = slice(top, None, -1), slice(top, None)
    slopes = [np.minimum.accumulate(heights[side]) for side in sides]
    # Above the higher neighbour of the top sample, one slope has no sample.
    highest = min(0.85, max(slope[1] for slope in slopes))
    lowest = max(0.55 * highest, *(slope[-1] for slope in slopes))
    if lowest > highest:
        return None

    def linearise_lorentzian(height: np.ndarray) -> np.ndarray:
        return np.asarray((height + 0.02) ** -0.5)

    levels = linearise_lorentzian(np.linspace(lowest, highest, 9))
    crossings = [
        np.interp(levels, linearise_lorentzian(slope), codes[side])
        for slope, side in zip(slopes, sides, strict=True)
    ]
    return float(np.mean(crossings))


def _bootstrap_midpoint_error(codes: np.ndarray, heights: np.ndarray, best_code: float) -> float:
    """Return the RMS change of the midpoint when noise like the curve's own is added to it."""
    if len(heights) < 8:
        return 0.0
    # The median fourth difference is insensitive to the curve's shape; its noise gain is √70.
    differences: np.ndarray = abs(np.diff(heights, 4))
    noise = MAD_TO_SIGMA * float(np.median(differences)) / 70**0.5
    draws = heights + np.random.default_rng(0).normal(0, noise, (BOOTSTRAP_COUNT, len(heights)))
    midpoints = (_find_slope_midpoint(codes, draw.clip(min=0)) for draw in draws)
    errors = [midpoint - best_code for midpoint in midpoints if midpoint is not None]
    return float(np.mean(np.square(errors or [0])) ** 0.5)


def _fit_apex(
    codes: np.ndarray, heights: np.ndarray, min_height: float, min_count: int
) -> float | None:
    """Return the apex of a Lorentzian through the samples above `min_height`.

    It is None if there are too few, or if a lower sample lies between them and the apex.
    """
    is_top = heights > min_height
    if len(np.unique(codes[is_top].round())) < min_count:
        return None
    centre = codes[is_top].mean()
    curvature, slope, _ = np.polyfit(codes[is_top] - centre, 1 / heights[is_top], 2)
    apex = float(centre - slope / (2 * max(curvature, 1e-12)))
    first, last = codes[is_top][[0, -1]]
    is_contradicted = ((apex < codes) & (codes < first)) | ((last < codes) & (codes < apex))
    return None if is_contradicted.any() else apex


class FocusScan:
    """Collects one window's contrast over lens positions, and diagnoses a missing peak."""

    def __init__(self, module: Module, window: Window = DEFAULT_WINDOW):
        self._module, self._window = module, window
        self._pipeline = ObservationPipeline(module, Profile.nominal(module))
        self._samples: list[tuple[float, Contrast]] = []
        self._first_images: list[Pixels] = []
        self._curve: FocusCurve | None = None

    def measure_contrast(self, frame: Frame) -> Contrast:
        """Return the window's contrast. Raises `InputError` if `frame` has no pixels there."""
        observation = self._pipeline.observe(frame, self._window, 0, MeasurementFlags.CONTRAST)
        if observation.contrast is None:
            raise InputError("the frames have no pixels in the focus window")
        return observation.contrast

    def add_frame(self, code: float, frame: Frame) -> None:
        self._samples.append((code, self.measure_contrast(frame)))
        self._curve = None
        if len(self._first_images) < 2 and (pixels := read_pixels(frame, self._window)) is not None:
            self._first_images.append(pixels)

    @property
    def curve(self) -> FocusCurve:
        self._curve = self._curve or fit_focus_curve(self._samples)
        return self._curve

    def diagnose_failure(self, default_hint: str) -> str:
        """Return the hint for a blank target or a stuck lens if the curve is nearly flat."""
        if self.curve.has_strong_peak:
            return default_hint
        if self._has_peak():
            return FAINT_CHART
        return LENS_STUCK if self._measure_texture() >= MIN_TEXTURE else NO_TEXTURE

    def require_peak(
        self, checks: Checklist, target: str, min_level: float = MIN_CHART_LEVEL
    ) -> FocusCurve:
        """Check the exposure and that contrast has a peak, and return the curve."""
        pixels, curve = self._first_images[0], self.curve
        require_exposure(
            checks, f"{target} light", self._module, pixels, min_level, MAX_CHART_CLIPPED_FRACTION
        )
        if not self._has_peak():
            summary = f"contrast varies by {curve.peak_ratio - 1:.1%}, with no clear peak"
            hint = self.diagnose_failure(NO_TEXTURE)
            checks.require_check(f"{target} focus", False, summary, None, hint)
        summary = f"sharpest at code {curve.best_code:.1f}, {curve.peak_ratio:.1f} times the lowest"
        checks.add_measurement(f"{target} focus", summary, curve.best_code)
        return curve

    def require_in_range(self, checks: Checklist, target: str) -> None:
        """Fail if the peak lies outside the codes that were sampled."""
        if self.curve.is_at_end and self.curve.is_still_rising:
            summary = "contrast still rises steeply at the end of the lens range"
            # On a faint chart, noise can hide that the curve levels off.
            is_faint = self._measure_texture() < 2.5 * MIN_TEXTURE
            hint = f"chart is too faint, or {OUT_OF_RANGE}" if is_faint else OUT_OF_RANGE
            checks.require_check(f"{target} in range", False, summary, None, hint)

    def _measure_texture(self) -> float:
        first, second = self._first_images
        return measure_texture(first, second, self._module.black_level)

    def _has_peak(self) -> bool:
        # An outlier frame also exceeds the noise, but then the curve has other local maxima.
        curve = self.curve
        return curve.has_strong_peak or (curve.has_clear_peak and curve.secondary_peak < 0.5)


def scan_for_focus(positioner: LensPositioner, window: Window = DEFAULT_WINDOW) -> FocusScan:
    """Scan the whole lens range, and then finely around the contrast peak."""
    scan = FocusScan(positioner.module, window)

    def sample_positions(positions: np.ndarray) -> None:
        for position in positioner.scan_positions(positions):
            with positioner.camera.capture() as frame:
                scan.add_frame(position, frame)

    codes, step = np.linspace(*positioner.lens.code_range, COARSE_POSITION_COUNT, retstep=True)
    sample_positions(codes)
    if scan.curve.has_clear_peak:
        sample_positions(scan.curve.best_code + np.linspace(-1.5, 1.5, FINE_POSITION_COUNT) * step)
    return scan

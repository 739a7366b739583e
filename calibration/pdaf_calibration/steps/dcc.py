"""The DCC and phase offset maps, from a planar chart at many lens positions.

The default window sets the level of both maps. The blocks, which are noisier, only give them a
smooth shape. The DCC of PD pixels is that of the centroid shift, which does not depend on the
chart; the offset is measured with the run-time estimator, whose zero it corrects.
"""

from dataclasses import dataclass

import numpy as np

from pdaf_calibration.analysis.block_fits import BlockFits, compute_depth_range, make_blocks
from pdaf_calibration.analysis.centroid_shift import measure_centroid_shift
from pdaf_calibration.analysis.chart_checks import is_sparse
from pdaf_calibration.analysis.exposure_checks import read_pixels
from pdaf_calibration.analysis.focus_curve import OUT_OF_RANGE, FocusCurve, FocusScan
from pdaf_calibration.analysis.robust_fit import (
    SPAN_FRACTIONS,
    Line,
    fit_beyond_aliasing,
    fit_near_focus,
    fit_smooth_map,
    to_field_map,
)
from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile, ProfileFields, compute_window_mean
from pdaf_calibration.reporting.checks import Checklist
from pdaf_hw.devices import Frame
from pdaf_hw.module import Module
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME, Window
from pdaf_models.contrast.metric import measure_contrast
from pdaf_models.observation import Contrast

MIN_CONFIDENCE = 0.1
ALIASED_SHIFT_TILES = 0.3
"""At this shift, the blur is about as wide as a tile."""
MIN_GRID_SPAN = 0.23
"""Of the travel. An on-chip estimator also aliases near focus."""
MAX_DCC_UNCERTAINTY = 0.02
"""A relative standard error, which keeps the DCC within 5%."""
MAX_PHASE_RELATIVE_ERROR = 0.25
"""With a less certain slope than this, the shift is taken not to depend on the lens."""
MIN_R_SQUARED, MIN_BORDER_R_SQUARED, MAX_FAILING_BLOCK_FRACTION = 0.985, 0.975, 0.1
ALIASING_RESIDUAL_TILES = 0.09
"""The RMS residual that aliasing alone can give a block of sparse pixels."""
MAX_SECONDARY_PEAK = 0.3
MAX_DEPTH_RANGE = 0.07
MAX_OVERRUN = 0.05
"""How far beyond a sweep's end focus may lie."""
TYPICAL_OFFSET = 0.035
"""These three are fractions of the travel."""
MIN_SHIFT_COLUMNS = 0.1
"""Over the whole travel. Imaging pixels mistaken for PD pixels shift less."""

NOT_PLANAR = "target is not planar, or is tilted: fill the image with one flat, perpendicular chart"
NO_PHASE = (
    "shift does not follow the lens: check the layout, that the sensor does not correct its PD "
    "pixels, and that the chart has vertical edges"
)
IMPRECISE = "chart is too faint or too fine: use high-contrast vertical bars, and more positions"
SWAPPED = "left and right are swapped, or the lens is reversed: the DCC's sign compensates for it"


def get_shift_unit(module: Module) -> str:
    return "column" if module.layout else "count"


def measure_shift(
    pipeline: ObservationPipeline, frame: Frame, window: Window = DEFAULT_WINDOW
) -> float:
    """Return the run-time estimator's shift in `window`, or NaN if it has no confidence."""
    observation = pipeline.observe(frame, window, 0)
    return observation.shift if observation.confidence >= MIN_CONFIDENCE else np.nan


class ChartSurvey:
    """Collects the default window's shift, and each block's shift and contrast."""

    def __init__(self, module: Module, profile: Profile):
        # A previous DCC must not limit the search, nor a previous offset bias it.
        keys = {"dcc", "phase_offset", "dcc_measured"}
        nominal_fields = Profile.nominal(module).model_dump(include=keys)
        self.module = module
        self._pipeline = ObservationPipeline(module, profile.model_copy(update=nominal_fields))
        self.shape, self._blocks = make_blocks(module)
        self.codes: list[float] = []
        self.shifts: list[float] = []
        self.centroid_shifts: list[float] = []
        """Equal to `shifts` for a phase grid."""
        self.block_shifts: list[list[float]] = [[] for _ in self._blocks]
        self.block_contrasts: list[list[tuple[float, Contrast]]] = [[] for _ in self._blocks]

    def add_frame(self, code: float, frame: Frame) -> None:
        layout, black_level = self.module.layout, self.module.black_level
        self.codes.append(code)
        self.shifts.append(shift := measure_shift(self._pipeline, frame))
        if layout and (planes := frame.read_planes(FULL_FRAME)) is not None:
            shift = measure_centroid_shift(planes, layout, black_level, np.nan_to_num(shift))
        self.centroid_shifts.append(shift)
        for index, block in enumerate(self._blocks):
            self.block_shifts[index].append(measure_shift(self._pipeline, frame, block))
            if (pixels := read_pixels(frame, block)) is not None:
                self.block_contrasts[index].append((code, measure_contrast(pixels, black_level)))


@dataclass(frozen=True)
class ChartFit:
    codes: np.ndarray
    shifts: np.ndarray
    """The centroid shifts, which `line` fits."""
    line: Line | None
    runtime_line: Line | None
    """Through the run-time estimator's shifts."""
    blocks: BlockFits


def fit_chart(survey: ChartSurvey, focus_code: float, travel: float) -> ChartFit:
    """Fit the window's and the blocks' lines around `focus_code`."""
    codes, layout = np.array(survey.codes), survey.module.layout

    def fit_shifts(shifts: list[float]) -> Line | None:
        if layout and is_sparse(layout):
            aliased_shift = ALIASED_SHIFT_TILES * layout.pairs
            return fit_beyond_aliasing(codes, np.array(shifts), focus_code, travel, aliased_shift)
        min_span = 0.0 if layout else MIN_GRID_SPAN * travel
        return fit_near_focus(codes, np.array(shifts), focus_code, travel, min_span)

    line, runtime_line = fit_shifts(survey.centroid_shifts), fit_shifts(survey.shifts)
    span = max(runtime_line.span if runtime_line else 0, SPAN_FRACTIONS[2] * travel)
    samples = codes, survey.block_shifts, survey.block_contrasts
    blocks = BlockFits(survey.shape, *samples, focus_code, span, travel / 2)
    return ChartFit(codes, np.array(survey.centroid_shifts), line, runtime_line, blocks)


def evaluate_chart(
    fit: ChartFit, scan: FocusScan, module: Module, travel: float, checks: Checklist
) -> tuple[ProfileFields, float]:
    """Check the chart and the module, and return the profile's maps and the chart's best focus."""
    curve, line, runtime_line = scan.curve, fit.line, fit.runtime_line
    depth_range = compute_depth_range(fit.blocks.compute_depth_codes(), travel)
    if curve.secondary_peak > MAX_SECONDARY_PEAK and curve.has_strong_peak:
        summary = f"contrast has a second peak, {curve.secondary_peak:.0%} as high as the first"
        checks.require_check("flatness", False, summary, depth_range, NOT_PLANAR)
    text = f"focus varies by {depth_range:.1%} of the travel"
    checks.require_limit(
        "flatness", depth_range, text, NOT_PLANAR, high=MAX_DEPTH_RANGE, number_format=".1%"
    )

    if not any(_has_phase_signal(candidate, travel) for candidate in (line, runtime_line)):
        hint = scan.diagnose_failure(NO_PHASE)
        checks.require_check("dcc", False, "no consistent shift near focus", None, hint)
    focus_code = curve.best_code
    if runtime_line:
        focus_code = _find_best_focus(curve, runtime_line.zero_code, travel, checks)
    if not (line and runtime_line and line.slope * runtime_line.slope > 0):
        summary = "low and high frequencies disagree on the shift"
        checks.require_check("dcc uncertainty", False, summary, None, IMPRECISE)
    assert line and runtime_line
    checks.require_limit(
        "dcc uncertainty",
        line.relative_error,
        f"standard error of {line.relative_error:.1%}",
        IMPRECISE,
        high=MAX_DCC_UNCERTAINTY,
        number_format=".1%",
    )
    dcc, unit = -1 / line.slope, get_shift_unit(module)
    checks.require_limit("dcc", dcc, f"{dcc:.4g} codes per {unit}")
    is_swapped = module.dcc is not None and module.dcc * dcc < 0
    summary = "positive" if dcc > 0 else "negative"
    summary += f", against the module's nominal {module.dcc:g}" if is_swapped else ""
    checks.add_measurement("dcc sign", summary, np.sign(dcc), SWAPPED if is_swapped else None)

    curve.require_precise_peak(checks, "chart", travel)
    # An offset that is mostly noise is worse than none, so it is shrunk by its error.
    error_codes = np.hypot(runtime_line.intercept_error * dcc, curve.error_codes)
    shrinkage = float(1 + (error_codes / (TYPICAL_OFFSET * travel)) ** 2)
    offset = runtime_line.predict_shift(focus_code) / shrinkage
    text = f"{offset:+.3f} {unit}s at best focus, which is {abs(offset * dcc):.1f} codes"
    checks.require_limit("phase offset", offset, text)
    return _make_maps(fit.blocks, line, offset, travel), runtime_line.zero_code - offset * dcc


def _has_phase_signal(line: Line | None, travel: float) -> bool:
    if line is None or line.relative_error > MAX_PHASE_RELATIVE_ERROR:
        return False
    return abs(line.slope) * travel >= MIN_SHIFT_COLUMNS


def _find_best_focus(
    curve: FocusCurve, phase_code: float, travel: float, checks: Checklist
) -> float:
    """Return the contrast peak, or `phase_code` if focus lies just beyond the sweep's end."""
    if not curve.is_at_end:
        return curve.best_code
    outward = 1 if curve.best_code > curve.codes.mean() else -1
    overrun = (phase_code - curve.codes[-1 if outward > 0 else 0]) * outward
    # A curve that levels off is near focus, and then the rest of the overrun is a phase offset.
    max_overrun = MAX_OVERRUN * travel * (1 if curve.is_still_rising else 3)
    if overrun > max_overrun + np.diff(curve.codes).min():
        summary = f"phase puts focus at code {phase_code:.0f}"
        checks.require_check("chart in range", False, summary, None, OUT_OF_RANGE)
    is_clamped = curve.best_code in (curve.codes[0], curve.codes[-1])
    return phase_code if 0 < overrun <= MAX_OVERRUN * travel and is_clamped else curve.best_code


def require_linear_blocks(fit: ChartFit, module: Module, checks: Checklist) -> None:
    """Apply the factory's R² test, which needs a bar chart.

    With sparse pixels and little shift, aliasing alone lowers R². Such a block passes if its slope
    is like the window's and its residuals are no larger than aliasing explains.
    """
    blocks = fit.blocks
    min_r_squared = np.full(blocks.r_squared.shape, MIN_BORDER_R_SQUARED)
    min_r_squared[1:-1, 1:-1] = MIN_R_SQUARED
    is_linear = blocks.r_squared >= min_r_squared
    if module.layout and is_sparse(module.layout) and fit.line:
        has_slope = np.abs(np.log2(np.maximum(blocks.slope / fit.line.slope, 1e-9))) < 2
        max_residual = ALIASING_RESIDUAL_TILES * module.layout.pairs
        is_linear |= has_slope & (blocks.residual_std <= max_residual)
    checks.require_limit(
        "dcc map",
        float(np.mean(~is_linear)),
        f"shift is not linear in {np.sum(~is_linear)} of {is_linear.size} blocks",
        "shift is not linear in some blocks: fill the image with the chart, and add light",
        high=MAX_FAILING_BLOCK_FRACTION,
        number_format=".0%",
    )


def _make_maps(blocks: BlockFits, line: Line, offset: float, travel: float) -> ProfileFields:
    slopes = np.where(blocks.slope / line.slope > 0, blocks.slope, np.nan)
    median_slope = np.nanmedian(slopes) if np.isfinite(slopes).any() else line.slope
    slope_errors = blocks.slope_error / abs(median_slope)
    sensitivity = 1 + fit_smooth_map(slopes / median_slope - 1, slope_errors, 0.3)
    dcc = 1 / np.clip(sensitivity, 0.25, 2)
    dcc *= -1 / line.slope / compute_window_mean(to_field_map(dcc), DEFAULT_WINDOW)
    offset_range = TYPICAL_OFFSET * travel * abs(line.slope)
    offsets = fit_smooth_map(blocks.offset, blocks.offset_error, offset_range)
    offsets += offset - compute_window_mean(to_field_map(offsets), DEFAULT_WINDOW)
    return {"dcc": to_field_map(dcc), "phase_offset": to_field_map(offsets), "dcc_measured": True}

"""Outlier-resistant fits: shift against lens position, and smooth maps over the image."""

from dataclasses import dataclass

import numpy as np

from pdaf_calibration.profile import FieldMap

MAD_TO_SIGMA = 1.4826
MIN_POINT_COUNT = 5
SPAN_FRACTIONS = (0.11, 0.15, 0.2, 0.26, 0.34, 0.5)
"""The half-widths around focus that are tried, as fractions of the travel."""
TARGET_RELATIVE_ERROR = 0.008
MAX_SLOPE_LOSS = 0.025
"""The fraction of its slope that a line may lose to saturation."""
MAX_ALIASED_SLOPE_LOSS = 0.12
MAX_EXTRAPOLATED_SLOPE_LOSS = 0.3
MAX_ALIASED_FRACTION = 0.17
"""Of the travel: the widest region around focus that is excluded for aliasing."""


@dataclass(frozen=True)
class Line:
    """shift = intercept + slope * (code - centre), fitted within `span` codes of `centre`."""

    centre: float
    span: float
    slope: float
    intercept: float
    slope_error: float
    intercept_error: float
    """Standard errors."""
    residual_std: float
    point_count: int
    r_squared: float

    @property
    def relative_error(self) -> float:
        return self.slope_error / abs(self.slope)

    @property
    def zero_code(self) -> float:
        return self.centre - self.intercept / self.slope

    def predict_shift(self, code: float) -> float:
        return self.intercept + self.slope * (code - self.centre)


def fit_line(codes: np.ndarray, shifts: np.ndarray, centre: float, span: float) -> Line | None:
    """Return the least-squares line without NaNs and outliers, or None if too few points remain.

    `span` is widened to hold `MIN_POINT_COUNT` codes.
    """
    distances = np.abs(codes - centre)
    span = max(span, float(np.sort(distances)[:MIN_POINT_COUNT][-1]))
    is_used = (distances <= span) & np.isfinite(shifts)
    x, y = codes[is_used] - centre, shifts[is_used]
    if len(np.unique(x)) < MIN_POINT_COUNT - 1:
        return None
    dx, dy = np.subtract.outer(x, x), np.subtract.outer(y, y)
    slope = np.median(dy[dx > 0] / dx[dx > 0])  # Theil-Sen
    residuals = np.abs(y - slope * x - np.median(y - slope * x))
    is_inlier = residuals <= max(4 * MAD_TO_SIGMA * np.median(residuals), 0.2 * abs(slope) * span)
    x, y = x[is_inlier], y[is_inlier]
    if len(np.unique(x)) < 3 or np.ptp(y) == 0:
        return None
    slope, intercept = np.polyfit(x, y, 1).tolist()
    if slope == 0:
        return None
    squared_error = float(np.square(y - intercept - slope * x).sum())
    residual_std = (squared_error / (len(x) - 2)) ** 0.5
    slope_error = residual_std / float(x.std() * len(x) ** 0.5)
    errors = slope_error, slope_error * float(np.mean(x**2)) ** 0.5
    r_squared = 1 - squared_error / float(y.var() * len(y))
    return Line(centre, span, slope, intercept, *errors, residual_std, len(x), r_squared)


def fit_near_focus(
    codes: np.ndarray, shifts: np.ndarray, centre: float, travel: float, min_span: float = 0.0
) -> Line | None:
    """Return the narrowest precise line around `centre`, since shift saturates further out."""
    accepted: list[Line] = []

    def is_saturated(narrow: Line, wide: Line) -> bool:
        max_loss = 2.5 * narrow.relative_error + MAX_SLOPE_LOSS
        return narrow.relative_error < 0.1 and wide.slope / narrow.slope < 1 - max_loss

    for fraction in SPAN_FRACTIONS:
        if (line := fit_line(codes, shifts, centre, max(fraction * travel, min_span))) is None:
            continue
        if any(is_saturated(narrow, line) for narrow in accepted):
            break
        accepted.append(line)
        if line.relative_error <= TARGET_RELATIVE_ERROR:
            break
    return _correct_saturation(accepted[-1], codes, shifts, MAX_SLOPE_LOSS) if accepted else None


def fit_beyond_aliasing(
    codes: np.ndarray, shifts: np.ndarray, centre: float, travel: float, aliased_shift: float
) -> Line | None:
    """Return the line through the points whose shift exceeds about `aliased_shift`.

    Sparse pixels alias until the blur spans their pitch, which distorts smaller shifts in either
    direction. Strongly saturating shifts are fitted near focus instead.
    """
    if (full_line := fit_line(codes, shifts, centre, travel / 2)) is None:
        return None
    excluded_codes = min(aliased_shift / abs(full_line.slope), MAX_ALIASED_FRACTION * travel)
    outer_shifts = np.where(np.abs(codes - centre) >= excluded_codes, shifts, np.nan)
    line = fit_line(codes, outer_shifts, centre, travel / 2)
    if line is None or line.point_count < MIN_POINT_COUNT:
        line, outer_shifts = full_line, shifts
    tangent = _correct_saturation(line, codes, outer_shifts, MAX_ALIASED_SLOPE_LOSS)
    if line.slope / tangent.slope < 1 - MAX_EXTRAPOLATED_SLOPE_LOSS:
        return fit_near_focus(codes, shifts, centre, travel, excluded_codes)
    return tangent


def _correct_saturation(
    line: Line, codes: np.ndarray, shifts: np.ndarray, min_slope_loss: float
) -> Line:
    """Return the tangent at focus of a tanh curve if that fits significantly better than `line`."""
    in_span = np.abs(codes - line.centre) <= line.span
    distances, best = codes[in_span] - line.centre, line
    for knee in line.span * np.geomspace(0.5, 3, 16):
        linearised_codes = line.centre + knee * np.tanh(distances / knee)
        curve = fit_line(linearised_codes, shifts[in_span], line.centre, line.span)
        if curve and curve.point_count >= line.point_count:
            best = min(best, curve, key=lambda candidate: candidate.residual_std)
    explained = (line.residual_std**2 - best.residual_std**2) * (line.point_count - 2)
    is_significant = explained > 8 * best.residual_std**2
    return best if is_significant and line.slope / best.slope < 1 - min_slope_loss else line


def compute_cell_centres(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return x and y of each cell of a [row, column] map, from -1 to 1 over the image."""
    y, x = np.meshgrid(*((np.arange(n) + 0.5) / n * 2 - 1 for n in shape), indexing="ij")
    return x, y


def fit_smooth_map(
    values: np.ndarray, errors: np.ndarray | float, expected_range: float
) -> np.ndarray:
    """Return a quadratic surface through `values`, regularised toward a constant.

    NaN cells are filled in. If all are NaN, the surface is zero.
    """
    x, y = compute_cell_centres(values.shape)
    terms = np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=-1)
    is_known = np.isfinite(values + errors)
    if not is_known.any():
        return np.zeros_like(x)
    design, targets = terms[is_known], values[is_known]
    variances = np.broadcast_to(errors, values.shape)[is_known] ** 2 + (expected_range / 100) ** 2
    penalty = np.diag([0, 1, 1, 1, 1, 4]) / expected_range**2
    residuals = targets - np.median(targets)
    for _ in range(6):
        magnitudes: np.ndarray = abs(residuals)
        total_variances = variances + (MAD_TO_SIGMA * float(np.median(magnitudes))) ** 2
        weighted = design.T / (total_variances + residuals**2 / 4)
        coefficients = np.linalg.solve(weighted @ design + penalty, weighted @ targets)
        residuals = targets - design @ coefficients
    surface: np.ndarray = terms @ coefficients
    return surface


def to_field_map(values: np.ndarray) -> FieldMap:
    """Return a [row, column] array as a profile's map, to five significant digits."""
    return tuple(tuple(float(f"{value:.5g}") for value in row) for row in values)

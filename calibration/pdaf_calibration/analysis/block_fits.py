"""Best focus and the shift's regression line in each block of the image."""

from collections.abc import Sequence

import numpy as np

from pdaf_calibration.analysis.focus_curve import fit_focus_curve
from pdaf_calibration.analysis.robust_fit import compute_cell_centres, fit_line
from pdaf_hw.module import Module
from pdaf_hw.window import DEFAULT_WINDOW, Window
from pdaf_models.contrast.peak_fit import CLEAR_SIGMAS
from pdaf_models.observation import Contrast

MAX_BLOCK_COUNTS, MIN_BLOCK_COUNTS, BLOCK_TILES = (8, 6), (4, 3), (24, 16)
MAX_BLOCK_RELATIVE_ERROR = 0.3
MAX_FIELD_CURVATURE = 0.06
"""Of the travel."""


def make_blocks(module: Module) -> tuple[tuple[int, int], list[Window]]:
    """Return the row and column counts of `module`'s maps, and each block's window by rows."""
    counts = (
        np.array(module.layout.tile_counts) // BLOCK_TILES if module.layout else MAX_BLOCK_COUNTS
    )
    column_count, row_count = np.clip(counts, MIN_BLOCK_COUNTS, MAX_BLOCK_COUNTS).tolist()
    return (row_count, column_count), [
        Window(column / column_count, row / row_count, 1 / column_count, 1 / row_count)
        for row, column in np.ndindex(row_count, column_count)
    ]


class BlockFits:
    """Attributes are [row, column] maps, with NaN where a block gave no result.

    Each line is fitted within `span` codes of the block's own contrast peak, or of `focus_code`.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        codes: np.ndarray,
        shifts: Sequence[Sequence[float]],
        contrasts: Sequence[list[tuple[float, Contrast]]],
        focus_code: float,
        span: float,
        max_span: float,
    ):
        maps = np.full((9, *shape), np.nan)
        self.peak_code, self.peak_sigmas, self.r_squared, self.residual_std = maps[:4]
        self.slope, self.slope_error, self.zero_code, self.offset, self.offset_error = maps[4:]
        for index, block_shifts, samples in zip(np.ndindex(shape), shifts, contrasts, strict=True):
            centre = focus_code
            if samples and (curve := fit_focus_curve(samples, bootstrap=False)).has_strong_peak:
                centre = self.peak_code[index] = curve.best_code
                self.peak_sigmas[index] = curve.peak_sigmas
            line = fit_line(codes, np.array(block_shifts), centre, span)
            # Aliasing distorts a working block's line near focus, and saturation far from it.
            wide_line = fit_line(codes, np.array(block_shifts), centre, max_span)
            fitted = [candidate.r_squared for candidate in (line, wide_line) if candidate]
            self.r_squared[index] = max(fitted, default=np.nan)
            if line and line.relative_error < MAX_BLOCK_RELATIVE_ERROR:
                self.slope[index], self.slope_error[index] = line.slope, line.slope_error
                self.offset[index], self.offset_error[index] = line.intercept, line.intercept_error
                self.zero_code[index], self.residual_std[index] = line.zero_code, line.residual_std

    def compute_depth_codes(self) -> np.ndarray:
        """Return each block's best focus relative to the median block's.

        Contrast is noisy and phase has offsets, so a depth counts only as far as both show it.
        """
        by_contrast, by_phase = _subtract_median(self.peak_code), _subtract_median(self.zero_code)
        uncertainty = 1.5 * self.offset_error / np.abs(self.slope)
        by_phase -= np.clip(by_phase, -uncertainty, uncertainty)
        common = np.median([by_contrast, by_phase, np.zeros_like(by_phase)], axis=0)
        # Where only one method has a result, it must be a confident one.
        single = np.where(self.peak_sigmas >= 3 * CLEAR_SIGMAS, by_contrast, np.nan)
        if np.isnan(by_contrast).mean() > 0.75:
            single = np.where(self.slope_error < 0.1 * np.abs(self.slope), by_phase, np.nan)
        return np.where(np.isnan(common), single, common)


def _subtract_median(values: np.ndarray) -> np.ndarray:
    known = values[np.isfinite(values)]
    centred: np.ndarray = values - (np.median(known) if known.size else 0)
    return centred


def compute_depth_range(depth_codes: np.ndarray, travel: float) -> float:
    """Return the range of the depths beyond field curvature, as a fraction of `travel`."""
    is_known = np.isfinite(depth_codes)
    if is_known.sum() < 4:
        return 0.0
    x, y = compute_cell_centres(depth_codes.shape)
    curvatures = np.linspace(-1, 1, 9)[:, None] * MAX_FIELD_CURVATURE
    depths = depth_codes[is_known] / travel - curvatures * (x**2 + y**2)[is_known] / 2
    # A few outliers are ignored, except in the default window, which sets the maps' level.
    outlier_count = round(is_known.sum() / 24)
    is_central = np.zeros(depth_codes.shape, bool)
    is_central[DEFAULT_WINDOW.get_cell_slices(*depth_codes.shape[::-1])] = True
    extremes = np.sort(depths)[:, [outlier_count, -1 - outlier_count]]
    return float(np.ptp(np.hstack([extremes, depths[:, is_central[is_known]]]), axis=1).min())

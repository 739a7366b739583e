"""Selection of the grid layout from the parallax.

After an affine motion is removed from each view, the remaining displacement of a corner is its
relative depth times the view's position. This rank-one factorisation gives the positions up to a
common scale, whatever the mounting errors. A planar scene has no such residual; there, each
view's mean translation gives its position, provided that the views are aligned.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.calibration.tracking import (
    MIN_TRACK_COUNT,
    compute_track_weights,
    solve_each_view,
)
from pdaf_offline.lightfield.light_field import Array
from pdaf_offline.lightfield.storage.view_filenames import ViewLayout

ITERATION_COUNT = 12
MIN_PARALLAX_PX = 0.12
MIN_PARALLAX_TO_NOISE = 4.0
MAX_MISFIT_STEPS = 0.5
"""The RMS distance of the measured positions from a layout that fits, in grid steps."""
MAX_GIVEN_MISFIT_STEPS = 1.0
MISFIT_TOLERANCE_STEPS = 0.05
"""A more probable layout is preferred unless another fits better by this much."""
MAX_AXIS_COSINE = 0.5
MAX_ANISOTROPY = 0.5
MAX_BASELINE_RATIO = 1.2


@dataclass(frozen=True, eq=False)
class LayoutFit:
    layout: ViewLayout
    column_step: complex = 0
    row_step: complex = 0
    """The image motion x + iy for one step, up to a common real factor. 0 if it is unknown."""
    misfit_steps: float = np.inf
    is_from_depth: bool = False
    """The positions came from relative depth, independent of mounting errors, and are isotropic."""


def _measure_view_positions(tracks: Array, reference_index: int) -> list[tuple[Array, bool]]:
    """Return the significant estimates of the views' positions, and whether each is from depth."""
    is_valid = np.isfinite(tracks)
    origins = tracks[reference_index]
    motion = np.nan_to_num(tracks - origins)
    centred = origins - origins.mean()
    affine = np.stack([np.ones(len(origins)), centred.real, centred.imag], axis=1)
    weights = is_valid.astype(float)
    for _ in range(3):
        residuals = motion - solve_each_view(affine, motion, weights) @ affine.T
        weights, noise_px = compute_track_weights(residuals, is_valid)
    clipped = residuals * is_valid / np.maximum(np.abs(residuals) / (4 * noise_px), 1)
    depths = np.linalg.svd(np.vstack([clipped.real, clipped.imag]), full_matrices=False)[2][0]
    for _ in range(ITERATION_COUNT):
        depths -= affine @ np.linalg.lstsq(affine, depths, rcond=None)[0]
        depths /= np.percentile(np.abs(depths), 90) + 1e-12
        # Bound the leverage, so that a few mismatched corners cannot define the solution.
        bounded_weights = weights / np.maximum(depths**2, 1)
        solution = solve_each_view(np.column_stack([affine, depths]), motion, bounded_weights)
        residuals, positions = motion - solution[:, :3] @ affine.T, solution[:, 3:]
        information = (weights * np.abs(positions) ** 2).sum(axis=0) + 1e-12
        depths = (weights * (positions.conj() * residuals).real).sum(axis=0) / information
        weights, noise_px = compute_track_weights(residuals - positions * depths, is_valid)
    threshold_px = max(MIN_PARALLAX_PX, MIN_PARALLAX_TO_NOISE * noise_px)
    displacements = tracks - origins
    translations = np.nanmedian(displacements.real, 1) + 1j * np.nanmedian(displacements.imag, 1)
    estimates = []
    for positions, is_from_depth in ((solution[:, 3], True), (translations, False)):
        distances_px: Array = np.abs(positions - positions.mean())
        if np.median(distances_px) > threshold_px:
            estimates.append((positions, is_from_depth))
    return estimates


def _is_isotropic(positions: Array) -> bool:
    """Return whether complex `positions` spread about equally in all directions."""
    squares = (positions - positions.mean()) ** 2
    return bool(abs(squares.sum()) < MAX_ANISOTROPY * np.abs(squares).sum())


def _fit_layout(
    layout: ViewLayout, views: Array, positions: Array, is_from_depth: bool
) -> LayoutFit:
    indices = layout.indices[views] - layout.indices[views].mean(axis=0)
    positions = positions - positions.mean()
    steps = np.linalg.lstsq(indices, positions, rcond=None)[0]
    lengths = np.abs(steps[np.ptp(indices, axis=0) > 0])
    # A single line of views also fits any grid whose two axes are parallel.
    dot_product = abs((steps[0] * steps[1].conjugate()).real)
    if not lengths.min() > 0 or dot_product > MAX_AXIS_COSINE * lengths.prod():
        return LayoutFit(layout)
    errors = np.abs(positions - indices @ steps) / (lengths.min() * layout.index_step)
    is_from_depth &= bool(lengths.max() < MAX_BASELINE_RATIO * lengths.min())
    misfit_steps = float(np.sqrt(np.mean(errors**2)))
    return LayoutFit(layout, steps[0], steps[1], misfit_steps, is_from_depth)


def select_layout(
    layouts: Sequence[ViewLayout], tracks: Array, reference_index: int, is_strict: bool = True
) -> LayoutFit:
    """Return the layout that fits `tracks` [view, corner], or the first if they are uninformative.

    Raises `InputError` if that one is only a possibility or, with `is_strict`, if the parallax
    contradicts it.
    """
    views = np.flatnonzero(np.isfinite(tracks).sum(axis=1) >= MIN_TRACK_COUNT)
    estimates = []
    if len(views) > 1:
        estimates = _measure_view_positions(tracks[views], int(views.searchsorted(reference_index)))
    first = layouts[0]
    is_contradicted = False
    for positions, is_from_depth in estimates:
        fits = [_fit_layout(layout, views, positions, is_from_depth) for layout in layouts]
        min_misfit_steps = min(fit.misfit_steps for fit in fits)
        if min_misfit_steps < MAX_MISFIT_STEPS:
            limit_steps = 1.5 * min_misfit_steps + MISFIT_TOLERANCE_STEPS
            return next(fit for fit in fits if fit.misfit_steps <= limit_steps)
        if first.prior == "given" and fits[0].misfit_steps < MAX_GIVEN_MISFIT_STEPS:
            return fits[0]
        # Corners on straight depth edges give positions along one axis only.
        is_contradicted |= _is_isotropic(positions) if is_from_depth else first.prior != "given"
    if first.prior == "possible":
        raise InputError(
            f"neither the names nor the parallax give the grid of the {len(tracks)} views",
            "give --grid COLSxROWS",
        )
    if is_contradicted and is_strict:
        raise InputError(
            f"the parallax contradicts a {first.grid[0]}x{first.grid[1]} grid in this order",
            "name the views ROW_COLUMN, give --grid COLSxROWS, or skip the check with --no-align",
        )
    return LayoutFit(first)

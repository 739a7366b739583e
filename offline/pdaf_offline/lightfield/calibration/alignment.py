"""Estimation of each view's mounting error from tracked corners.

With positions as complex numbers, a corner at z in the centre view with disparity d lies at
`scale * (z - d * offset) + shift` in another view. The complex `scale` holds the view's rotation
and magnification. Alternating least squares solves for the views and the disparities. A shift
that is proportional to the offset equals a constant disparity, so that component is set to zero.
"""

from dataclasses import dataclass

import numpy as np

from pdaf_offline.lightfield.calibration.tracking import (
    MIN_TRACK_COUNT,
    compute_track_weights,
    solve_each_view,
)
from pdaf_offline.lightfield.light_field import Array, LightField

ITERATION_COUNT = 25
MAX_RMS_ERROR_PX = 0.1
MAX_VIEW_ERROR_PX = 0.3
"""Smaller errors cost less accuracy than resampling does."""
MIN_SIGNIFICANCE = 8.0
"""The ratio of an error to its standard error at which it is corrected."""


@dataclass(frozen=True, eq=False)
class ViewAlignment:
    """A point z from the centre of an ideal view is imaged at `scales * z + shifts_px`."""

    scales: Array
    shifts_px: Array

    def describe_errors(self) -> str:
        """Return the RMS shift and rotation as text."""
        shift_px = np.sqrt(np.mean(np.abs(self.shifts_px) ** 2))
        rotation_degrees = np.sqrt(np.mean(np.angle(self.scales, deg=True) ** 2))
        return f"{shift_px:.2f} px and {rotation_degrees:.2f} degrees RMS"


def estimate_alignment(
    field: LightField, tracks: Array, grid_rotation_rad: float = 0.0
) -> ViewAlignment | None:
    """Return the mounting errors relative to the centre view, or None if they are negligible.

    `tracks` is [view, corner]. `grid_rotation_rad` is the angle of the grid's rows in the centre
    view; if it is significant, every view is also rotated by it.
    """
    image_centre = complex(field.bounds.width - 1, field.bounds.height - 1) / 2
    tracks = tracks[:, np.isfinite(tracks[field.centre_index])] - image_centre
    views = np.flatnonzero(np.isfinite(tracks).sum(axis=1) >= MIN_TRACK_COUNT)
    views = views[views != field.centre_index]
    if not len(views):
        return None
    origins, is_valid = tracks[field.centre_index], np.isfinite(tracks[views])
    positions = np.nan_to_num(tracks[views])
    grid_rotation = np.exp(1j * grid_rotation_rad)
    baselines = (field.offsets[views] @ (1, 1j) * grid_rotation)[:, None]
    disparities, weights = np.zeros(len(origins)), is_valid.astype(float)
    for _ in range(ITERATION_COUNT):
        ideal = origins - disparities * baselines
        regressors = np.stack([ideal, np.ones_like(ideal)], axis=-1)
        scales, shifts_px = solve_each_view(regressors, positions, weights).T[..., None]
        motion = origins - (positions - shifts_px) / scales
        information = (weights * np.abs(baselines) ** 2).sum(axis=0) + 1e-12
        disparities = (weights * (baselines.conj() * motion).real).sum(axis=0) / information
        weights, noise_px = compute_track_weights(motion - disparities * baselines, is_valid)
    # The centre view's own shift is common to all, so the regression has an intercept.
    all_baselines = np.append(baselines, 0) - baselines.sum() / (len(views) + 1)
    slope = np.vdot(all_baselines, np.append(shifts_px, 0)).real / np.sum(
        np.abs(all_baselines) ** 2
    )
    shifts_px = shifts_px - slope * scales * baselines

    displacements_px: Array = np.abs((scales - 1) * origins + shifts_px)
    errors_px: Array = np.sqrt((displacements_px**2).mean(axis=1))
    standard_errors_px = noise_px / np.sqrt(weights.sum(axis=1))
    errors_px[errors_px < MIN_SIGNIFICANCE * standard_errors_px] = 0
    parallax_px = np.percentile(np.abs(disparities + slope), 90) * field.angular_radius
    is_rotated = abs(grid_rotation_rad) * parallax_px > MAX_VIEW_ERROR_PX
    is_misaligned = (
        np.sqrt(np.mean(errors_px**2)) > MAX_RMS_ERROR_PX or errors_px.max() > MAX_VIEW_ERROR_PX
    )
    if not (is_misaligned or is_rotated):
        return None
    all_scales, all_shifts_px = np.ones(len(tracks), complex), np.zeros(len(tracks), complex)
    all_scales[views], all_shifts_px[views] = scales[:, 0], shifts_px[:, 0]
    return ViewAlignment(all_scales * (grid_rotation if is_rotated else 1), all_shifts_px)

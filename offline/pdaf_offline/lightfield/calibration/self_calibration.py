"""Calibration of a camera array or gantry from its own views.

One set of corner tracks gives the grid's layout and orientation, and each view's mounting error
and gain. A view is resampled at most once.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from pdaf_offline.lightfield.calibration import gains
from pdaf_offline.lightfield.calibration.alignment import ViewAlignment, estimate_alignment
from pdaf_offline.lightfield.calibration.distortion import RadialDistortion
from pdaf_offline.lightfield.calibration.orientation import is_depth_inverted, orient_offsets
from pdaf_offline.lightfield.calibration.parallax import LayoutFit, select_layout
from pdaf_offline.lightfield.calibration.tracking import track_corners
from pdaf_offline.lightfield.light_field import Array, LightField
from pdaf_offline.lightfield.parallel import map_in_threads
from pdaf_offline.lightfield.storage.view_filenames import GridIndex, ViewLayout


def calibrate_views(
    field: LightField,
    layouts: Sequence[ViewLayout],
    centre: GridIndex | None = None,
    distortions: Sequence[RadialDistortion] | None = None,
    align: bool = True,
) -> LightField:
    """Correct `field`'s views in place, and return the field with new offsets and notes.

    `layouts` and `distortions` are in the order of the views. Raises `InputError` if no layout
    fits the parallax.
    """
    coarse_gains = gains.estimate_coarse_gains(field)
    kept = np.flatnonzero(coarse_gains >= gains.MIN_VIEW_GAIN)
    field, coarse_gains = gains.keep_views(field, kept), coarse_gains[kept]
    layouts = [replace(layout, indices=layout.indices[kept]) for layout in layouts]

    def get_luma(index: int) -> Array:
        return field.crop_views([index], field.bounds, None, 1 / coarse_gains[index])[0].numpy()

    imaged_tracks = tracks = track_corners(get_luma(field.centre_index), get_luma, len(kept))
    if distortions:
        distortions = [distortions[index] for index in kept.tolist()]
        tracks = np.array(
            [lens.undistort_points(row) for lens, row in zip(distortions, tracks, strict=True)]
        )
    fit = select_layout(layouts, tracks, field.centre_index, is_strict=align)
    offsets = fit.layout.indices - fit.layout.indices[fit.layout.find_centre_view(centre)]
    offsets, is_transposed, is_mirrored, grid_rotation_rad = orient_offsets(offsets, fit)
    field, notes = replace(field, offsets=offsets), _describe_layout(fit, layouts[0])
    if is_transposed:
        notes.append("the grid is transposed, so rows and columns were swapped")

    alignment = estimate_alignment(field, tracks, grid_rotation_rad) if align else None
    view_gains = gains.refine_gains(field, imaged_tracks, coarse_gains)

    def correct_view(index: int) -> None:
        view = field.views.numpy()[index]
        gains.divide_by_gains(view, view_gains[index])
        _warp_view(view, index, alignment, distortions[index] if distortions else None)

    map_in_threads(correct_view, range(len(kept)))
    if distortions:
        k1 = np.median([lens.k1 for lens in distortions])
        notes.append(f"lens distortion was corrected (k1 = {k1:+.3f})")
    if alignment:
        notes.append(
            f"the views were misaligned by {alignment.describe_errors()}, and were corrected; "
            "disparities may have a constant offset"
        )
    if is_mirrored:
        is_inverted = is_depth_inverted(field)
        field = replace(field, offsets=-field.offsets if is_inverted else field.offsets)
        notes.append(
            f"the grid is mirrored, so its {'columns' if is_inverted else 'rows'} were reversed"
        )
    return replace(field, notes=(*field.notes, *notes))


def _describe_layout(fit: LayoutFit, most_probable: ViewLayout) -> list[str]:
    notes = []
    size = f"{fit.layout.grid[0]}x{fit.layout.grid[1]}"
    if fit.layout is not most_probable or fit.layout.prior == "possible":
        notes.append(f"the views' order on a {size} grid was determined from the parallax")
    elif fit.layout.prior == "likely" and not np.isfinite(fit.misfit_steps):
        notes.append(f"the views have too little parallax to verify the {size} grid")
    if (step := fit.layout.index_step) > 1:
        notes.append(
            f"the names put the views {step} positions apart on a {size} grid, so the disparity "
            f"and the baseline are those of 1/{step} of their spacing"
        )
    return notes


def _warp_view(
    view: Array, index: int, alignment: ViewAlignment | None, distortion: RadialDistortion | None
) -> None:
    """Resample `view` [channel, y, x] in place to an aligned, distortion-free camera."""
    scale, shift_px = (alignment.scales[index], alignment.shifts_px[index]) if alignment else (1, 0)
    if (scale, shift_px) == (1, 0) and not distortion:
        return
    height, width = view.shape[1:]
    centre = complex(width - 1, height - 1) / 2
    points = (
        (np.arange(width) + 1j * np.arange(height)[:, None] - centre) * scale + shift_px + centre
    )
    if distortion:
        points = distortion.distort_points(points)
    maps = points.real.astype(np.float32), points.imag.astype(np.float32)
    for plane in view:
        plane[:] = cv2.remap(plane, *maps, cv2.INTER_LANCZOS4, None, cv2.BORDER_REPLICATE)

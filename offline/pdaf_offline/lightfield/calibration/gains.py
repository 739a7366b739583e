"""Estimation and correction of each view's gain."""

from dataclasses import replace

import cv2
import numpy as np

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.calibration.tracking import MIN_TRACK_COUNT
from pdaf_offline.lightfield.light_field import Array, LightField

MIN_VIEW_GAIN = 0.5
"""A view with a lower gain, relative to the centre view, is dark."""
COARSE_TOLERANCE = 0.04
FINE_TOLERANCE = 0.015
"""Smaller differences may come from the change of viewpoint alone."""
THUMBNAIL_SIZE = (16, 16)
PATCH_RADIUS_PX = 3


def estimate_coarse_gains(field: LightField) -> Array:
    """Return each view's gain relative to the centre view, from the brightness distribution.

    Raises `InputError` if the centre view, or every other view, is dark.
    """
    thumbnails = np.array(
        [
            sum(
                cv2.resize(plane, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) / 1.0
                for plane in view
            )
            for view in field.views.numpy()
        ]
    ).reshape(len(field.views), -1)
    levels = thumbnails.mean(axis=1)
    if levels[field.centre_index] <= MIN_VIEW_GAIN * np.median(levels):
        raise InputError("the centre view is dark", "remove it, and a neighbour will replace it")
    # The upper quantiles do not depend on where objects lie in the view.
    quantiles: Array = np.sort(thumbnails, axis=1)[:, thumbnails.shape[1] // 2 :] + 0.5
    ratios: Array = quantiles / quantiles[field.centre_index]
    gains: Array = np.median(ratios, axis=1)
    if np.count_nonzero(gains >= MIN_VIEW_GAIN) < 2:
        raise InputError("every view except the centre view is dark")
    gains[abs(gains - 1) <= COARSE_TOLERANCE] = 1
    return gains


def refine_gains(field: LightField, tracks: Array, coarse_gains: Array) -> Array:
    """Return [view, channel] gains from patches around `tracks` [view, corner].

    A view with too few tracks keeps its coarse gain.
    """
    steps = np.arange(-PATCH_RADIUS_PX, PATCH_RADIUS_PX + 1)
    patch = (steps + 1j * steps[:, None]).ravel()

    def measure_patches(view: Array, positions: Array) -> Array:
        points = (positions[:, None] + patch).astype(np.complex64)
        maps = points.real.copy(), points.imag.copy()
        patches = [
            cv2.remap(plane, *maps, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE) for plane in view
        ]
        return np.asarray(np.mean(patches, axis=2) + 0.5)

    views, centre_index = field.views.numpy(), field.centre_index
    gains: Array = np.repeat(
        coarse_gains[:, None] / coarse_gains[centre_index], views.shape[1], axis=1
    )
    for index, view in enumerate(views):
        is_valid = np.isfinite(tracks[index] + tracks[centre_index])
        if is_valid.sum() >= MIN_TRACK_COUNT:
            reference = measure_patches(views[centre_index], tracks[centre_index, is_valid])
            ratios: Array = measure_patches(view, tracks[index, is_valid]) / reference
            gains[index] = np.median(ratios, axis=1)
    if abs(gains - 1).max() <= FINE_TOLERANCE:
        gains[:] = 1
    return gains


def divide_by_gains(view: Array, gains: Array) -> None:
    """Divide the integer `view` [channel, y, x] in place by one gain, or one for each channel."""
    if np.any(gains != 1):
        scaled = view / np.asarray(gains, np.float32).reshape(-1, 1, 1)
        view[:] = (scaled + 0.5).clip(0, np.iinfo(view.dtype).max)


def keep_views(field: LightField, indices: Array) -> LightField:
    """Return the views at the ascending `indices`, compacted in place. The others are dark."""
    removed_count = len(field.views) - len(indices)
    if not removed_count:
        return field
    for slot, index in enumerate(indices):
        field.views[slot] = field.views[index]
    notes = (*field.notes, f"dark views left out: {removed_count}")
    return replace(
        field, views=field.views[: len(indices)], offsets=field.offsets[indices], notes=notes
    )


def correct_view_gains(field: LightField) -> LightField:
    """Apply the coarse gains in place, and return the field without its dark views."""
    gains = estimate_coarse_gains(field)
    indices = np.flatnonzero(gains >= MIN_VIEW_GAIN)
    field = keep_views(field, indices)
    for view, gain in zip(field.views.numpy(), gains[indices], strict=True):
        divide_by_gains(view, gain)
    return field

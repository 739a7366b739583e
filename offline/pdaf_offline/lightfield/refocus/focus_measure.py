"""The sum of the squared modified Laplacian (SSML), over cells of a focal stack."""

from math import ceil, floor

import numpy as np
import torch
from torch import Tensor

from pdaf_offline.lightfield.light_field import Box, Floats, Integers, LightField, sum_bins
from pdaf_offline.lightfield.refocus.focal_stack import refocus_by_integer_shifts, refocus_plane

MIN_LAYER_COUNT = 13
MAX_LAYER_COUNT = 128


def make_stack_disparities(low: float, high: float, layers_per_px: float) -> Floats:
    """Return evenly spaced disparities from `low` to `high`."""
    count = min(max(ceil((high - low) * layers_per_px) + 1, MIN_LAYER_COUNT), MAX_LAYER_COUNT)
    return np.linspace(low, high, count, dtype=np.float32)


def make_integer_shift_disparities(
    offsets: Integers, low: float, high: float, binning: int
) -> Floats | None:
    """Return disparities that cover `low` to `high` and shift every view by whole pixels.

    Returns None if that gives too few layers, or moves a view over one binned pixel between them.
    """
    radius, common_step = int(np.abs(offsets).max()), int(np.gcd.reduce(offsets, axis=None))
    if radius > binning * common_step:
        return None
    spacing = max(binning * common_step // (2 * radius), 1) / common_step
    steps = np.arange(floor(low / spacing), ceil(high / spacing) + 1)
    is_usable = MIN_LAYER_COUNT <= len(steps) <= MAX_LAYER_COUNT
    return (steps * spacing).astype(np.float32) if is_usable else None


def select_spread_views(field: LightField, side: int) -> list[int]:
    """Return the indices of up to `side` x `side` views, evenly spaced over the aperture."""
    steps = np.linspace(-field.angular_radius, field.angular_radius, side)
    targets = (steps + 1j * steps[:, None]).reshape(-1, 1)
    return sorted(set(np.abs(field.offsets @ (1, 1j) - targets).argmin(axis=1).tolist()))


def compute_squared_modified_laplacian(images: Tensor) -> Tensor:
    """Return the focus measure of [..., y, x], without the outermost pixels."""
    middle = images[..., 1:-1, 1:-1]
    horizontal = (images[..., 1:-1, :-2] + images[..., 1:-1, 2:]).sub_(middle, alpha=2)
    vertical = (images[..., :-2, 1:-1] + images[..., 2:, 1:-1]).sub_(middle, alpha=2)
    return horizontal.square_().addcmul_(vertical, vertical)


def average_cells(images: Tensor, cell_px: int) -> Tensor:
    """Return the mean of each `cell_px` square of [layer, y, x]."""
    return sum_bins(sum_bins(images.float(), cell_px, 1), cell_px, 2) / cell_px**2


def compute_cell_ssml(
    field: LightField, views: list[int], area: Box, disparities: Floats, binning: int, cell_px: int
) -> Tensor:
    """Return [layer, row, column] over `area`, on the CPU, in cells of `cell_px` binned pixels.

    `disparities` are evenly spaced. `binning` is the Laplacian's step, which keeps sensor
    noise from masking low-contrast texture.
    """
    shifts_px = disparities[:2, None] * field.offsets[views].ravel()
    if np.allclose(shifts_px, shifts_px.round(), rtol=0, atol=1e-4):
        stack = refocus_by_integer_shifts(field, views, disparities, area.expand(binning), binning)
    else:
        margin = ceil(np.abs(disparities).max() * field.angular_radius / binning) + 1
        binned = field.downsample_views(views, binning, area.expand(margin * binning))
        stack = refocus_plane(binned, disparities / binning, binned.bounds.expand(1 - margin))
    return average_cells(compute_squared_modified_laplacian(stack), cell_px).cpu() + 1e-12


def is_peak(curves: Tensor) -> Tensor:
    """Return which values along the first axis are at least as high as both neighbours."""
    padded = torch.cat([curves[:1], curves, curves[-1:]])
    return (curves >= padded[:-2]) & (curves >= padded[2:])


def compute_peak_offset(before: Tensor, peak: Tensor, after: Tensor) -> Tensor:
    """Return the vertex of the parabola through three samples, relative to the middle one."""
    return ((before - after) / (2 * (before - 2 * peak + after))).nan_to_num().clamp(-0.5, 0.5)

"""Disparity for textureless surfaces, interpolated from their edges.

Inside such a surface the matching cost is noise. Each pixel there takes the nearest reliable
disparity to its left, right, top and bottom. An occluding outline belongs to the nearer object, so
the second-lowest of the four selects the surface, and those close to it are interpolated.
"""

import torch
from torch import Tensor

from pdaf_offline.lightfield.depth.subpixel import SubpixelFit, sum_3x3

MAX_PLAIN_CONFIDENCE = 0.75
MAX_PLAIN_VARIANCE_RATIO = 1.0
MIN_EDGE_VARIANCE_RATIO = 3.0
"""Of the centre view's local variance to the mismatch, which is twice the noise variance."""
MIN_NOISE_VARIANCE = 1.0
MIN_PLAIN_FRACTION = 0.01
SURFACE_TOLERANCE_PX = 1.0
MIN_AGREEING_DIRECTIONS = 3
MIN_CORRECTION_PX = 0.2
SPECKLE_STEP_PX = 0.5
MIN_SPECKLE_FRACTION = 0.15
MIN_SPECKLE_COUNT = 40
"""The disparity steps among a 27x27 window's plain pixels that mark it as noise."""


def fill_plain_surfaces(disparity: Tensor, fit: SubpixelFit, luma: Tensor) -> tuple[Tensor, Tensor]:
    """Return `disparity` [y, x] with textureless regions interpolated, and a mask of those regions.

    `luma` is the centre view, in the units of `fit.mismatch`.
    """
    ones = torch.ones_like(luma)
    local_total, local_count = sum_3x3(torch.stack([luma, ones]))
    detail = (luma - local_total / local_count).square_()
    planes = torch.stack([detail, fit.confidence, fit.mismatch, ones])
    near = sum_3x3(planes)
    wide = sum_3x3(near, spacing=3)
    variance, confidence, mismatch = wide[:3] / wide[3]
    # Occlusion raises the mismatch too, so limit it to the typical value.
    noise = mismatch.clamp_(max=mismatch[::4, ::4].median()).add_(MIN_NOISE_VARIANCE)
    is_plain = (variance < MAX_PLAIN_VARIANCE_RATIO * noise) & (confidence < MAX_PLAIN_CONFIDENCE)
    if is_plain.float().mean() < MIN_PLAIN_FRACTION:
        return disparity, torch.zeros_like(is_plain)
    # A plain region extends to its edges, which lie within the window that detects it.
    is_near_plain = sum_3x3(sum_3x3(sum_3x3(is_plain.float()), 3), 3) > 0
    is_edge = near[0] > MIN_EDGE_VARIANCE_RATIO * noise * near[3]
    is_reliable = ~is_near_plain | (is_edge & (fit.confidence > MAX_PLAIN_CONFIDENCE))
    values, distances = _find_nearest_reliable(disparity, is_reliable)
    lowest, second, third, _ = values.sort(dim=0).values
    surface = torch.where(third.isfinite(), second, lowest)
    weights = ((values - surface).abs() < SURFACE_TOLERANCE_PX) / distances.clamp(min=1)
    filled = (values.nan_to_num(posinf=0) * weights).sum(dim=0) / weights.sum(dim=0)
    # Where faint texture gave a coherent surface, the match is more accurate than the fill.
    steps = torch.maximum(
        disparity.diff(dim=0, append=disparity[-1:]).abs_(),
        disparity.diff(dim=1, append=disparity[:, -1:]).abs_(),
    )
    planes = torch.stack([(steps > SPECKLE_STEP_PX) & is_plain, is_plain]).float()
    step_count, plain_count = sum_3x3(sum_3x3(sum_3x3(planes), 3), 9)
    is_speckled = step_count > MIN_SPECKLE_FRACTION * plain_count + MIN_SPECKLE_COUNT
    is_filled = ~is_reliable & is_speckled & ((weights > 0).sum(dim=0) >= MIN_AGREEING_DIRECTIONS)
    is_filled &= (filled - disparity).abs_() > MIN_CORRECTION_PX
    return torch.where(is_filled, filled, disparity), is_filled


def _find_nearest_reliable(disparity: Tensor, is_reliable: Tensor) -> tuple[Tensor, Tensor]:
    """Return [direction, y, x]: the nearest reliable disparity, or infinity, and its distance."""
    values, distances = [], []
    for dim in (0, 1):
        positions = torch.arange(disparity.shape[dim], device=disparity.device).unsqueeze(1 - dim)
        for flipped_dims in ([], [dim]):
            sources = torch.where(is_reliable.flip(flipped_dims), positions, -1).cummax(dim).values
            nearest = disparity.flip(flipped_dims).gather(dim, sources.clamp(min=0))
            values.append(nearest.masked_fill(sources < 0, torch.inf).flip(flipped_dims))
            distances.append((positions - sources).flip(flipped_dims))
    return torch.stack(values), torch.stack(distances)

"""One disparity for a box, from where it is sharpest in the focal stack.

The focus measure is the sum of the squared modified Laplacian (SSML). Summed over the whole box, it
peaks at whatever has most contrast, which is often the background. Each cell's curve is therefore
normalised, and weighted by its distance from the box's centre. A disparity that is also in focus
around the box is discounted as background.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdaf_offline.lightfield.light_field import Box, Floats, LightField
from pdaf_offline.lightfield.refocus.focus_measure import (
    compute_cell_ssml,
    compute_peak_offset,
    is_peak,
    make_integer_shift_disparities,
    make_stack_disparities,
    select_spread_views,
)

LAYERS_PER_BLUR_PX = 1.25
"""Layers for each binned pixel that the outermost view moves."""
MIN_STACK_BLUR_PX = 5.0
"""The minimum movement of the outermost view over the whole stack, in binned pixels."""
CELLS_PER_SIDE = 14
MIN_CELL_PX = 4
SURROUND_CELLS = 2
SURROUND_DISCOUNT = 0.75
CENTRE_SIGMA = 0.3
"""Of the box's width and height."""
MIN_SCORE = 0.13
"""Above the score of pure noise."""


@dataclass(frozen=True)
class DefocusResponse:
    disparity: float | None
    """None if the box is equally sharp at every layer."""
    layers: Floats
    ssml: Floats
    """The plain sum over the box at each layer, scaled to a peak of 1."""
    scores: Floats
    """The weighted mean of the cells' normalised curves, minus that of the surroundings."""


def compute_centre_weights(box: Box, xs: Floats, ys: Floats) -> Floats:
    """Return [y, x]: the prior weight that each position shows the object in `box`."""
    x = (xs - box.x) / box.width - 0.5
    y = (ys[:, None] - box.y) / box.height - 0.5
    inside = (np.abs(x) < 0.5) & (np.abs(y) < 0.5)
    return np.asarray(inside * np.exp(-(x**2 + y**2) / (2 * CENTRE_SIGMA**2)), np.float32)


def compute_weighted_median(values: Floats, weights: Floats) -> float:
    order = values.argsort()
    cumulative = weights[order].cumsum()
    return float(values[order[cumulative.searchsorted(cumulative[-1] / 2)]])


def _compute_cell_responses(
    field: LightField, views: list[int], box: Box, disparity_range: tuple[float, float]
) -> tuple[Floats, Tensor, Tensor]:
    """Return the layers, SSML as [layer, cell] in and around `box`, and each cell's weight."""
    side = int(box.area**0.5)
    binning = max(2 if min(box.width, box.height) >= 48 else 1, side // 256)
    blur_px_per_disparity = field.angular_radius / binning
    # The range of a flat scene is so narrow that every layer in it would be in focus.
    low, high = disparity_range
    padding = max(MIN_STACK_BLUR_PX / blur_px_per_disparity - (high - low), 0) / 2
    low, high = low - padding, high + padding
    layers = make_integer_shift_disparities(field.offsets[views], low, high, binning)
    if layers is None:
        layers = make_stack_disparities(low, high, LAYERS_PER_BLUR_PX * blur_px_per_disparity)
    cell = max(round(side / binning / CELLS_PER_SIDE), MIN_CELL_PX)
    cell = min(cell, box.width // binning // 2, box.height // binning // 2)
    area = box.expand(SURROUND_CELLS * cell * binning).intersect(field.bounds)
    cells = compute_cell_ssml(field, views, area, layers, binning, cell)
    ys, xs = ((np.arange(n, dtype=np.float32) + 0.5) * cell * binning for n in cells.shape[1:])
    weights = torch.from_numpy(compute_centre_weights(box.relative_to(area), xs, ys))
    return layers, cells.flatten(1), weights.flatten()


@torch.inference_mode()
def measure_defocus(
    field: LightField,
    box: Box,
    disparity_range: tuple[float, float],
    visible_range: tuple[float, float] | None = None,
) -> DefocusResponse:
    """Return the defocus response of `box`, over at least `disparity_range`.

    `visible_range` bounds the result, for an occluded object that was detected on part of the
    stack.
    """
    # 5x5 views are as selective as all, but too few to blur away an occluder.
    views = select_spread_views(field, 17 if visible_range else 5)
    layers, cells, weights = _compute_cell_responses(field, views, box, disparity_range)
    curves = (cells - cells.median(dim=0).values).clamp(min=0) / cells.amax(dim=0)
    inside = weights > 0
    scores = curves @ weights / weights.sum()
    allowed = torch.ones_like(scores, dtype=torch.bool)
    if visible_range:
        allowed = torch.from_numpy((layers >= visible_range[0]) & (layers <= visible_range[1]))
    peaks = is_peak(scores) & allowed
    has_depth = bool(scores.max() > MIN_SCORE)
    if not inside.all():
        scores -= SURROUND_DISCOUNT * torch.minimum(scores, curves[:, ~inside].mean(dim=1))
    best = int(scores.where(peaks if peaks.any() else allowed, -1).argmax())
    layer = _interpolate_peak(cells, curves * weights, best)
    disparity = float(np.interp(layer, np.arange(len(layers)), layers)) if has_depth else None
    box_ssml = cells[:, inside].sum(dim=1)
    return DefocusResponse(disparity, layers, (box_ssml / box_ssml.max()).numpy(), scores.numpy())


def _interpolate_peak(cells: Tensor, cell_weights: Tensor, best: int) -> float:
    """Return the median Gaussian-fitted peak of the cells that peak within a layer of `best`."""
    first, last = max(best - 1, 1), min(best + 1, len(cells) - 2)
    before, peak, after = (cells[first + side : last + side + 1].log() for side in (-1, 0, 1))
    weights = (cell_weights[first : last + 1] * ((peak > before) & (peak >= after))).flatten()
    positions = compute_peak_offset(before, peak, after) + torch.arange(first, last + 1)[:, None]
    return (
        compute_weighted_median(positions.flatten().numpy(), weights.numpy())
        if weights.any()
        else best
    )

"""Disparity for every pixel of a box or of the whole frame, by multi-baseline stereo."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pdaf_offline.lightfield.depth.cost_volume import Matcher, MatchingPlan
from pdaf_offline.lightfield.depth.disparity_range import find_disparity_range
from pdaf_offline.lightfield.depth.filling import fill_plain_surfaces
from pdaf_offline.lightfield.depth.sgm import select_disparity_indices, select_indices_locally
from pdaf_offline.lightfield.depth.subpixel import refine_disparity_indices, refine_indices_locally
from pdaf_offline.lightfield.light_field import Box, Floats, LightField

TILE_SIDE = 1024
"""A larger box is matched in tiles, so that memory does not grow with it."""
TILE_OVERLAP = 32
MIN_INDICES_PER_PX = 4
"""A small grid needs finer indices than its angular radius implies, for the same accuracy."""


@dataclass(frozen=True)
class DepthMap:
    """Maps that cover `box` of the centre view, as [y, x]."""

    box: Box
    disparity: Floats
    confidence: Floats
    """From 0 to 1: the fraction of the local gradient energy that is not noise."""
    mismatch: Floats
    """High where the point is hidden from some of the views."""
    searched: tuple[float, float]


@torch.inference_mode()
def match_box(
    field: LightField, box: Box, searched: tuple[float, float], is_quick: bool = False
) -> DepthMap:
    """Return the disparity of each pixel of `box`, within the range `searched`.

    `is_quick` suits a narrow range: it matches only the outermost views, and uses local filters.
    Its map is noisier, which does not affect an object's median.
    """
    plan = MatchingPlan.from_range(field, *searched, min_per_px=MIN_INDICES_PER_PX)
    if is_quick:
        outermost = [view_group[-1:] for view_group in plan.search_directions]
        plan = replace(plan, search_directions=outermost, refinement_directions=[])
    maps = np.empty((3, box.height, box.width), np.float32)
    for tile in _split_into_tiles(box):
        area = tile.expand(TILE_OVERLAP).intersect(box)
        matcher = Matcher(field, area, plan)
        if is_quick:
            integer_indices = select_indices_locally(matcher.compute_costs())
            fit = refine_indices_locally(matcher, integer_indices)
        else:
            guide = field.views[field.centre_index, :, *area.slices].float() * (
                255 / field.white_level
            )
            integer_indices = select_disparity_indices(matcher.compute_costs(), guide)
            fit = refine_disparity_indices(matcher, integer_indices, guide)
        # A minimum at either end of the search probably lies beyond it.
        is_interior = (integer_indices > 0) & (integer_indices < len(plan.indices) - 1)
        disparity = plan.to_disparity(fit.indices)
        if not is_quick:
            disparity, is_filled = fill_plain_surfaces(disparity, fit, matcher.centre.float())
            is_interior &= ~is_filled
        results = torch.stack([disparity, fit.confidence * is_interior, fit.mismatch])
        maps[:, *tile.relative_to(box).slices] = (
            results[:, *tile.relative_to(area).slices].cpu().numpy()
        )
    return DepthMap(box, maps[0], maps[1], maps[2], searched)


def _split_into_tiles(box: Box) -> list[Box]:
    def split_span(start: int, length: int) -> list[tuple[int, int]]:
        count = -(-length // TILE_SIDE)
        edges = [start + length * index // count for index in range(count + 1)]
        return [(edges[index], edges[index + 1] - edges[index]) for index in range(count)]

    return [
        Box(x, y, width, height)
        for y, height in split_span(box.y, box.height)
        for x, width in split_span(box.x, box.width)
    ]


def estimate_depth(
    field: LightField, disparity_range: tuple[float, float] | None = None
) -> DepthMap:
    """Return the disparity of every pixel of the centre view, in pixels per view.

    The range is found unless it is given. Raises `InputError` if it is invalid or cannot be found.
    """
    if disparity_range:
        field.validate_range(*disparity_range)
    searched = disparity_range or find_disparity_range(field)
    return match_box(field, field.bounds, searched)

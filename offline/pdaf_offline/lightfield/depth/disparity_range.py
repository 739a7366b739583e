"""The disparity range of a light field, from matching binned copies of it."""

from math import ceil
from typing import Literal

import torch
from torch import Tensor

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.depth.cost_volume import Matcher, MatchingPlan
from pdaf_offline.lightfield.light_field import LightField
from pdaf_offline.lightfield.refocus.focus_measure import (
    average_cells,
    compute_cell_ssml,
    compute_peak_offset,
    is_peak,
    make_stack_disparities,
    select_spread_views,
)

MIN_SIDE = 24
COARSE_SIDE = 64
COARSE_SEARCH_PX = 10
"""At `COARSE_SIDE`, so adjacent views may differ by up to a sixth of the image."""
CELL_PX = 6
MAX_COST_RATIO = 0.8
"""A cell is unambiguous if its lowest cost is under this fraction of any non-adjacent one."""
MIN_SECONDARY_RATIO = 0.7
MIN_SUPPORT_CELLS = 3
MIN_SUPPORT_FRACTION = 0.002
MARGIN_INDICES = 0.75
EFFORTS = {"quick": (128, 1.0, 0), "normal": (256, 0.3, 12), "hidden": (256, 0.0, 1)}
"""For each effort: the side to match at; the residual cost ratio above which an occluded surface is
searched for; and the number of views that must be sharp on that surface.
"""
OCCLUDED_SEARCH_SIDE = 128
OCCLUDED_SEARCH_PX = 6.0
"""For views up to 512 pixels a side. Further back, a fence's next slat would align."""
MIN_FOCUS_RATIO = 3.0
MIN_FOCUSED_FRACTION = 0.02


def _find_unambiguous_matches(
    field: LightField, plan: MatchingPlan, reject_periodic: bool
) -> tuple[Tensor, float]:
    """Return the unambiguous cells' fractional indices, and the median ratio of minimum to mean
    cost.
    """
    costs = Matcher(field, field.bounds, plan).compute_costs().transpose(0, 1)
    costs = average_cells(costs, CELL_PX).flatten(1)
    min_costs, best = costs.min(dim=0)
    indices = torch.arange(len(costs), device=costs.device)
    near_best = (indices[:, None] - best).abs() <= 1
    secondary_costs = costs.masked_fill(near_best, torch.inf).amin(dim=0)
    before, after = (
        costs.gather(0, (best[None] + side).clamp(0, len(costs) - 1))[0] for side in (-1, 1)
    )
    is_unambiguous = min_costs + 1 < MAX_COST_RATIO * secondary_costs
    if reject_periodic:
        # A periodic texture also matches a whole period away, sometimes with a lower cost.
        secondary_minima = costs.masked_fill(near_best | ~is_peak(-costs), torch.inf).amin(dim=0)
        is_aperiodic = is_unambiguous & (secondary_minima > MIN_SECONDARY_RATIO * costs.mean(dim=0))
        is_unambiguous = (
            is_aperiodic if is_aperiodic.sum() >= 2 * MIN_SUPPORT_CELLS else is_unambiguous
        )
    counts = torch.bincount(best[is_unambiguous] + 1, minlength=len(costs) + 2)
    support = (counts[:-2] + counts[1:-1] + counts[2:])[best]
    is_unambiguous &= support >= max(MIN_SUPPORT_CELLS, MIN_SUPPORT_FRACTION * len(best))
    residual_ratio = float(((min_costs + 1) / (costs.mean(dim=0) + 1)).median())
    return (best + compute_peak_offset(before, min_costs, after))[is_unambiguous], residual_ratio


def _find_lowest_occluded_disparity(
    field: LightField, low: float, high: float, factor: int, min_views: int
) -> float:
    """Return `low`, or the disparity of a surface behind a fence, which only refocusing reveals."""
    search_px = OCCLUDED_SEARCH_PX * max(field.bounds.area**0.5 / 512, 1)
    layers = make_stack_disparities(low - search_px, high, field.angular_radius / factor)
    views = select_spread_views(field, 9)
    cells = compute_cell_ssml(field, views, field.bounds, layers, factor, CELL_PX).flatten(1)
    # Out of focus, a few views' copies of an edge coincide, and give a low false peak.
    peaks = cells.amax(dim=0)
    aliasing_level = min_views / len(views) * peaks.clamp(min=peaks.quantile(0.8))
    floor = torch.maximum(MIN_FOCUS_RATIO * cells.median(dim=0).values, aliasing_level)
    sharp = (is_peak(cells) & (cells > floor))[1:-1]
    min_cell_count = max(MIN_SUPPORT_CELLS, MIN_FOCUSED_FRACTION * cells.shape[1])
    supported = layers[1:-1][sharp.sum(dim=1).numpy() >= min_cell_count]
    return min([low, *(supported - 1.5 * (layers[1] - layers[0])).tolist()])


@torch.inference_mode()
def find_disparity_range(
    field: LightField, effort: Literal["quick", "normal", "hidden"] = "normal"
) -> tuple[float, float]:
    """Return the lowest and highest disparity in pixels per view, with a margin.

    `quick` may miss thin or occluded objects; `hidden` always searches behind occluders. Raises
    `InputError` if no part of the views matches.
    """
    side, max_residual_ratio, min_views = EFFORTS[effort]
    size = field.bounds.area**0.5
    max_factor = max(min(field.bounds.width, field.bounds.height) // MIN_SIDE, 1)
    fine = min(ceil(size / side), max_factor)
    coarse = fine * min(ceil(size / fine / COARSE_SIDE), max_factor // fine)
    view_groups = MatchingPlan.from_range(field, -1, 1, angular_radius=4).search_directions
    views = [
        field.centre_index,
        *(
            view
            for view_group in view_groups
            for view in dict.fromkeys([view_group[0], view_group[-1]])
        ),
    ]
    small = field.downsample_views(views, fine)
    smaller = small.downsample_views(list(range(len(views))), coarse // fine)
    search_px = min(COARSE_SEARCH_PX, max(smaller.bounds) // 4)
    high = float(search_px * coarse)
    low = -high
    has_matches = False
    for binned, factor, angular_radius, margin in (
        (smaller, coarse, 1, 1.5),
        (small, fine, 4, MARGIN_INDICES),
    ):
        plan = MatchingPlan.from_range(binned, low / factor, high / factor, angular_radius)
        matches, residual_ratio = _find_unambiguous_matches(
            binned, plan, reject_periodic=plan.indices_per_px == 1
        )
        if len(matches):
            low = factor * float(plan.to_disparity(matches.min() - margin))
            high = factor * float(plan.to_disparity(matches.max() + margin))
            has_matches = True
    if not has_matches:
        raise InputError(
            "the views have no detail in common: they are blank, unrelated, or further apart than "
            "a sixth of the image",
            "give the disparity range",
        )
    if residual_ratio > max_residual_ratio:
        low = _find_lowest_occluded_disparity(
            field, low, high, min(ceil(size / OCCLUDED_SEARCH_SIDE), max_factor), min_views
        )
    return low, high

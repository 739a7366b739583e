"""Semi-global matching (Hirschmüller 2008) along rows and columns, guided by the centre view.

A path adds its predecessor's costs, with a small penalty for a change of one disparity index and a
larger one for a jump. The jump penalty falls at colour edges, which aligns depth edges with them.
"""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from pdaf_offline.lightfield.depth.cost_volume import MAX_INDEX_COUNT
from pdaf_offline.lightfield.depth.subpixel import sum_3x3

STEP_PENALTY = 200
JUMP_PENALTY = 700
EDGE_JUMP_PENALTY = 45
TYPICAL_COST = 80
"""The cost of a correct match for which the penalties are set. They scale with noise."""
MAX_NOISE_RATIO = 5.0
"""Keeps the sum of four paths inside int16."""
EDGE_LEVELS = 3.0
"""The colour step, in grey levels, that halves the jump penalty."""


def _aggregate_paths(
    costs: Tensor, colour_steps: Tensor, noise_ratio: float, total: Tensor
) -> Tensor:
    """Add to `total` the path costs of `costs` [position, index, line] in both directions."""
    penalties = EDGE_JUMP_PENALTY + JUMP_PENALTY / (1 + (colour_steps / EDGE_LEVELS) ** 2)
    jumps = penalties.mul_(noise_ratio).short()
    _, index_count, lines = costs.shape
    padded = costs.new_full((2, index_count + 2, lines), 1 << 14)
    path, below, above = padded[:, 1:-1], padded[:, :-2], padded[:, 2:]
    message = torch.zeros_like(path)
    forward_path, backward_path = path
    forward, backward = message
    rows, sums = costs.unbind(), total.unbind()
    step = costs.new_full((), int(STEP_PENALTY * noise_ratio**0.5))
    for index, jump in enumerate(torch.stack([jumps, jumps.flip(0)], dim=1)[:, :, None]):
        torch.add(forward, rows[index], out=forward_path)
        torch.add(backward, rows[-1 - index], out=backward_path)
        path.sub_(path.amin(dim=1, keepdim=True))
        torch.minimum(below, above, out=message).add_(step)
        torch.minimum(message, path, out=message)
        torch.minimum(message, jump, out=message)
        sums[index + 1].add_(forward)
        sums[-2 - index].add_(backward)
    return total


def select_disparity_indices(costs: Tensor, guide: Tensor) -> Tensor:
    """Aggregate `costs` [y, index, x], and return each pixel's index of minimum cost.

    `guide` is the centre view, [channel, y, x] in grey levels.
    """
    vertical_steps, horizontal_steps = (guide.diff(dim=dim).abs_().amax(dim=0) for dim in (1, 2))
    matched_cost = float(costs[::4, :, ::4].amin(dim=1).float().quantile(0.25))
    noise_ratio = min(matched_cost / TYPICAL_COST + 0.1, MAX_NOISE_RATIO)
    total = _aggregate_paths(costs, vertical_steps, noise_ratio, costs.clone())
    transposed = costs.new_empty(costs.shape[1], costs.shape[2], costs.shape[0])
    for plane, out in zip(costs.unbind(1), transposed, strict=True):
        out.copy_(plane.T)
    horizontal_costs = transposed.transpose(0, 1)
    horizontal_total = _aggregate_paths(
        horizontal_costs, horizontal_steps.T, noise_ratio, torch.zeros_like(horizontal_costs)
    )
    planes = zip(total.unbind(1), horizontal_total.unbind(1), strict=True)
    return _find_minimum_indices(plane.add_(other.T.contiguous()) for plane, other in planes)


def select_indices_locally(costs: Tensor) -> Tensor:
    """Return each pixel's index of minimum cost over a window. `costs` is [y, index, x]."""
    # Dividing first keeps each sum of nine inside int16.
    window_costs = sum_3x3(sum_3x3(costs.transpose(0, 1) >> 2) >> 3, spacing=3)
    return _find_minimum_indices(window_costs)


def _find_minimum_indices(planes: Iterable[Tensor]) -> Tensor:
    # Pack cost and index in one integer, because a running minimum is faster than argmin.
    packed = (plane.int().mul_(MAX_INDEX_COUNT).add_(index) for index, plane in enumerate(planes))
    return reduce(torch.minimum, packed).bitwise_and_(MAX_INDEX_COUNT - 1)

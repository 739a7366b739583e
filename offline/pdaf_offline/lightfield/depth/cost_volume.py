"""The multi-baseline matching cost, on phase-shifted views.

Disparity is quantised to indices, spaced so that the outermost view in use moves one pixel per
index. A view then needs only a few fractional shifts, each computed once by a phase ramp; every
index is an integer slice of one of those.

Views are grouped by their direction from the centre. An occluder seldom hides a point in every
direction, so the cost gives most weight to the direction that matches best.
"""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from math import atan2, ceil, floor, gcd, pi
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.light_field import Box, LightField
from pdaf_offline.lightfield.refocus.phase_shift import (
    pad_for_shift,
    shift_with_ringing_suppression,
)

FIXED_POINT_SCALE = 8
"""Fixed-point scale of an 8-bit grey level. Costs are int16, to halve memory traffic."""
TRUNCATION = 5 * FIXED_POINT_SCALE
GRADIENT_TRUNCATION_RATIO = 0.4
MAX_DIRECTION_COST = 1 << 12
"""Leaves headroom in int16 for the path sums of semi-global matching."""
AXES = ((1, 0), (-1, 0), (0, 1), (0, -1))
DIAGONALS = ((1, 1), (-1, -1), (1, -1), (-1, 1))
AXIS_RADIUS_FRACTIONS = (0.25, 0.5, 1.0)
DIAGONAL_RADIUS_FRACTIONS = (0.5, 1.0)
"""The offsets of a direction's views, as fractions of the angular radius."""
MAX_ANGULAR_RADIUS = 8
BATCH_SAMPLES = 1 << 18
GPU_BATCH_SIZE = 16
TARGET_INDEX_COUNT = 64
MAX_INDEX_COUNT = 256

Offset = tuple[int, int]


@dataclass(frozen=True)
class MatchingPlan:
    """The views to match, grouped by direction, and the disparity indices to test."""

    search_directions: list[list[int]]
    refinement_directions: list[list[int]]
    """Used only by the sub-pixel refinement."""
    indices: range
    indices_per_px: int

    @classmethod
    def from_range(
        cls,
        field: LightField,
        low: float,
        high: float,
        angular_radius: int = MAX_ANGULAR_RADIUS,
        min_per_px: int = 1,
    ) -> Self:
        """Return a plan for disparities `low` to `high`, in pixels per view.

        It uses views up to `angular_radius`, or nearer ones if that takes over `TARGET_INDEX_COUNT`
        indices. Raises `InputError` if the range takes over `MAX_INDEX_COUNT`.
        """
        max_indices_per_px = int(TARGET_INDEX_COUNT / max(high - low, 1))
        angular_radius = max(min(angular_radius, field.angular_radius, max_indices_per_px), 1)
        axes, others = _select_view_groups(
            tuple(map(tuple, field.offsets.tolist())), angular_radius
        )
        search, extra = (axes, others) if len(axes) > 2 else (axes + others, [])
        per_px = max(int(np.abs(field.offsets[view_group]).max()) for view_group in search)
        per_px *= max(min(min_per_px, max_indices_per_px) // per_px, 1)
        indices = range(floor(low * per_px), ceil(high * per_px) + 1)
        if len(indices) > MAX_INDEX_COUNT:
            raise InputError(
                f"disparities {low:g} to {high:g} take over {MAX_INDEX_COUNT} steps of 1/{per_px} "
                "pixel",
                "narrow the range, or scale the views down",
            )
        return cls(search, extra, indices, per_px)

    @property
    def search_views(self) -> list[int]:
        return [view for view_group in self.search_directions for view in view_group]

    def to_disparity(self, index: Tensor) -> Tensor:
        """Convert a position in `indices` to pixels per view."""
        return (index + self.indices.start) / self.indices_per_px


@lru_cache(maxsize=32)
def _select_view_groups(
    offsets: tuple[Offset, ...], angular_radius: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Return the views of each axial direction, and of each diagonal one, innermost first."""
    points = np.array(offsets)

    def select_views(direction: Offset, radius_fractions: tuple[float, ...]) -> list[int]:
        lengths = np.hypot(*points.T).clip(min=1) * np.hypot(*direction)
        candidates = np.flatnonzero(points @ direction / lengths > np.cos(np.pi / 8))
        if not len(candidates):
            return []
        targets = np.ceil(np.array(radius_fractions) * angular_radius)[:, None, None] * direction
        distances = np.abs(points[candidates] - targets).sum(axis=2)
        return list(dict.fromkeys(candidates[distances.argmin(axis=1)].tolist()))

    axes = [select_views(direction, AXIS_RADIUS_FRACTIONS) for direction in AXES]
    diagonals = [select_views(direction, DIAGONAL_RADIUS_FRACTIONS) for direction in DIAGONALS]
    return [group for group in axes if group], [group for group in diagonals if group]


@cache
def _get_gradient_weights(offset: Offset) -> tuple[tuple[int, float], ...]:
    """Return the dimensions along which a view moves, with the weights beta and 1 - beta."""
    total = abs(offset[0]) + abs(offset[1])
    return tuple((-1 - axis, abs(step) / total) for axis, step in enumerate(offset) if step)


def _compute_features(brightness: Tensor, offset: Offset) -> Tensor:
    """Return [copy, feature, y, x]: the brightness for SAD, then the gradients for GRAD."""
    features = [brightness]
    for dim, weight in _get_gradient_weights(offset):
        gradient = torch.zeros_like(brightness)
        inner = brightness.shape[dim] - 2
        ahead, behind = brightness.narrow(dim, 2, inner), brightness.narrow(dim, 0, inner)
        torch.sub(ahead, behind, out=gradient.narrow(dim, 1, inner))
        features.append(gradient if weight == 1 else (gradient * weight).short())
    return torch.stack(features, dim=1)


class ShiftedView:
    """One view's fractional shifts, which align it with `box` at any disparity index."""

    def __init__(self, image: Tensor, offset: Offset, box: Box, plan: MatchingPlan):
        self.offset = offset
        per_px = plan.indices_per_px
        period = per_px // gcd(per_px, *offset)
        self._copies = image.new_empty((period, *image.shape), dtype=torch.int16)
        self._copies[0] = image
        if period > 1:
            copies = image[None]
            for dim, _ in _get_gradient_weights(offset):
                shifts = [copy * offset[-1 - dim] % per_px / per_px for copy in range(1, period)]
                copies = shift_with_ringing_suppression(copies, shifts, dim)
            self._copies[1:] = copies
        self._box = box
        self._corners = [
            (
                index % period,
                (box.y - index * offset[1] // per_px) * image.shape[1]
                + (box.x - index * offset[0] // per_px),
            )
            for index in plan.indices
        ]

    def get_layers(self) -> list[Tensor]:
        """Return [feature, y, x] at each disparity index."""
        features = _compute_features(self._copies, self.offset)
        shape = (features.shape[1], self._box.height, self._box.width)
        copy_stride, *strides = features.stride()
        return [
            features.as_strided(shape, strides, copy * copy_stride + corner)
            for copy, corner in self._corners
        ]

    def warp_to_indices(self, indices: Tensor, positions: Tensor) -> Tensor:
        """Return the brightness at each pixel's disparity index. Arguments are flat int32."""
        starts = [copy * self._copies.stride(0) + corner for copy, corner in self._corners]
        sources = indices.new_tensor(starts).index_select(0, indices).add_(positions)
        return self._copies.view(-1).index_select(0, sources).view(self._box.height, -1)


class Matcher:
    """The views of a plan, aligned over one box."""

    def __init__(self, field: LightField, box: Box, plan: MatchingPlan):
        self.plan = plan
        self._field = field
        self._references: dict[tuple[tuple[int, float], ...], Tensor] = {}
        views = [
            view
            for view_group in plan.search_directions + plan.refinement_directions
            for view in view_group
        ]
        extreme = max(-plan.indices[0], plan.indices[-1]) / plan.indices_per_px
        self._area = pad_for_shift(box, extreme * int(np.abs(field.offsets[views]).max()))
        self._inner = box.relative_to(self._area)
        self._centre = self._read_views([field.centre_index]).short()
        self.centre = self._centre[0, *self._inner.slices]
        self._search_groups = [
            self._shift_views(view_group) for view_group in plan.search_directions
        ]

    def _read_views(self, views: list[int]) -> Tensor:
        # Adding 0.5 makes the conversion to integers round.
        return self._field.crop_views(views, self._area, white_level=255 * FIXED_POINT_SCALE).add_(
            0.5
        )

    def _shift_views(self, view_group: list[int]) -> list[ShiftedView]:
        return [
            ShiftedView(image, (column, row), self._inner, self.plan)
            for image, (column, row) in zip(
                self._read_views(view_group), self._field.offsets[view_group].tolist(), strict=True
            )
        ]

    @cached_property
    def view_groups(self) -> list[list[ShiftedView]]:
        return self._search_groups + [
            self._shift_views(view_group) for view_group in self.plan.refinement_directions
        ]

    def compute_differences(self, indices: Tensor) -> list[Tensor]:
        """Return each direction's [view, y, x] at `indices`, minus the centre view."""
        rows, columns = (
            torch.arange(side, dtype=torch.int32, device=indices.device) for side in indices.shape
        )
        positions = (rows[:, None] * self._area.width + columns).view(-1)
        return [
            torch.stack(
                [view.warp_to_indices(indices.reshape(-1), positions) for view in view_group]
            )
            .sub_(self.centre)
            .float()
            for view_group in self.view_groups
        ]

    def compute_costs(self) -> Tensor:
        """Return [y, index, x]: truncated SAD plus GRAD against the centre view."""
        height, width = self.centre.shape
        index_count = len(self.plan.indices)
        best = self.centre.new_full((index_count, height, width), MAX_DIRECTION_COST)
        total = torch.zeros_like(best)
        pair = torch.empty_like(best)
        by_axis: dict[int, list[list[ShiftedView]]] = {}
        for view_group in self._search_groups:
            column, row = view_group[-1].offset
            axis = round(atan2(row, column) / (pi / 4)) % 4
            by_axis.setdefault(axis, []).append(view_group)
        for opposite_groups in by_axis.values():
            # An edge occludes a point in at most one of two opposite directions.
            pair.fill_(MAX_DIRECTION_COST)
            for view_group in opposite_groups:
                self._apply_direction_minimum(pair, view_group)
            torch.minimum(best, pair, out=best)
            total.add_(pair)
        if len(by_axis) != 2:
            total.mul_(2).div_(len(by_axis), rounding_mode="trunc")
        return total.add_(best, alpha=2).transpose(0, 1)

    def _apply_direction_minimum(self, costs: Tensor, view_group: list[ShiftedView]) -> None:
        """Lower `costs` to one direction's cost, in batches of indices that fit the cache."""
        references = [self._get_reference(view.offset) for view in view_group]
        # Truncate in proportion to the gradient, so that a misalignment of half an index at a
        # strong edge costs less than a mismatch.
        slope = reduce(torch.add, references[0][1:].abs())
        truncation = (slope * GRADIENT_TRUNCATION_RATIO).clamp_(min=TRUNCATION).short()
        reference = torch.cat(references)
        batch_size = max(BATCH_SAMPLES // reference.numel(), 1) if costs.is_cpu else GPU_BATCH_SIZE
        buffer = reference.new_empty(min(batch_size, len(costs)), *reference.shape)
        layers = list(zip(*(view.get_layers() for view in view_group), strict=True))
        for start in range(0, len(costs), batch_size):
            batch = layers[start : start + batch_size]
            errors = buffer[: len(batch)]
            torch.cat([layer for group in batch for layer in group], out=errors.flatten(0, 1))
            torch.minimum(errors.sub_(reference).abs_(), truncation, out=errors)
            total = reduce(Tensor.add_, errors.unbind(1))
            if len(view_group) != len(AXIS_RADIUS_FRACTIONS):
                total.mul_(2 * len(AXIS_RADIUS_FRACTIONS) // len(view_group)).bitwise_right_shift_(
                    1
                )
            costs[start : start + batch_size].clamp_(max=total)

    def _get_reference(self, offset: Offset) -> Tensor:
        """Return the centre view's [feature, y, x] for comparison with the view at `offset`."""
        key = _get_gradient_weights(offset)
        if key not in self._references:
            features = _compute_features(self._centre, offset)
            self._references[key] = features[0, :, *self._inner.slices]
        return self._references[key]

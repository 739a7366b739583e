"""Detection of a transposed or mirrored grid.

A step along a row must move the scene horizontally, and a step along a column vertically, in the
same sense. Reversing both axes preserves this, so only the user can correct that case.
"""

from math import ceil

import numpy as np

from pdaf_offline.lightfield.calibration.parallax import LayoutFit
from pdaf_offline.lightfield.depth.cost_volume import MatchingPlan
from pdaf_offline.lightfield.depth.stereo import estimate_depth
from pdaf_offline.lightfield.light_field import Integers, LightField

WORKING_SIDE_PX = 320
MIN_WORKING_SIDE_PX = 32
OCCLUSION_JUMP_PX = 0.4
MIN_OCCLUSION_PIXELS = 50
MIN_INVERTED_FRACTION = 0.6


def orient_offsets(offsets: Integers, fit: LayoutFit) -> tuple[Integers, bool, bool, float]:
    """Return `(offsets, is_transposed, is_mirrored, grid_rotation_rad)` in the convention.

    A mirrored grid has its rows reversed; `is_depth_inverted` shows whether that was correct.
    """
    column_step, row_step = fit.column_step, fit.row_step
    is_transposed = abs(column_step.imag) + abs(row_step.real) > abs(column_step.real) + abs(
        row_step.imag
    )
    if is_transposed:
        offsets, column_step, row_step = offsets[:, ::-1], row_step, column_step
    is_mirrored = bool(np.ptp(offsets, axis=0).all()) and column_step.real * row_step.imag < 0
    if is_mirrored:
        offsets, row_step = offsets * (1, -1), -row_step
    row_direction = column_step + row_step / 1j
    # Squaring removes the unknown sign.
    rotation_rad = float(np.angle(row_direction**2)) / 2 if fit.is_from_depth else 0.0
    return offsets, is_transposed, is_mirrored, rotation_rad


def is_depth_inverted(field: LightField) -> bool:
    """Return whether occlusions lie on the near side of depth edges, instead of the far side."""
    plan = MatchingPlan.from_range(field, -1, 1, angular_radius=4)
    groups = plan.search_directions + plan.refinement_directions
    views = [field.centre_index, *(view for group in groups for view in group)]
    max_factor = max(min(field.bounds[2:]) // MIN_WORKING_SIDE_PX, 1)
    factor = min(ceil(field.bounds.area**0.5 / WORKING_SIDE_PX), max_factor)
    depth = estimate_depth(field.downsample_views(views, factor))
    near, far = [], []
    for disparity, mismatch in (
        (depth.disparity, depth.mismatch),
        (depth.disparity.T, depth.mismatch.T),
    ):
        jumps = disparity[2:-1] - disparity[1:-2]
        for edge, near_side, far_side in (
            (jumps > OCCLUSION_JUMP_PX, mismatch[3:], mismatch[:-3]),
            (jumps < -OCCLUSION_JUMP_PX, mismatch[:-3], mismatch[3:]),
        ):
            near.append(near_side[edge])
            far.append(far_side[edge])
    is_inverted = np.concatenate(near) > np.concatenate(far)
    return bool(
        len(is_inverted) >= MIN_OCCLUSION_PIXELS and is_inverted.mean() > MIN_INVERTED_FRACTION
    )

"""Object localisation: detection, a disparity from defocus, and its refinement by stereo."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_models.detection.boxes import is_same_object, merge_duplicates
from pdaf_offline.lightfield.depth.cost_volume import MAX_ANGULAR_RADIUS
from pdaf_offline.lightfield.depth.defocus import (
    DefocusResponse,
    compute_centre_weights,
    compute_weighted_median,
    measure_defocus,
)
from pdaf_offline.lightfield.depth.disparity_range import find_disparity_range
from pdaf_offline.lightfield.depth.stereo import DepthMap, match_box
from pdaf_offline.lightfield.light_field import Box, LightField
from pdaf_offline.lightfield.objects.detection import Detection, Detector
from pdaf_offline.lightfield.refocus.focal_stack import iterate_focal_slices
from pdaf_offline.lightfield.refocus.focus_measure import select_spread_views

SEARCH_INDICES = 3
"""Stereo searches this many disparity indices on each side of the defocus disparity."""
MAX_MODE_SAMPLES = 4096
MIN_CONFIDENCE = 0.6
MIN_SUPPORT = 0.2
MODE_STEPS = 3
SMALL_OBJECT_FRACTION = 0.03
LOCAL_SEARCH_MARGIN_PX = 32
LAYER_BLUR_PX = 3.0
"""The movement of the outermost view between the focal slices given to the detector."""
MAX_DETECTION_LAYERS = 12


@dataclass(frozen=True)
class LocatedObject:
    label: str
    score: float | None
    box: Box
    disparity: float | None
    """In pixels per view. None if the box has no detail."""
    distance_m: float | None
    """None without the geometry, and at infinity."""
    method: Literal["stereo", "defocus"]
    found_on: Literal["all-in-focus", "stack", "given"]
    note: str | None
    defocus: DefocusResponse
    stereo: DepthMap | None


def detect_objects(
    field: LightField, detector: Detector, stack_range: tuple[float, float] | None = None
) -> list[Detection]:
    """Detect on the all-in-focus image and, for occluded objects, on a stack over `stack_range`."""
    visible = merge_duplicates(detector(field.view()))
    if stack_range is None:
        return visible
    low, high = stack_range
    count = np.clip(
        round((high - low) * field.angular_radius / LAYER_BLUR_PX), 1, MAX_DETECTION_LAYERS
    )
    step = (high - low) / count
    layers = (low + step * (np.arange(count) + 0.5)).astype(np.float32)
    stack_detections = [
        replace(detection, visible_range=(float(disparity - step), float(disparity + step)))
        for disparity, image in zip(layers, iterate_focal_slices(field, layers), strict=True)
        for detection in detector(image)
    ]
    hidden = []
    for detection in merge_duplicates(stack_detections):
        if not any(is_same_object(detection, other) for other in visible):
            # The score depends little on focus, so use every layer on which it is detected.
            bounds = np.array(
                [
                    other.visible_range
                    for other in stack_detections
                    if is_same_object(detection, other)
                ]
            )
            hidden.append(replace(detection, visible_range=(bounds.min(), bounds.max())))
    return visible + hidden


def locate_objects(
    field: LightField,
    detector: Detector | None = None,
    boxes: Sequence[Box] = (),
    *,
    stereo: bool = True,
    search_stack: bool = True,
    disparity_range: tuple[float, float] | None = None,
) -> list[LocatedObject]:
    """Return the given `boxes` in order, then the objects that `detector` finds.

    `stereo` refines the defocus disparity, and `search_stack` also detects on the focal stack.
    Raises `InputError` if a box or the range is outside the view, or if the views do not match.
    """
    detections = [
        Detection(f"box {number}", None, field.clip_box(box))
        for number, box in enumerate(boxes, start=1)
    ]
    if disparity_range:
        field.validate_range(*disparity_range)
    searched = disparity_range or find_disparity_range(field, "hidden" if detector else "quick")
    if detector:
        detections += detect_objects(field, detector, searched if search_stack else None)
    return [
        _locate_object(
            field,
            detection,
            disparity_range or _extend_range_locally(field, detection.box, searched),
            stereo,
        )
        for detection in detections
    ]


def _extend_range_locally(
    field: LightField, box: Box, searched: tuple[float, float]
) -> tuple[float, float]:
    """Return `searched`, extended by a local search if `box` is small enough to be missed."""
    if box.area > SMALL_OBJECT_FRACTION * field.bounds.area:
        return searched
    neighbourhood = box.expand(LOCAL_SEARCH_MARGIN_PX).intersect(field.bounds)
    try:
        low, high = find_disparity_range(
            field.downsample_views(select_spread_views(field, 9), 1, neighbourhood), "quick"
        )
    except InputError:
        return searched
    return min(low, searched[0]), max(high, searched[1])


def _locate_object(
    field: LightField, detection: Detection, searched: tuple[float, float], stereo: bool
) -> LocatedObject:
    response = measure_defocus(field, detection.box, searched, detection.visible_range)
    disparity, depth_map, refined = response.disparity, None, None
    note = "the box has no detail to focus on" if disparity is None else None
    if stereo and disparity is not None:
        index_px = 1 / min(field.angular_radius, MAX_ANGULAR_RADIUS)
        middle, margin = round(disparity / index_px) * index_px, SEARCH_INDICES * index_px
        depth_map = match_box(
            field, detection.box, (middle - margin, middle + margin), is_quick=True
        )
        refined, support = _find_modal_disparity(depth_map, disparity, index_px)
        if refined is None:
            note = (
                f"stereo is unreliable ({support:.0%} of the box matched); kept the defocus depth"
            )
        else:
            disparity = refined
    metres = np.inf
    if field.geometry and disparity is not None:
        metres = float(field.geometry.metres(disparity))
    return LocatedObject(
        label=detection.label,
        score=detection.score,
        box=detection.box,
        disparity=disparity,
        distance_m=metres if np.isfinite(metres) else None,
        method="defocus" if refined is None else "stereo",
        found_on="given"
        if detection.score is None
        else "stack"
        if detection.visible_range
        else "all-in-focus",
        note=note,
        defocus=response,
        stereo=depth_map,
    )


def _find_modal_disparity(
    depth: DepthMap, near: float, tolerance_px: float
) -> tuple[float | None, float]:
    """Return the mode of the confident disparities close to `near`, and its weight fraction."""
    step = max(int((depth.box.area / MAX_MODE_SAMPLES) ** 0.5), 1)
    ys, xs = (np.arange(0.5, count, step, dtype=np.float32) for count in depth.disparity.shape)
    weights = compute_centre_weights(depth.box.relative_to(depth.box), xs, ys)
    is_confident = depth.confidence[::step, ::step] > MIN_CONFIDENCE
    values = depth.disparity[::step, ::step][is_confident]
    fractions = weights[is_confident] / weights.sum()
    for _ in range(MODE_STEPS):
        is_inlier = np.abs(values - near) < tolerance_px
        support = float(fractions[is_inlier].sum())
        if not support:
            break
        near = compute_weighted_median(values[is_inlier], fractions[is_inlier])
    return (near if support >= MIN_SUPPORT else None), support

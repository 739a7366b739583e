"""Detected objects, and the suppression of duplicate detections."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

MAX_CANDIDATE_COUNT = 300
DUPLICATE_IOU = 0.6
"""Boxes with a larger intersection over union are one object, whatever their labels."""
NESTED_FRACTION = 0.85
"""A box with this fraction of its area inside another of the same label is part of that object."""
MAX_NESTED_AREA_RATIO = 5


class PixelBox(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class DetectedObject:
    label: str
    score: float
    box: PixelBox


class BoxLike(Protocol):
    @property
    def x(self) -> int: ...
    @property
    def y(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...


class DetectionLike(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def score(self) -> float | None: ...
    @property
    def box(self) -> BoxLike: ...


DetectionT = TypeVar("DetectionT", bound=DetectionLike)


def clip_corners(corners: np.ndarray, image_shape: tuple[int, ...]) -> PixelBox | None:
    """Return the part of (left, top, right, bottom) inside the image, or None if it is empty."""
    if not np.isfinite(corners).all():
        return None
    height, width = image_shape[:2]
    clipped = np.clip(np.rint(corners), 0, (width, height, width, height))
    left, top, right, bottom = clipped.astype(int).tolist()
    box = PixelBox(left, top, right - left, bottom - top)
    return box if min(box.width, box.height) > 0 else None


def is_same_object(first: DetectionLike, second: DetectionLike) -> bool:
    """Return whether two detections coincide, or one is a part of the other."""
    a, b = first.box, second.box
    overlap_width = min(a.x + a.width, b.x + b.width) - max(a.x, b.x)
    overlap_height = min(a.y + a.height, b.y + b.height) - max(a.y, b.y)
    overlap = max(overlap_width, 0) * max(overlap_height, 0)
    small, large = sorted((a.width * a.height, b.width * b.height))
    is_nested = (
        first.label == second.label
        and overlap > NESTED_FRACTION * small
        and small * MAX_NESTED_AREA_RATIO > large
    )
    return is_nested or overlap > DUPLICATE_IOU * (small + large - overlap)


def merge_duplicates(detections: Iterable[DetectionT]) -> list[DetectionT]:
    """Return the highest-scoring detection of each object, in order of decreasing score."""
    merged: list[DetectionT] = []
    for detection in sorted(detections, key=lambda candidate: -(candidate.score or 0)):
        if not any(is_same_object(detection, other) for other in merged):
            merged.append(detection)
    return merged

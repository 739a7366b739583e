"""Rectangular regions of the image, in fractions of its width and height."""

import math
from dataclasses import dataclass
from typing import Self

from pdaf_hw.errors import InputError

MAX_WINDOW_COUNT = 10
"""The number of focus windows that may be set at once, as in libcamera."""


@dataclass(frozen=True)
class Window:
    """A rectangle in fractions of the image, from its top left corner.

    Raises `InputError` if it is empty or extends outside the image.
    """

    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        for start, size in ((self.x, self.width), (self.y, self.height)):
            if not (start >= 0 and size > 0 and start + size <= 1 + 1e-6):
                raise InputError(
                    "a window is x, y, width, height in fractions, inside 0 to 1, "
                    f"got {self.x:g}, {self.y:g}, {self.width:g}, {self.height:g}"
                )

    @classmethod
    def from_centre(cls, x: float, y: float, width: float, height: float) -> Self:
        """Return the window of this size centred on (`x`, `y`), translated to fit the image."""
        width, height = min(width, 1.0), min(height, 1.0)
        left = min(max(x - width / 2, 0.0), 1 - width)
        return cls(left, min(max(y - height / 2, 0.0), 1 - height), width, height)

    @property
    def centre(self) -> tuple[float, float]:
        return self.x + self.width / 2, self.y + self.height / 2

    @property
    def area(self) -> float:
        return self.width * self.height

    def intersect(self, other: "Window") -> "Window | None":
        """Return the intersection with `other`, or None if it is empty."""
        x, y = max(self.x, other.x), max(self.y, other.y)
        width = min(self.x + self.width, other.x + other.width) - x
        height = min(self.y + self.height, other.y + other.height) - y
        return Window(x, y, width, height) if min(width, height) > 0 else None

    def compute_overlap_area(self, other: "Window") -> float:
        """Return the area of the intersection with `other`, as a fraction of the image."""
        intersection = self.intersect(other)
        return intersection.area if intersection else 0.0

    def get_cell_slices(self, columns: int, rows: int, at_least: int = 1) -> tuple[slice, slice]:
        """Return the row and column slices that this covers in a lattice over the whole image.

        Each is widened to `at_least` cells. Their lengths do not depend on the window's position.
        """
        return (
            _compute_span(self.y, self.height, rows, at_least),
            _compute_span(self.x, self.width, columns, at_least),
        )


@dataclass(frozen=True)
class WeightedWindow:
    """A focus window. Only the ratios of the weights matter; weight 0 disables a window."""

    window: Window
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise InputError(f"a window's weight must be finite and >= 0, got {self.weight:g}")


def _compute_span(start: float, size: float, cell_count: int, min_length: int) -> slice:
    length = min(max(round(size * cell_count), min_length), cell_count)
    first = min(max(round((start + size / 2) * cell_count - length / 2), 0), cell_count - length)
    return slice(first, first + length)


DEFAULT_WINDOW = Window(1 / 4, 1 / 3, 1 / 2, 1 / 3)
FULL_FRAME = Window(0, 0, 1, 1)

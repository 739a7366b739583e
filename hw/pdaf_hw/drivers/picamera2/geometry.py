"""Conversion from libcamera's rectangles to windows of a module's unflipped frame.

libcamera gives `ScalerCrop` and `AfWindows` in pixels of the full array, as oriented in the
delivered image: a flip mirrors them within the sensor mode's crop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.devices import PhaseGrid
from pdaf_hw.module import Crop
from pdaf_hw.window import FULL_FRAME, Window

ArrayT = TypeVar("ArrayT", bound=NDArray[Any])

MIN_SIDE = 1e-6
"""A narrower intersection is a rounding error."""


@dataclass(frozen=True)
class SensorGeometry:
    module_crop: Crop
    """The area of the pixel array that windows are fractions of."""
    mode_crop: Crop
    hflip: bool = False
    vflip: bool = False

    @property
    def mode_window(self) -> Window:
        """The part of the module's frame that the sensor mode reads out."""
        return self.convert_rectangle(self.mode_crop) or FULL_FRAME

    def convert_rectangle(self, rectangle: Sequence[float]) -> Window | None:
        """Return the part of libcamera's (x, y, width, height) in the frame; None if empty."""
        x, y, width, height = rectangle
        mode_x, mode_y, mode_width, mode_height = self.mode_crop
        if self.hflip:
            x = 2 * mode_x + mode_width - x - width
        if self.vflip:
            y = 2 * mode_y + mode_height - y - height
        left, top, full_width, full_height = self.module_crop
        return make_clipped_window(
            (x - left) / full_width,
            (y - top) / full_height,
            width / full_width,
            height / full_height,
        )


def make_clipped_window(
    x: float, y: float, width: float, height: float, bounds: Window = FULL_FRAME
) -> Window | None:
    """Return the intersection of a rectangle with `bounds`, or None if it is empty."""
    left, top = max(x, bounds.x), max(y, bounds.y)
    right, bottom = (
        min(x + width, bounds.x + bounds.width),
        min(y + height, bounds.y + bounds.height),
    )
    if min(right - left, bottom - top) < MIN_SIDE:
        return None
    return Window(left, top, right - left, bottom - top)


def clip_window(window: Window, bounds: Window, margin: float = 0.0) -> Window | None:
    """Return the part of `window` in `bounds`, after adding `margin` of its size to each side."""
    scale = 1 + 2 * margin
    x, y = window.x - margin * window.width, window.y - margin * window.height
    return make_clipped_window(x, y, window.width * scale, window.height * scale, bounds)


def get_relative_window(window: Window, bounds: Window) -> Window:
    """Return `window`, which must overlap `bounds`, in fractions of `bounds`."""
    x, y = (window.x - bounds.x) / bounds.width, (window.y - bounds.y) / bounds.height
    relative = make_clipped_window(x, y, window.width / bounds.width, window.height / bounds.height)
    assert relative is not None
    return relative


def get_absolute_window(relative: Window, bounds: Window) -> Window:
    """Invert `get_relative_window`."""
    x, y = bounds.x + relative.x * bounds.width, bounds.y + relative.y * bounds.height
    return Window(x, y, relative.width * bounds.width, relative.height * bounds.height)


def crop_array(array: ArrayT, bounds: Window, window: Window) -> ArrayT:
    """Return a view of the part of `array`, which covers `bounds`, inside `window`."""
    row_count, column_count = array.shape[:2]
    cropped: ArrayT = array[
        get_relative_window(window, bounds).get_cell_slices(column_count, row_count)
    ]
    return cropped


def resample_grid(grid: PhaseGrid, bounds: Window) -> PhaseGrid:
    """Resample a grid that covers `bounds` onto the full frame, with zero confidence outside."""
    row_count, column_count = grid.phase.shape

    def find_cells(count: int, start: float, size: float) -> NDArray[np.intp]:
        centres = (np.arange(count) + 0.5) / count
        # Indices -1 and `count` select the zero padding.
        return np.floor((centres - start) / size * count).clip(-1, count).astype(np.intp) + 1

    cells = np.ix_(
        find_cells(row_count, bounds.y, bounds.height),
        find_cells(column_count, bounds.x, bounds.width),
    )
    return PhaseGrid(np.pad(grid.phase, 1)[cells], np.pad(grid.confidence, 1)[cells])

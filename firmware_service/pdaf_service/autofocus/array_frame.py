"""A frame whose pixels the caller has already assembled into arrays."""

import numpy as np

from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.window import Window
from pdaf_service.autofocus.controls import convert_rectangle

Rectangle = tuple[int, int, int, int]
MIN_IMAGE_SIDE = 8


class ArrayFrame(Frame):
    """Raises `InputError` if an array does not fit `module`. The arguments are as in a sweep."""

    def __init__(
        self,
        module: Module,
        left: Pixels | None = None,
        right: Pixels | None = None,
        image: Pixels | None = None,
        image_rect: Rectangle | None = None,
        grid: PhaseGrid | None = None,
    ):
        if (left is None) != (right is None):
            raise InputError("left and right must be given together")
        if left is not None and right is not None:
            if module.layout is None:
                raise InputError(f"module {module.name} has no PD layout for left and right")
            _validate_array("left", left, module.layout.assembled_size)
            _validate_array("right", right, module.layout.assembled_size)
        if image is not None:
            _validate_array("image", image)
        if image_rect is not None and not (len(image_rect) == 4 and min(image_rect[2:]) > 0):
            raise InputError(f"image_rect must be x, y, width, height, got {image_rect}")
        self._module, self._left, self._right = module, left, right
        self._image, self._image_rect, self._grid = image, image_rect, grid
        if image_rect is not None:
            self.image_coverage = convert_rectangle("image_rect", image_rect, module.sensor)

    def read_planes(self, window: Window) -> Pixels | None:
        layout = self._module.layout
        if layout is None or self._left is None or self._right is None:
            return None
        rows, tiles = layout.get_tile_slices(window)
        columns = slice(tiles.start * layout.pairs, tiles.stop * layout.pairs)
        planes = np.empty((2, layout.pairs, rows.stop - rows.start, tiles.stop - tiles.start), "u2")
        for plane, side in zip(planes, (self._left, self._right), strict=True):
            plane[:] = side[rows, columns].reshape(*plane.shape[1:], -1).transpose(2, 0, 1)
        return planes

    def read_grid(self) -> PhaseGrid | None:
        return self._grid

    def read_image(self, window: Window) -> Pixels | None:
        if self._image is None:
            return None
        sensor_width, sensor_height = self._module.sensor
        x, y, width, height = self._image_rect or (0, 0, sensor_width, sensor_height)
        row_count, column_count = self._image.shape

        def get_slice(start: float, size: float, offset: int, extent: int, count: int) -> slice:
            edges = ((edge - offset) / extent for edge in (start, start + size))
            return slice(*(round(min(max(edge, 0), 1) * count) for edge in edges))

        inside = self._image[
            get_slice(
                window.y * sensor_height, window.height * sensor_height, y, height, row_count
            ),
            get_slice(window.x * sensor_width, window.width * sensor_width, x, width, column_count),
        ]
        return inside.astype(np.uint16, copy=False) if min(inside.shape) >= MIN_IMAGE_SIDE else None


def convert_grid(grid: PhaseGrid | tuple[np.ndarray, np.ndarray], module: Module) -> PhaseGrid:
    """Return `grid`, or a `(phase, confidence)` pair, as floats. Raises `InputError`."""
    if module.grid is None:
        raise InputError(f"module {module.name} has no phase grid")
    parts = (grid.phase, grid.confidence) if isinstance(grid, PhaseGrid) else grid
    arrays = [np.asarray(part, np.float32) for part in parts]
    if [array.shape[::-1] for array in arrays] != [module.grid] * 2:
        raise InputError(
            f"grid must be phase and confidence of shape {module.grid[::-1]}, "
            f"got {[array.shape for array in arrays]}"
        )
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError("grid must hold only finite values")
    return PhaseGrid(*arrays)


def _validate_array(name: str, array: object, size: tuple[int, int] | None = None) -> None:
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.dtype.kind not in "ui":
        is_array = isinstance(array, np.ndarray)
        found = f"{array.dtype} of shape {array.shape}" if is_array else type(array).__name__  # type: ignore[attr-defined]
        raise InputError(f"{name} must be a two-dimensional uint16 array, got {found}")
    if size and array.shape[::-1] != size:
        raise InputError(f"{name} must have shape {size[::-1]}, got {array.shape}")

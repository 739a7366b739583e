"""Readers of view directories, interleaved images, `.npy` and `.mat` files, and arrays."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isqrt, prod
from pathlib import Path

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_hw.storage.image_io import read_image
from pdaf_offline.lightfield.light_field import MAX_BYTES, MIN_VIEW_SIDE, Array, validate_size
from pdaf_offline.lightfield.storage.view_filenames import (
    MAX_GRID_SIDE,
    Grid,
    ViewLayout,
    list_views,
)

MAX_IMAGE_PIXELS = 160_000_000
MIN_BOUNDARY_CONTRAST = 0.25
MIN_ARRAY_VIEW_SIDE = 32
"""Distinguishes an array's pixel axes from its view axes."""
SAMPLE_BIT_DEPTHS = (8, 10, 12, 16)
# r, c: rows and columns of views; n: views, row by row; y, x: pixels; k: channels.
AXIS_ORDERS = ("rcyxk", "rckyx", "yxrck", "rcyx", "nyxk", "nkyx", "yxrc", "nyx")


@dataclass(frozen=True)
class ViewSource:
    """Views that are read on demand."""

    layouts: list[ViewLayout]
    """The candidates, most probable first."""
    read_view: Callable[[int], Array]
    """Returns the view with this index as [y, x, channel]."""
    lenslet_pitch_px: float | None = None


def read_view_image(path: Path) -> Array:
    """Return an image as [y, x, channel] at the file's bit depth."""
    return np.atleast_3d(read_image(path, MAX_IMAGE_PIXELS))


def estimate_white_level(pixels: Array) -> float:
    """Return full scale: 1 for normalised floats, else the smallest bit depth's that fits."""
    if pixels.dtype == np.uint8:
        return 255
    peak = float(np.percentile(np.nan_to_num(pixels[::3, ::3], posinf=0), 99.9))
    if pixels.dtype.kind == "f" and peak <= 1.5:
        return 1
    return next((2**bits - 1 for bits in SAMPLE_BIT_DEPTHS if peak < 2**bits), peak)


def open_directory(directory: Path, grid: Grid | None = None) -> ViewSource:
    """Open a directory with one image for each view."""
    paths, layouts = list_views(directory, grid)
    size = read_view_image(paths[0]).shape[:2]

    def read_view(index: int) -> Array:
        pixels = read_view_image(paths[index])
        if pixels.shape[:2] != size:
            raise InputError(
                f"{paths[index]} is {pixels.shape[1]}x{pixels.shape[0]}, "
                f"but {paths[0].name} is {size[1]}x{size[0]}"
            )
        return pixels

    return ViewSource(layouts, read_view)


def open_interleaved_image(pixels: Array, grid: Grid, path: Path) -> ViewSource:
    """Open an image in which each block of `grid` pixels has one sample of every view (ESLF)."""
    height, width, channels = pixels.shape
    columns, rows = grid
    if width % columns or height % rows:
        raise InputError(
            f"{path} is {width}x{height}, not a whole number of {columns}x{rows} views",
            "omit --grid for a raw lenslet image",
        )
    views = pixels.reshape(height // rows, rows, width // columns, columns, channels)
    return replace(_open_full_grid(views.transpose(1, 3, 0, 2, 4)), lenslet_pitch_px=columns)


def find_interleaved_grid(pixels: Array) -> Grid | None:
    """Return the block size of an interleaved image, or None if it has no block boundaries."""
    green = pixels[..., pixels.shape[2] // 2]
    columns, rows = _find_block_period(green), _find_block_period(green.T)
    return (columns, rows) if columns and rows else None


def _find_block_period(plane: Array) -> int | None:
    """Return the period at which the horizontal gradient peaks, in both halves of the image."""
    lines = plane[:: max(len(plane) // 257, 1) | 1].astype(np.float32)
    gradients = np.abs(np.diff(lines, axis=1, append=lines[:, -1:])).mean(axis=0)
    contrasts = {}
    for period in range(2, min(MAX_GRID_SIDE, len(gradients) // MIN_VIEW_SIDE) + 1):
        if len(gradients) % period == 0:
            halves = np.array_split(gradients.reshape(-1, period), 2)
            profiles = [np.median(half, axis=0) / (half.mean() + 1e-9) for half in halves]
            if all(profile.argmax() == period - 1 for profile in profiles):
                contrasts[period] = min(np.ptp(profile) for profile in profiles)
    threshold = max(MIN_BOUNDARY_CONTRAST, 0.8 * max(contrasts.values(), default=0))
    return min((period for period in contrasts if contrasts[period] > threshold), default=None)


def read_npy(path: Path) -> Array:
    """Return a memory map of an `.npy` file. Raises `InputError` if it is invalid."""
    try:
        return np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-any-return,no-untyped-call,unused-ignore]
    except (ValueError, SyntaxError) as error:
        raise InputError(
            f"{path} is not a NumPy array of numbers, or is cut short: {error}"
        ) from None


def read_mat(path: Path) -> Array:
    """Return the light-field variable of a MATLAB file. Raises `InputError` if there is none."""
    import h5py
    from scipy.io import matlab

    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            sizes = {
                name: (item.shape, item.dtype.itemsize)
                for name, item in file.items()
                if isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual)
            }
            # MATLAB stores the axes in reverse.
            return np.asarray(file[_select_variable(path, sizes)]).T
    item_bytes = {"uint8": 1, "uint16": 2, "single": 4}
    try:
        with path.open("rb") as file:
            listing = matlab.whosmat(file)
    except (matlab.MatReadError, ValueError, TypeError, IndexError, zlib.error):
        raise InputError(f"{path} is not a MATLAB file, or is damaged") from None
    sizes = {name: (shape, item_bytes.get(kind, 8)) for name, shape, kind in listing}
    name = _select_variable(path, sizes)
    try:
        return np.asarray(matlab.loadmat(path, appendmat=False, variable_names=[name])[name])
    except (matlab.MatReadError, OSError, ValueError, TypeError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _select_variable(path: Path, sizes: dict[str, tuple[tuple[int, ...], int]]) -> str:
    arrays = [name for name, (shape, _) in sizes.items() if len(shape) in (4, 5)]
    names = [name for name in arrays if name.upper() == "LF"] or arrays
    if len(names) != 1:
        variable_names = ", ".join(list(sizes)[:8]) or "nothing"
        raise InputError(
            f"{path} needs one 4-D or 5-D array, or one named LF; it has {variable_names}"
        )
    shape, item_bytes = sizes[names[0]]
    if prod(shape) * item_bytes > MAX_BYTES:
        raise InputError(f"{path}: {names[0]} is over the limit of {MAX_BYTES >> 30} GiB")
    return names[0]


def open_array(array: Array, grid: Grid | None, name: object) -> ViewSource:
    """Open an array in any of `AXIS_ORDERS`. `name` identifies it in errors."""
    if array.dtype.kind not in "uif":
        raise InputError(f"{name} holds {array.dtype}, not real numbers")

    def is_valid_size(axis: str, size: int) -> bool:
        limits = {"k": 4, "r": MAX_GRID_SIDE, "c": MAX_GRID_SIDE, "n": size}
        return 0 < size <= limits[axis] if axis in limits else size >= MIN_ARRAY_VIEW_SIDE

    orders = [order for order in AXIS_ORDERS if len(order) == array.ndim]
    order = next((order for order in orders if all(map(is_valid_size, order, array.shape))), None)
    if order is None:
        raise InputError(
            f"{name} has the shape {array.shape}; use [rows, columns, height, width] and optional "
            f"channels, with up to {MAX_GRID_SIDE} views and at least "
            f"{MIN_ARRAY_VIEW_SIDE} pixels a side"
        )
    if "k" not in order:
        array, order = array[..., None], order + "k"
    array = array.transpose([order.index(axis) for axis in "nrcyxk" if axis in order])
    if "n" in order:
        columns, rows = grid or (isqrt(len(array)),) * 2
        if columns * rows != len(array):
            raise InputError(f"{name} has {len(array)} views", "give their --grid COLSxROWS")
        array = array.reshape(rows, columns, *array.shape[1:])
    elif grid and grid != array.shape[1::-1]:
        raise InputError(f"{name} is a {array.shape[1]}x{array.shape[0]} grid", "omit --grid")
    # A second or fourth channel is alpha, or LFToolbox's weight.
    return _open_full_grid(array[..., : 3 if array.shape[-1] > 2 else 1])


def _open_full_grid(views: Array) -> ViewSource:
    rows, columns, height, width, channels = views.shape
    validate_size(rows * columns, channels, height, width, min(views.itemsize, 2))
    indices = np.array([(column, row) for row in range(rows) for column in range(columns)])
    layout = ViewLayout((columns, rows), indices)
    return ViewSource([layout], lambda index: views[divmod(index, columns)])

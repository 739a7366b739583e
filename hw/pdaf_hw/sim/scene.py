"""A still scene: layers of radiance, each with a depth."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pdaf_hw.errors import InputError
from pdaf_hw.storage.image_io import convert_to_grey, read_grey, read_image
from pdaf_hw.window import FULL_FRAME, Window

Plane = NDArray[np.float32]

DAYLIGHT_ELECTRONS = 1200.0
DISPLAY_GAMMA = 2.2
COLOUR_WIDTH = 200
"""The resolution of a photograph's colour, which defocus does not blur."""


@dataclass(frozen=True)
class Layer:
    radiance: Plane
    """Linear, with a mean of about 1."""
    normalised_dioptres: float | Plane
    """0 is infinity and 1 is the module's macro distance."""
    opacity: Plane | None = None


@dataclass(frozen=True)
class Scene:
    layers: tuple[Layer, ...]
    """From far to near; the first is opaque."""
    electrons: float = DAYLIGHT_ELECTRONS
    """Collected in one frame by an imaging pixel at the centre, for a radiance of 1."""
    covers: Window = FULL_FRAME
    """The part of the image that the layers describe. Beyond it they are mirrored."""
    colour: Plane | None = None
    """Red and blue relative to green over the full frame, as [2, row, column]. None is grey."""


def resize_plane(plane: Plane, size: tuple[int, int], smooth: bool = True) -> Plane:
    """Return `plane` at `size` (width, height), by bicubic or nearest-neighbour interpolation."""
    if plane.shape[::-1] == size:
        return plane
    method = Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST
    return np.asarray(Image.fromarray(plane).resize(size, method))


def load_photograph_scene(
    photograph: Path,
    depth: Path | None = None,
    normalised_dioptres: float = 0.4,
    electrons: float = DAYLIGHT_ELECTRONS,
    depth_span: float = 0.15,
) -> Scene:
    """Return a scene of `photograph`, with its median depth at `normalised_dioptres`.

    A PFM depth file holds disparity, and any other image holds distance. Neither states its
    unit, so the 5th to 95th percentiles are mapped onto `depth_span`. Raises `InputError`.
    """
    pixels = read_image(photograph)
    grey = convert_to_grey(pixels)
    radiance: Plane = np.nan_to_num(grey.astype(np.float32), posinf=0).clip(0)
    gamma = DISPLAY_GAMMA if radiance.max() <= 255 and not _is_pfm(photograph) else 1.0
    colour = _extract_colour(pixels, gamma) if pixels.ndim == 3 else None
    radiance **= gamma
    radiance /= max(float(radiance.mean()), 1e-9)
    if depth is None:
        return Scene((Layer(radiance, normalised_dioptres),), electrons, colour=colour)
    inverse = _read_inverse_depth(depth)
    if abs(np.log(inverse.shape[1] / inverse.shape[0] * grey.shape[0] / grey.shape[1])) > 0.05:
        raise InputError(f"{depth} does not have the shape of {photograph}")
    low, median, high = np.percentile(inverse, [5, 50, 95])
    depths = normalised_dioptres + (inverse - median) * depth_span / max(high - low, 1e-12)
    return Scene(
        (Layer(radiance, np.clip(depths, 0, 1).astype(np.float32)),), electrons, colour=colour
    )


def _extract_colour(rgb: np.ndarray, gamma: float) -> Plane:
    size = COLOUR_WIDTH, max(COLOUR_WIDTH * rgb.shape[0] // rgb.shape[1], 1)
    planes = np.nan_to_num(np.moveaxis(rgb, 2, 0).astype(np.float32), posinf=0)
    red, green, blue = (np.maximum(resize_plane(plane, size), 0) ** gamma for plane in planes)
    offset = 0.02 * green.mean() + 1e-9  # keeps the ratios near 1 in shadows
    return np.asarray((np.stack([red, blue]) + offset) / (green + offset), np.float32)


def _is_pfm(path: Path) -> bool:
    return path.suffix.lower() == ".pfm"


def _read_inverse_depth(path: Path) -> Plane:
    values = read_grey(path).astype(np.float32)
    is_known = np.isfinite(values)
    if not _is_pfm(path):
        is_known &= values > 0
        np.reciprocal(values, out=values, where=is_known)
    if not is_known.any():
        raise InputError(f"{path} holds no valid depth")
    # Holes take the nearest valid value to their left, or else the median.
    source = np.maximum.accumulate(np.where(is_known, np.arange(values.shape[1]), 0), axis=1)
    filled = np.take_along_axis(
        np.where(is_known, values, np.median(values[is_known])), source, axis=1
    )
    return filled.astype(np.float32)

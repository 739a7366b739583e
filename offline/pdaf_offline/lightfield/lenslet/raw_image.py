"""A plenoptic sensor's image, and its colour filter array."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from pdaf_offline.lightfield.lenslet.lytro import read_lytro_frame
from pdaf_offline.lightfield.light_field import Array, Floats
from pdaf_offline.lightfield.storage.readers import estimate_white_level, read_view_image

LYTRO_SUFFIXES = (".lfp", ".lfr")
LYTRO_GAMMA = 2.2
DEMOSAIC_CODES = {
    "RGGB": cv2.COLOR_BayerRGGB2RGB_EA,
    "GRBG": cv2.COLOR_BayerGRBG2RGB_EA,
    "GBRG": cv2.COLOR_BayerGBRG2RGB_EA,
    "BGGR": cv2.COLOR_BayerBGGR2RGB_EA,
}
MIN_MOSAIC_CONTRAST = 0.04


@dataclass(frozen=True, eq=False)
class RawImage:
    path: Path
    pixels: Array
    """[y, x, channel], as stored."""
    white_level: float
    black_level: float = 0.0
    bayer: str | None = None
    gamma: float = 1.0
    """The views are encoded with the exponent 1 / `gamma`."""


def read_raw_image(path: Path) -> RawImage:
    """Read an image file or a Lytro container. Raises `InputError` if it is damaged."""
    if path.suffix.lower() in LYTRO_SUFFIXES:
        samples, bayer, black_level, white_level = read_lytro_frame(path)
        return RawImage(path, samples[..., None], white_level, black_level, bayer, LYTRO_GAMMA)
    pixels = read_view_image(path)
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    return RawImage(path, pixels, estimate_white_level(pixels))


def _get_mosaic_planes(image: Array) -> list[Array]:
    return [image[row::2, column::2] for row in (0, 1) for column in (0, 1)]


def detect_bayer(image: Floats) -> str | None:
    """Return the pattern of an undeclared mosaic in `image` [y, x], or None if there is none.

    The data show which diagonal is green, but not which site is red: it is assumed to be in row 0.
    """
    levels = np.array([plane.mean() for plane in _get_mosaic_planes(image)])
    if np.ptp(levels) <= MIN_MOSAIC_CONTRAST * abs(levels.mean()):
        return None
    return "RGGB" if abs(levels[1] - levels[2]) < abs(levels[0] - levels[3]) else "GRBG"


def balance_mosaic(image: Floats) -> Floats:
    """Return `image` with each of the four mosaic sites scaled to the same mean."""
    balanced = image.copy()
    for plane in _get_mosaic_planes(balanced):
        plane *= image.mean() / max(float(plane.mean()), 1e-9)
    return balanced

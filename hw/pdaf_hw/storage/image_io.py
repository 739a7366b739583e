"""The image reader. Samples keep the file's bit depth and are never rescaled."""

import re
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from pdaf_hw.errors import InputError

MAX_IMAGE_PIXELS = 80_000_000
IMAGE_SUFFIXES = {".png", ".tif", ".tiff", ".pgm", ".ppm", ".bmp", ".jpg", ".jpeg", ".webp"}
LUMA_WEIGHTS_PER_MILLE = (299, 587, 114)
_TIFF_BITS_PER_SAMPLE, _TIFF_PLANAR_CONFIGURATION = 258, 284


def read_image(path: Path, max_pixels: int = MAX_IMAGE_PIXELS) -> NDArray[Any]:
    """Return an image as [row, column] if grey, or as [row, column, RGB].

    The dtype is uint8, uint16, int32 or float32, as stored. EXIF orientation is applied, and
    alpha is dropped. Raises `InputError` for a damaged file or one over `max_pixels`.
    """
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            image = Image.open(file)
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            if not _has_separate_16_bit_planes(image):
                return _decode_samples(image, file)
        except Image.DecompressionBombError:
            raise InputError(f"{path} is over the limit of {max_pixels:,} pixels") from None
        except (OSError, SyntaxError, ValueError):
            raise InputError(f"{path} is not an image, or is damaged") from None
    raise InputError(f"{path} has separate 16-bit colour planes", "save it interleaved, or as grey")


def read_grey(path: Path) -> NDArray[Any]:
    """Return `read_image(path)` as [row, column]. Colour becomes float32 luma."""
    return convert_to_grey(read_image(path))


def read_digital_numbers(path: Path, white_level: int) -> NDArray[Any]:
    """Return a grey image in the sensor's digital numbers.

    Raises `InputError` if the samples do not fit `white_level`, as after a rescaling export.
    """
    samples = read_image(path)
    pixels = convert_to_grey(samples)
    peak = pixels.max()
    if samples.dtype == np.uint8 and white_level > 255:
        mismatch = "is 8-bit"
    elif not peak <= 2 * white_level or (pixels.dtype.kind == "f" and 0 < peak <= 1):
        mismatch = f"reaches {peak:g}"
    else:
        return pixels
    raise InputError(
        f"{path} {mismatch}, but white_level is {white_level}",
        "save the sensor's values unscaled, or give this file's black and white levels",
    )


def convert_to_grey(samples: NDArray[Any]) -> NDArray[Any]:
    """Return the float32 luma of an RGB image, and a grey image unchanged."""
    if samples.ndim == 2:
        return samples
    # Integer weights keep the value exact where the three channels are equal.
    luma = np.zeros(samples.shape[:2], np.uint32)
    for channel, weight in enumerate(LUMA_WEIGHTS_PER_MILLE):
        luma += np.multiply(samples[..., channel], weight, dtype=np.uint32)
    return luma.astype(np.float32) / np.float32(1000)


def _has_separate_16_bit_planes(image: Any) -> bool:
    tags = getattr(image, "tag_v2", {})
    return bool(
        image.mode.startswith("RGB")
        and tags.get(_TIFF_PLANAR_CONFIGURATION) == 2
        and tags[_TIFF_BITS_PER_SAMPLE][0] > 8
    )


def _decode_samples(image: Image.Image, file: IO[bytes]) -> NDArray[Any]:
    if raw_mode := _get_16_bit_raw_mode(image):
        return _decode_16_bit_samples(file, raw_mode)
    ImageOps.exif_transpose(image, in_place=True)
    if not re.match("I|F|L$|RGB$", image.mode):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    samples = np.asarray(image)
    return samples.astype(samples.dtype.newbyteorder("="), copy=False)


def _get_16_bit_raw_mode(image: Any) -> str | None:
    """Return Pillow's raw mode for 16-bit samples that it would truncate or rescale."""
    for decoder, _, _, arguments in getattr(image, "tile", [])[:1]:
        if decoder == "ppm" and arguments[-1] > 255:
            return f"{image.mode};16B"
        raw_mode = str(arguments[0] if isinstance(arguments, tuple) else arguments)
        if re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", raw_mode):
            return raw_mode
    return None


def _decode_16_bit_samples(file: IO[bytes], raw_mode: str) -> NDArray[Any]:
    """Pillow keeps a colour sample's high byte; with the byte order reversed, the low byte."""
    high_bytes = _decode_with_raw_mode(file, raw_mode)
    if high_bytes.ndim == 2:
        return high_bytes.astype(np.uint16)
    if raw_mode.startswith("LA"):
        high_bytes, low_bytes = high_bytes[..., 0], _decode_with_raw_mode(file, "RGBA")[..., 1]
    else:
        reversed_mode = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        high_bytes = high_bytes[..., :3]
        low_bytes = _decode_with_raw_mode(file, reversed_mode)[..., :3]
    return np.asarray(high_bytes.astype(np.uint16) << 8 | low_bytes)


def _decode_with_raw_mode(file: IO[bytes], raw_mode: str) -> NDArray[Any]:
    image = Image.open(file)
    for index, tile in enumerate(image.tile):
        decoder, extents, offset, arguments = tile
        if decoder == "ppm":
            decoder, arguments = "raw", raw_mode
        arguments = (raw_mode, *arguments[1:]) if isinstance(arguments, tuple) else raw_mode
        make_tile: Any = getattr(tile, "_make", tuple)  # Pillow 10 has plain tuples
        image.tile[index] = make_tile((decoder, extents, offset, arguments))
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)

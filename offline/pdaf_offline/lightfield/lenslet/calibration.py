"""The calibration of a plenoptic camera: its lenslet grid, flat field and dark frame."""

import zipfile
import zlib
from dataclasses import astuple, dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage

from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import open_atomically
from pdaf_offline.lightfield.lenslet.grid import (
    MIN_PITCH_PX,
    SEARCH_SIDE_PX,
    LensletGrid,
    crop_centre,
    estimate_lenslet_grid,
)
from pdaf_offline.lightfield.lenslet.raw_image import (
    DEMOSAIC_CODES,
    RawImage,
    balance_mosaic,
    detect_bayer,
    read_raw_image,
)
from pdaf_offline.lightfield.light_field import MAX_BYTES, Array, Floats

CALIBRATION_FORMAT = 1
FORMAT_KEY = "pdaf_lenslet_calibration"
PROFILE_BINS_PER_PX = 4
MAX_PROFILE_BINS = 96


@dataclass(frozen=True)
class LensletOptions:
    """The inputs of a lenslet calibration. `calibration` excludes the others."""

    white_image: Path | None = None
    dark_image: Path | None = None
    bayer: str | None = None
    calibration: Path | None = None


@dataclass(frozen=True, eq=False)
class LensletCalibration:
    grid: LensletGrid
    flat_field: Floats
    """[y, x, channel]: each pixel's response to a uniform scene, with a peak of about 1."""
    dark_frame: Floats | None = None
    """[y, x, channel], in the sensor's digital numbers."""
    bayer: str | None = None
    notes: tuple[str, ...] = ()

    def save(self, path: Path) -> None:
        """Write an `.npz` file that `load_lenslet_calibration` reads."""
        arrays: dict[str, Array] = {
            FORMAT_KEY: np.array(CALIBRATION_FORMAT),
            "grid": np.array(astuple(self.grid)),
            "flat_field": self.flat_field,
            "bayer": np.array(self.bayer or ""),
        }
        if self.dark_frame is not None:
            arrays["dark_frame"] = self.dark_frame
        with open_atomically(path) as file:
            np.savez(file, allow_pickle=False, **arrays)


def load_lenslet_calibration(path: Path) -> LensletCalibration:
    """Read a file that `LensletCalibration.save` wrote. Raises `InputError` if it is invalid."""
    error = InputError(f"{path} is not a lenslet calibration, or is damaged")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
                raise error
            file_format, bayer = int(arrays[FORMAT_KEY]), str(arrays["bayer"])
            grid = LensletGrid(*map(complex, arrays["grid"]))
            frames = [
                arrays[key].astype(np.float32)
                for key in ("flat_field", "dark_frame")
                if key in arrays
            ]
            is_valid = (
                "flat_field" in arrays
                and all(frame.ndim == 3 and frame.shape == frames[0].shape for frame in frames)
                and all(np.isfinite(values).all() for values in (grid.matrix, *frames))
                and abs(np.linalg.det(grid.matrix[:, :2])) > MIN_PITCH_PX**2 / 2
                and bayer in ("", *DEMOSAIC_CODES)
            )
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        raise error from None
    if file_format != CALIBRATION_FORMAT:
        raise InputError(
            f"{path} has format {file_format}, but only {CALIBRATION_FORMAT} is supported"
        )
    if not is_valid:
        raise error
    return LensletCalibration(grid, frames[0], frames[1] if frames[1:] else None, bayer or None)


def subtract_dark_frame(raw: RawImage, dark_frame: Floats | None) -> Floats:
    """Return `raw`'s pixels minus the dark frame or, without one, minus its black level."""
    return np.subtract(
        raw.pixels, raw.black_level if dark_frame is None else dark_frame, dtype=np.float32
    )


def calibrate_lenslets(raw: RawImage, options: LensletOptions) -> LensletCalibration | None:
    """Return the calibration for `raw`, or None if no lenslet grid is visible.

    Without a white image, the grid and the vignetting are estimated from `raw` itself. Raises
    `InputError` if the options conflict, or a file does not match `raw`.
    """
    if options.calibration:
        if options != LensletOptions(calibration=options.calibration):
            raise InputError("--calibration replaces --white-image, --dark-image and --bayer")
        calibration = load_lenslet_calibration(options.calibration)
        _require_same_shape(options.calibration, calibration.flat_field, raw)
        return calibration
    bayer = options.bayer.upper() if options.bayer else raw.bayer
    if bayer and bayer not in DEMOSAIC_CODES:
        raise InputError(f"bayer must be one of {', '.join(DEMOSAIC_CODES)}, got {bayer!r}")
    if bayer and raw.pixels.shape[2] > 1:
        raise InputError(f"{raw.path} is a colour image, not a Bayer mosaic", "omit --bayer")
    dark_frame, reference, notes = None, raw, []
    if options.dark_image:
        dark_frame = read_raw_image(options.dark_image).pixels.astype(np.float32)
        _require_same_shape(options.dark_image, dark_frame, raw)
        if dark_frame.mean() >= raw.pixels.mean():
            raise InputError(f"the dark image {options.dark_image} is no darker than {raw.path}")
    if options.white_image:
        reference = read_raw_image(options.white_image)
        _require_same_shape(options.white_image, reference.pixels, raw)
    signal = subtract_dark_frame(reference, dark_frame)
    grey = signal.mean(axis=2) if signal.shape[2] > 1 else signal[..., 0]
    if not bayer and signal.shape[2] == 1 and (bayer := detect_bayer(grey)):
        notes.append(f"a Bayer mosaic was detected and read as {bayer}; --bayer sets the pattern")
    if bayer:
        grey = balance_mosaic(grey)
    grid = estimate_lenslet_grid(grey)
    if grid is None:
        return None
    flat_field = (
        signal if options.white_image else _estimate_flat_field(grey, grid, signal.shape[2])
    )
    peak = np.percentile(flat_field[::3, ::3], 99.5)
    return LensletCalibration(grid, flat_field / np.float32(peak), dark_frame, bayer, tuple(notes))


def _require_same_shape(path: Path, pixels: Array, raw: RawImage) -> None:
    if pixels.shape != raw.pixels.shape:
        shapes = ["{1}x{0} with {2} channel(s)".format(*p.shape) for p in (pixels, raw.pixels)]
        raise InputError(f"{path} is {shapes[0]}, but {raw.path} is {shapes[1]}")


def _estimate_flat_field(image: Floats, grid: LensletGrid, channel_count: int) -> Floats:
    """Return the mean micro-image of `image` [y, x], repeated at every lenslet."""
    bin_count = min(round(PROFILE_BINS_PER_PX * grid.pitch_px), MAX_PROFILE_BINS)
    to_bins = cv2.invertAffineTransform(grid.matrix) * bin_count
    crop, corner = crop_centre(image, SEARCH_SIDE_PX)
    y, x = np.indices(crop.shape).reshape(2, -1)
    pixels = np.stack([x + corner.real, y + corner.imag, np.ones(len(x))])
    columns, rows = np.rint(to_bins @ pixels).astype(int) % bin_count
    # Normalised convolution fills the bins that no pixel falls in, as with an integer pitch.
    total, count = (
        ndimage.gaussian_filter(
            np.bincount(rows * bin_count + columns, weights, bin_count**2).reshape(bin_count, -1),
            0.6,
            mode="wrap",
            truncate=8,
        )
        for weights in (crop.ravel(), np.ones(crop.size))
    )
    profile = (total / np.maximum(count, 1e-30)).astype(np.float32)
    # OpenCV's fixed-point coordinates overflow past 32767, so wrap them here, a band at a time.
    flat_field = np.empty((*image.shape, channel_count), np.float32)
    for top in range(0, len(image), 256):
        band_y: Array = np.arange(top, min(top + 256, len(image)))[:, None]
        band_x: Array = np.arange(image.shape[1])
        map_x, map_y = (
            ((a * band_x + (b * band_y + c)) % bin_count).astype(np.float32) for a, b, c in to_bins
        )
        band = cv2.remap(profile, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP)
        flat_field[top : top + 256] = band[..., None]
    return flat_field

"""Loading of any supported source as a calibrated light field."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pdaf_hw.errors import InputError
from pdaf_hw.storage.image_io import IMAGE_SUFFIXES
from pdaf_offline.lightfield.calibration.distortion import measure_chart_distortion
from pdaf_offline.lightfield.calibration.self_calibration import calibrate_views
from pdaf_offline.lightfield.lenslet.calibration import LensletOptions, calibrate_lenslets
from pdaf_offline.lightfield.lenslet.decoder import decode_lenslet_image
from pdaf_offline.lightfield.lenslet.raw_image import LYTRO_SUFFIXES, read_raw_image
from pdaf_offline.lightfield.light_field import Array, Geometry, LightField, validate_size
from pdaf_offline.lightfield.parallel import map_in_threads
from pdaf_offline.lightfield.storage import readers
from pdaf_offline.lightfield.storage.manifest import LightFieldManifest, read_manifest
from pdaf_offline.lightfield.storage.view_filenames import Grid, GridIndex

MAX_LENSLET_EDGE_RESPONSE = 0.7


def load_light_field(
    source: str | Path | Array,
    *,
    grid: Grid | None = None,
    reverse: bool = False,
    geometry: Geometry | None = None,
    align: bool = True,
    chart: str | Path | None = None,
    white_image: str | Path | None = None,
    dark_image: str | Path | None = None,
    bayer: str | None = None,
    calibration: str | Path | None = None,
) -> LightField:
    """Read a view directory, a lenslet image, a Lytro, `.npy` or `.mat` file, or an array.

    Args:
        grid: (columns, rows), if the source does not determine it.
        reverse: Reverse both grid axes, which swaps near and far.
        align: Correct each view's shift, rotation and scale, and reject a grid that contradicts
            the parallax.
        chart: A chessboard image, or a directory of them, that gives the lens distortion.
        white_image, dark_image: The flat field and the dark frame of a raw lenslet image.
        bayer: A raw lenslet image's colour filter pattern, such as "RGGB".
        calibration: A stored lenslet calibration, in place of the last three.

    Raises:
        InputError: The source is invalid, ambiguous or over a limit.
    """
    white_path, dark_path, calibration_path = (
        Path(name) if name else None for name in (white_image, dark_image, calibration)
    )
    options = LensletOptions(white_path, dark_path, bayer, calibration_path)
    manifest = LightFieldManifest(format=1)
    if not isinstance(source, np.ndarray):
        source = Path(source)
        source.stat()
        if source.is_dir():
            manifest = read_manifest(source)
    opened = _open_source(source, grid, options)
    if chart and (isinstance(opened, LightField) or manifest.oriented):
        raise InputError("--chart applies only to the uncalibrated views of an array or gantry")
    if isinstance(opened, LightField):
        field = opened
    else:
        field = read_views(opened, manifest.centre)
        if not manifest.oriented:
            distortions = measure_chart_distortion(Path(chart), field) if chart else None
            field = calibrate_views(field, opened.layouts, manifest.centre, distortions, align)
    offsets = -field.offsets if reverse else field.offsets
    return replace(field, offsets=offsets, geometry=geometry or manifest.geometry)


def _open_source(
    source: Path | Array, grid: Grid | None, options: LensletOptions
) -> readers.ViewSource | LightField:
    """Return the views to calibrate, or the decoded light field of a raw lenslet image."""
    suffix = "" if isinstance(source, np.ndarray) or source.is_dir() else source.suffix.lower()
    if isinstance(source, Path) and suffix in (*IMAGE_SUFFIXES, *LYTRO_SUFFIXES):
        return _open_image(source, grid, options)
    if options != LensletOptions():
        raise InputError(
            "--white-image, --dark-image, --bayer and --calibration need a raw lenslet image"
        )
    if isinstance(source, np.ndarray):
        return readers.open_array(source, grid, "the array")
    if source.is_dir():
        return readers.open_directory(source, grid)
    if suffix not in (".npy", ".mat"):
        raise InputError(
            f"{source} is not a view directory, a lenslet image, or a .lfp, .lfr, .npy or .mat file"
        )
    read_array = readers.read_npy if suffix == ".npy" else readers.read_mat
    return readers.open_array(read_array(source), grid, source)


def _open_image(
    path: Path, grid: Grid | None, options: LensletOptions
) -> readers.ViewSource | LightField:
    raw = read_raw_image(path)
    is_raw = raw.bayer is not None or options != LensletOptions()
    if grid and is_raw:
        raise InputError("--grid does not apply to a raw lenslet image", "omit it")
    calibration = calibrate_lenslets(raw, options)
    if not is_raw:
        block = calibration.grid.get_aligned_block(raw.pixels.shape) if calibration else None
        if grid and calibration and not block and abs(calibration.grid.pitch_px - grid[0]) < 1:
            raise InputError(
                f"{path} is a raw image with a lenslet pitch of {calibration.grid.pitch_px:.2f} px",
                "omit --grid",
            )
        if interleaved_grid := grid or block:
            return readers.open_interleaved_image(raw.pixels, interleaved_grid, path)
        # Parallax alone also gives weak spectral peaks, but only real lenslets vignette.
        is_vignetted = (
            calibration and calibration.flat_field[::7, ::7].min() < MAX_LENSLET_EDGE_RESPONSE
        )
        if not is_vignetted and (found_grid := readers.find_interleaved_grid(raw.pixels)):
            return readers.open_interleaved_image(raw.pixels, found_grid, path)
    if calibration is None:
        raise InputError(
            f"{options.white_image or path} shows no pattern of lenslets",
            "give the directory if it is one view of many, --white-image if it is a raw lenslet "
            "image, or --grid COLSxROWS if it has interleaved views",
        )
    return decode_lenslet_image(raw, calibration)


def read_views(source: readers.ViewSource, centre: GridIndex | None = None) -> LightField:
    """Read every view at one bit depth, in the source's most probable layout."""
    layout = source.layouts[0]
    centre_index = layout.find_centre_view(centre)
    reference = source.read_view(centre_index)
    height, width, channels = reference.shape
    dtype = np.dtype(np.uint8 if reference.dtype == np.uint8 else np.uint16)
    validate_size(len(layout.indices), channels, height, width, dtype.itemsize)
    views = np.empty((len(layout.indices), channels, height, width), dtype)
    full_scale, white_level = 256**dtype.itemsize - 1, readers.estimate_white_level(reference)

    def store_view(index: int) -> None:
        pixels = source.read_view(index)
        # An image optimiser saves a black corner view in fewer bits or channels than the rest.
        is_same_type = pixels.dtype == reference.dtype
        scale = full_scale / (white_level if is_same_type else readers.estimate_white_level(pixels))
        if pixels.shape[2] > channels:
            pixels = pixels.mean(axis=2, keepdims=True)
        if scale != 1 or pixels.dtype != dtype:
            pixels = np.nan_to_num(pixels.astype(np.float32, order="C"), copy=False, posinf=0)
            pixels = (pixels * scale + 0.5).clip(0, full_scale)
        views[index] = pixels.transpose(2, 0, 1)

    map_in_threads(store_view, range(len(views)))
    offsets = layout.indices - layout.indices[centre_index]
    return LightField(torch.from_numpy(views), offsets, lenslet_pitch_px=source.lenslet_pitch_px)

"""Decoding of a raw lenslet image into sub-aperture views.

The image is divided by the flat field and demosaiced. A view is then the sample at one offset from
every lenslet centre, along the lattice's axes. A hexagonal lattice is resampled to square pixels
of one pitch. This is the model of an unfocused plenoptic camera, whose sensor lies one lenslet
focal length behind the lenslets.
"""

from dataclasses import replace
from math import ceil

import cv2
import numpy as np
import torch

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.lenslet.calibration import LensletCalibration, subtract_dark_frame
from pdaf_offline.lightfield.lenslet.grid import LensletGrid
from pdaf_offline.lightfield.lenslet.raw_image import DEMOSAIC_CODES, RawImage
from pdaf_offline.lightfield.light_field import Array, LightField, validate_size
from pdaf_offline.lightfield.parallel import map_in_threads

MAX_ANGULAR_RADIUS = 7
"""Larger micro-images are low-pass filtered and sampled more than one pixel apart."""
EDGE_MARGIN_PX = 1.0
"""Keeps interpolation from reading the adjacent micro-image."""
MIN_RESPONSE = 0.05
MIN_VIEW_RESPONSE = 0.4
"""Views with a lower flat-field response, relative to the centre view, are mostly noise."""
MAX_SENSOR_SIDE_PX = 32766
FULL_SCALE = 65535


def decode_lenslet_image(raw: RawImage, calibration: LensletCalibration) -> LightField:
    """Return the 16-bit views of `raw`. Raises `InputError` if it has too few usable lenslets."""
    if max(raw.pixels.shape) > MAX_SENSOR_SIDE_PX:
        raise InputError(f"{raw.path} is over the limit of {MAX_SENSOR_SIDE_PX} pixels a side")
    image, flat_field, grid = (
        _correct_image(raw, calibration),
        calibration.flat_field,
        calibration.grid,
    )
    if grid.is_transposed:
        image, flat_field = (np.ascontiguousarray(a.swapaxes(0, 1)) for a in (image, flat_field))
        grid = LensletGrid(
            *(1j * z.conjugate() for z in (grid.origin, grid.first_step, grid.second_step))
        )
    radius_px = grid.pitch_px / 2 - EDGE_MARGIN_PX
    step_px = max(radius_px / (MAX_ANGULAR_RADIUS + 0.5), 1)
    if step_px > 1.2:
        image = np.atleast_3d(cv2.GaussianBlur(image, (0, 0), step_px / 3))
    centres, first_row = _list_centres(grid, image.shape, radius_px)
    row_count, column_count = centres.shape
    validate_size(2, 1, row_count, column_count, 2)
    step = step_px * grid.first_step / abs(grid.first_step)

    def sample_lenslets(source: Array, points: Array, interpolation: int) -> Array:
        maps = points.real.astype(np.float32), points.imag.astype(np.float32)
        return np.atleast_3d(cv2.remap(source, *maps, interpolation, None, cv2.BORDER_REPLICATE))

    def measure_response(offset: complex) -> float:
        points = centres[::3, ::3] + step * offset
        return float(sample_lenslets(flat_field, points, cv2.INTER_LINEAR).mean())

    def decode_view(offset: complex) -> Array:
        view = sample_lenslets(image, centres + step * offset, cv2.INTER_CUBIC).astype(np.float32)
        if grid.is_hexagonal:
            view = _resample_hexagonal(view, first_row, (grid.second_step / grid.first_step).imag)
        view = (view / FULL_SCALE).clip(0, 1) ** (1 / raw.gamma) * FULL_SCALE + 0.5
        return view.astype(np.uint16).transpose(
            (2, 1, 0) if calibration.grid.is_transposed else (2, 0, 1)
        )

    steps = range(-MAX_ANGULAR_RADIUS, MAX_ANGULAR_RADIUS + 1)
    min_response = MIN_VIEW_RESPONSE * measure_response(0)
    offsets = [
        offset
        for offset in (complex(column, row) for row in steps for column in steps)
        if abs(offset) * step_px <= radius_px and measure_response(offset) >= min_response
    ]
    validate_size(len(offsets), image.shape[2], row_count, column_count, 2)
    views = np.ascontiguousarray(map_in_threads(decode_view, offsets))
    columns_rows = np.array([(offset.real, offset.imag) for offset in offsets], np.int64)
    field = LightField(
        torch.from_numpy(views), columns_rows, None, calibration.notes, grid.pitch_px, calibration
    )
    return (
        replace(field, offsets=columns_rows[:, ::-1]) if calibration.grid.is_transposed else field
    )


def _correct_image(raw: RawImage, calibration: LensletCalibration) -> Array:
    """Return the flat-fielded, demosaiced image as uint16 [y, x, channel]."""
    signal = subtract_dark_frame(raw, calibration.dark_frame)
    signal /= np.maximum(calibration.flat_field, MIN_RESPONSE)
    # Flat-fielding raises the corners and the weaker colours, which must not clip.
    is_lit = calibration.flat_field[::5, ::5] > MIN_VIEW_RESPONSE
    peak = np.percentile(signal[::5, ::5][is_lit], 99.9) if is_lit.any() else 0
    signal *= FULL_SCALE / max(raw.white_level - raw.black_level, float(peak))
    image = np.rint(signal.clip(0, FULL_SCALE, out=signal), out=signal).astype(np.uint16)
    return cv2.cvtColor(image, DEMOSAIC_CODES[calibration.bayer]) if calibration.bayer else image


def _list_centres(grid: LensletGrid, shape: tuple[int, ...], margin_px: float) -> tuple[Array, int]:
    """Return complex [row, column]: a rectangle of lenslets on the sensor, and its first row.

    In a hexagonal lattice, odd rows lie half a pitch to the right.
    """
    count = ceil(max(shape[:2]) / grid.pitch_px * 0.6) + 1
    rows, columns = np.mgrid[-count : count + 1, -count : count + 1]
    centres = (
        grid.origin
        + (columns - rows // 2 * grid.is_hexagonal) * grid.first_step
        + rows * grid.second_step
    )
    is_outside = (np.minimum(centres.real, centres.imag) < margin_px - 0.5) | (
        np.maximum(centres.real - shape[1], centres.imag - shape[0]) > -margin_px - 0.5
    )
    # Remove the edge with the largest fraction of lenslets off the sensor until none is left.
    top, bottom, left, right = 0, len(centres), 0, len(centres)
    while top < bottom and left < right:
        window = is_outside[top:bottom, left:right]
        fractions = [edge.mean() for edge in (window[0], window[-1], window[:, 0], window[:, -1])]
        if not max(fractions):
            break
        edge_index = int(np.argmax(fractions))
        top, bottom = top + (edge_index == 0), bottom - (edge_index == 1)
        left, right = left + (edge_index == 2), right - (edge_index == 3)
    return centres[top:bottom, left:right], top - count


def _resample_hexagonal(view: Array, first_row: int, row_spacing: float) -> Array:
    """Resample [row, column, channel] to square pixels. `row_spacing` is in pitches."""
    row_count, column_count = view.shape[:2]
    rows, columns = np.indices((row_count, column_count), np.float32)
    map_x = columns - (rows + first_row) % 2 / 2
    aligned = cv2.remap(view, map_x, rows, cv2.INTER_LANCZOS4, None, cv2.BORDER_REPLICATE)
    output_rows = np.arange(
        ceil(first_row * row_spacing), (first_row + row_count - 1) * row_spacing
    )
    map_x, map_y = np.meshgrid(
        columns[0], (output_rows / row_spacing - first_row).astype(np.float32)
    )
    return np.atleast_3d(
        cv2.remap(aligned, map_x, map_y, cv2.INTER_LANCZOS4, None, cv2.BORDER_REPLICATE)
    )

"""Left and right gain maps, dead PD pixels, and where the optical axis meets the sensor."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.analysis.exposure_checks import measure_texture, read_pixels, require_exposure
from pdaf_calibration.analysis.robust_fit import (
    MAD_TO_SIGMA,
    compute_cell_centres,
    fit_smooth_map,
    to_field_map,
)
from pdaf_calibration.profile import ProfileFields, interpolate_map
from pdaf_calibration.reporting.checks import Checklist
from pdaf_hw.devices import Pixels
from pdaf_hw.module import Module
from pdaf_hw.storage.sweep import assemble_planes
from pdaf_hw.window import FULL_FRAME

AVERAGED_FRAME_COUNT = 3
GAIN_CELLS = (16, 12)
MIN_CELL_SIDE = 6
MIN_FLAT_LEVEL, MAX_FLAT_CLIPPED_FRACTION = 0.04, 0.02
MAX_FLAT_TEXTURE = 0.06
MAX_MISMATCH = 0.05
DEAD_DEVIATION = 0.25
MAX_DEAD_FRACTION = 0.005
MAX_UNREPORTED_DECENTRE, MAX_DECENTRE = 0.045, 0.15
"""As fractions of the image's width or height."""
MIN_FALL_OFF = 1.1
"""A lower ratio of brightest to darkest does not locate the optical axis."""


@dataclass(frozen=True)
class Shading:
    brightness: np.ndarray
    """[row, column], 1 at the brightest."""
    axis: tuple[float, float] | None = None
    """From the image's centre, in fractions of its width and height."""


def measure_flat_field(
    positioner: LensPositioner, checks: Checklist
) -> tuple[ProfileFields, Shading]:
    """Return the gain maps and dead pixels, from a diffuser in front of the lens."""
    module = positioner.module
    positioner.move_and_wait(sum(positioner.lens.code_range) / 2)
    frames = []
    for _ in range(AVERAGED_FRAME_COUNT + 1):
        with positioner.camera.capture() as frame:
            pixels = read_pixels(frame, FULL_FRAME)
        assert pixels is not None
        frames.append(pixels)
    require_exposure(
        checks, "flat field light", module, frames[0], MIN_FLAT_LEVEL, MAX_FLAT_CLIPPED_FRACTION
    )
    first, second = map(_remove_isolated_pixels, frames[:2])
    detail = measure_texture(first, second, module.black_level)
    checks.require_limit(
        "flat field",
        detail,
        f"detail of {detail:.1%}",
        "not a flat field: cover the lens with an evenly lit diffuser",
        high=MAX_FLAT_TEXTURE,
        number_format=".1%",
    )
    mean: np.ndarray = np.stack(frames[:-1]).mean(axis=0, dtype=np.float32) - module.black_level
    if module.layout is None:
        brightness = _compute_cell_means(mean)
        return {}, Shading(brightness / brightness.max(), _check_axis(brightness, module, checks))

    sides = assemble_planes(mean)
    dead = np.stack([_find_outliers(side, module.layout.pairs) for side in sides])
    _check_dead_pixels(dead, checks)
    levels = np.stack(list(map(_compute_cell_means, sides, ~dead)))
    gains = levels.max() / levels
    validation = assemble_planes(frames[-1]).astype(np.float32) - module.black_level
    left, right = (
        _compute_cell_means(side * _interpolate_cells(gain, side.shape), is_working)
        for side, gain, is_working in zip(validation, gains, ~dead, strict=True)
    )
    before, after = _compute_mismatch(*levels), _compute_mismatch(left, right)
    checks.require_limit(
        "gain maps",
        after,
        f"left and right differ by {after:.1%}, from {before:.0%}",
        "left and right do not match: use brighter, steadier light",
        high=MAX_MISMATCH,
        number_format=".1%",
    )
    brightness = np.sqrt(levels[0] * levels[1])
    axis = _check_axis(brightness, module, checks)
    shading = Shading(brightness / brightness.max(), axis)
    return _make_fields(gains, dead), shading


def measure_sweep_shading(
    module: Module, focused: list[Pixels], distributed: list[Pixels], checks: Checklist
) -> ProfileFields:
    """Return the gain balance and dead pixels, from full-frame planes of a chart.

    Near focus both sides have the same image, so their ratio is that of their gains. A dead pixel
    is constant over `distributed`, which spans the sweep, and differs from its neighbours.
    """
    stack = np.stack([assemble_planes(planes) for planes in distributed])
    mean = stack.mean(axis=0, dtype=np.float32) - module.black_level
    padded = np.pad(mean, ((0, 0), (1, 1), (0, 0)), mode="reflect")
    from_below: np.ndarray = abs(mean - padded[:, 2:])
    from_above: np.ndarray = abs(mean - padded[:, :-2])
    difference: np.ndarray = np.minimum(from_below, from_above)
    dead = (np.ptp(stack, axis=0) <= 1) & (difference > 2 * DEAD_DEVIATION * mean.mean())
    if dead.mean() > MAX_DEAD_FRACTION:  # this many are the chart's pattern, not defects
        dead[:] = False
    sides = assemble_planes(np.mean(focused, axis=0, dtype=np.float32)) - module.black_level
    left, right = map(_compute_cell_means, sides, ~dead)
    balance = np.exp(fit_smooth_map(np.log(left / right), 0.0, 0.3) / 2)
    mismatch = _compute_mismatch(balance, 1 / balance)
    checks.add_measurement(
        "gain maps", f"left and right differed by up to {mismatch:.0%}", mismatch
    )
    _check_dead_pixels(dead, checks)
    return _make_fields(np.stack([1 / balance, balance]), dead)


def _remove_isolated_pixels(pixels: Pixels) -> Pixels:
    """Return the median of every five rows, so that dead pixels do not count as detail."""
    row_count, column_count = pixels.shape[-2:]
    height = min(row_count, 5)
    bands = pixels[..., : row_count - row_count % height, :]
    return np.sort(bands.reshape(-1, height, column_count), axis=1)[:, height // 2]


def _check_dead_pixels(dead: np.ndarray, checks: Checklist) -> None:
    checks.require_limit(
        "dead pixels",
        int(dead.sum()),
        f"{dead.sum()} of {dead.size:,} PD pixels",
        "too many dead PD pixels: clean the lens, and check the layout's extent",
        high=int(MAX_DEAD_FRACTION * dead.size),
        number_format=".0f",
    )


def _make_fields(gains: np.ndarray, dead: np.ndarray) -> ProfileFields:
    left, right = (np.argwhere(side)[:, ::-1].tolist() for side in dead)
    return {
        "left_gain": to_field_map(gains[0]),
        "right_gain": to_field_map(gains[1]),
        "dead_left": left,
        "dead_right": right,
    }


def _compute_cell_means(image: np.ndarray, is_counted: np.ndarray | None = None) -> np.ndarray:
    columns, rows = np.clip(np.array(image.shape[::-1]) // MIN_CELL_SIDE, 1, GAIN_CELLS).tolist()

    def resize_to_cells(values: np.ndarray) -> np.ndarray:
        image = Image.fromarray(values.astype(np.float32))
        return np.asarray(image.resize((columns, rows), Image.Resampling.BOX), np.float64)

    if is_counted is None:
        is_counted = np.ones(image.shape, bool)
    means: np.ndarray = resize_to_cells(image * is_counted) / np.maximum(
        resize_to_cells(is_counted), 1e-6
    )
    return means.clip(min=0.5)


def _interpolate_cells(cells: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    y, x = ((np.arange(count) + 0.5) / count for count in shape)
    return interpolate_map(to_field_map(cells), x, y)


def _compute_mismatch(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.maximum(left / right, right / left).max() - 1)


def _find_outliers(side: np.ndarray, pairs: int) -> np.ndarray:
    """Return a mask of the flat field's pixels that deviate from the local level."""
    is_outlier = np.zeros(side.shape, bool)
    for _ in range(2):  # the second pass excludes the first's outliers from the level
        ratio = side / _interpolate_cells(_compute_cell_means(side, ~is_outlier), side.shape).clip(
            min=0.5
        )
        by_pair = ratio.reshape(-1, pairs)
        deviation = np.abs(by_pair - np.median(by_pair, axis=0)).reshape(side.shape)
        is_outlier = deviation > max(DEAD_DEVIATION, 8 * MAD_TO_SIGMA * float(np.median(deviation)))
    return is_outlier


def _check_axis(
    brightness: np.ndarray, module: Module, checks: Checklist
) -> tuple[float, float] | None:
    if brightness.max() < MIN_FALL_OFF * brightness.min() or min(brightness.shape) < 3:
        return None
    axis = _find_symmetry_centre(np.log(brightness), module.sensor[1] / module.sensor[0])
    offset = max(map(abs, axis))
    checks.require_limit(
        "centring",
        offset,
        f"axis at {axis[0]:+.1%}, {axis[1]:+.1%} of the image",
        "decentred sensor: reject the module, unless the light is uneven",
        high=MAX_DECENTRE,
        number_format=".1%",
    )
    if offset > MAX_UNREPORTED_DECENTRE:
        hint = "decentred sensor, or uneven light: the gain and DCC maps compensate for it"
        checks[-1] = replace(checks[-1], status="corrected", hint=hint)
    return axis


def _find_symmetry_centre(values: np.ndarray, aspect: float) -> tuple[float, float]:
    """Return the point about which a function of radius best fits the map."""
    x, y = compute_cell_centres(values.shape)
    positions = (x + 1j * aspect * y).ravel() / 2

    def compute_squared_error(centre: complex) -> float:
        terms = np.vander(np.abs(positions - centre) ** 2, 4)
        fitted = terms @ np.linalg.lstsq(terms, values.ravel(), rcond=None)[0]
        return float(np.square(fitted - values.ravel()).sum())

    best = 0j
    for step in 0.12 / 2.0 ** np.arange(9):
        best = min(
            (best + step * complex(i - 1, j - 1) for i, j in np.ndindex(3, 3)),
            key=compute_squared_error,
        )
    return float(best.real), float(best.imag / aspect)

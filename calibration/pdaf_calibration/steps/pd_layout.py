"""Finding a sensor's PD sites in a flat field.

A PD pixel collects part of the pupil, so it is darker or brighter than the others of its colour,
and its sites repeat. The chief ray angle varies over the image, so the signal of left pixels rises
as that of right pixels falls, which separates the two classes. Which class is called left is a
convention, since calibration measures the DCC's sign.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from PIL import Image

from pdaf_calibration.analysis.exposure_checks import require_exposure
from pdaf_calibration.analysis.robust_fit import MAD_TO_SIGMA
from pdaf_calibration.reporting.checks import Checklist
from pdaf_calibration.steps.flat_field import MAX_FLAT_CLIPPED_FRACTION, MIN_FLAT_LEVEL
from pdaf_hw.errors import InputError
from pdaf_hw.layout import MAX_PAIRS, Layout
from pdaf_hw.module import Module

MAX_TILE = 128
MIN_SIDE = 128
BLOCK_SIDE = 16
"""The side of a block of left_index colour, whose median is the level of the imaging pixels."""
CENTRE_SIDE = 1024
MIN_DEVIATION = 0.1
MIN_SEPARATION = 3.0
"""Between the left and right classes, in their standard deviations."""

NO_SITES = (
    "no PD sites stand out: turn off the sensor's defect and PD correction, use its full "
    "resolution, and cover the lens with a diffuser"
)
INSEPARABLE_SIDES = (
    "cannot tell left from right: average more frames, taken through the module's own lens"
)

Site = tuple[int, int]


@dataclass(frozen=True)
class _Pattern:
    tile: tuple[int, int]
    left: list[Site]
    right: list[Site]
    """From the sensor's corner."""


def find_layout(flat: np.ndarray, module: Module, checks: Checklist) -> Layout:
    """Return the layout in `flat`, a mean of raw frames. Call it in `checks.stop_on_failure`."""
    if min(flat.shape) < MIN_SIDE:
        size = f"{flat.shape[1]}x{flat.shape[0]}"
        raise InputError(f"a frame must be at least {MIN_SIDE}x{MIN_SIDE} pixels, got {size}")
    require_exposure(
        checks, "light", module, flat[::5, ::5], MIN_FLAT_LEVEL, MAX_FLAT_CLIPPED_FRACTION
    )
    deviation = _compute_deviation(flat.astype(np.float32) - module.black_level)
    top, left = (max(side - CENTRE_SIDE, 0) // 2 for side in flat.shape)
    centre = deviation[top : top + CENTRE_SIDE, left : left + CENTRE_SIDE]
    # Left and right may alternate, so the tile can be a multiple of the sites' spacing.
    width, height = (
        next(n * pitch for n in (4, 2, 1) if n * pitch <= max(min(2 * MAX_TILE, side // 8), pitch))
        for pitch, side in (
            (_find_period(centre), flat.shape[1]),
            (_find_period(centre.T), flat.shape[0]),
        )
    )
    rows, columns = centre.shape[0] // height, centre.shape[1] // width
    tiles = centre[: rows * height, : columns * width].reshape(rows, height, columns, width)
    folded = np.roll(np.median(tiles, axis=(0, 2)), (top, left), axis=(0, 1))
    noise = MAD_TO_SIGMA * float(np.median(np.abs(folded)))
    depth = float(np.abs(folded).max())
    is_site = np.abs(folded) > max(MIN_DEVIATION, 8 * noise, 0.3 * depth)
    summary = f"{is_site.mean():.2%} of the pixels stand out, by up to {depth:.0%}"
    checks.require_check("sites", int(is_site.sum()) >= 2, summary, float(is_site.mean()), NO_SITES)

    sites = [(int(x), int(y)) for y, x in np.argwhere(is_site)]
    pattern = _reduce_to_smallest_tile(_classify_sites(deviation, (width, height), sites, checks))
    pairs = len(pattern.left)
    summary = f"{pairs} pairs in {pattern.tile[0]}x{pattern.tile[1]} (at most {MAX_PAIRS})"
    checks.require_check(
        "tile", pairs <= MAX_PAIRS, summary, pairs, "the pattern does not repeat: " + NO_SITES
    )
    return _choose_origin(pattern, deviation)


def _compute_deviation(signal: np.ndarray) -> np.ndarray:
    """Return each pixel's relative deviation from the local median of its colour."""
    for y, x in np.ndindex(2, 2):
        colour = signal[y::2, x::2]
        rows, columns = (side // BLOCK_SIDE for side in colour.shape)
        blocks = colour[: rows * BLOCK_SIDE, : columns * BLOCK_SIDE].reshape(
            rows, BLOCK_SIDE, columns, BLOCK_SIDE
        )
        medians = Image.fromarray(np.median(blocks, axis=(1, 3)).clip(min=1).astype(np.float32))
        colour /= np.asarray(medians.resize(colour.shape[::-1], Image.Resampling.BILINEAR))
    signal -= 1
    return signal.clip(-1, 1, out=signal)


def _find_period(deviation: np.ndarray) -> int:
    """Return the pattern's smallest even period along the rows."""
    magnitudes = np.abs(deviation) - np.abs(deviation).mean()
    steps = range(2, min(MAX_TILE, magnitudes.shape[1] // 4) + 1, 2)
    correlation = np.array(
        [np.mean(magnitudes[:, step:] * magnitudes[:, :-step]) for step in steps]
    )
    return steps[int(np.argmax(correlation >= 0.9 * correlation.max()))]


def _classify_sites(
    deviation: np.ndarray, tile: tuple[int, int], sites: list[Site], checks: Checklist
) -> _Pattern:
    features = []
    for x, y in sites:
        lattice = deviation[y :: tile[1], x :: tile[0]]
        rows, columns = (slice(side // 8, side - side // 8) for side in lattice.shape)
        levels = np.log(np.median(lattice[rows, columns], axis=0).clip(min=-0.99) + 1)
        features.append((np.polyfit(np.linspace(0, 1, len(levels)), levels, 1)[0], levels.mean()))
    half = len(sites) // 2
    for feature in np.array(features).T:  # by slope, or by level if the slopes are alike
        order = np.argsort(-feature)
        upper, lower = feature[order[:half]], feature[order[half:]]
        deviation_std = max(upper.std(), lower.std(), 0.003)
        if (separation := float((upper.min() - lower.max()) / deviation_std)) >= MIN_SEPARATION:
            break
    summary = f"the sides are {separation:.0f} deviations apart (at least {MIN_SEPARATION:.0f})"
    is_separable = separation >= MIN_SEPARATION and len(sites) == 2 * half
    checks.require_check("left and right", is_separable, summary, separation, INSEPARABLE_SIDES)
    return _Pattern(tile, [sites[n] for n in order[:half]], [sites[n] for n in order[half:]])


def _reduce_to_smallest_tile(pattern: _Pattern) -> _Pattern:
    classes = np.zeros(pattern.tile, int)
    classes[*np.transpose(pattern.left)], classes[*np.transpose(pattern.right)] = 1, 2
    width, height = (
        next(n for n in range(2, side + 1, 2) if (np.roll(classes, n, axis) == classes).all())
        for axis, side in enumerate(pattern.tile)
    )
    left, right = (
        [(x, y) for x, y in side if x < width and y < height]
        for side in (pattern.left, pattern.right)
    )
    return _Pattern((width, height), left, right)


def _choose_origin(pattern: _Pattern, deviation: np.ndarray) -> Layout:
    """Return the layout whose origin splits no pair, and then fits the most tiles."""
    tile, sensor = np.array(pattern.tile), np.array(deviation.shape[::-1])
    sites = np.array(pattern.left + pattern.right)
    extents = [_find_extent(deviation, pattern.tile, site) for site in pattern.left + pattern.right]
    first, last = np.stack(extents, axis=1)

    def list_origins(axis: int) -> list[tuple[int, int]]:
        """Return `(origin, tile_count)` for each ordering of sites, preferring aligned origins."""
        size, best = int(tile[axis]), dict[int, tuple[int, int]]()
        earliest = max(int(first[:, axis].max()) - size + 1, 0)
        for start in sorted(range(earliest, earliest + size), key=lambda n: -(n & -n or np.inf)):
            inside = (sites[:, axis] - start) % size
            extent = min((last[:, axis] - start - inside).min() + size, sensor[axis] - start)
            best.setdefault(int(inside.argmin()), (start, int(extent) // size))
        return list(best.values())

    options = []
    for (x, column_count), (y, row_count) in product(list_origins(0), list_origins(1)):
        pairs, gap = _pair_sites(*np.split((sites - (x, y)) % tile, 2))
        options.append((gap, -column_count * row_count, (x, y), (column_count, row_count), pairs))
    _, _, origin, counts, pairs = min(options)
    left, right = zip(*pairs, strict=True)
    fills_sensor = counts == tuple((sensor - origin) // tile)
    return Layout(
        sensor=tuple(sensor.tolist()),
        tile=pattern.tile,
        left=left,
        right=right,
        origin=origin,
        tiles=None if fills_sensor else counts,
    )


def _find_extent(deviation: np.ndarray, tile: tuple[int, int], site: Site) -> np.ndarray:
    """Return the extreme positions where a site is a PD pixel, as [first or last, x or y]."""
    lattice = deviation[site[1] :: tile[1], site[0] :: tile[0]]
    present = lattice / np.median(lattice) > 0.35
    spans = [np.flatnonzero(present.mean(axis=axis) > 0.4)[[0, -1]] for axis in (0, 1)]
    positions: np.ndarray = np.transpose(spans) * tile + site
    return positions


def _pair_sites(left: np.ndarray, right: np.ndarray) -> tuple[list[tuple[Site, Site]], int]:
    """Pair nearest sites first. Return the pairs by column, and their total squared distance."""
    gaps = np.square(left[:, None] - right).sum(axis=-1).astype(float)
    pairs, total = [], 0
    for _ in left:
        left_index, right_index = divmod(int(gaps.argmin()), len(right))
        pairs.append((tuple(left[left_index].tolist()), tuple(right[right_index].tolist())))
        total += int(gaps[left_index, right_index])
        gaps[left_index], gaps[:, right_index] = np.inf, np.inf
    return sorted(pairs), total

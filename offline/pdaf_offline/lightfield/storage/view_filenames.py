"""The grid layouts that the file names of a view directory permit.

Names alone are often ambiguous: `IMG_0028` to `IMG_0052` may be any grid of 25 views, in raster or
serpentine order. This module lists the candidates, and the parallax selects one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isqrt
from pathlib import Path
from typing import Literal

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_hw.storage.image_io import IMAGE_SUFFIXES
from pdaf_offline.lightfield.light_field import MAX_VIEW_COUNT, Integers

MAX_GRID_SIDE = 33
MAX_DIRECTORY_ENTRIES = 20_000
MAX_CAMERA_COUNTER = 9999
BENCHMARK_PREFIX = "inputcam"
BENCHMARK_SIDE = 9

Grid = tuple[int, int]
"""Column count and row count."""
GridIndex = tuple[int, int]
"""Column and row, from 0."""
Prior = Literal["given", "likely", "possible"]


@dataclass(frozen=True, eq=False)
class ViewLayout:
    """One assignment of views to grid positions. The views need not fill the grid."""

    grid: Grid
    indices: Integers
    """[view, (column, row)], from 0."""
    prior: Prior = "given"
    """`given` by names, shape or option; `likely` from the count; else only `possible`."""
    centre: GridIndex | None = None
    """By default, the middle of the grid."""

    @property
    def index_step(self) -> int:
        """The number of grid positions between adjacent views: above 1 in a decimated grid."""
        return max(int(np.gcd.reduce(self.indices - self.indices[0], axis=None)), 1)

    def find_centre_view(self, centre: GridIndex | None = None) -> int:
        """Return the index of the view nearest to `centre`, or to the layout's own centre."""
        target = centre or self.centre or np.array(self.grid) // 2
        return int(np.hypot(*(self.indices - target).T).argmin())


def list_views(directory: Path, grid: Grid | None = None) -> tuple[list[Path], list[ViewLayout]]:
    """Return the view files and their candidate layouts, most probable first.

    Raises `InputError` if there is no set of numbered views, or if it does not fit `grid`.
    """
    prefix, numbers = _find_view_files(directory)
    paths, fields = list(numbers), list(zip(*numbers.values(), strict=True))
    named = _make_named_layout(fields)
    first_paths: dict[tuple[int, ...], Path] = {}
    for path, key in zip(paths, numbers.values(), strict=True):
        if (duplicate := first_paths.setdefault(key, path)) != path:
            raise InputError(f"{duplicate} and {path.name} are the same view", "remove one")
    layouts = [named] if named and grid in (None, named.grid) else []
    if named and not layouts and min(named.grid) > 1 and np.prod(named.grid) == len(paths):
        column_count, row_count = named.grid
        raise InputError(
            f"the names in {directory} make a {column_count}x{row_count} grid", "omit --grid"
        )
    counter = max(fields, key=lambda values: len(set(values)))
    if len(set(counter)) == len(paths) and max(counter) - min(counter) < MAX_VIEW_COUNT:
        layouts += _make_sequence_layouts(counter, grid, prefix == BENCHMARK_PREFIX)
    layouts += _make_sequence_layouts(range(len(paths)), grid, is_benchmark=False)
    if not layouts:
        limit = f"{grid[0]}x{grid[1]}" if grid else f"{MAX_GRID_SIDE}x{MAX_GRID_SIDE}"
        raise InputError(f"the {len(paths)} views in {directory} do not fit a {limit} grid")
    return paths, sorted(layouts, key=lambda layout: layout.prior == "possible")


def _find_view_files(directory: Path) -> tuple[str, dict[Path, tuple[int, ...]]]:
    """Return the text and the numbers of the largest set of similar names, in numeric order."""
    groups: defaultdict[tuple[str, int], dict[Path, list[tuple[str, str]]]] = defaultdict(dict)
    for count, path in enumerate(directory.iterdir()):
        if count == MAX_DIRECTORY_ENTRIES:
            raise InputError(f"{directory} is over the limit of {MAX_DIRECTORY_ENTRIES} files")
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
            # The Stanford archive follows row and column with the gantry's coordinates.
            stem = re.sub(r"^(out_\d+_\d+)_.*", r"\1", path.stem.lower())
            if tokens := re.findall(r"(-*)(\d+)", stem):
                groups[re.sub(r"[\d_ +-]", "", stem), len(tokens)][path] = tokens
    ranked = sorted(groups, key=lambda key: (len(groups[key]), key[0] == BENCHMARK_PREFIX))
    if not ranked or len(groups[ranked[-1]]) < 2:
        raise InputError(
            f"{directory} has no numbered views, such as input_Cam040.png or view_03_03.png"
        )
    (prefix, _), files = ranked[-1], groups[ranked[-1]]
    if len(ranked) > 1 and prefix != BENCHMARK_PREFIX and len(groups[ranked[-2]]) == len(files):
        raise InputError(
            f"{directory} has two sets of views, like {min(files).name} and "
            f"{min(groups[ranked[-2]]).name}",
            "move each set to its own directory",
        )
    # Hyphens that every name has before a number are separators. One more is a minus sign.
    separators = [min(token[0] for token in field) for field in zip(*files.values(), strict=True)]
    numbers = {
        path: tuple(
            int(digits) if hyphens == separator else -int(digits)
            for (hyphens, digits), separator in zip(tokens, separators, strict=True)
        )
        for path, tokens in files.items()
    }
    if {(MAX_CAMERA_COUNTER,), (1,)} <= set(numbers.values()):  # IMG_0001 follows IMG_9999
        numbers = {
            path: (number + MAX_CAMERA_COUNTER * (number <= MAX_VIEW_COUNT),)
            for path, (number,) in numbers.items()
        }
    return prefix, {path: numbers[path] for path in sorted(files, key=lambda p: (numbers[p], p))}


def _make_named_layout(fields: list[tuple[int, ...]]) -> ViewLayout | None:
    """Return the smallest grid that two adjacent numbers, as row and column, address uniquely."""
    candidates = []
    for index in reversed(range(len(fields) - 1)):
        rows, columns = fields[index : index + 2]
        grid = max(columns) - min(columns) + 1, max(rows) - min(rows) + 1
        # A constant number makes a single row or column, unless it is too large to be an index.
        is_line = max(map(abs, rows + columns)) <= MAX_GRID_SIDE
        is_unique = len(set(zip(rows, columns, strict=True))) == len(rows)
        if is_unique and max(grid) <= MAX_GRID_SIDE and (min(grid) > 1 or is_line):
            indices = np.array([[value - min(axis) for value in axis] for axis in (columns, rows)])
            centre = (-min(columns), -min(rows)) if min(rows + columns) < 0 else None
            candidates.append(ViewLayout(grid, indices.T, "given", centre))
    return min(candidates, key=lambda layout: layout.grid[0] * layout.grid[1], default=None)


def _make_sequence_layouts(
    numbers: Sequence[int], grid: Grid | None, is_benchmark: bool
) -> Iterator[ViewLayout]:
    """Yield the layouts of views that were numbered one line of the grid after another."""
    first = min(numbers)
    sequence = np.array([number - first for number in numbers])
    span = int(sequence.max()) + 1
    if grid:
        unused_count = grid[0] * grid[1] - span
        # Numbering starts from 1 or from 0, or else at a camera's frame counter.
        starts = [first, first - 1] if is_benchmark else [first - 1, first]
        for start in dict.fromkeys([*starts, *range(max(grid))]):
            if 0 <= start <= unused_count:
                prior: Prior = "likely" if unused_count and not is_benchmark else "given"
                yield from _make_scan_layouts(sequence + start, grid, prior)
                for layout in _make_scan_layouts(sequence + start, grid[::-1], "possible"):
                    yield ViewLayout(grid, layout.indices[:, ::-1], "possible")
        return
    side = isqrt(span)
    is_square = side * side == span and side <= MAX_GRID_SIDE
    if is_benchmark and first + span <= BENCHMARK_SIDE**2 and not (is_square and first < 2):
        yield from _make_scan_layouts(sequence + first, (BENCHMARK_SIDE,) * 2, "likely")
    if is_square:
        yield from _make_scan_layouts(sequence, (side, side), "likely")
    for column_count in range(2, min(span, MAX_GRID_SIDE) + 1):
        for start in dict.fromkeys([0, first % column_count, (first - 1) % column_count]):
            row_count = -(-(start + span) // column_count)
            if row_count <= MAX_GRID_SIDE:
                yield from _make_scan_layouts(
                    sequence + start, (column_count, row_count), "possible"
                )


def _make_scan_layouts(sequence: Integers, grid: Grid, prior: Prior) -> Iterator[ViewLayout]:
    """Yield the raster layout, then the serpentine one."""
    rows, columns = np.divmod(sequence, grid[0])
    yield ViewLayout(grid, np.stack([columns, rows], axis=1), prior)
    serpentine_columns = np.where(rows % 2, grid[0] - 1 - columns, columns)
    yield ViewLayout(grid, np.stack([serpentine_columns, rows], axis=1), "possible")

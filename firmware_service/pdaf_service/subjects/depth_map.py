"""The evidence for each depth in each cell of the focus windows, from one or more frames.

One cell's defocus is too noisy to use alone: on sparse PD pixels its error is a tenth of the lens
travel. So a measurement is kept as a likelihood over depth, which adds across frames and cells.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_hw.devices import Frame
from pdaf_hw.layout import MIN_WINDOW_TILES
from pdaf_hw.module import Module
from pdaf_hw.window import WeightedWindow, Window
from pdaf_models.observation import INDEX, TRAVEL_UNITS
from pdaf_service.subjects.selection import Priority

Values = NDArray[np.floating[Any]]

MAX_PIXEL_LATTICE = (12, 10)
"""The columns and rows of cells that would cover the whole image, where there are PD pixels."""
POSITIONS_UNITS = np.arange(-0.1 * TRAVEL_UNITS, 1.1 * TRAVEL_UNITS + 1, 12, dtype=np.float32)
"""The in-focus lens positions that are tested, in normalised lens units."""
MIN_ERROR_UNITS = 22.0
"""Added to every error, so that depths within the miss tolerance are one subject."""
RELATIVE_ERROR = 0.2
"""The fraction of the defocus that is added to its error: the response is not linear."""
MIN_CELL_CONFIDENCE = 0.2
OUTLIER_PROBABILITY = 0.1
OUTLIER_RANGE_UNITS = 1.5 * TRAVEL_UNITS
INLIER_SCALE = (1 - OUTLIER_PROBABILITY) * OUTLIER_RANGE_UNITS / math.sqrt(2 * math.pi)
CENTRE_SIGMA = 0.12
TIE_BREAK_SIGMA = 1.0
"""The widths of the Gaussian centre weighting, as fractions of the windows' bounding box."""
NEIGHBOUR_WEIGHT = 0.05
"""The weight of each adjacent cell when evidence is smoothed."""


class CellLayout:
    """Divides each window into equal cells. Cells are indexed by window, row and column."""

    def __init__(self, module: Module, windows: Sequence[WeightedWindow]):
        self.windows = [weighted.window for weighted in windows]
        max_columns, max_rows = _get_max_lattice(module)
        self.shapes = [
            (max(round(window.height * max_rows), 1), max(round(window.width * max_columns), 1))
            for window in self.windows
        ]
        """The row and column counts of each window."""
        cell_counts = [rows * columns for rows, columns in self.shapes]
        self.window_indices = np.repeat(np.arange(len(windows)), cell_counts)
        self.window_fractions = 1 / np.repeat(cell_counts, cell_counts)
        """The fraction of its window that each cell covers."""
        masses = np.array([weighted.weight * weighted.window.area for weighted in windows])
        self.masses = (masses / masses.sum())[self.window_indices] * self.window_fractions
        """Weight times area. The total is 1."""
        ends = itertools.accumulate(cell_counts, initial=0)
        self.slices = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        """The cell indices of each window."""
        self.cells = tuple(
            self.get_window(index, range(row, row + 1), range(column, column + 1))
            for index, shape in enumerate(self.shapes)
            for row, column in np.ndindex(shape)
        )
        self.centres = np.array([cell.centre for cell in self.cells])
        self._neighbours = self._find_neighbours()
        self._centre_weights = self._weight_by_centrality(CENTRE_SIGMA)
        self._area_weights = self._weight_by_centrality(TIE_BREAK_SIGMA)

    def get_window(self, window_index: int, rows: range, columns: range) -> Window:
        """Return the rectangle of these cells of one window."""
        window, (row_count, column_count) = self.windows[window_index], self.shapes[window_index]
        return Window(
            window.x + window.width * (columns.start / column_count),
            window.y + window.height * (rows.start / row_count),
            window.width * (len(columns) / column_count),
            window.height * (len(rows) / row_count),
        )

    def smooth_values(self, values: Values) -> Values:
        """Return [cell, ...] values blended with those of the adjacent cells of each window."""
        neighbour_sums = values.take(self._neighbours, axis=0).sum(axis=0)
        smoothed: Values = (1 - 4 * NEIGHBOUR_WEIGHT) * values + NEIGHBOUR_WEIGHT * neighbour_sums
        return smoothed

    def get_weights(self, priority: Priority) -> Values:
        """Return each cell's contribution to the score of its subject."""
        return self._centre_weights if priority == Priority.CENTRE else self._area_weights

    def _weight_by_centrality(self, sigma: float) -> Values:
        low = np.min([(window.x, window.y) for window in self.windows], axis=0)
        high = np.max([(w.x + w.width, w.y + w.height) for w in self.windows], axis=0)
        offsets = (self.centres - (low + high) / 2) / (high - low)
        weights: Values = self.masses * np.exp(-np.square(offsets).sum(axis=1) / (2 * sigma**2))
        return weights

    def _find_neighbours(self) -> NDArray[np.intp]:
        """Return [4 directions, cell] indices. A cell on an edge is its own neighbour."""
        parts = []
        for cells, shape in zip(self.slices, self.shapes, strict=True):
            padded = np.pad(np.arange(cells.start, cells.stop).reshape(shape), 1, "edge")
            shifted = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
            parts.append(np.reshape(shifted, (4, -1)))
        return np.hstack(parts)


@dataclass(frozen=True)
class DefocusMap:
    """One frame's measurement of each cell of a `CellLayout`, in normalised lens units."""

    lens_position: float
    defocus: Values
    error: Values


def measure_defocus_map(
    pipeline: ObservationPipeline, frame: Frame, layout: CellLayout, lens_code: float
) -> DefocusMap:
    """Measure each cell of `frame`, which was exposed at `lens_code`."""
    defocus, error = np.array(
        [
            (cell[INDEX["move"]], cell[INDEX["error"]])
            if cell and cell[INDEX["confidence"]] > MIN_CELL_CONFIDENCE
            else (0.0, math.inf)
            for cell in pipeline.measure_windows(frame, layout.cells)
        ],
        np.float32,
    ).T
    return DefocusMap(float(pipeline.lens_scale.to_units(lens_code)), defocus, error)


def compute_evidence(maps: Sequence[DefocusMap], gain: float) -> Values:
    """Return the log likelihood ratio against an outlier, as [cell, position].

    `gain` is the measured defocus over the true one. A cell without texture gives about 0.
    """
    evidence = np.zeros((len(maps[0].defocus), len(POSITIONS_UNITS)), np.float32)
    for defocus_map in maps:
        expected = gain * (POSITIONS_UNITS - defocus_map.lens_position)
        model_variance = (gain * MIN_ERROR_UNITS) ** 2 + np.square(RELATIVE_ERROR * expected)
        precision = 1 / (np.square(defocus_map.error)[:, None] + model_variance)
        exponent = -0.5 * np.square(defocus_map.defocus[:, None] - expected) * precision
        # The floor avoids denormal numbers, which are slow.
        density = np.exp(np.maximum(exponent, -20)) * np.sqrt(precision)
        is_informative = defocus_map.error < OUTLIER_RANGE_UNITS / 3
        evidence += np.log(OUTLIER_PROBABILITY + INLIER_SCALE * density) * is_informative[:, None]
    return evidence


def _get_max_lattice(module: Module) -> tuple[int, int]:
    if module.layout is None:
        return module.grid or MAX_PIXEL_LATTICE
    columns, rows = module.layout.tile_counts
    return (
        min(max(columns // MIN_WINDOW_TILES, 1), MAX_PIXEL_LATTICE[0]),
        min(max(rows // MIN_WINDOW_TILES, 1), MAX_PIXEL_LATTICE[1]),
    )

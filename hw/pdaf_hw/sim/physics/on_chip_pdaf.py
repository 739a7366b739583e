"""A model of a sensor that correlates on the chip and sends only a phase grid.

Sony does not publish the algorithm. This model takes, in each cell, the least-squares shift of
binned pixel pairs. It underestimates large defocus, and noise biases it toward zero.
"""

import numpy as np

from pdaf_hw.devices import Pixels
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module
from pdaf_hw.sim.physics.module_instance import MEASURED_SEPARATION, ModuleInstance
from pdaf_hw.sim.physics.optics import get_blur_px_per_travel
from pdaf_hw.sim.scene import Plane
from pdaf_hw.window import Window

TILE_COLUMN_COUNT = 288
BINNED_ROWS = 3
MAX_PHASE = 1023
MAX_CONFIDENCE = 2047
CONFIDENCE_AT_ONE_PX = 24
"""Confidence is inverse to the expected error, and is this for an error of one pixel."""


def get_on_chip_layout(module: Module) -> Layout:
    """Return the pixel pairs that the chip reads, each under one microlens."""
    tile = _get_tile_px(module)
    sites = ((0, 0), (tile // 2, tile // 2))
    return Layout(sensor=module.sensor, tile=(tile, tile), left=sites, right=sites)


def _get_tile_px(module: Module) -> int:
    return max(round(module.sensor[0] / TILE_COLUMN_COUNT / 4), 1) * 4


def snap_to_grid_cells(module: Module, window: Window) -> Window:
    """Return `window`, aligned with the edges of the grid's cells."""
    if module.grid is None:
        return window
    column_count, row_count = module.grid
    rows, columns = window.get_cell_slices(column_count, row_count)
    width, height = columns.stop - columns.start, rows.stop - rows.start
    return Window(
        columns.start / column_count,
        rows.start / row_count,
        width / column_count,
        height / row_count,
    )


def get_counts_per_px(module: Module) -> float:
    """Return the raw phase value per pixel of shift, at which the module's nominal DCC holds."""
    typical = ModuleInstance.make_typical(module)
    shift_px = get_blur_px_per_travel(module, typical) * MEASURED_SEPARATION
    travel = typical.macro_code - typical.infinity_code
    return -travel / (module.dcc or -1.0) / shift_px


def correlate_cells(planes: Pixels, module: Module, columns: int, rows: int) -> tuple[Plane, Plane]:
    """Return the phase and confidence of the `columns` by `rows` cells that `planes` covers."""
    signal = planes.astype(np.float32) - module.black_level
    signal = sum(np.roll(signal, step - 1, axis=2) for step in range(BINNED_ROWS))  # type: ignore[assignment]
    signal = signal[..., :-2] + 2 * signal[..., 1:-1] + signal[..., 2:]
    row_starts = np.arange(rows) * signal.shape[2] // rows
    column_starts = np.arange(columns) * (signal.shape[3] - 2) // columns

    def sum_cells(values: Plane) -> Plane:
        row_sums = np.add.reduceat(values.sum(axis=0), row_starts, axis=0)
        return np.add.reduceat(row_sums, column_starts, axis=1)

    left, right = signal[..., 1:-1]
    slope_left, slope_right = (signal[..., 2:] - signal[..., :-2]) / 2
    slope = (slope_left + slope_right) / 2
    # Left and right gains differ, so the right side is scaled to the left in each cell.
    gain = sum_cells(left * right) / np.maximum(sum_cells(right * right), 1)
    energy = np.maximum(sum_cells(slope * slope), 1)
    shift_tiles = (sum_cells(left * slope) - gain * sum_cells(right * slope)) / energy
    correlation = sum_cells(slope_left * slope_right) / np.sqrt(
        np.maximum(sum_cells(slope_left**2), 1) * np.maximum(sum_cells(slope_right**2), 1)
    )
    sample_count = left.size / (rows * columns) / (2 * BINNED_ROWS)
    min_correlation = np.clip(
        correlation - 2.5 / np.sqrt(sample_count) * (1 - correlation**2), 0, 0.9999
    )
    confidence = (
        CONFIDENCE_AT_ONE_PX
        / _get_tile_px(module)
        * np.sqrt(sample_count * min_correlation**2 / (1 - min_correlation**2))
    )
    phase = np.clip(
        np.rint(shift_tiles * _get_tile_px(module) * get_counts_per_px(module)),
        -MAX_PHASE,
        MAX_PHASE,
    )
    return phase, np.minimum(np.floor(confidence), MAX_CONFIDENCE)

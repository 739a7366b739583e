"""From a frame to an observation, through a module's profile."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pdaf_calibration.profile import Profile, interpolate_map
from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module
from pdaf_hw.window import FULL_FRAME, Window
from pdaf_models.arrays import Floats, convert_pixels
from pdaf_models.contrast.metric import compute_shading_weights, measure_contrast
from pdaf_models.observation import INDEX, TRAVEL_UNITS, MeasurementFlags, Observation
from pdaf_models.phase.chan2017 import measure_paper_shift
from pdaf_models.phase.grid_kernels import compute_area_mean, pool_cells
from pdaf_models.phase.pixel_kernels import PhaseKernel, PixelCorrection
from pdaf_models.phase.sensor_grid import MAX_CELL_WEIGHT, is_grid_scrambled
from pdaf_models.phase.tables import DENSE_BANDWIDTH, SPARSE_BANDWIDTH, get_phase_kernel

MAX_DEFOCUS_UNITS = 1.5 * TRAVEL_UNITS
"""With a measured DCC, the search for a shift stops at this defocus."""

Features = tuple[float, ...]


class LensScale:
    """Converts between lens codes and the normalised units of the policies."""

    def __init__(self, profile: Profile):
        self._min_code, max_code = profile.focus_range
        self.units_per_code = TRAVEL_UNITS / max(max_code - self._min_code, 1)

    def to_units(self, code: float) -> float:
        return (code - self._min_code) * self.units_per_code

    def to_code(self, units: float) -> float:
        return self._min_code + units / self.units_per_code


@dataclass(frozen=True)
class PhaseMap:
    """The phase in equal cells, as [row, column]."""

    shift: Floats
    confidence: Floats


@dataclass(slots=True)
class _WindowPlan:
    """A window's tiles or grid cells, and its calibration.

    defocus = units_per_shift * (shift - shift_offset)
    """

    rows: slice
    columns: slice
    units_per_shift: float
    shift_offset: float
    kernel: PhaseKernel | None = None
    tile_weights: list[float] | None = None
    """Both are set on first use."""


class ObservationPipeline:
    """Measures frames of `module`. A window may move in every frame; a new size builds tables."""

    def __init__(self, module: Module, profile: Profile):
        self.module, self.profile = module, profile
        self.lens_scale = LensScale(profile)
        self._dcc = np.array(profile.dcc, np.float32)
        self._phase_offset = np.array(profile.phase_offset, np.float32)
        self._get_plan = lru_cache(maxsize=256)(self._make_plan)
        self._batch: tuple[tuple[Window, ...], Window, list[_WindowPlan]] = (), FULL_FRAME, []
        self._cell_counts = module.layout.tile_counts if module.layout else module.grid or (1, 1)
        if layout := module.layout:
            self._correction = _make_correction(module, layout, profile)
            self._site_offsets = layout.offsets_tiles
            is_dense = layout.shared_microlens or layout.tile == (1, 1)
            self._bandwidth = DENSE_BANDWIDTH if is_dense else SPARSE_BANDWIDTH

    def observe(
        self,
        frame: Frame,
        window: Window,
        lens_code: float,
        measurements: MeasurementFlags = MeasurementFlags.PHASE,
        pending: bool = False,
    ) -> Observation:
        """Take `measurements` in `window` of a frame exposed at `lens_code`.

        `features` is None if the frame has no phase data, or its grid is corrupt or scrambled.
        """
        observation = Observation(self.lens_scale.to_units(lens_code), pending)
        plan = self._get_plan(window)
        needs_features, needs_paper, needs_cells, needs_contrast = _decode_flags(measurements)
        needs_phase = needs_features or needs_paper or needs_cells
        planes = image = None
        if needs_phase and needs_contrast:
            planes, image = frame.read_planes_and_image(window)
        elif needs_phase:
            planes = frame.read_planes(window)
        elif needs_contrast and (image := frame.read_decimated_image(window)) is None:
            image = frame.read_planes(window)

        if planes is not None:
            if needs_paper:
                max_shift = MAX_DEFOCUS_UNITS / abs(plan.units_per_shift)
                shift = observation.shift = measure_paper_shift(planes, max_shift)
                observation.paper_defocus = plan.units_per_shift * (shift - plan.shift_offset)
            if needs_features:
                measured = self._measure_planes(convert_pixels(planes), plan, plan)
                observation.shift, observation.features = measured
        elif needs_phase and (grid := _read_valid_grid(frame, plan.rows)):
            observation.shift, _, observation.features = self._pool_cells(grid, plan)
            observation.paper_defocus = observation.defocus
            if needs_cells:
                observation.grid_cells = _list_cells(grid, plan)

        if needs_contrast and (pixels := planes if image is None else image) is not None:
            plan.tile_weights = plan.tile_weights or self._compute_tile_weights(window)
            observation.contrast = measure_contrast(
                pixels, self.module.black_level, self.module.white_level, plan.tile_weights
            )
        return observation

    def measure_planes(self, planes: Pixels, window: Window) -> tuple[float, Features]:
        """Return the shift in columns and the features, from `Frame.read_planes(window)`."""
        plan = self._get_plan(window)
        return self._measure_planes(convert_pixels(planes), plan, plan)

    def measure_windows(self, frame: Frame, windows: tuple[Window, ...]) -> list[Features | None]:
        """Return the features of each of `windows`, reading their bounding box once.

        Pass the same tuple for every frame: the work that depends on it is then reused.
        """
        if windows is not self._batch[0]:
            self._batch = windows, *self._plan_batch(windows)
        _, region, plans = self._batch
        bounds = self._get_plan(region)
        if (planes := frame.read_planes(region)) is not None:
            return [cell[1] for cell in self._measure_cells(planes, bounds, plans)]
        if grid := _read_valid_grid(frame, bounds.rows):
            return [self._pool_cells(grid, plan)[2] for plan in plans]
        return [None] * len(plans)

    def measure_phase_map(self, frame: Frame, columns: int, rows: int) -> PhaseMap | None:
        """Return the phase in `columns` by `rows` cells; None if `frame` has no phase data."""
        if (planes := frame.read_planes(FULL_FRAME)) is not None:
            return self.measure_pixel_map(planes, columns, rows)
        if grid := _read_valid_grid(frame, self._get_plan(FULL_FRAME).rows):
            plans = map(self._get_plan, _split_frame(columns, rows))
            return _make_map([self._pool_cells(grid, plan)[:2] for plan in plans], columns, rows)
        return None

    def measure_pixel_map(self, planes: Pixels, columns: int, rows: int) -> PhaseMap:
        """Return `measure_phase_map` of the PD pixels of a whole frame."""
        plans = map(self._get_plan, _split_frame(columns, rows))
        cells = self._measure_cells(planes, self._get_plan(FULL_FRAME), plans)
        index = INDEX["confidence"]
        return _make_map([(shift, features[index]) for shift, features in cells], columns, rows)

    def _measure_cells(
        self, planes: Pixels, bounds: _WindowPlan, plans: Iterable[_WindowPlan]
    ) -> Iterator[tuple[float, Features]]:
        """Yield the shift and the features of each of `plans`. `planes` covers `bounds`."""
        planes = convert_pixels(planes)
        return (self._measure_planes(planes, bounds, plan) for plan in plans)

    def _measure_planes(
        self, planes: np.ndarray, bounds: _WindowPlan, plan: _WindowPlan
    ) -> tuple[float, Features]:
        rows, columns, is_calibrated = plan.rows, plan.columns, self.profile.dcc_measured
        plan.kernel = plan.kernel or get_phase_kernel(
            rows.stop - rows.start,
            columns.stop - columns.start,
            self._site_offsets,
            self._bandwidth,
        )
        return plan.kernel.measure_planes(
            planes,
            rows.start - bounds.rows.start,
            columns.start - bounds.columns.start,
            self._correction,
            rows.start,
            columns.start,
            plan.units_per_shift,
            plan.shift_offset,
            is_calibrated,
            MAX_DEFOCUS_UNITS / abs(plan.units_per_shift) if is_calibrated else math.inf,
        )

    def _pool_cells(self, grid: PhaseGrid, plan: _WindowPlan) -> tuple[float, float, Features]:
        return pool_cells(
            grid.phase,
            grid.confidence,
            plan.rows,
            plan.columns,
            self.module.grid_min_confidence,
            MAX_CELL_WEIGHT,
            plan.units_per_shift,
            plan.shift_offset,
            self.profile.dcc_measured,
        )

    def _make_plan(self, window: Window) -> _WindowPlan:
        if self.module.layout:
            rows, columns = self.module.layout.get_tile_slices(window)
        else:
            rows, columns = window.get_cell_slices(*self._cell_counts)
        bounds = window.x, window.y, window.width, window.height
        units_per_shift = compute_area_mean(self._dcc, *bounds) * self.lens_scale.units_per_code
        shift_offset = compute_area_mean(self._phase_offset, *bounds)
        return _WindowPlan(rows, columns, units_per_shift, shift_offset)

    def _plan_batch(self, windows: tuple[Window, ...]) -> tuple[Window, list[_WindowPlan]]:
        """Return the window of exactly the tiles or cells that bound `windows`, and their plans."""
        plans = [self._make_plan(window) for window in windows]
        column_count, row_count = self._cell_counts
        left = min(plan.columns.start for plan in plans) / column_count
        right = max(plan.columns.stop for plan in plans) / column_count
        top = min(plan.rows.start for plan in plans) / row_count
        bottom = max(plan.rows.stop for plan in plans) / row_count
        return Window(left, top, right - left, bottom - top), plans

    def _compute_tile_weights(self, window: Window) -> list[float]:
        half_diagonal = math.hypot(*self.module.sensor) / 2
        width, height = (side / half_diagonal for side in self.module.sensor)
        left, top = (window.x - 0.5) * width, (window.y - 0.5) * height
        return compute_shading_weights(
            left, top, left + window.width * width, top + window.height * height
        )


@lru_cache
def _decode_flags(measurements: MeasurementFlags) -> tuple[bool, bool, bool, bool]:
    return (
        MeasurementFlags.PHASE in measurements,
        MeasurementFlags.PAPER_PHASE in measurements,
        MeasurementFlags.GRID_CELLS in measurements,
        MeasurementFlags.CONTRAST in measurements,
    )


def _read_valid_grid(frame: Frame, rows: slice) -> PhaseGrid | None:
    """Return the frame's grid as contiguous floats; None if it is absent or scrambled in `rows`."""
    if (grid := frame.read_grid()) is None:
        return None
    phase = np.ascontiguousarray(grid.phase, np.float32)
    confidence = np.ascontiguousarray(grid.confidence, np.float32)
    if is_grid_scrambled(phase, confidence, rows):
        return None
    is_unchanged = phase is grid.phase and confidence is grid.confidence
    return grid if is_unchanged else PhaseGrid(phase, confidence)


def _list_cells(grid: PhaseGrid, plan: _WindowPlan) -> tuple[tuple[float, float], ...]:
    defocus = plan.units_per_shift * (grid.phase[plan.rows, plan.columns] - plan.shift_offset)
    confidence = grid.confidence[plan.rows, plan.columns]
    return tuple(zip(defocus.ravel().tolist(), confidence.ravel().tolist(), strict=True))


@lru_cache(maxsize=4)
def _split_frame(columns: int, rows: int) -> list[Window]:
    return [
        Window(column / columns, row / rows, 1 / columns, 1 / rows)
        for row in range(rows)
        for column in range(columns)
    ]


def _make_map(cells: list[tuple[float, float]], columns: int, rows: int) -> PhaseMap:
    shift, confidence = np.array(cells, np.float32).T.reshape(2, rows, columns)
    return PhaseMap(shift, confidence)


def _make_correction(module: Module, layout: Layout, profile: Profile) -> PixelCorrection:
    """Return the profile's gain maps and dead pixels in the form that the kernel reads."""
    column_count, row_count = layout.tile_counts
    row_weights, gain_rows = np.zeros((row_count, 0)), np.zeros((2, 0, column_count))
    if profile.left_gain and profile.right_gain:
        x, y = _get_cell_centres(column_count), _get_cell_centres(row_count)
        # The interpolation is separable. Each side has its own map rows: the counts may differ.
        sides = profile.left_gain, profile.right_gain
        row_weights = np.hstack([_get_row_weights(len(gains), y) for gains in sides])
        left, right = (interpolate_map(gains, x, _get_cell_centres(len(gains))) for gains in sides)
        gain_rows = np.zeros((2, len(left) + len(right), column_count))
        gain_rows[0, : len(left)], gain_rows[1, len(left) :] = left, right
    dead_pixels = sorted(
        (y, side, x % layout.pairs, x // layout.pairs)
        for side, pixels in enumerate((profile.dead_left, profile.dead_right))
        for x, y in pixels
        if y < row_count and x // layout.pairs < column_count
    )
    dead_table = np.array(dead_pixels, np.intc).reshape(-1, 4)
    return PixelCorrection(
        module.black_level,
        module.white_level,
        np.ascontiguousarray(row_weights, np.float32),
        np.ascontiguousarray(gain_rows, np.float32),
        np.searchsorted(dead_table[:, 0], np.arange(row_count + 1)).astype(np.intc),
        np.ascontiguousarray(dead_table[:, 1:]),
    )


def _get_cell_centres(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def _get_row_weights(map_row_count: int, y: np.ndarray) -> np.ndarray:
    """Return the interpolation weight of each map row at the fractions `y`, as [y, map row]."""
    identity = tuple(map(tuple, np.eye(map_row_count).tolist()))
    weights = interpolate_map(identity, _get_cell_centres(map_row_count), y)
    weights[abs(weights) < 1e-9] = 0
    return weights

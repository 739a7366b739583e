"""Measures the phase of left and right image files, or of a raw frame in a file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pdaf_calibration.observation_pipeline import ObservationPipeline, PhaseMap
from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.layout import MIN_WINDOW_TILES
from pdaf_hw.module import Module, format_size, load_module
from pdaf_hw.sensor.raw_buffer import RawFormat, RawFrame
from pdaf_hw.storage.image_io import read_digital_numbers, read_grey
from pdaf_hw.storage.schema import validate_document
from pdaf_hw.storage.sweep import split_planes
from pdaf_hw.window import FULL_FRAME, Window
from pdaf_models.observation import INDEX
from pdaf_models.phase.estimator import measure_phase, measure_phase_grid, validate_pair

DEFAULT_GRID = (8, 6)
MAX_CELL_COUNT = 100_000
MIN_DENSE_WINDOW_SIDE = 48
MIN_DEFAULT_DENSE_CELL_SIDE = 64
MAX_PREVIEW_WIDTH = 2000


@dataclass(frozen=True)
class FilePhase:
    shift: float
    confidence: float
    cells: PhaseMap
    preview: np.ndarray
    """The left image above black, possibly decimated."""
    aspect_ratio: float


def measure_dense_files(
    left_path: Path,
    right_path: Path,
    black_level: int,
    window: Window,
    grid: tuple[int, int] | None,
) -> FilePhase:
    """Measure dual-pixel images in `window`, and in `grid` columns by rows of cells."""
    left, right = validate_pair(read_grey(left_path), read_grey(right_path))
    height, width = left.shape
    columns, rows = _resolve_grid(grid, width, height, MIN_DEFAULT_DENSE_CELL_SIDE)
    cells = measure_phase_grid(left, right, columns, rows, interleave=1)
    values = np.array([[(cell.shift, cell.confidence) for cell in row] for row in cells])
    area = window.get_cell_slices(width, height, MIN_DENSE_WINDOW_SIDE)
    phase = measure_phase(left[area], right[area], interleave=1)
    step = max(width // MAX_PREVIEW_WIDTH, 1)
    preview = left[::step, ::step] - np.float32(black_level)
    phase_map = PhaseMap(values[..., 0], values[..., 1])
    return FilePhase(phase.shift, phase.confidence, phase_map, preview, width / height)


def measure_sparse_files(
    source: Path | tuple[Path, ...],
    module_name: str,
    format_name: str,
    stride: int | None,
    black_level: int | None,
    white_level: int | None,
    profile_path: Path | None,
    window: Window,
    grid: tuple[int, int] | None,
) -> FilePhase:
    """Measure `source`: a raw frame, or the assembled left and right images of a module."""
    module = load_module(module_name)
    if (layout := module.layout) is None:
        raise InputError(f"the frames of {module.name} carry no PD pixels")
    levels = {"black_level": black_level, "white_level": white_level}
    overrides = {key: level for key, level in levels.items() if level is not None}
    module = validate_document(Module, module.model_dump() | overrides, "options")
    tile_columns, tile_rows = layout.tile_counts
    columns, rows = _resolve_grid(grid, tile_columns, tile_rows, MIN_WINDOW_TILES)
    if columns > tile_columns or rows > tile_rows:
        raise InputError(
            f"the finest grid for {module.name} is {tile_columns}x{tile_rows}, got {columns}x{rows}"
        )
    if isinstance(source, Path):
        raw_format = RawFormat.parse(format_name, module, stride)
        raw_format.validate_size(source.stat().st_size)
        planes = RawFrame(np.memmap(source, mode="r"), raw_format, module).read_planes(FULL_FRAME)
        assert planes is not None
    else:
        left, right = (read_digital_numbers(path, module.white_level) for path in source)
        left, right = validate_pair(left, right)
        height, width = left.shape
        if (width, height) != layout.assembled_size:
            raise InputError(
                f"{module.name} assembles to {format_size(layout.assembled_size)} images, "
                f"not {width}x{height}"
            )
        planes = split_planes(left, right, layout.pairs)
    pipeline = ObservationPipeline(module, Profile.load(profile_path, module))
    shift, features = pipeline.measure_planes(planes[:, :, *layout.get_tile_slices(window)], window)
    return FilePhase(
        shift,
        features[INDEX["confidence"]],
        pipeline.measure_pixel_map(planes, columns, rows),
        planes[0, 0] - np.float32(module.black_level),
        tile_columns * layout.tile[0] / (tile_rows * layout.tile[1]),
    )


def _resolve_grid(
    grid: tuple[int, int] | None, width: int, height: int, min_cell_side: int
) -> tuple[int, int]:
    if grid and grid[0] * grid[1] > MAX_CELL_COUNT:
        raise InputError(f"a grid is limited to {MAX_CELL_COUNT:,} cells, got {format_size(grid)}")
    return grid or (
        max(min(DEFAULT_GRID[0], width // min_cell_side), 1),
        max(min(DEFAULT_GRID[1], height // min_cell_side), 1),
    )

"""Resumable capture of a grid of views with a camera on an XY stage.

A journal records each move before it is sent. A GRBL controller loses its position when it
restarts, so a resumed capture first returns to the last stored view, and continues only if the
image matches it.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from pdaf_hw.drivers.grbl_stage import GrblStage
from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import require_empty_directory
from pdaf_hw.storage.schema import Document, load_toml, save_toml
from pdaf_offline.lightfield.acquisition.rectification import rectify_views
from pdaf_offline.lightfield.calibration.gains import correct_view_gains
from pdaf_offline.lightfield.calibration.tracking import MIN_TRACK_COUNT, track_common_corners
from pdaf_offline.lightfield.light_field import Array, Geometry, LightField, validate_size
from pdaf_offline.lightfield.storage.loader import read_views
from pdaf_offline.lightfield.storage.manifest import JOURNAL_FILENAME, MANIFEST_FILENAME
from pdaf_offline.lightfield.storage.readers import open_directory, read_view_image
from pdaf_offline.lightfield.storage.view_filenames import MAX_GRID_SIDE, GridIndex
from pdaf_offline.lightfield.storage.writer import format_view_filename, write_image, write_views

RAW_DIRECTORY = "raw"
BACKLASH_PRELOAD_MM = 1.0
"""Each position is approached from at least this far below, so that backlash is constant."""
POSITION_TOLERANCE_STEPS = 0.1
POSITION_TOLERANCE_PX = 0.2

Point = tuple[float, float]
GridSide = Annotated[int, Field(ge=3, le=MAX_GRID_SIDE)]


class CapturePlan(Document):
    """The parameters that must not change when a capture is resumed."""

    grid: tuple[GridSide, GridSide]
    baseline_mm: Annotated[float, Field(ge=0.01, le=100)]
    focal_px: PositiveFloat
    lens_code: int | None = None
    centre_mm: Point | None = None
    """The grid's centre relative to home. Without homing, it is the stage's initial position."""
    sim_seed: int | None = None

    @property
    def geometry(self) -> Geometry:
        return Geometry(focal_px=self.focal_px, baseline_m=self.baseline_mm / 1000)

    @property
    def grid_indices(self) -> list[GridIndex]:
        return [(column, row) for row in range(self.grid[1]) for column in range(self.grid[0])]

    def get_position_mm(self, grid_index: GridIndex) -> Point:
        """Return the position of a view relative to the grid's centre."""
        column, row = (index - side // 2 for index, side in zip(grid_index, self.grid, strict=True))
        return column * self.baseline_mm, row * self.baseline_mm


class CaptureJournal(Document):
    format: Literal[1] = 1
    left_mm: Point = (0, 0)
    heading_mm: Point = (0, 0)
    """The last move's target; `left_mm` is its start. Both are relative to the grid's centre."""
    plan: CapturePlan


def load_journal(directory: Path) -> CaptureJournal | None:
    """Return the journal of an unfinished capture, or None if `directory` is empty or absent.

    Raises `InputError` if it holds anything else.
    """
    if (directory / MANIFEST_FILENAME).exists():
        raise InputError(f"{directory} holds a finished light field", "choose a new directory")
    if (directory / JOURNAL_FILENAME).is_file():
        return load_toml(directory / JOURNAL_FILENAME, CaptureJournal)
    require_empty_directory(directory)
    return None


class Capture:
    """One capture into `directory`. `capture_image` returns 8- or 16-bit [y, x, channel]."""

    def __init__(
        self,
        directory: Path,
        plan: CapturePlan,
        stage: GrblStage,
        capture_image: Callable[[], Array],
        settle_s: float = 0.3,
    ):
        journal = load_journal(directory)
        for key, old in journal.plan if journal else ():
            if getattr(plan, key) != old:
                raise InputError(
                    f"{directory} was begun with {key} {old}", "use that, or a new directory"
                )
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._plan, self._stage = directory, plan, stage
        self._capture_image, self._settle_s = capture_image, settle_s
        self._journal = journal or CaptureJournal(plan=plan)
        self._save_journal()
        (directory / RAW_DIRECTORY).mkdir(exist_ok=True)
        self.stored_indices = [
            grid_index
            for grid_index in plan.grid_indices
            if self._get_view_path(grid_index).is_file()
        ]
        """The views that an earlier run left."""
        self._set_origin(self._journal.heading_mm, stage.position_mm)

    def run(
        self, progress: Callable[[Sequence[GridIndex]], Iterable[GridIndex]] = iter
    ) -> LightField:
        """Capture the missing views, then rectify, write and return the light field.

        Raises `InputError` if a resumed capture's position is lost, and `DeviceError` if a device
        fails.
        """
        missing = [
            grid_index
            for grid_index in self._plan.grid_indices
            if grid_index not in self.stored_indices
        ]
        if missing and self.stored_indices:
            self._recover_position()
        for grid_index in progress(missing):
            image = self._capture_view(grid_index)
            height, width, channels = image.shape
            validate_size(len(self._plan.grid_indices), channels, height, width, image.itemsize)
            write_image(self._get_view_path(grid_index), image)
        if missing:
            self._move_stage((0, 0))
        raw_field = read_views(open_directory(self._directory / RAW_DIRECTORY))
        field = rectify_views(correct_view_gains(raw_field), self._plan.geometry)
        write_views(field, self._directory)
        return field

    def _get_view_path(self, grid_index: GridIndex) -> Path:
        return self._directory / RAW_DIRECTORY / format_view_filename(*grid_index)

    def _save_journal(self) -> None:
        table = self._journal.model_dump(exclude_none=True)
        save_toml(self._directory / JOURNAL_FILENAME, table)

    def _set_origin(self, grid_mm: Point, stage_mm: Point) -> None:
        self._centre_mm = np.array(self._plan.centre_mm or np.subtract(stage_mm, grid_mm))
        self._is_preloaded = False

    def _move_stage(self, target_mm: Point | Array) -> None:
        current_mm = np.subtract(self._stage.position_mm, self._centre_mm)
        x_mm, y_mm = target_mm
        self._journal = CaptureJournal(
            plan=self._plan, left_mm=tuple(current_mm), heading_mm=(x_mm, y_mm)
        )
        self._save_journal()
        self._stage.move_to(*(self._centre_mm + target_mm))

    def _capture_view(self, grid_index: GridIndex) -> Array:
        target = np.array(self._plan.get_position_mm(grid_index))
        backwards = target + self._centre_mm < np.subtract(self._stage.position_mm, 1e-3)
        backwards |= not self._is_preloaded
        if backwards.any():
            self._move_stage(target - BACKLASH_PRELOAD_MM * backwards)
        self._move_stage(target)
        self._is_preloaded = True
        time.sleep(self._settle_s)
        return self._capture_image()

    def _recover_position(self) -> None:
        """Test whether the journal's last move was executed, by recapturing the last view."""
        last = read_view_image(self._get_view_path(self.stored_indices[-1]))
        step_px = 0.0
        if len(self.stored_indices) > 1:
            step_px = (
                _measure_parallax_px(
                    *(read_view_image(self._get_view_path(at)) for at in self.stored_indices[:2])
                )
                or 0
            )
        journal, opened_mm = self._journal, self._stage.position_mm
        for assumed in dict.fromkeys([journal.heading_mm, journal.left_mm]):
            self._set_origin(assumed, opened_mm)
            error_px = _measure_parallax_px(last, self._capture_view(self.stored_indices[-1]))
            if error_px is not None and error_px < max(
                POSITION_TOLERANCE_STEPS * step_px, POSITION_TOLERANCE_PX
            ):
                return
        self._stage.move_to(*opened_mm)
        self._journal = journal
        self._save_journal()
        raise InputError(
            "the camera's image no longer matches "
            f"{self._get_view_path(self.stored_indices[-1])}, "
            "so the stage or the scene has moved",
            "restore it, or capture into a new directory",
        )


def _measure_parallax_px(first: Array, second: Array) -> float | None:
    """Return the median displacement between two images, or None if tracking fails."""
    if first.shape != second.shape:
        return None
    greys = [image.mean(axis=2) for image in (first, second)]
    before, after = track_common_corners(greys[0], greys)
    if len(before) < MIN_TRACK_COUNT:
        return None
    return float(np.hypot(*np.median(after - before, axis=0)))

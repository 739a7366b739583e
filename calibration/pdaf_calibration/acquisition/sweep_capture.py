"""Recording a focus sweep from a live camera."""

from collections.abc import Callable
from pathlib import Path

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.analysis.focus_curve import FocusScan
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import get_image_lattice
from pdaf_hw.storage.sweep import MAX_POSITIONS, SweepManifest, SweepWriter
from pdaf_hw.window import FULL_FRAME, Window

DEFAULT_STEP_COUNT = 60


def make_sweep_codes(
    module: Module, first: int | None = None, last: int | None = None, step: int | None = None
) -> list[int]:
    """Return the codes from `first` to `last` inclusive, by default the whole lens range.

    Raises `InputError` if they are outside that range, or too many.
    """
    low, high = module.lens_range
    first, last = low if first is None else first, high if last is None else last
    if not low <= first < last <= high:
        raise InputError(
            f"the codes must satisfy {low} <= first < last <= {high}, got {first=}, {last=}"
        )
    step = step or max(round((last - first) / DEFAULT_STEP_COUNT), 1)
    if (last - first) / step >= MAX_POSITIONS - 1:
        raise InputError(f"{step=} is over the limit of {MAX_POSITIONS} lens positions")
    return [*range(first, last, step), last]


def record_sweep(
    positioner: LensPositioner,
    directory: Path,
    codes: list[int],
    area: Window | None = FULL_FRAME,
    on_position: Callable[[], None] = lambda: None,
) -> FocusScan:
    """Store a frame at each code, with the imaging pixels of `area`, and return their contrast."""
    module = positioner.module
    if area is None and module.layout is None:
        raise InputError(f"{module.name} has no PD pixels, so its sweep needs images")
    manifest = SweepManifest.from_module(module)
    if area and area != FULL_FRAME:
        sites = get_image_lattice(module, area)
        corner = sites.x - sites.x % sites.step_x, sites.y - sites.y % sites.step_y
        rect = *corner, sites.columns * sites.step_x, sites.rows * sites.step_y
        manifest = manifest.model_copy(update={"image_rect": rect})
    writer, scan = SweepWriter(directory, manifest), FocusScan(module)
    for code, _ in zip(codes, positioner.scan_positions(codes), strict=True):
        frame = positioner.capture_snapshot(area)
        writer.add_frame(code, frame, area or FULL_FRAME)
        scan.add_frame(code, frame)
        on_position()
    writer.write_manifest()
    return scan

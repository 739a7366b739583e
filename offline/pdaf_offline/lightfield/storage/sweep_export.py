"""Export of a light field as a PDAF sweep, with the aperture's halves as the dual pixels."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_hw.layout import Layout
from pdaf_hw.storage.sweep import SweepManifest, SweepWriter
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_offline.lightfield.depth.disparity_range import find_disparity_range
from pdaf_offline.lightfield.light_field import Box, LightField
from pdaf_offline.lightfield.objects.localisation import locate_objects
from pdaf_offline.lightfield.refocus.focal_stack import iterate_focal_slices

LAST_CODE = 600
BLACK_LEVEL = 64
WHITE_LEVEL = 1023
MIN_TRAVEL_COLUMNS = 8.0
"""The minimum change of the phase shift over the lens range, for a flat scene."""


def write_sweep(
    field: LightField,
    directory: Path,
    position_count: int = 61,
    disparity_range: tuple[float, float] | None = None,
    progress: Callable[[Sequence[int]], Iterable[int]] = iter,
) -> SweepManifest:
    """Write a sweep to the empty `directory`, and return its manifest.

    Lens codes 0 to 600 focus from the far end of `disparity_range` to the near end. Raises
    `InputError` if the views form a single column.
    """
    columns = field.offsets[:, 0]
    if not np.ptp(columns):
        raise InputError("a single column of views has no left and right halves")
    # A middle column contributes half of its weight to each side.
    right = ((np.sign(columns - (columns.min() + columns.max()) / 2) + 1) / 2).astype(np.float32)
    left = 1 - right
    separation = float(np.average(columns, weights=right) - np.average(columns, weights=left))

    low, high = disparity_range or find_disparity_range(field)
    row_slice, column_slice = DEFAULT_WINDOW.get_cell_slices(
        field.bounds.width, field.bounds.height
    )
    window = Box(
        column_slice.start,
        row_slice.start,
        column_slice.stop - column_slice.start,
        row_slice.stop - row_slice.start,
    )
    subject = locate_objects(field, boxes=[window], disparity_range=(low, high))[0].disparity
    if disparity_range is None:
        margin = max(MIN_TRAVEL_COLUMNS / separation - (high - low), 0) / 2
        low, high = low - margin, high + margin
    codes_per_px = LAST_CODE / (high - low)
    sensor = (field.bounds.width, field.bounds.height)
    manifest = SweepManifest(
        format=1,
        black_level=BLACK_LEVEL,
        white_level=WHITE_LEVEL,
        lens_range=(0, LAST_CODE),
        in_focus=None if subject is None else round((subject - low) * codes_per_px, 1),
        # A point nearer than the focus lies further left in the right half's image.
        dcc=round(-codes_per_px / separation, 3),
        layout=Layout(
            sensor=sensor, tile=(1, 1), left=((0, 0),), right=((0, 0),), shared_microlens=True
        ),
    )
    writer = SweepWriter(directory, manifest)
    codes = np.linspace(0, LAST_CODE, position_count).round().astype(int)
    focus = (low + codes / codes_per_px).astype(np.float32)
    grey = field.downsample_views(list(range(len(columns))), 1)
    halves = iterate_focal_slices(grey, focus, left), iterate_focal_slices(grey, focus, right)
    for code, *sides in zip(progress(codes.tolist()), *halves, strict=True):
        counts = BLACK_LEVEL + 0.5 + (WHITE_LEVEL - BLACK_LEVEL) * np.stack(sides)[..., 0]
        combined = counts.mean(axis=0).astype(np.uint16)
        left_counts, right_counts = counts.astype(np.uint16)
        writer.add_images(code, left=left_counts, right=right_counts, image=combined)
    writer.write_manifest()
    return manifest

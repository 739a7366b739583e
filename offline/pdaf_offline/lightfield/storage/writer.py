"""Writing of images, focal stacks and whole light fields."""

from pathlib import Path

import cv2
import numpy as np

from pdaf_hw.storage.atomic_write import open_atomically, write_atomically
from pdaf_offline.lightfield.light_field import Array, LightField
from pdaf_offline.lightfield.storage.manifest import INCOMPLETE_MARKER, LightFieldManifest


def convert_to_uint8(image: Array) -> Array:
    """Convert floats from 0 to 1."""
    return np.asarray(image.clip(0, 1) * 255 + 0.5, np.uint8)


def write_image(path: Path, pixels: Array) -> None:
    """Write [y, x] or [y, x, channel] unscaled, in the format that the suffix names."""
    _, encoded = cv2.imencode(path.suffix.lower(), np.atleast_3d(pixels)[..., ::-1].copy())
    write_atomically(path, encoded.tobytes())


def write_stack(path: Path, stack: Array) -> None:
    """Write [layer, y, x, channel] as an `.npy` file."""
    with open_atomically(path) as file:
        np.save(file, stack)


def format_view_filename(column: int, row: int) -> str:
    return f"view_{row:02d}_{column:02d}.png"


def write_views(field: LightField, directory: Path) -> None:
    """Write one image for each view, and the manifest, to the existing `directory`.

    Until the manifest is on disk, a marker file makes the loader refuse the directory.
    """
    marker = directory / INCOMPLETE_MARKER
    write_atomically(marker, b"")
    origin = field.offsets.min(axis=0)
    for view, (column, row) in zip(field.views, field.offsets - origin, strict=True):
        path = directory / format_view_filename(column, row)
        write_image(path, view.cpu().numpy().transpose(1, 2, 0))
    centre = (int(-origin[0]), int(-origin[1]))
    manifest = LightFieldManifest(format=1, oriented=True, centre=centre, geometry=field.geometry)
    manifest.save(directory)
    marker.unlink()

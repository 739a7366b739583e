"""The metadata of a view directory: `lightfield.toml`, or the benchmark's `parameters.cfg`."""

import configparser
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from pdaf_hw.errors import InputError
from pdaf_hw.storage.schema import (
    MAX_DOCUMENT_BYTES,
    Document,
    load_toml,
    save_toml,
    validate_document,
)
from pdaf_offline.lightfield.light_field import Geometry

MANIFEST_FILENAME = "lightfield.toml"
BENCHMARK_FILENAME = "parameters.cfg"
JOURNAL_FILENAME = "capture.toml"
INCOMPLETE_MARKER = "lightfield.incomplete"
"""Present from before the first view is written until after the manifest is."""


class LightFieldManifest(Document):
    format: Literal[1]
    oriented: bool = False
    """The views are already ordered, aligned and equally exposed, so loading skips calibration."""
    centre: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """Column and row of the centre view, from 0. By default, the middle of the grid."""
    geometry: Geometry | None = None

    def save(self, directory: Path) -> None:
        table = self.model_dump(exclude_none=True)
        save_toml(directory / MANIFEST_FILENAME, table)


def read_manifest(directory: Path) -> LightFieldManifest:
    """Return the manifest of `directory`, or a default one if it has none.

    Raises `InputError` if it is invalid, or if the directory was not written completely.
    """
    entries = {path.name.lower(): path for path in directory.iterdir()}
    if MANIFEST_FILENAME in entries:
        return load_toml(entries[MANIFEST_FILENAME], LightFieldManifest)
    if JOURNAL_FILENAME in entries:
        raise InputError(
            f"{directory} is an unfinished capture", "run the same capture command again"
        )
    if INCOMPLETE_MARKER in entries:
        raise InputError(f"{directory} was not written completely", "delete it, and write it again")
    parameters = entries.get(BENCHMARK_FILENAME)
    return LightFieldManifest(
        format=1, geometry=_read_benchmark_geometry(parameters) if parameters else None
    )


def _read_benchmark_geometry(path: Path) -> Geometry:
    """Parse the camera parameters of the 4D Light Field Benchmark."""
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes="#;")
    try:
        parser.read_string(path.read_text("utf-8-sig"))
        values = {key: value for section in parser.values() for key, value in section.items()}
        side_px = max(float(values[f"image_resolution_{axis}_px"]) for axis in "xy")
        table = {
            "focal_px": float(values["focal_length_mm"])
            / float(values["sensor_size_mm"])
            * side_px,
            "baseline_m": float(values["baseline_mm"]) / 1000,
            "focus_dioptres": 1 / float(values["focus_distance_m"]),
        }
    except KeyError as error:
        raise InputError(f"{path} has no {error.args[0]}") from None
    except (configparser.Error, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{path}: {error}") from None
    return validate_document(Geometry, table, path)

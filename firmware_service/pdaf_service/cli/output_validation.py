"""The output guard, which every command calls before it starts work.

No command replaces its own input, a file of another kind, or part of a recorded data set. A file's
kind is identified by its content. This module imports no large package, so commands start fast.
"""

import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from pdaf_hw.errors import InputError

DATASET_MANIFESTS = ("sweep.toml", "lightfield.toml")
SWEEP_IMAGE_DIRECTORIES = ("left", "right", "image", "phase", "confidence")
HEADER_BYTES = 4096
OUTPUT_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")


@dataclass(frozen=True)
class FileKind:
    """What a command writes to one output."""

    description: str
    """With its article, such as "a profile"."""
    is_instance: Callable[[Path], bool]
    """Whether an existing file is of this kind."""
    suffixes: Sequence[str] = ()
    """The permitted suffixes, in lower case. Any is permitted if this is empty."""
    is_generic: bool = False
    """The format also holds input data, so its content does not identify it as an output."""


def make_signature_kind(
    description: str, pattern: bytes, suffixes: Sequence[str] = (), is_generic: bool = True
) -> FileKind:
    """Return the kind of file whose first bytes match the regular expression `pattern`."""

    def has_signature(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(HEADER_BYTES), re.DOTALL))

    return FileKind(description, has_signature, suffixes, is_generic)


def make_json_kind(description: str, *keys: str) -> FileKind:
    """Return the kind of file that is a JSON object with all of `keys`."""
    return FileKind(description, lambda path: _has_keys(path, keys, is_toml=False))


def make_toml_kind(description: str, *keys: str) -> FileKind:
    """Return the kind of file that is a TOML table with all of `keys`."""
    return FileKind(description, lambda path: _has_keys(path, keys, is_toml=True))


def make_html_kind(description: str, title: str) -> FileKind:
    """Return the kind of file that is an HTML page whose `<title>` starts with `title`."""
    pattern = b"(?i)<!doctype html>.*<title>" + re.escape(escape(title).encode())
    return make_signature_kind(description, pattern, is_generic=False)


def make_csv_kind(description: str, *first_columns: str) -> FileKind:
    """Return the kind of file that is a CSV table whose header starts with `first_columns`."""
    pattern = b"(\xef\xbb\xbf)?" + re.escape(",".join(first_columns).encode())
    return make_signature_kind(description, pattern, is_generic=False)


def _has_keys(path: Path, keys: Sequence[str], is_toml: bool) -> bool:
    from pdaf_hw.storage.schema import read_json_value, read_toml_table

    try:
        table = read_toml_table(path) if is_toml else read_json_value(path)
    except InputError:
        return False
    return isinstance(table, dict) and set(keys) <= {key.lower() for key in table}


IMAGE = make_signature_kind(
    "an image", rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II\*\0|MM\0\*|BM", OUTPUT_IMAGE_SUFFIXES
)
PFM = make_signature_kind("a PFM image", rb"P[fF]\s", [".pfm"])
NPY = make_signature_kind("a NumPy array", rb"\x93NUMPY", [".npy"])
PROFILE = make_json_kind("a profile", "module", "lens_range", "dcc")
MODULE = make_toml_kind("a module description", "name", "sensor")


def validate_outputs(
    *outputs: tuple[Path | None, FileKind], inputs: Iterable[Path | str | None] = ()
) -> None:
    """Check that each `(path, kind)` can be written without losing data. `None` is skipped.

    `inputs` are the files and directories that the command reads. An existing output is replaced
    only if it is empty, or of its `kind` and no input. Raises `InputError` or `PermissionError`.
    """
    given = [(path, kind) for path, kind in outputs if path]
    targets = [path.resolve() for path, _ in given]
    input_paths = [Path(path).resolve() for path in inputs if path and Path(path).exists()]
    for (path, kind), target in zip(given, targets, strict=True):
        if targets.count(target) > 1:
            raise InputError(f"{path} is named for two different outputs", "give each a name")
        if path.exists():
            _require_replaceable(path, kind, input_paths)
        if kind.suffixes and path.suffix.lower() not in kind.suffixes:
            raise InputError(f"{path} must end in {' or '.join(kind.suffixes)}")
        if not target.parent.is_dir():
            raise InputError(f"the directory {path.parent} does not exist")
        if target.parent.name.lower() in SWEEP_IMAGE_DIRECTORIES and _is_dataset(target.parents[1]):
            raise InputError(f"{path} is among a sweep's images", "choose another directory")
        if not os.access(target.parent, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(target.parent))


def _require_replaceable(path: Path, kind: FileKind, input_paths: Sequence[Path]) -> None:
    hint = "choose another name"
    if not path.is_file():
        raise InputError(f"{path} is a {'directory' if path.is_dir() else 'device'}", "name a file")
    if any(map(path.samefile, input_paths)):
        raise InputError(f"{path} is an input, and would be lost", hint)
    if path.stat().st_size == 0:
        return
    if not kind.is_instance(path):
        raise InputError(f"{path} is not {kind.description}, and would be lost", hint)
    directory = path.resolve().parent
    if kind.is_generic and any(map(directory.is_relative_to, input_paths)):
        raise InputError(f"{path} is in an input directory, and would be lost", hint)
    if kind.is_generic and _is_dataset(directory):
        raise InputError(f"{path} is part of a recorded data set, and would be lost", hint)


def _is_dataset(directory: Path) -> bool:
    return any((directory / name).is_file() for name in DATASET_MANIFESTS)

"""File writes that survive a power failure, and whose errors name the path."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pdaf_hw.errors import InputError


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError`: a failed `write` (ENOSPC) carries none."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block ends without an exception.

    A symbolic link is followed, and an existing file's permissions are kept. The file and its
    directory are synchronised to disk. Raises `OSError` with `path` as its filename.
    """
    target = path.resolve()
    temporary = target.with_name(f".{target.name}.{threading.get_native_id()}.partial")
    with attach_path_to_errors(path):
        try:
            with temporary.open("wb") as file:
                with suppress(OSError):  # no previous file, or a file system without modes
                    shutil.copymode(target, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        sync_directory(target.parent)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, completely or not at all. See `open_atomically`."""
    with open_atomically(path) as file:
        file.write(content)


def append_durably(path: Path, content: bytes) -> None:
    """Append `content` to `path`, and return once it is on disk."""
    with attach_path_to_errors(path), path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Write `directory`'s entries to disk, which makes a rename or an unlink in it durable."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_empty_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is absent or empty."""
    if directory.exists() and any(directory.iterdir()):
        raise InputError(f"{directory} is not empty", "choose a new directory")


def make_empty_directory(directory: Path) -> None:
    """Create `directory` and its parents. Raises `InputError` if it already has entries."""
    require_empty_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)

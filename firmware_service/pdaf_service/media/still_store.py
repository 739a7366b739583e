"""Where stills go: the capture directory, under its quota, or temporary files for download."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pdaf_hw.devices import Resource
from pdaf_hw.storage.atomic_write import open_atomically
from pdaf_service.protocol.messages import Refusal

STILL_NAME = re.compile(r"still-(\d{6,12})\.\w+")
DOWNLOAD_CHUNK_BYTES = 256 << 10
DOWNLOAD_TIMEOUT_S = 60.0
MAX_DOWNLOAD_COUNT = 64


@contextmanager
def refuse_on_disk_error() -> Iterator[None]:
    """Convert an `OSError` to a `DISK` refusal."""
    try:
        yield
    except OSError as error:
        raise Refusal("DISK", f"capture directory: {error.strerror or error}") from None


class CaptureDirectory:
    """Stores stills under rising numbers. It never deletes or replaces a stored file."""

    def __init__(self, directory: Path, quota_bytes: int):
        self._directory, self._quota_bytes = directory, quota_bytes
        self._last_number = 0

    def open_temporary_file(self) -> IO[bytes]:
        """Return an unlinked file on the directory's file system, which no quota counts."""
        self._directory.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._directory)

    def require_space(self, byte_count: int) -> None:
        """Raise `Refusal` unless `byte_count` more bytes fit in the quota."""
        used_bytes = 0
        for path in self._directory.glob("still-*"):
            with suppress(FileNotFoundError):  # a host is collecting the files
                used_bytes += path.stat().st_size
        if used_bytes + byte_count > self._quota_bytes:
            raise Refusal(
                "DISK",
                f"the capture would exceed quota_mb={self._quota_bytes / 1e6:g}, of which "
                f"{used_bytes / 1e6:.1f} is used; move stills out of the capture directory",
            )

    def allocate_names(self, count: int, suffix: str) -> tuple[str, ...]:
        """Return `count` consecutive names that follow every existing or allocated one."""
        matches = (STILL_NAME.fullmatch(path.name) for path in self._directory.glob("still-*"))
        first = max([self._last_number, *(int(match[1]) for match in matches if match)]) + 1
        self._last_number = first + count - 1
        return tuple(f"still-{number:06}.{suffix}" for number in range(first, first + count))

    def store_files(self, names: Sequence[str], files: Sequence[IO[bytes]]) -> None:
        """Copy all `files` into the directory. Raises `OSError`, and then stores none."""
        stored: list[Path] = []
        try:
            for name, file in zip(names, files, strict=True):
                file.seek(0)
                with open_atomically(self._directory / name) as output:
                    shutil.copyfileobj(file, output)
                stored.append(self._directory / name)
        except OSError:
            for path in stored:
                path.unlink(missing_ok=True)
            raise


class DownloadStore(Resource):
    """Temporary stills, each kept until it is read to its end or is unread for a minute.

    Use it from one thread.
    """

    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._last_used_s = 0.0

    def add_files(self, names: Sequence[str], files: Sequence[IO[bytes]]) -> None:
        """Take ownership of `files`."""
        self._discard_if_expired()
        self._files.update(zip(names, files, strict=True))
        for name in list(self._files)[:-MAX_DOWNLOAD_COUNT]:
            self._files.pop(name).close()

    def read_chunk(self, name: str, offset: int) -> bytes:
        """Return the bytes from `offset`; empty at the end. Raises `Refusal` for a bad argument."""
        self._discard_if_expired()
        if name not in self._files:
            raise Refusal("ARGUMENT", f"no still named {name:.40} is waiting for download")
        descriptor = self._files[name].fileno()
        if not 0 <= offset <= (size := os.fstat(descriptor).st_size):
            raise Refusal("RANGE", f"offset must be 0 to {size}, got {offset}")
        with refuse_on_disk_error():
            chunk = os.pread(descriptor, DOWNLOAD_CHUNK_BYTES, offset)
        if not chunk:
            self._files.pop(name).close()
        return chunk

    def _discard_if_expired(self) -> None:
        if time.monotonic() - self._last_used_s > DOWNLOAD_TIMEOUT_S:
            self.close()
        self._last_used_s = time.monotonic()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

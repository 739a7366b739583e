"""A directory of recordings, with a quota."""

import itertools
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

NAME_PATTERN = re.compile(r"(\d{6,})-\d{8}T\d{6}Z-(continuous|fault|request)\.mcap")


class RecordingDirectory:
    """Counts and deletes only the files that it named.

    A serial number orders them, because a board may have no real-time clock.
    """

    def __init__(self, path: Path, quota_bytes: int):
        self.path = path
        self._quota_bytes = quota_bytes
        self._numbers: Iterator[int] | None = None

    def allocate_file(self, kind: str, size_bytes: int, open_path: Path | None = None) -> Path:
        """Free `size_bytes` of the quota, and return a new file's path. Raises `OSError`.

        `open_path` is still being written, and is neither counted nor deleted.
        """
        if size_bytes > self._quota_bytes:
            raise OSError(f"{size_bytes} bytes do not fit in the quota; raise recorder.quota_mb")
        self.path.mkdir(parents=True, exist_ok=True)
        recordings = self._list_recordings()
        if self._numbers is None:
            self._numbers = itertools.count(recordings[-1][0] + 1 if recordings else 1)
        oldest_first = [
            (file_kind, path, path.stat().st_size)
            for _, file_kind, path in recordings
            if path != open_path
        ]
        used_bytes: Counter[str] = Counter()
        for file_kind, _, size in oldest_first:
            used_bytes[file_kind] += size
        while used_bytes.total() + size_bytes > self._quota_bytes:
            # Evict from the largest kind, so that continuous files do not displace every fault.
            largest_kind = used_bytes.most_common(1)[0][0]
            evicted = next(item for item in oldest_first if item[0] == largest_kind)
            evicted[1].unlink(missing_ok=True)
            oldest_first.remove(evicted)
            used_bytes[largest_kind] -= evicted[2]
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        return self.path / f"{next(self._numbers):06}-{timestamp}-{kind}.mcap"

    def _list_recordings(self) -> list[tuple[int, str, Path]]:
        matches = ((NAME_PATTERN.fullmatch(path.name), path) for path in self.path.iterdir())
        return sorted((int(match[1]), match[2], path) for match, path in matches if match)

"""The continuous recording: a sequence of files, each of which can be replayed alone."""

import contextlib
import io
import logging
import os
import time
from pathlib import Path

from pdaf_service.recording.capture import CapturedStep, make_step_entries
from pdaf_service.recording.directory import RecordingDirectory
from pdaf_service.recording.mcap_io import Entry, RecordingWriter
from pdaf_service.recording.messages import SetupMessage

log = logging.getLogger(__name__)

SYNC_INTERVAL_S = 1.0
RETRY_INTERVAL_S = 5.0
SEGMENT_RESERVE_BYTES = 128 << 10
"""A file ends at a snapshot, so it leaves room for the steps up to the next one."""
INDEX_RESERVE_FRACTION = 0.04


class ContinuousFiles:
    """Only the recorder's thread uses this. It logs a disk error, and retries later."""

    def __init__(self, directory: RecordingDirectory, file_bytes: int):
        self.path: Path | None = None
        self.lost_step_count = 0
        self._directory, self._file_bytes = directory, file_bytes
        self._full_bytes = file_bytes * (1 - INDEX_RESERVE_FRACTION)
        self._rotate_bytes = max(self._full_bytes - SEGMENT_RESERVE_BYTES, file_bytes / 2)
        self._open: tuple[io.BufferedWriter, RecordingWriter] | None = None
        self._setup: SetupMessage | None = None
        self._sync_time_s = self._retry_time_s = 0.0

    def write_item(self, item: CapturedStep | Entry) -> None:
        """Append a step or another entry. A new file starts at a step that has a snapshot."""
        try:
            if isinstance(item, CapturedStep):
                self._write_step(item)
            # Other entries are dropped at the limit, in case no step comes to rotate the file.
            elif self._open and self._open[0].tell() < self._full_bytes - SEGMENT_RESERVE_BYTES / 4:
                self._open[1].write_entries([item])
        except OSError as error:
            self._abandon_file(error)
        self.lost_step_count += isinstance(item, CapturedStep) and not self._open

    def flush(self) -> None:
        """Pass buffered entries to the operating system, and periodically to the disk."""
        if not self._open:
            return
        try:
            self._open[1].flush()
            if time.monotonic() - self._sync_time_s >= SYNC_INTERVAL_S:
                os.fdatasync(self._open[0])
                self._sync_time_s = time.monotonic()
        except OSError as error:
            self._abandon_file(error)

    def close_file(self, write_index: bool = True) -> None:
        opened, path, self._open, self.path = self._open, self.path, None, None
        if opened:
            with contextlib.suppress(OSError), opened[0]:
                if write_index:
                    opened[1].finish()
        with contextlib.suppress(OSError):
            if path and not path.stat().st_size:  # or a full disk would collect empty files
                path.unlink()

    def _write_step(self, step: CapturedStep) -> None:
        if step.snapshot:
            if self._open and self._open[0].tell() > self._rotate_bytes:
                self.close_file()
            if not self._open and time.monotonic() >= self._retry_time_s:
                self._open_file()
        if self._open:
            setup_entry, step_entry = make_step_entries([step])
            is_new_setup, self._setup = step.setup is not self._setup, step.setup
            self._open[1].write_entries([setup_entry, step_entry] if is_new_setup else [step_entry])

    def _open_file(self) -> None:
        self.path, self._setup = self._directory.allocate_file("continuous", self._file_bytes), None
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(self.path.open("xb"))
            self._open = file, RecordingWriter(file)
            cleanup.pop_all()

    def _abandon_file(self, error: OSError) -> None:
        if not self._retry_time_s or time.monotonic() > self._retry_time_s + RETRY_INTERVAL_S:
            log.error("the continuous recording has stopped until the disk is writable: %s", error)
        self._retry_time_s = time.monotonic() + RETRY_INTERVAL_S
        self.close_file(write_index=False)

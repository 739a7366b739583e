"""A log handler that drops lines instead of blocking."""

import contextlib
import logging
import os
import queue
import sys
import threading

MAX_QUEUED_LOG_LINES = 256


class NonBlockingLogHandler(logging.Handler):
    """Writes to standard error from its own thread."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(MAX_QUEUED_LOG_LINES)
        self._thread = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record) + "\n")

    def _write_lines(self) -> None:
        while (line := self._lines.get()) is not None:
            # Not sys.stderr: a thread that blocks while holding its lock would hang the exit.
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), line.encode(errors="replace"))

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(0.5)
        super().close()

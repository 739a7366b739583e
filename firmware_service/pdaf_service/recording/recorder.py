"""The flight recorder. Callers only append to bounded queues; one thread does all disk I/O."""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pdaf_hw.devices import Frame, Resource
from pdaf_hw.module import Module
from pdaf_hw.storage.atomic_write import write_atomically
from pdaf_service.autofocus.engine import AutofocusEngine
from pdaf_service.controller import State
from pdaf_service.protocol.messages import Refusal
from pdaf_service.recording.capture import CapturedStep, StepCapture, make_step_entries
from pdaf_service.recording.continuous_files import ContinuousFiles
from pdaf_service.recording.directory import RecordingDirectory
from pdaf_service.recording.mcap_io import Entry, encode_recording
from pdaf_service.recording.ring import StepRing
from pdaf_service.recording.thumbnails import capture_thumbnail

log = logging.getLogger(__name__)

EVENT_TOPICS = ("command", "fault", "serial", "socket")
MAX_EVENTS_PER_TOPIC = 1000
MAX_TRAFFIC_BYTES = 256
MAX_FAULT_MESSAGE_LENGTH = 1000
MAX_QUEUED_ITEMS = 4096
MAX_QUEUED_SAVES = 2
MAX_FILE_BYTES = 16 << 20
FLUSH_INTERVAL_S = 0.25
CLOSE_TIMEOUT_S = 3.0
FAULT_SAVE_INTERVAL_S = 60.0
"""For each kind of fault, so that an intermittent one does not wear out the flash memory."""
THUMBNAIL_INTERVAL_NS = 500_000_000
STATE_THUMBNAIL_INTERVAL_NS = 100_000_000
"""The shorter interval that applies when the focus state has changed."""


class Recorder(Resource):
    """Keeps the last `ring_step_count` steps, and with `continuous` also writes every step.

    Values are encoded later, on the recorder's thread, and so must not be modified.
    """

    def __init__(
        self,
        directory: Path,
        quota_bytes: int,
        ring_step_count: int,
        continuous: bool,
        thumbnails: bool = False,
    ):
        self._directory = RecordingDirectory(directory, quota_bytes)
        self._reserved_bytes = min(quota_bytes // 4, MAX_FILE_BYTES) if continuous else 0
        self._files = ContinuousFiles(self._directory, self._reserved_bytes)
        self._is_continuous, self._has_thumbnails = continuous, thumbnails
        self._lock = threading.Lock()
        self._ring = StepRing(max(ring_step_count, 1))
        self._events = {topic: deque[Entry](maxlen=MAX_EVENTS_PER_TOPIC) for topic in EVENT_TOPICS}
        self._queue: deque[CapturedStep | Entry] = deque()
        self._saves: deque[tuple[str, list[Entry], Future[str]]] = deque()
        self._fault_save_times_s: dict[str, float] = {}
        self._overflow_count = self._failed_save_count = 0
        self._module: Module | None = None
        self._last_step: CapturedStep | None = None
        self._last_thumbnail: tuple[float, State | None] = -math.inf, None
        # Wall-clock time that never steps back, so that time order is the order of events.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_writer, name="recorder", daemon=True)
        self._thread.start()

    @property
    def unsaved_count(self) -> int:
        """Saves that failed, plus steps that are missing from the continuous recording."""
        return self._failed_save_count + self._overflow_count + self._files.lost_step_count

    def attach(
        self, engine: AutofocusEngine, controller_name: str, model: Path | None = None
    ) -> None:
        """Record the steps of `engine`, whose controller was made from this name and model."""
        self._module = engine.module
        StepCapture(engine, controller_name, model, lambda _: self._get_time_ns(), self._add_step)

    def offer_frame(self, frame: Frame) -> None:
        """Take a thumbnail of the latest step's frame, if they are enabled and one is due."""
        step = self._last_step
        if not (self._has_thumbnails and step and self._module):
            return
        timestamp_ns, state = self._last_thumbnail
        is_same_state = state == step.result.state
        interval_ns = THUMBNAIL_INTERVAL_NS if is_same_state else STATE_THUMBNAIL_INTERVAL_NS
        is_due = abs(frame.timestamp_ns - timestamp_ns) >= interval_ns
        if is_due and frame.sequence == step.result.sequence:
            self._last_thumbnail = frame.timestamp_ns, step.result.state
            if entry := capture_thumbnail(frame, self._module, step.time_ns):
                with self._lock:
                    self._ring.add_thumbnail(entry)
                self._queue_entry(entry)

    def record_command(self, command: dict[str, Any]) -> None:
        """Record a host's command, given as `{name: arguments}`."""
        self._add_event("command", command)

    def record_traffic(self, kind: str, direction: str, data: bytes) -> None:
        """Record the start of a read or write. `kind` is `serial` or `socket`."""
        # Latin-1 maps each byte to one character, so noise and VISCA are kept exactly.
        text = data[:MAX_TRAFFIC_BYTES].decode("latin-1")
        self._add_event(kind, {"direction": direction, "data": text})

    def record_fault(self, kind: str, message: str) -> None:
        """Record a fault, and save the ring unless this kind of fault was saved recently."""
        text = ascii(message)[1:-1][:MAX_FAULT_MESSAGE_LENGTH]
        self._add_event("fault", {"fault": kind, "cause": text})
        elapsed_s = time.monotonic() - self._fault_save_times_s.get(kind, -math.inf)
        if self._ring.step_count and elapsed_s >= FAULT_SAVE_INTERVAL_S:
            self._fault_save_times_s[kind] = time.monotonic()
            with contextlib.suppress(Refusal):
                self.save("fault")

    def save(self, reason: str = "request") -> Future[str]:
        """Write the ring as it is now, and return a future of the file's name.

        Both this method and the future can raise `Refusal`.
        """
        future: Future[str] = Future()
        with self._lock:
            if sum(queued[0] == reason for queued in self._saves) >= MAX_QUEUED_SAVES:
                raise Refusal("BUSY", "earlier recordings are still being saved")
            segments = list(self._ring.iterate_segments())
            entries = list(make_step_entries(step for item in segments for step in item.steps))
            entries += [entry for segment in segments for entry in segment.thumbnails]
            entries += [entry for events in self._events.values() for entry in events]
            self._saves.append((reason, entries, future))
        return future

    def close(self) -> None:
        """Finish the queued writes, unless the disk hangs."""
        self._stop_event.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _get_time_ns(self) -> int:
        return self._epoch_ns + time.monotonic_ns()

    def _add_step(self, step: CapturedStep) -> None:
        self._last_step = step
        with self._lock:
            self._ring.add_step(step)
        if self._is_continuous and len(self._queue) < MAX_QUEUED_ITEMS:
            self._queue.append(step)
        elif self._is_continuous:
            self._overflow_count += 1

    def _add_event(self, topic: str, content: dict[str, Any]) -> None:
        entry = Entry(self._get_time_ns(), topic, content)
        with self._lock:
            self._events[topic].append(entry)
        self._queue_entry(entry)

    def _queue_entry(self, entry: Entry) -> None:
        # These may fill only part of the queue, so that a flood of them leaves room for the steps.
        if self._is_continuous and len(self._queue) < MAX_QUEUED_ITEMS // 8:
            self._queue.append(entry)

    def _run_writer(self) -> None:
        is_stopping = False
        while not is_stopping:
            is_stopping = self._stop_event.wait(FLUSH_INTERVAL_S)
            for _ in range(len(self._queue)):
                self._files.write_item(self._queue.popleft())
            self._files.flush()
            for _ in range(len(self._saves)):
                with self._lock:
                    reason, entries, future = self._saves.popleft()
                try:
                    future.set_result(self._write_ring(reason, entries))
                except OSError as error:
                    self._failed_save_count += 1
                    log.error("could not save a recording: %s", error)
                    future.set_exception(Refusal("DISK", error.strerror or str(error)))
        self._files.close_file()

    def _write_ring(self, reason: str, entries: list[Entry]) -> str:
        content = encode_recording(sorted(entries, key=lambda entry: entry.time_ns))
        size_bytes = len(content) + self._reserved_bytes
        path = self._directory.allocate_file(reason, size_bytes, self._files.path)
        write_atomically(path, content)
        log.info("saved %s", path)
        return path.name

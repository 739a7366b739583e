"""The daemon's side of video output: a bounded queue in front of the writer process."""

import contextlib
import fcntl
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections import deque
from dataclasses import asdict
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from pdaf_hw.devices import Camera, Resource
from pdaf_hw.errors import InputError
from pdaf_hw.sensor.bayer import convert_mosaic_to_srgb
from pdaf_service.media.frames import MIN_RESOLUTION_FRACTION, FrameReader, fit_size, rotate_size
from pdaf_service.media.settings import (
    CONTAINER_BY_SCHEME,
    CONTAINER_BY_SUFFIX,
    VideoSettings,
    is_url,
    redact_credentials,
)
from pdaf_service.media.video_pipe import H264, READY_LINE, VideoRecord, WriterSetup

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 24 << 20
MAX_QUEUED_RECORDS = 60
PIPE_BYTES = 1 << 20
KEYFRAME_INTERVAL_S = 1.0
RETRY_INTERVAL_S = 2.0
CLOSE_TIMEOUT_S = 3.0
WRITER_COMMAND = (sys.executable, "-P", "-m", "pdaf_service.media.video_writer")


def find_unused_path(path: Path) -> Path:
    """Return the first of `path`, NAME-001, NAME-002... that is not a file with content."""
    candidate = path
    for number in count(1):
        if not candidate.is_file() or candidate.stat().st_size == 0:
            break
        candidate = path.with_stem(f"{path.stem}-{number:03}")
    return candidate


def _validate_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"video output {path} is a directory", "give a file name")
    if not path.parent.is_dir():
        raise InputError(f"the directory of video output {path} does not exist", "create it")
    path = find_unused_path(path)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"video output {path} is not writable")


class VideoOutput(Resource):
    """H.264 to `settings.output`. Only `close` blocks; a slow output drops video frames.

    A writer that fails is restarted. Raises `InputError` if the output file cannot be created.
    """

    def __init__(self, settings: VideoSettings, fps: float):
        assert settings.output
        self._settings, self._fps = settings, fps
        self._keyframe_interval = max(round(fps * KEYFRAME_INTERVAL_S), 1)
        self._path: Path | None = None
        if not is_url(settings.output):
            self._path = Path(settings.output).expanduser().absolute()
            _validate_file(self._path)
        self.state = "starting"
        """`starting`, `running` or `failed`."""
        self.written_frame_count = self.dropped_frame_count = 0
        self.is_frame_needed = False
        """True while frames must be encoded in software."""
        self._sensor_size = self._size = settings.size
        self._rotation_degrees = 0
        self._changed = threading.Condition()
        self._queue: deque[VideoRecord] = deque()
        self._queued_bytes = 0
        self._is_waiting_for_keyframe = True
        self._is_closing = False
        self._last_error: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run_writers, name="video", daemon=True)
        self._thread.start()

    def attach_camera(self, camera: Camera, rotation_degrees: int) -> None:
        """Start the camera's own encoder, or else encode in software from `add_frame`."""
        self._sensor_size, self._rotation_degrees = camera.module.sensor, rotation_degrees
        width, height = fit_size(self._sensor_size, self._settings.size)
        self._size = max(width // 2, 1) * 2, max(height // 2, 1) * 2
        self.is_frame_needed = not camera.start_encoder(
            self._size,
            rotation_degrees,
            self._settings.bitrate_kbps * 1000,
            self._keyframe_interval,
            self._add_packet,
        )

    def _add_packet(self, data: bytes, timestamp_ns: int, is_keyframe: bool) -> None:
        self._enqueue(VideoRecord(H264, *self._size, timestamp_ns, is_keyframe, bytes(data)))

    def add_frame(self, reader: FrameReader) -> None:
        """Copy the frame into the queue, unless that is full. Errors are logged."""
        if self._is_full:
            self.count_dropped_frame()
            return
        try:
            self._enqueue(self._copy_frame(reader))
        except Exception as error:  # noqa: BLE001 - video must not stop the worker thread
            self.count_dropped_frame()
            self._report_failure(f"cannot read a frame: {error}")

    def _copy_frame(self, reader: FrameReader) -> VideoRecord:
        pixel_format, width = "rgb24", self._size[0]
        needs_demosaicing = self._sensor_size[0] / 2 < MIN_RESOLUTION_FRACTION * width
        if needs_demosaicing and reader.read_isp_image() is None and (raw := reader.read_mosaic()):
            pixel_format, pixels = f"bayer_{raw[0].pattern.lower()}8", convert_mosaic_to_srgb(*raw)
        elif (rgb := reader.read_rgb(width)) is not None:
            pixels = np.ascontiguousarray(rgb)
        else:
            raise InputError("the camera gives no image")
        height, width = pixels.shape[:2]
        payload = pixels.data.cast("B")
        return VideoRecord(pixel_format, width, height, reader.frame.timestamp_ns, True, payload)

    def count_dropped_frame(self) -> None:
        with self._changed:
            self.dropped_frame_count += 1

    @property
    def _is_full(self) -> bool:
        return self._queued_bytes >= MAX_QUEUED_BYTES or len(self._queue) >= MAX_QUEUED_RECORDS

    def _enqueue(self, record: VideoRecord) -> None:
        with self._changed:
            # The packets after a dropped one cannot be decoded until the next keyframe.
            if self._is_full or (self._is_waiting_for_keyframe and not record.is_keyframe):
                self._is_waiting_for_keyframe = True
                self.dropped_frame_count += 1
                return
            self._is_waiting_for_keyframe = False
            self._queue.append(record)
            self._queued_bytes += len(record.payload)
            self._changed.notify()

    def _dequeue(self) -> VideoRecord | None:
        """Wait for the next record. Returns None once closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closing)
            if not self._queue:
                return None
            self._queued_bytes -= len(self._queue[0].payload)
            return self._queue.popleft()

    def _run_writers(self) -> None:
        while True:
            try:
                error = self._run_writer()
            except OSError as os_error:
                error = str(os_error)
            if error:
                self._report_failure(error)
            with self._changed:
                if self._changed.wait_for(lambda: self._is_closing, RETRY_INTERVAL_S):
                    return
                self.dropped_frame_count += len(self._queue)
                self._queue.clear()
                self._queued_bytes, self._is_waiting_for_keyframe = 0, True

    def _run_writer(self) -> str | None:
        """Feed one writer process until it fails or the output is closed. Returns its error."""
        with tempfile.TemporaryFile() as error_file:
            # In its own session, so that Ctrl-C reaches only the daemon.
            self._process = process = subprocess.Popen(
                WRITER_COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=error_file,
                start_new_session=True,
            )
            with contextlib.suppress(BrokenPipeError), process:
                self._feed_writer(process)
            if process.wait() == 0:
                return None
            error_file.seek(0)
            lines = error_file.read().decode(errors="replace").splitlines()
        return lines[-1] if lines else f"the writer stopped with status {process.returncode}"

    def _feed_writer(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        with contextlib.suppress(PermissionError):  # the user's pipe quota; smaller is only slower
            fcntl.fcntl(process.stdin, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        setup = None
        while record := self._dequeue():
            is_first = setup is None
            if setup is None:
                setup = self._make_setup()
                # Through the pipe, because a command line would show a URL's password.
                process.stdin.write(json.dumps(asdict(setup)).encode() + b"\n")
            process.stdin.write(record.pack_header())
            process.stdin.write(record.payload)
            process.stdin.flush()
            if is_first:
                if process.stdout.readline() != READY_LINE:
                    return
                log.info("writing video to %s", redact_credentials(setup.output))
            self.written_frame_count += 1
            self.state, self._last_error = "running", None

    def _make_setup(self) -> WriterSetup:
        if self._path:
            output = str(find_unused_path(self._path))
            container = CONTAINER_BY_SUFFIX[self._path.suffix.lower()]
        else:
            output = str(self._settings.output)
            container = CONTAINER_BY_SCHEME[urlsplit(output).scheme]
        return WriterSetup(
            output,
            container,
            rotate_size(self._size, self._rotation_degrees),
            self._rotation_degrees,
            self._fps,
            self._settings.bitrate_kbps * 1000,
            self._keyframe_interval,
        )

    def _report_failure(self, error: str) -> None:
        self.state = "failed"
        if error != self._last_error:
            self._last_error = error
            output = redact_credentials(str(self._settings.output))
            log.error("video output %s: %s", output, redact_credentials(error))

    def close(self) -> None:
        """Write the queued frames and complete the file, within `CLOSE_TIMEOUT_S`."""
        with self._changed:
            self._is_closing, self.is_frame_needed = True, False
            self._changed.notify()
        self._thread.join(CLOSE_TIMEOUT_S)
        if self._thread.is_alive() and self._process:
            self._process.kill()
            self._thread.join(CLOSE_TIMEOUT_S)

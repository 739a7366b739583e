"""A camera that an application owns, whose requests arrive through a callback."""

import threading
from collections.abc import Callable
from typing import Any

from pdaf_hw.devices import Camera
from pdaf_hw.drivers.picamera2.geometry import resample_grid
from pdaf_hw.drivers.picamera2.library import (
    LIBCAMERA_AUTOFOCUS_MESSAGE,
    make_exposure_controls,
    translate_errors,
)
from pdaf_hw.drivers.picamera2.request_frame import RequestFrame, StreamAccess
from pdaf_hw.drivers.picamera2.request_reader import GridReader, Metadata, SequenceCounter
from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.errors import CameraStoppedError, DeviceError
from pdaf_hw.module import Module
from pdaf_hw.sensor.stream_format import MappedFrames
from pdaf_hw.window import Window

RESTART_SKIP_FRAMES = 3
"""Frames that are ignored after a restart, so that the lens holds during a still's mode switch."""
STOPPED_POLL_INTERVAL_S = 0.03


class RequestHook:
    """Calls `on_request` before the application's `pre_callback`, and `on_stop` before each stop.

    The application may assign `pre_callback` at any time; it is chained again before its next use.
    """

    def __init__(self, picam2: Any, on_request: Callable[[Any], None], on_stop: Callable[[], None]):
        self._picam2, self._on_request = picam2, on_request
        self._application_callback: Callable[[Any], None] | None = None
        self._chained_callback: object = object()
        self._is_in_callback = self._is_removed = False
        process_requests, stop = picam2.process_requests, picam2.stop_

        def process_with_hook(*arguments: Any) -> Any:
            if picam2.pre_callback is not self._chained_callback and not self._is_removed:
                self._chain_callback()
            return process_requests(*arguments)

        def stop_with_hook(*arguments: Any) -> Any:
            on_stop()
            return stop(*arguments)

        picam2.process_requests, picam2.stop_ = process_with_hook, stop_with_hook

    def remove(self) -> None:
        """Restore the application's methods and callback."""
        self._is_removed = True
        del self._picam2.process_requests, self._picam2.stop_
        if self._picam2.pre_callback is self._chained_callback:
            self._picam2.pre_callback = self._application_callback

    def _chain_callback(self) -> None:
        callback = self._application_callback = self._picam2.pre_callback

        def run_callbacks(request: Any) -> None:
            # An application's callback may wrap an earlier chain, which then runs inside this one.
            is_nested, self._is_in_callback = self._is_in_callback, True
            try:
                if not (is_nested or self._is_removed):
                    self._on_request(request)
                if callback:
                    callback(request)
            finally:
                self._is_in_callback = is_nested

        self._picam2.pre_callback = self._chained_callback = run_callbacks


class ApplicationCamera(Camera):
    """Delivers the requests that `submit_request` is given, in any sensor mode, as `module`'s.

    `get_focus_window` is called in the camera's callback, and must not block. `on_capture` is
    called with each frame before `capture` returns it.
    """

    def __init__(
        self,
        picam2: Any,
        module: Module,
        settings: CameraSettings,
        get_focus_window: Callable[[], Window],
        on_capture: Callable[[RequestFrame], None],
    ):
        self.module = module
        self._picam2, self._settings, self._get_focus_window = picam2, settings, get_focus_window
        self._on_capture = on_capture
        self._grids = GridReader(picam2, module)
        self._counter = SequenceCounter()
        self._condition = threading.Condition()
        self._frames = MappedFrames()
        self._pending: RequestFrame | None = None
        self._access: StreamAccess | None = None
        self._skip_count = 0
        self._is_stopping = self._is_closed = False
        self._stop_count = picam2.stop_count

    def submit_request(self, request: Any, metadata: Metadata) -> None:
        """Queue `request`, replacing any that is still queued. Called in the camera's callback."""
        with self._condition:
            if request.stop_count != self._stop_count:
                self._stop_count, self._is_stopping, self._access = request.stop_count, False, None
                self._skip_count = RESTART_SKIP_FRAMES
                self._counter.mark_restart()
            self._skip_count -= 1
            if self._skip_count >= 0 or self._is_stopping or self._is_closed:
                return
            self._access = self._access or StreamAccess.from_picamera2(self._picam2, self.module)
            frame = RequestFrame(request, metadata, self._access, self._get_focus_window())
            frame.sequence = self._counter.count_frame(metadata)
            self._frames.add(frame)
            replaced, self._pending = self._pending, frame
            if replaced:
                replaced.close()
            self._condition.notify()

    def release_requests(self) -> None:
        """Close every frame before the camera stops, because its buffers may then be freed."""
        with self._condition:
            self._is_stopping, self._pending = self._picam2.started, None
            self._frames.close()

    def capture(self, timeout_s: float = 1.0) -> RequestFrame:
        """Raises `CameraStoppedError` instead of timing out: the application controls the rate."""
        with self._condition:
            wait_s = timeout_s if self._picam2.started else STOPPED_POLL_INTERVAL_S
            self._condition.wait_for(lambda: self._pending or self._is_closed, wait_s)
            frame, self._pending = self._pending, None
        if frame is None:
            raise CameraStoppedError("the application's camera delivers no frames")
        if "AfState" in frame.metadata:
            frame.close()
            raise DeviceError(
                LIBCAMERA_AUTOFOCUS_MESSAGE,
                "give any custom tuning to Picamera2Autofocus, not to Picamera2, and attach it "
                "before opening another camera",
            )
        config = frame.access.config
        config.copy_timing(frame.metadata, frame)
        if grid := self._grids.read_grid(frame.metadata, config):
            frame.grid = resample_grid(grid, config.geometry.mode_window)
        self.phase_warning = frame.access.layout_warning or self._grids.warning
        if self._is_stopping or self._stop_count != self._picam2.stop_count:
            frame.close()
            raise CameraStoppedError("the application has stopped its camera")
        self._on_capture(frame)
        return frame

    def set_exposure(self, exposure_ms: float | None, gain: float | None = None) -> None:
        settings = self._settings.replace_exposure(exposure_ms, gain)
        with translate_errors("set the exposure"):
            self._picam2.set_controls(make_exposure_controls(settings))

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self.release_requests()
            self._condition.notify()
        self._grids.close()

"""Passes frames from the focus loop to a worker thread, which copies what was requested.

The worker holds one frame at most. While it is busy, further frames are closed unread, so the cost
of media never reaches the loop.
"""

import logging
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from pdaf_hw.devices import Camera, Frame, Resource
from pdaf_service.media.frames import FrameReader, WhiteBalanceFilter
from pdaf_service.media.messages import FrameInfo
from pdaf_service.media.video import VideoOutput
from pdaf_service.protocol.messages import Refusal

log = logging.getLogger(__name__)

MAX_PENDING_REQUESTS = 32
FULL_SIZE_TIMEOUT_S = 3.0


@dataclass
class FrameRequest:
    """Work on the next frame that `is_acceptable`, which is called on the loop's thread."""

    copy: Callable[[FrameReader], Any]
    """Runs while the frame is open."""
    finish: Callable[[Any], Any] = lambda copied: copied
    """Turns the copy into the result, after the frame is closed."""
    executor: Executor | None = None
    """Where `finish` runs. The default is the worker thread."""
    is_acceptable: Callable[[FrameInfo], bool] = lambda info: True
    needs_full_size: bool = False
    future: Future[Any] = field(default_factory=Future)


def _fail_request(request: FrameRequest, error: Exception) -> None:
    if not isinstance(error, Refusal):
        log.error("could not process a frame for a request", exc_info=error)
        error = Refusal("FAULT", "the frame could not be processed; see the daemon's log")
    request.future.set_exception(error)


def _finish_request(request: FrameRequest, copied: object) -> None:
    try:
        result = request.finish(copied)
    except Exception as error:  # noqa: BLE001 - reported through the future
        _fail_request(request, error)
    else:
        request.future.set_result(result)


class FrameDispatcher(Resource):
    def __init__(self, video: VideoOutput | None):
        self._video = video
        self._lock = threading.Lock()
        self._requests: dict[Hashable, FrameRequest] = {}
        self._worker = ThreadPoolExecutor(1, "media-frames")
        self._job: Future[None] | None = None
        self._white_balance = WhiteBalanceFilter()

    @property
    def is_frame_needed(self) -> bool:
        return bool(self._requests) or (self._video is not None and self._video.is_frame_needed)

    def add_request(self, key: Hashable, request: FrameRequest) -> Future[Any]:
        """Return the future of `request`, or of the pending request with an equal `key`.

        Raises `Refusal` if too many are pending.
        """
        with self._lock:
            pending = self._requests.get(key)
            if pending and not pending.future.cancelled():
                return pending.future
            if len(self._requests) >= MAX_PENDING_REQUESTS:
                raise Refusal("BUSY", f"{MAX_PENDING_REQUESTS} image requests are pending")
            self._requests[key] = request
        return request.future

    def reject_requests(self, reason: str) -> None:
        for request in self._take_requests(lambda request: True):
            request.future.set_exception(Refusal("FAULT", reason))

    def _take_requests(self, is_selected: Callable[[FrameRequest], bool]) -> list[FrameRequest]:
        with self._lock:
            keys = [
                key
                for key, request in self._requests.items()
                if request.future.cancelled() or is_selected(request)
            ]
            taken = [self._requests.pop(key) for key in keys]
        return [request for request in taken if request.future.set_running_or_notify_cancel()]

    def submit_frame(self, frame: Frame, info: FrameInfo, camera: Camera | None) -> None:
        """Take ownership of `frame`. Raises `DeviceError` if a mode switch for a still fails."""
        video = self._video if self._video and self._video.is_frame_needed else None
        if self._job and not self._job.done():
            frame.close()
            if video:
                video.count_dropped_frame()
            return
        requests = self._take_requests(lambda request: request.is_acceptable(info))
        if camera and any(request.needs_full_size for request in requests):
            frame.close()
            self._serve_at_full_size(camera, info, requests)
        elif requests or video:
            self._job = self._worker.submit(self._serve_frame, frame, info, requests, video)
        else:
            frame.close()

    def _serve_at_full_size(
        self, camera: Camera, info: FrameInfo, requests: list[FrameRequest]
    ) -> None:
        """Block the loop, and so keep the lens still, for one frame in the largest mode."""
        unserved = requests
        try:
            with camera.switch_to_full_size():
                frame = camera.capture(FULL_SIZE_TIMEOUT_S)
                unserved = []
                self._serve_frame(frame, info, requests, None)
        finally:
            for request in unserved:
                _fail_request(request, Refusal("FAULT", "the camera gave no full-size frame"))

    def _serve_frame(
        self, frame: Frame, info: FrameInfo, requests: list[FrameRequest], video: VideoOutput | None
    ) -> None:
        copies = []
        with frame:
            reader = FrameReader(frame, info, self._white_balance)
            if video:
                video.add_frame(reader)
            for request in requests:
                try:
                    copies.append((request, request.copy(reader)))
                except Exception as error:  # noqa: BLE001 - reported through the future
                    _fail_request(request, error)
        for request, copied in copies:
            if request.executor:
                request.executor.submit(_finish_request, request, copied)
            else:
                _finish_request(request, copied)

    def wait_until_idle(self) -> None:
        """Return once the worker has closed its frame."""
        job, self._job = self._job, None
        if job and (error := job.exception()):
            log.error("could not release a frame", exc_info=error)

    def close(self) -> None:
        self._worker.shutdown()
        self.reject_requests("the daemon is stopping")

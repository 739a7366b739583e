"""Still capture: focusing first or bracketing, waiting for the lens to settle, and storing."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from pdaf_hw.devices import Camera, Resource
from pdaf_service.media.dispatcher import FrameDispatcher, FrameRequest
from pdaf_service.media.messages import Bracket, CaptureRequest, FrameInfo
from pdaf_service.media.settings import CaptureSettings
from pdaf_service.media.still_encoding import Exposure, encode_dng, encode_jpeg
from pdaf_service.media.still_store import CaptureDirectory, DownloadStore, refuse_on_disk_error
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Refusal, Status

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.01
CYCLE_TIMEOUT_S = 20.0
SETTLE_TIMEOUT_S = 10.0
UNPAUSED_TIMEOUT_S = 0.5
"""Continuous mode is paused for a still only if the lens has not settled within this time."""
LIMIT_TOLERANCE_DIOPTRES = 0.001
"""Hosts read the limits to three decimals."""


class FocusControl(Protocol):
    """The focus commands that a capture uses. No method may block."""

    def get_status(self) -> Status: ...

    def get_settings(self) -> messages.Settings: ...

    def execute(self, command: messages.Command) -> Status: ...


class StillCapturer(Resource):
    """Runs one capture at a time, on its own thread."""

    def __init__(
        self,
        settings: CaptureSettings,
        default_directory: Path,
        focus: FocusControl,
        dispatcher: FrameDispatcher,
    ):
        self.still_count = 0
        self._settings, self._focus, self._dispatcher = settings, focus, dispatcher
        self._directory = CaptureDirectory(
            settings.directory or default_directory, round(settings.quota_mb * 1e6)
        )
        self._downloads = DownloadStore()
        self._model, self._rotation_degrees, self._needs_mode_switch = "", 0, False
        self._executor = ThreadPoolExecutor(1, "media-stills")
        self._download_executor = ThreadPoolExecutor(1, "media-downloads")
        self._is_idle = threading.Semaphore()
        self._is_closing = False

    def set_camera(self, camera: Camera, rotation_degrees: int) -> None:
        self._model = camera.module.name.encode("ascii", "replace").decode()
        self._rotation_degrees = rotation_degrees
        self._needs_mode_switch = self._settings.switch_mode and camera.has_full_size_mode

    def request_capture(self, request: CaptureRequest) -> Future[tuple[str, ...]]:
        """Start a capture, and return the future of its file names.

        Raises `Refusal`, or sets it on the future. A refused capture stores nothing.
        """
        status = self._get_working_status()
        if request.bracket:
            _validate_bracket(request.bracket, status)
            if request.focus_first:
                raise Refusal("ARGUMENT", "focus and bracket cannot be combined")
        if not self._is_idle.acquire(blocking=False):
            raise Refusal("BUSY", "another capture is in progress")
        return self._executor.submit(self._run_capture, request)

    def read_download(self, name: str, offset: int) -> Future[bytes]:
        return self._download_executor.submit(self._downloads.read_chunk, name, offset)

    def _run_capture(self, request: CaptureRequest) -> tuple[str, ...]:
        try:
            with refuse_on_disk_error():
                return self._capture_files(request)
        except Refusal:
            raise
        except Exception:
            log.exception("could not capture a still")
            raise Refusal("FAULT", "the capture failed; see the daemon's log") from None
        finally:
            self._is_idle.release()

    def _capture_files(self, request: CaptureRequest) -> tuple[str, ...]:
        def require_space(byte_count: int) -> None:
            if not request.download:
                self._directory.require_space(byte_count)

        require_space(1)
        with ExitStack() as opened:
            count = request.bracket.count if request.bracket else 1
            files: list[IO[bytes]] = [
                opened.enter_context(self._directory.open_temporary_file()) for _ in range(count)
            ]
            byte_count = 0
            with closing(self._take_exposures(request)) as exposures:
                for file, exposure in zip(files, exposures, strict=True):
                    byte_count += file.write(self._encode_exposure(exposure, request.format))
                    file.flush()
                    require_space(byte_count)
            names = self._directory.allocate_names(count, request.format)
            if request.download:
                self._download_executor.submit(self._downloads.add_files, names, files).result()
                opened.pop_all()
            else:
                self._directory.store_files(names, files)
        self.still_count += count
        return names

    def _encode_exposure(self, exposure: Exposure, still_format: str) -> bytes:
        if still_format == "dng":
            return encode_dng(exposure, self._model, self._rotation_degrees)
        quality = self._settings.jpeg_quality
        return encode_jpeg(exposure, self._model, self._rotation_degrees, quality)

    def _take_exposures(self, request: CaptureRequest) -> Generator[Exposure, None, None]:
        if request.bracket:
            yield from self._take_bracket(request.bracket)
            return
        if request.focus_first:
            self._focus.execute(messages.Trigger())
        state = self._wait_for_cycle_end().state
        if request.focus_first and state != "focused":
            raise Refusal("FOCUS", f"the focus cycle ended in state {state}")
        exposure = self._take_settled_exposure()
        if request.focus_first and exposure.info.state != "focused":
            raise Refusal("FOCUS", "focus was lost before the exposure")
        yield exposure

    def _take_settled_exposure(self) -> Exposure:
        is_tracking = self._focus.get_status().mode == "continuous"
        if not is_tracking or self._focus.get_settings().pause != "resume":
            return self._take_exposure(SETTLE_TIMEOUT_S)
        with suppress(_SettleTimeout):
            return self._take_exposure(UNPAUSED_TIMEOUT_S)
        self._focus.execute(messages.SetParameter("pause", "deferred"))
        try:
            return self._take_exposure(SETTLE_TIMEOUT_S)
        finally:
            with suppress(Refusal):  # a host has left continuous mode
                self._focus.execute(messages.SetParameter("pause", "resume"))

    def _take_bracket(self, bracket: Bracket) -> Iterator[Exposure]:
        """Step the lens in manual mode, then restore its position, the mode and any pause."""
        original, pause = self._focus.get_status(), self._focus.get_settings().pause
        gains, code = None, None
        try:
            for dioptres in np.linspace(bracket.far_dioptres, bracket.near_dioptres, bracket.count):
                code = self._focus.execute(messages.MoveToDioptres(float(dioptres), True)).lens
                exposure = self._take_exposure(SETTLE_TIMEOUT_S)
                if exposure.info.lens_code != code:
                    raise Refusal("BUSY", "another request moved the lens during the bracket")
                if isinstance(exposure.pixels, tuple):  # stacking needs one white balance
                    gains = gains or exposure.pixels[1]
                    exposure = replace(exposure, pixels=(exposure.pixels[0], gains))
                yield exposure
        finally:
            current = self._focus.get_status()
            if current.mode == "manual":  # otherwise a host has taken over
                if original.lens is not None and current.lens == code:
                    with suppress(Refusal):  # a fault, or new limits
                        self._focus.execute(messages.MoveToCode(original.lens))
                self._focus.execute(messages.SetMode(original.mode))
                if pause != "resume":
                    self._focus.execute(messages.SetParameter("pause", "immediate"))

    def _take_exposure(self, timeout_s: float) -> Exposure:
        """Return the next frame that is exposed wholly at the commanded lens position."""

        def is_settled(info: FrameInfo) -> bool:
            status = self._focus.get_status()
            is_scanning = "scanning" in (info.state, status.state)
            return info.is_lens_at_rest and info.lens_code == status.lens and not is_scanning

        request = FrameRequest(
            Exposure.copy_frame, is_acceptable=is_settled, needs_full_size=self._needs_mode_switch
        )
        future: Future[Exposure] = self._dispatcher.add_request("still", request)
        try:
            self._wait_until(lambda status: future.running() or future.done(), timeout_s)
        finally:
            is_cancelled = future.cancel()
        if is_cancelled:
            raise _SettleTimeout("BUSY", f"the lens did not settle in {timeout_s:g} s")
        return future.result()

    def _wait_for_cycle_end(self) -> Status:
        status = self._wait_until(lambda status: status.state != "scanning", CYCLE_TIMEOUT_S)
        if status.state == "scanning":
            raise Refusal("BUSY", f"the focus cycle did not end in {CYCLE_TIMEOUT_S:g} s")
        return status

    def _wait_until(self, predicate: Callable[[Status], bool], timeout_s: float) -> Status:
        """Return the first status that satisfies `predicate`, or the last one at the timeout."""
        deadline_s = time.monotonic() + timeout_s
        while not predicate(status := self._get_working_status()) and time.monotonic() < deadline_s:
            time.sleep(POLL_INTERVAL_S)
        return status

    def _get_working_status(self) -> Status:
        """Return the status. Raises `Refusal` if no frames can come."""
        status = self._focus.get_status()
        if self._is_closing:
            raise Refusal("FAULT", "the daemon is stopping")
        if status.state == "fault":
            raise Refusal("FAULT", f"there is a {status.fault} fault")
        if status.state == "standby":
            raise Refusal("FAULT", "the daemon is in standby")
        return status

    def close(self) -> None:
        """Finish storing an exposure that has been taken, and abandon any other."""
        self._is_closing = True
        self._executor.shutdown()
        self._download_executor.shutdown()
        self._downloads.close()


class _SettleTimeout(Refusal):
    pass


def _validate_bracket(bracket: Bracket, status: Status) -> None:
    if not 2 <= bracket.count <= messages.MAX_BRACKET_COUNT:
        raise Refusal(
            "RANGE", f"the count must be 2 to {messages.MAX_BRACKET_COUNT}, got {bracket.count}"
        )
    if status.limits is None or status.lens is None:
        raise Refusal("FAULT", "the camera has not been found")
    low, high = status.limits
    far, near = bracket.far_dioptres, bracket.near_dioptres
    if not low - LIMIT_TOLERANCE_DIOPTRES <= far < near <= high + LIMIT_TOLERANCE_DIOPTRES:
        raise Refusal(
            "RANGE",
            f"the bracket must satisfy {low:.3f} <= far < near <= {high:.3f} dioptres, "
            f"got {far:g} and {near:g}",
        )

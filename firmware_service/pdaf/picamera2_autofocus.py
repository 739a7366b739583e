"""Autofocus inside a picamera2 application: the daemon's focus loop, on a thread."""

import atexit
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pdaf.application_source import ApplicationSource
from pdaf.libcamera_windows import METERING_CONTROLS, Metering, make_window_controls
from pdaf_hw.devices import Frame, Resource
from pdaf_hw.drivers.picamera2.application_camera import RequestHook
from pdaf_hw.drivers.picamera2.library import disable_libcamera_autofocus
from pdaf_hw.drivers.picamera2.request_frame import RequestFrame
from pdaf_hw.drivers.picamera2.request_reader import read_geometry
from pdaf_hw.errors import DeviceError
from pdaf_hw.window import DEFAULT_WINDOW, WeightedWindow, Window
from pdaf_service.autofocus.controls import parse_controls
from pdaf_service.autofocus.engine import FrameResult
from pdaf_service.controller import Pause
from pdaf_service.daemon.config import load_config
from pdaf_service.daemon.service import Daemon
from pdaf_service.protocol.messages import Refusal, Status

log = logging.getLogger(__name__)

AF_STATES = {"idle": 0, "scanning": 1, "focused": 2, "failed": 3, "standby": 0, "fault": 3}
AF_PAUSE_RUNNING, AF_PAUSE_PAUSING, AF_PAUSE_PAUSED = range(3)
CYCLE_TIMEOUT_S = 30.0


class CycleJob(Future[bool]):
    """The outcome of a focus cycle. Like picamera2's jobs, it can be given to `Picamera2.wait`."""

    def get_result(self, timeout: float | None = None) -> bool:
        return self.result(timeout)


class Picamera2Autofocus(Resource):
    """Focuses the lens of `picam2`, in continuous mode unless `controls` selects another.

    Construct it before starting the camera or a preview: it reopens `picam2` with libcamera's
    autofocus removed from `tuning` (a file or a dictionary; by default the sensor's). It is closed
    with `picam2`. Every method is thread-safe.

    `config` is a daemon configuration file, which `module`, `profile` and `controller` override.
    `serve_hosts` serves its serial port and the control socket; `monitor_port` also serves the
    monitor on loopback. `on_result` receives each frame's `FrameResult` on the focus thread.
    Raises `InputError` for an invalid argument, and `DeviceError` if the lens cannot be opened.
    """

    def __init__(
        self,
        picam2: Any,
        controls: Mapping[str, Any] | None = None,
        *,
        module: str | Path | None = None,
        profile: str | Path | None = None,
        controller: str | None = None,
        tuning: str | Path | Mapping[str, Any] | None = None,
        config: str | Path | None = None,
        serve_hosts: bool = False,
        monitor_port: int | None = None,
        on_result: Callable[[FrameResult], None] | None = None,
    ):
        self.monitor_url: str | None = None
        self._picam2, self._on_result = picam2, on_result
        self._lock = threading.RLock()
        self._stop_event = threading.Event()
        self._error: Exception | None = None
        self._jobs: list[tuple[int, CycleJob]] = []
        self._metering = Metering()
        self._applied_windows: tuple[WeightedWindow, ...] = (WeightedWindow(DEFAULT_WINDOW),)
        self._pause_state = AF_PAUSE_RUNNING

        overrides: dict[str, dict[str, Any]] = {
            "camera": {"module": module and str(module)},
            "focus": {"profile": profile, "controller": controller},
        }
        settings = load_config(Path(config) if config else None, overrides)
        self._source = ApplicationSource(
            picam2, settings, self._get_focus_window, self._handle_geometry
        )
        self._source.open_lens().close()  # an error here leaves the application's camera as it is
        disable_libcamera_autofocus(picam2, tuning)
        self._geometry = read_geometry(picam2, self._source.get_module())
        self._visible_window = self._geometry.mode_window
        with ExitStack() as resources:
            self._daemon = resources.enter_context(
                Daemon(
                    settings,
                    self._source,
                    serve_hosts=serve_hosts or monitor_port is not None,
                    pinned_keys={"profile"} if profile else (),
                    on_result=self._handle_result,
                )
            )
            self.set_controls(controls or {})
            self._thread = threading.Thread(target=self._run_loop, name="pdaf-focus", daemon=True)
            self._thread.start()
            resources.callback(self._thread.join)
            resources.callback(self._stop_event.set)
            if monitor_port is not None:
                self._start_monitor(monitor_port, resources)
            resources.callback(RequestHook(picam2, self._handle_request, self._handle_stop).remove)
            self._close_with_camera(resources)
            self._resources = resources.pop_all()

    def set_controls(self, controls: Mapping[str, Any]) -> None:
        """Apply libcamera's `Af*` controls and `LensPosition`, and forward the rest to picamera2.

        `AfWindows` is in the coordinates of `ScalerCrop`. Raises `InputError`, with nothing
        changed, if a focus control is invalid, and `DeviceError` after `close`.
        """
        self._apply_controls(controls)

    def autofocus_cycle(
        self,
        wait: bool | float | None = None,
        signal_function: Callable[[CycleJob], None] | None = None,
    ) -> bool | CycleJob:
        """Select auto mode and run one cycle, like `Picamera2.autofocus_cycle`.

        Returns whether the lens is focused and at rest. `wait` may be a timeout in seconds, and
        defaults to 30 s; on `TimeoutError` the cycle continues. With `wait=False` or a
        `signal_function`, returns a job at once. Raises `DeviceError` during a fault.
        """
        job = CycleJob()
        if signal_function:
            job.add_done_callback(lambda _: signal_function(job))
        with self._lock:
            self._jobs.append((self._apply_controls({"AfMode": 1, "AfTrigger": 0}).cycle, job))
        if wait is False or (wait is None and signal_function):
            return job
        return job.result(CYCLE_TIMEOUT_S if wait is None or wait is True else wait)

    def get_metadata(self) -> dict[str, Any]:
        """Return the current `AfState`, `AfPauseState` and `LensPosition` (dioptres).

        They are also added to the metadata of each of the application's requests.
        """
        status = self._daemon.get_status()
        return {
            "AfState": AF_STATES["fault" if self._error else status.state],
            "AfPauseState": self._pause_state,
            "LensPosition": status.dioptres,
        }

    def get_status(self) -> Status:
        """Return the host protocol's status, whose `source` is `phase` or `contrast`."""
        return self._daemon.get_status()

    @property
    def phase_warning(self) -> str | None:
        """Why a sensor with phase data is focusing by contrast; otherwise None."""
        module, camera = self._source.get_module(), self._source.camera
        if self.get_status().source == "phase" or not (module.layout or module.grid):
            return None
        return (camera and camera.phase_warning) or "the phase data do not follow the lens"

    def close(self) -> None:
        """Stop focusing, park the lens, and restore the application's callback. Idempotent."""
        self._resources.close()

    def _close_with_camera(self, resources: ExitStack) -> None:
        close_camera = self._picam2.close

        def close_both() -> None:
            self._picam2.stop()  # first, so that no frame lacks its metadata or shows the parking
            self.close()
            close_camera()

        self._picam2.close = close_both
        resources.callback(delattr, self._picam2, "close")
        atexit.register(close_both)
        resources.callback(atexit.unregister, close_both)

    def _start_monitor(self, port: int, resources: ExitStack) -> None:
        from pdaf_service.monitor.server import MonitorServer

        server = resources.enter_context(MonitorServer(self._daemon.socket, port))
        threading.Thread(target=server.serve_forever, name="pdaf-monitor", daemon=True).start()
        resources.callback(server.shutdown)
        self.monitor_url = server.url

    def _apply_controls(self, controls: Mapping[str, Any]) -> Status:
        focus = {k: v for k, v in controls.items() if k.startswith("Af") or k == "LensPosition"}
        parsed = parse_controls(focus)
        with self._lock:
            if self._stop_event.is_set():
                raise DeviceError("the autofocus has stopped") from self._error
            metering = self._metering.merge_controls(parsed, self._geometry)
            if others := {name: controls[name] for name in controls.keys() - focus.keys()}:
                self._picam2.set_controls(others)
            if has_windows := bool(METERING_CONTROLS & focus.keys()):
                focus |= self._make_window_controls(metering)
            try:
                status = self._daemon.set_controls(focus)
            except Refusal as refusal:
                raise DeviceError(f"the controls were refused: {refusal}") from None
            if has_windows:
                self._metering = metering
                self._applied_windows = self._daemon.handler.engine.selector.windows
            return status

    def _make_window_controls(self, metering: Metering) -> dict[str, Any]:
        windows = metering.compute_windows(self._geometry, self._visible_window)
        return make_window_controls(windows, self._source.get_module())

    # The camera's thread

    def _handle_request(self, request: Any) -> None:
        metadata = request.get_metadata()
        request.get_metadata = (metadata | self.get_metadata()).copy
        if self._source.camera and not self._stop_event.is_set():
            try:
                self._source.camera.submit_request(request, metadata)
            except Exception as error:  # noqa: BLE001 - it would end the application's event loop
                self._stop_with_error(error)

    def _handle_stop(self) -> None:
        if self._source.camera:
            self._source.camera.release_requests()

    def _get_focus_window(self) -> Window:
        return self._daemon.handler.engine.selector.selection.window

    # The focus thread

    def _run_loop(self) -> None:
        try:
            self._daemon.run(self._stop_event.is_set, self._complete_jobs)
        except Exception as error:  # noqa: BLE001 - reported through the API
            self._stop_with_error(error)
        finally:
            if self._source.camera:
                self._source.camera.close()
            self._complete_jobs()

    def _stop_with_error(self, error: Exception) -> None:
        log.error("the autofocus has stopped", exc_info=error)
        self._error = error
        self._stop_event.set()

    def _handle_result(self, frame: Frame, result: FrameResult) -> None:
        pause = self._daemon.handler.engine.controller.snapshot.pause
        is_pausing = pause == Pause.DEFERRED and result.state == "scanning"
        self._pause_state = AF_PAUSE_RUNNING
        if pause != Pause.NONE:
            self._pause_state = AF_PAUSE_PAUSING if is_pausing else AF_PAUSE_PAUSED
        if self._on_result:
            self._on_result(result)

    def _handle_geometry(self, frame: RequestFrame) -> None:
        """Move the application's windows with the flips, the sensor mode and `ScalerCrop`."""
        view = frame.access.config.geometry, frame.visible_window
        with self._lock:
            if view == (self._geometry, self._visible_window) or self._stop_event.is_set():
                return
            self._geometry, self._visible_window = view
            # Windows that a host or the configuration has set since take precedence.
            if self._daemon.handler.engine.selector.windows == self._applied_windows:
                with suppress(DeviceError):
                    self._apply_controls({"AfMetering": int(self._metering.uses_windows)})

    def _complete_jobs(self) -> None:
        with self._lock:
            status, jobs = self._daemon.get_status(), self._jobs
            is_running = status.state == "scanning" and not self._stop_event.is_set()
            self._jobs = [entry for entry in jobs if is_running and entry[0] == status.cycle]
            completed = [entry for entry in jobs if entry not in self._jobs]
        for cycle, job in completed:
            if not job.set_running_or_notify_cancel():
                continue
            if status.state == "fault" or self._error:
                reason = self._error or f"a {status.fault} fault, which the log describes"
                job.set_exception(DeviceError(f"the focus cycle ended: {reason}"))
            else:
                job.set_result(status.state == "focused" and cycle == status.cycle)

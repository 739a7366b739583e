"""The daemon as a whole: its parts wired together, started in order and stopped in reverse."""

import base64
import errno
import gc
import logging
import sys
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, assert_never

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame, Resource
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module
from pdaf_hw.window import Window
from pdaf_service import runtime_paths
from pdaf_service.autofocus.engine import FrameResult
from pdaf_service.daemon.command_handler import FocusCommandHandler
from pdaf_service.daemon.config import Config
from pdaf_service.daemon.device_factory import DeviceSource
from pdaf_service.daemon.engine_loader import LoadedEngine
from pdaf_service.daemon.frame_tasks import FrameContext, FrameTaskQueue, measure_sharpness
from pdaf_service.daemon.host_server import HostServer
from pdaf_service.daemon.log_handler import NonBlockingLogHandler
from pdaf_service.daemon.loop import FocusLoop, LoopCallbacks
from pdaf_service.daemon.rotation import rotate_window
from pdaf_service.daemon.state_manager import StateManager, get_initial_settings
from pdaf_service.daemon.state_store import StateStore
from pdaf_service.daemon.systemd import SystemdNotifier
from pdaf_service.media.messages import Bracket, CaptureRequest, EncodedImage
from pdaf_service.media.service import MediaService
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Command, DeferredCommand, Refusal, Status
from pdaf_service.protocol.session import HostCounts
from pdaf_service.recording.recorder import Recorder

log = logging.getLogger(__name__)

VERSION = version("pdaf")
SWITCH_INTERVAL_S = 0.0002
"""How long one thread may hold the GIL. The default of 5 ms is more than a reply may take."""
MAX_RING_STEPS = 10_000
COUNTER_MODULUS = 10**8

T = TypeVar("T")


def _map_future(source: Future[T], convert: Callable[[T], str]) -> Future[str]:
    """Return a future of `convert(source.result())`. Its only exception is `Refusal`."""
    mapped: Future[str] = Future()

    def complete_mapped(_: Future[T]) -> None:
        try:
            mapped.set_result(convert(source.result()))
        except Refusal as refusal:
            mapped.set_exception(refusal)
        except Exception:
            log.exception("a request failed")
            mapped.set_exception(Refusal("FAULT", "the request failed; see the daemon's log"))

    source.add_done_callback(complete_mapped)
    return mapped


class Daemon(Resource):
    """The `Service` that hosts command. `run` is its focus loop; other threads call the rest.

    Without `serve_hosts` it opens no port or socket, and it records and loads stored state only if
    `config` names their directories. `pinned_keys` are those of `mode`, `profile`, `actor` and
    `port` that the command line gave: they override the stored state, and a pinned port must exist.
    `on_result` is called on the loop's thread with each open frame, after its lens move.
    Raises `InputError` or `OSError` if `config` cannot be used.
    """

    def __init__(
        self,
        config: Config,
        source: DeviceSource,
        serve_hosts: bool = True,
        pinned_keys: Collection[str] = (),
        on_result: Callable[[Frame, FrameResult], None] | None = None,
    ):
        self.host_counts = HostCounts()
        self.socket: Path | None = None
        self.recorder: Recorder | None = None
        self._config, self._source, self._pinned_keys = config, source, pinned_keys
        self._on_result, self._serve_hosts = on_result, serve_hosts
        self._hosts: HostServer | None = None
        self._started_s = time.monotonic()
        self._tasks = FrameTaskQueue()
        with ExitStack() as self._opened:
            keep_open = self._opened.enter_context
            if serve_hosts or config.recorder.folder:
                self.recorder = keep_open(self._create_recorder())
            store = self._open_store()
            self.handler = FocusCommandHandler(
                get_initial_settings(config, store, pinned_keys),
                lambda index: store.state.presets.get(index),
                self._publish_status,
                self.recorder.record_command if self.recorder else lambda command: None,
            )
            self._state = keep_open(
                StateManager(config, store, self.handler, self._tasks, self._record_engine)
            )
            self.upload_buffer = self._state.upload_buffer
            if self.recorder and serve_hosts:
                self._hosts = keep_open(HostServer(self, config.host, self.recorder.record_traffic))
                self._open_host_port(self._hosts)
                self.socket = self._open_socket(self._hosts)
            captures = runtime_paths.get_state_root() / "captures"
            self._media = keep_open(
                MediaService(config.video, config.capture, captures, self, config.camera.fps)
            )
            callbacks = LoopCallbacks(self._attach_module, self._handle_result, self._record_fault)
            self.loop = keep_open(
                FocusLoop(config, source, self.handler, self._tasks, self._media, callbacks)
            )
            self.loop.open_devices()
            if self.loop.module is None:
                self._state.validate_configured_files()
            self._opened = self._opened.pop_all()

    def _create_recorder(self) -> Recorder:
        settings = self._config.recorder
        return Recorder(
            settings.folder or runtime_paths.get_state_root() / "recordings",
            round(settings.quota_mb * 1e6),
            min(round(settings.ring_seconds * self._config.camera.fps), MAX_RING_STEPS),
            settings.continuous,
            settings.thumbnails,
        )

    def _open_store(self) -> StateStore:
        """By default, the simulator and each explicitly named camera have their own directory."""
        device = self._config.camera.device
        suffix = "sim" if self._source.is_simulated else device and Path(device).name
        default = runtime_paths.get_state_root() / (f"state-{suffix}" if suffix else "state")
        store = StateStore(self._config.state.directory or default)
        if self._serve_hosts or self._config.state.directory:
            store.load_state()
        return store

    def _open_host_port(self, hosts: HostServer) -> None:
        try:
            hosts.open_host_port()
        except DeviceError as error:
            if "port" in self._pinned_keys or error.errno == errno.EBUSY:
                raise
            log.warning("waiting for the host port: %s", error)

    def _open_socket(self, hosts: HostServer) -> Path:
        settings = self._config.host
        path = settings.socket or runtime_paths.prepare_default_socket()
        try:
            hosts.open_socket(path)
        except OSError as error:
            # A user may run one daemon for each host port without naming their sockets.
            is_default = not settings.socket and path == runtime_paths.get_user_socket()
            if not (error.errno == errno.EBUSY and settings.port and is_default):
                raise
            path = path.with_name(f"port-{Path(settings.port).resolve().name}.sock")
            hosts.open_socket(path)
        return path

    def _attach_module(self, module: Module) -> None:
        rotation = self._config.get_rotation(0 if self._source.is_simulated else module.rotation)
        detector = None
        if self._config.detector:
            from pdaf_service.subjects.detection import SubjectDetection

            detector = self._opened.enter_context(SubjectDetection(self._config.detector, rotation))
        self.handler.configure_image(rotation, detector)
        self._state.attach_first_engine(module, self._pinned_keys)

    def _publish_status(self, status: Status) -> None:
        if self._hosts:
            self._hosts.publish_status(status)

    def _handle_result(self, frame: Frame, result: FrameResult) -> None:
        if self.recorder:
            self.recorder.offer_frame(frame)
        if self._on_result:
            self._on_result(frame, result)

    def _record_engine(self, loaded: LoadedEngine) -> None:
        if self.recorder:
            self.recorder.attach(
                loaded.engine, self._config.focus.controller, loaded.files["actor"]
            )

    def _record_fault(self, kind: str, message: str) -> None:
        if self.recorder:
            self.recorder.record_fault(kind, message)

    def run(
        self, should_stop: Callable[[], bool], after_iteration: Callable[[], None] = lambda: None
    ) -> None:
        """Serve the hosts and run the focus loop until `should_stop()`; then park the lens."""
        if self._hosts:
            self._hosts.start()
        try:
            while not should_stop():
                self.loop.run_iteration()
                if self._hosts and not self._hosts.is_alive:
                    raise RuntimeError("the thread that serves the hosts has died")
                after_iteration()
        except Exception as error:
            self._record_fault("crash", repr(error))
            raise
        finally:
            if self._hosts:
                self._hosts.close()  # first, so that no command can race the parking
            self.loop.park_lens()

    def close(self) -> None:
        self._opened.close()

    def get_status(self) -> Status:
        return self.handler.status

    def get_settings(self) -> messages.Settings:
        return self.handler.get_settings()

    def get_windows(self) -> list[messages.WindowEntry]:
        return self.handler.get_windows()

    def get_tracking(self) -> messages.Tracking:
        return self.handler.get_tracking()

    def get_subjects(self) -> list[messages.Subject]:
        return self.handler.get_subjects()

    def get_profile(self) -> Profile:
        return self.handler.engine.profile

    def get_code_limits(self) -> tuple[int, int]:
        return self.handler.engine.controller.limits

    def get_identity(self) -> messages.Identity:
        loaded, unit = self._state.loaded, self._config.host.unit
        if loaded is None:
            controller = self._config.focus.controller
            return messages.Identity(version=VERSION, controller=controller, unit=unit)
        unit = unit or loaded.engine.profile.serial_number
        return messages.Identity(
            version=VERSION,
            controller=self._config.focus.controller,
            module=messages.make_word(loaded.engine.module.name),
            codes=loaded.engine.module.lens_range,
            unit=messages.make_word(unit) if unit else None,
            profile=loaded.profile_id,
            actor=loaded.actor_id,
        )

    def get_counters(self) -> messages.Counters:
        loop, hosts = self.loop.counts, self.host_counts
        retry_count, crc_error_count = self.loop.lens_driver.get_link_counts()
        counts = {
            "uptime_s": int(time.monotonic() - self._started_s),
            "frames": loop.frame_count,
            "dropped": loop.dropped_count,
            "corrupt": loop.corrupt_count,
            "faults": loop.fault_count,
            "retries": retry_count,
            "lens_crc": crc_error_count,
            "requests": hosts.request_count,
            "repeats": hosts.repeat_count,
            "host_crc": hosts.damaged_count,
            "unsent": hosts.unsent_count,
            "unsaved": self.recorder.unsaved_count if self.recorder else 0,
        }
        latencies_us = sorted(loop.latencies_us) or [0]
        median, p99, maximum = (
            min(latencies_us[int(quantile * (len(latencies_us) - 1))], 999_999)
            for quantile in (0.5, 0.99, 1)
        )
        wrapped = {key: count % COUNTER_MODULUS for key, count in counts.items()}
        return messages.Counters(**wrapped, loop_us=(median, p99, maximum))

    def get_media_counters(self) -> messages.MediaCounters:
        counts = {key: count % COUNTER_MODULUS for key, count in self._media.get_counts().items()}
        return messages.MediaCounters(self._media.video_state, **counts)

    def execute(self, command: Command) -> Status:
        return self.handler.execute(command)

    def set_controls(self, controls: Mapping[str, Any]) -> Status:
        """Apply libcamera-style controls. Raises `InputError`, with nothing changed."""
        return self.handler.set_controls(controls)

    def submit(self, command: DeferredCommand) -> Future[str]:
        future = _map_future(self._start_command(command), str)
        future.add_done_callback(lambda _: self.handler.republish_status())
        return future

    def _start_command(self, command: DeferredCommand) -> Future[str]:
        match command:
            case messages.SaveRecording():
                if self.recorder is None:
                    raise Refusal("DISABLED", "there is no recorder")
                return _map_future(self.recorder.save(), "file={}".format)
            case messages.RenderPreview():
                return self._media.request_preview()
            case messages.RenderImage(centre):
                return _map_future(self._media.request_image(centre), EncodedImage.to_json)
            case messages.CaptureStill():
                return self._capture_still(command)
            case messages.ReadStill(name, offset):
                chunk = self._media.read_download(name, offset)
                return _map_future(chunk, lambda data: f"data={base64.b64encode(data).decode()}")
            case messages.SetExposure(exposure_ms, gain):
                return self._set_exposure(exposure_ms, gain)
            case messages.MeasureSharpness(window):
                self.handler.require_devices()
                window = window or Window(*self.handler.status.window)
                sensor_window = rotate_window(window, -self.handler.rotation)
                return self._tasks.add_task(
                    lambda context: measure_sharpness(context, sensor_window).to_text(), True
                )
            case messages.SetStandby(enabled):
                self.handler.set_standby(enabled)
                return _map_future(self.loop.wait_for_release(), lambda _: f"standby={enabled:d}")
            case messages.StoreSettings():
                return self._state.store_settings()
            case messages.Reset(scope):
                return self._state.reset_state(scope)
            case messages.SetPreset(index):
                return self._state.set_preset(index)
            case messages.ClearPreset(index):
                return self._state.clear_preset(index)
            case messages.CommitUpload():
                return self._state.commit_upload()
            case _:
                assert_never(command)

    def _capture_still(self, command: messages.CaptureStill) -> Future[str]:
        self.handler.require_devices()
        bracket = Bracket(*command.bracket) if command.bracket else None
        names = self._media.request_capture(
            CaptureRequest(command.still_format, command.focus_first, bracket, command.download)
        )
        return _map_future(names, lambda names: f"file={names[0]} count={len(names)}")

    def _set_exposure(self, exposure_ms: float | None, gain: float | None) -> Future[str]:
        """Answer once the camera has accepted the values, or at once if it is not running."""
        try:
            self._config.camera.replace_exposure(exposure_ms, gain)
        except InputError as error:
            raise Refusal("RANGE", str(error)) from None

        def apply_exposure(context: FrameContext | None) -> str:
            if context:
                context.camera.set_exposure(exposure_ms, gain)
            self.handler.set_exposure((exposure_ms, gain))
            return messages.Settings(exposure_ms=exposure_ms, gain=gain).to_text(
                "exposure_ms", "gain"
            )

        if self.handler.status.state not in ("fault", "standby"):
            return self._tasks.add_task(apply_exposure)
        future: Future[str] = Future()
        future.set_result(apply_exposure(None))
        return future


def run_daemon(
    config: Config,
    source: DeviceSource,
    should_stop: Callable[[], bool],
    on_ready: Callable[[Daemon], None],
    pinned_keys: Collection[str] = (),
) -> None:
    """Run the daemon as this process's only job, until `should_stop()`."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    logger = logging.getLogger("pdaf_service")
    with ExitStack() as opened:
        log_handler = opened.enter_context(closing(NonBlockingLogHandler()))
        logger.addHandler(log_handler)
        opened.callback(logger.removeHandler, log_handler)
        logger.setLevel(logging.INFO)
        systemd = opened.enter_context(closing(SystemdNotifier()))
        daemon = opened.enter_context(Daemon(config, source, pinned_keys=pinned_keys))
        gc.freeze()  # a full collection of every imported object would pause all threads
        host = config.host
        serial = f"{host.protocol} on {host.port} and " if host.port else ""
        log.info("pdaf %s is serving %s%s", VERSION, serial, daemon.socket)
        systemd.send_message("READY=1")
        on_ready(daemon)
        opened.callback(systemd.send_message, "STOPPING=1")

        def report_to_systemd() -> None:
            status = daemon.get_status()
            text = {"fault": f"{status.fault} fault", "standby": "standby"}
            systemd.report_status(text.get(status.state, "running"))
            systemd.ping_watchdog()

        daemon.run(should_stop, report_to_systemd)

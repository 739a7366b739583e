"""The focus loop: the only thread that touches the camera and the lens.

| Fault  | Detected by                                 | Cleared by                 |
|--------|---------------------------------------------|----------------------------|
| camera | it cannot be opened, or no frame arrives    | reopening, and good frames |
| frames | several consecutive corrupt frames          | good frames                |
| lens   | a move or a periodic check fails            | reopening, and good frames |

The lens position is unknown after any fault, after standby, and whenever either device has been
opened: a voice coil may lose power with its sensor. The loop then resets the engine's lens
history, sends the commanded code again, and skips the frames that precede that move.
"""

import contextlib
import errno
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from pdaf_hw.devices import Camera, Frame, Lens, Resource
from pdaf_hw.errors import CameraStoppedError, InputError
from pdaf_hw.module import Module
from pdaf_service.autofocus.engine import FrameResult
from pdaf_service.controller import State
from pdaf_service.daemon.command_handler import CorruptFrameError, FocusCommandHandler
from pdaf_service.daemon.config import Config
from pdaf_service.daemon.device_factory import DeviceSource
from pdaf_service.daemon.frame_tasks import FrameContext, FrameTaskQueue
from pdaf_service.daemon.lens_driver import LensDriver
from pdaf_service.media.messages import FrameInfo
from pdaf_service.media.service import MediaService
from pdaf_service.protocol.messages import Refusal

log = logging.getLogger(__name__)

RETRY_INTERVAL_S = 0.2
IDLE_INTERVAL_S = 0.02
LENS_CHECK_INTERVAL_S = 0.25
STALL_TIMEOUT_S = 0.5
CORRUPT_FRAMES_FOR_FAULT = 3
CORRUPT_FRAMES_FOR_REOPEN = 60
GOOD_FRAMES_FOR_RECOVERY = 2
MAX_STALE_FRAMES = 8
LATENCY_SAMPLE_COUNT = 256

T = TypeVar("T")


class DeviceFault(Exception):
    """`kind` is camera, frames or lens."""

    def __init__(self, kind: str, error: Exception):
        if isinstance(error, OSError) and error.filename:
            super().__init__(f"{error.filename}: {error.strerror}")
        else:
            super().__init__(str(error))
        self.kind = kind
        self.is_busy = getattr(error, "errno", None) == errno.EBUSY


@dataclass
class LoopCounts:
    frame_count: int = 0
    dropped_count: int = 0
    corrupt_count: int = 0
    fault_count: int = 0
    latencies_us: deque[int] = field(default_factory=lambda: deque(maxlen=LATENCY_SAMPLE_COUNT))


@dataclass(frozen=True)
class LoopCallbacks:
    """All run on the loop's thread."""

    on_module: Callable[[Module], None]
    """Attaches the first engine to the handler."""
    on_result: Callable[[Frame, FrameResult], None]
    on_fault: Callable[[str, str], None]
    """Is given the fault's kind and message."""


class FocusLoop(Resource):
    def __init__(
        self,
        config: Config,
        source: DeviceSource,
        handler: FocusCommandHandler,
        tasks: FrameTaskQueue,
        media: MediaService,
        callbacks: LoopCallbacks,
    ):
        self.counts, self.lens_driver = LoopCounts(), LensDriver()
        self.module: Module | None = None
        self._config, self._source, self._handler = config, source, handler
        self._tasks, self._media, self._callbacks = tasks, media, callbacks
        self._camera: Camera | None = None
        self._opened_before: set[str] = set()
        self._release_waiters: deque[Future[None]] = deque()
        self._exposure = handler.exposure
        self._last_sequence: int | None = None
        self._corrupt_run = self._good_run = self._stale_frames_left = 0
        self._is_lens_position_known = False
        self._reset_time_ns = 0
        self._next_lens_check_s = 0.0
        self._last_state, self._last_source = State.IDLE, "phase"

    def open_devices(self) -> None:
        """Open what is present. Raises `InputError` for a bad configuration or a lens in use."""
        try:
            self._open_devices()
        except DeviceFault as fault:
            if fault.is_busy and fault.kind == "lens":
                raise InputError(str(fault), "is another daemon running?") from None
            self._enter_fault(fault)

    def wait_for_release(self) -> Future[None]:
        """Return a future that is done once standby has released the devices, or has ended."""
        self._release_waiters.append(future := Future[None]())
        return future

    def run_iteration(self) -> None:
        """Process one frame, or make one attempt at clearing a fault."""
        waiter_count = len(self._release_waiters)
        is_standby = self._handler.status.state == "standby"
        if is_standby:
            self.park_lens()
            self.close()
            self._reject_requests(Refusal("STANDBY", "the daemon is in standby"))
        for _ in range(waiter_count):
            self._release_waiters.popleft().set_result(None)
        if is_standby:
            time.sleep(IDLE_INTERVAL_S)
            return
        if self._handler.take_lens_reopen_request():
            self.lens_driver.close_lens()
        try:
            camera, lens = self._open_devices()
            self._run_frame(camera, lens)
            if time.monotonic() >= self._next_lens_check_s and self._is_lens_position_known:
                self._check_lens(lens)
        except DeviceFault as fault:
            self._enter_fault(fault)
            time.sleep(RETRY_INTERVAL_S)

    def _open_devices(self) -> tuple[Camera, Lens]:
        if self.module is None:
            module = self._open_device("module", self._source.get_module)
            self._callbacks.on_module(module)
            self.module = module
        lens = self.lens_driver.lens
        if lens is None:
            lens = self.lens_driver.lens = self._open_device("lens", self._source.open_lens)
            self._is_lens_position_known = False
        camera = self._camera
        if camera is None:
            camera = self._camera = self._open_device("camera", self._source.open_camera)
            self._last_sequence, self._is_lens_position_known = None, False
            self._exposure = self._config.camera.exposure_ms, self._config.camera.gain
            if camera.module != self.module:
                raise RuntimeError(f"the camera is now a {camera.module.name}")
            with self._convert_errors("camera"):
                handler = self._handler
                self._media.attach_camera(camera, handler.engine.profile, handler.rotation)
        return camera, lens

    def _open_device(self, name: str, open_function: Callable[[], T]) -> T:
        try:
            device = open_function()
        except (OSError, InputError) as error:
            if isinstance(error, InputError) and name not in self._opened_before:
                raise
            raise DeviceFault("lens" if name == "lens" else "camera", error) from None
        self._opened_before.add(name)
        return device

    @contextlib.contextmanager
    def _convert_errors(self, kind: str) -> Iterator[None]:
        """On an `OSError`, close the device `kind` and raise `DeviceFault`."""
        try:
            yield
        except OSError as error:
            if kind == "lens":
                self.lens_driver.close_lens()
            else:
                self._close_camera()
            raise DeviceFault(kind, error) from None

    def _run_frame(self, camera: Camera, lens: Lens) -> None:
        is_first_frame = self._last_sequence is None
        timeout_s = STALL_TIMEOUT_S * (1 + is_first_frame) + 2 / self._config.camera.fps
        with self._convert_errors("camera"):
            try:
                if self._handler.exposure != self._exposure:
                    self._apply_exposure(camera)
                with contextlib.ExitStack() as opened:
                    frame = opened.enter_context(camera.capture(timeout_s))
                    if info := self._process_frame(camera, lens, frame):
                        opened.pop_all()
                        self._media.submit_frame(frame, info)
            except CameraStoppedError:
                self._serve_without_frames(camera, lens)
            except InputError as error:
                self._count_corrupt_frame(error)

    def _apply_exposure(self, camera: Camera) -> None:
        exposure = self._handler.exposure
        try:
            camera.set_exposure(*exposure)
            self._exposure = exposure
        except InputError as error:
            log.warning("the exposure setting is not used: %s", error)
            self._handler.set_exposure(self._exposure)

    def _process_frame(self, camera: Camera, lens: Lens, frame: Frame) -> FrameInfo | None:
        """Return the frame's description for video and stills, or None if it was not used."""
        arrival_ns, handler = time.monotonic_ns(), self._handler
        self._count_frame(frame.sequence)
        if handler.status.fault != "none":
            self._attempt_recovery(frame)
            return None
        if not self._is_lens_position_known:
            self._reset_lens(camera, lens)
        if self._stale_frames_left and frame.timestamp_ns < self._reset_time_ns:
            self._stale_frames_left -= 1
            return None
        self._stale_frames_left = 0
        if (result := handler.process_frame(frame)) is None:
            return None
        engine, exposure_code = handler.engine, lens.position
        is_at_rest = self.lens_driver.register_frame(frame, engine.profile)
        is_at_rest = is_at_rest and result.observation.is_at_rest
        self._move_lens(camera, lens, result.lens_code)
        self.counts.latencies_us.append((time.monotonic_ns() - arrival_ns) // 1000)
        if result.state == State.FOCUSED != self._last_state:
            self._check_lens(lens)
        self._corrupt_run, self._last_state = 0, result.state
        handler.finish_frame(frame, result, self.lens_driver.get_settled_code(camera.get_time_ns()))
        self._log_focus_source(camera)
        self._callbacks.on_result(frame, result)
        if self._tasks:
            is_commanded_position = engine.controller.target == exposure_code
            context = FrameContext(camera, frame, engine, is_at_rest and is_commanded_position)
            self._tasks.run_task(context)
        return FrameInfo(handler.status.state, exposure_code, result.lens_position, is_at_rest)

    def _serve_without_frames(self, camera: Camera, lens: Lens) -> None:
        """Keep manual moves working while the application has stopped its camera."""
        self._last_sequence = None
        self._reject_requests(Refusal("FAULT", "the application has stopped its camera"))
        if self._handler.status.fault == "none":
            if not self._is_lens_position_known:
                self._reset_lens(camera, lens)
            self._move_lens(camera, lens, self._handler.engine.controller.target)
            self._handler.set_settled_code(self.lens_driver.get_settled_code(camera.get_time_ns()))
        time.sleep(IDLE_INTERVAL_S)

    def _move_lens(self, camera: Camera, lens: Lens, code: int) -> None:
        if code != lens.position:
            with self._convert_errors("lens"):
                lens.move(code)
            sent_ns = camera.get_time_ns() - lens.get_move_age_ns()
            self.lens_driver.start_settling(self._handler.engine.profile, sent_ns)
            self._handler.record_move(code, sent_ns)

    def _reset_lens(self, camera: Camera, lens: Lens) -> None:
        with self._convert_errors("lens"):
            lens.move(self._handler.reset_lens())
        self._reset_time_ns, self._stale_frames_left = camera.get_time_ns(), MAX_STALE_FRAMES
        self.lens_driver.start_settling(self._handler.engine.profile, self._reset_time_ns)
        self._is_lens_position_known = True

    def _check_lens(self, lens: Lens) -> None:
        self._next_lens_check_s = time.monotonic() + LENS_CHECK_INTERVAL_S
        with self._convert_errors("lens"):
            lens.check()

    def _log_focus_source(self, camera: Camera) -> None:
        if (source := self._handler.status.source) != self._last_source:
            self._last_source = source
            reason = camera.phase_warning or f"the phase is {self._handler.engine.phase_status}"
            log.warning("focusing by %s: %s", source, reason)

    def _count_frame(self, sequence: int) -> None:
        last_sequence, self._last_sequence = self._last_sequence, sequence
        self.counts.frame_count += 1
        if sequence == last_sequence:
            raise CorruptFrameError(f"the camera repeats frame {sequence}")
        if last_sequence is not None and sequence > last_sequence:
            self.counts.dropped_count += sequence - last_sequence - 1

    def _attempt_recovery(self, frame: Frame) -> None:
        self._handler.process_frame(frame)
        self._corrupt_run, self._good_run = 0, self._good_run + 1
        if self._good_run >= GOOD_FRAMES_FOR_RECOVERY and self.lens_driver.lens:
            self._check_lens(self.lens_driver.lens)
            log.info("the %s fault has cleared", self._handler.status.fault)
            self._handler.set_fault("none")

    def _count_corrupt_frame(self, error: InputError) -> None:
        self.counts.corrupt_count += 1
        self._corrupt_run, self._good_run = self._corrupt_run + 1, 0
        if self._corrupt_run >= CORRUPT_FRAMES_FOR_FAULT:
            self._enter_fault(DeviceFault("frames", error))
        if self._corrupt_run % CORRUPT_FRAMES_FOR_REOPEN == 0:
            self._close_camera()
            time.sleep(RETRY_INTERVAL_S)

    def _enter_fault(self, fault: DeviceFault) -> None:
        self._good_run, self._is_lens_position_known = 0, False
        if self._handler.status.fault != fault.kind:
            self.counts.fault_count += 1
            self._handler.set_fault(fault.kind)
            log.error("%s fault: %s", fault.kind, fault)
            self._callbacks.on_fault(fault.kind, str(fault))
        self._reject_requests(Refusal("FAULT", f"there is a {fault.kind} fault"))

    def _reject_requests(self, refusal: Refusal) -> None:
        self._tasks.reject_tasks(refusal)
        self._media.reject_requests(str(refusal))

    def park_lens(self) -> None:
        if self.lens_driver.lens:
            controller = self._handler.engine.controller
            park_dioptres = self._config.focus.park_dioptres
            self.lens_driver.park_lens(controller.profile, controller.limits, park_dioptres)

    def _close_camera(self) -> None:
        camera, self._camera = self._camera, None
        if camera:
            self._media.detach_camera()
            with contextlib.suppress(OSError):
                camera.close()

    def close(self) -> None:
        """Release both devices. The next iteration opens them again."""
        self.lens_driver.close_lens()
        self._close_camera()

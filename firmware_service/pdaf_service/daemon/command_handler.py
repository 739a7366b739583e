"""The one owner of the daemon's focus state: the engine, the settings and the status.

Hosts, the focus loop and the worker threads change that state only through these methods. One lock
serialises them, and is never held across a device call or a disk write. A command takes effect in
the engine at once; the loop then sends the engine's target to the lens with the next frame.
"""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, assert_never

from pdaf_hw.devices import Frame
from pdaf_hw.errors import InputError
from pdaf_hw.storage.schema import validate_document
from pdaf_hw.window import WeightedWindow, Window
from pdaf_models.observation import Observation, PhaseStatus
from pdaf_service.autofocus.engine import AutofocusEngine, FrameResult
from pdaf_service.controller import State
from pdaf_service.daemon.engine_parameters import (
    apply_parameters,
    compute_code_limits,
    convert_to_dioptres,
    read_parameters,
)
from pdaf_service.daemon.parameters import FocusParameters, get_window_sides
from pdaf_service.daemon.rotation import rotate_window
from pdaf_service.daemon.state_store import Preset, StoredSettings
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Command, Rectangle, Refusal, Status
from pdaf_service.subjects.selection import TrackingState

if TYPE_CHECKING:
    from pdaf_service.subjects.detection import SubjectDetection

POLL_INTERVAL_S = 0.005
DEVICE_COMMANDS = (
    messages.Trigger,
    messages.MoveToCode,
    messages.MoveToDioptres,
    messages.RecallPreset,
    messages.InitialiseLens,
)
"""Refused during a fault and in standby."""

Exposure = tuple[float | None, float | None]
"""The exposure time in ms and the analogue gain; None for automatic."""


class CorruptFrameError(InputError):
    """A frame cannot be used."""


class FocusCommandHandler:
    """`status` is always current, and may be read without a lock.

    `publish_status` is given each new status in order, and `record_command` each executed command;
    neither may block. `get_preset` returns a stored preset by its index.
    """

    def __init__(
        self,
        settings: StoredSettings,
        get_preset: Callable[[int], Preset | None],
        publish_status: Callable[[Status], None],
        record_command: Callable[[dict[str, Any]], None],
    ):
        self._get_preset = get_preset
        self._publish_status, self._record_command = publish_status, record_command
        self._lock = threading.RLock()
        self._engine: AutofocusEngine | None = None
        self._detector: SubjectDetection | None = None
        self._parameters, self._initial_dioptres = settings.focus, settings.lens_dioptres
        self._exposure: Exposure = settings.exposure_ms, settings.gain
        self._rotation = 0
        self._fault, self._is_standby = "none", False
        self._cycle = self._sequence = self._lost_count = 0
        self._preset_index: int | None = None
        self._observation: Observation | None = None
        self._tracking_state = TrackingState.OFF
        self._settled_code: int | None = None
        self._is_lens_reopen_requested = False
        self._is_trial_running = False
        self._trial_error: str | None = None
        self._is_stopping = False
        self._update_status()

    # Reading

    @property
    def engine(self) -> AutofocusEngine:
        """For reading only. Raises `Refusal` until the camera's module is known."""
        if self._engine is None:
            raise Refusal("FAULT", "the camera has not been found")
        return self._engine

    @property
    def exposure(self) -> Exposure:
        return self._exposure

    @property
    def rotation(self) -> int:
        return self._rotation

    def get_settings(self) -> messages.Settings:
        with self._lock:
            parameters, engine = self._parameters, self._engine
            return messages.Settings(
                speed=parameters.speed,
                range=parameters.range,
                pause=parameters.pause,
                transition_s=float(parameters.transition_s),
                hold_s=float(engine.controller.hold_time_s) if engine else parameters.hold_s,
                priority=parameters.priority,
                track=parameters.track,
                window_count=len(parameters.windows),
                exposure_ms=self._exposure[0],
                gain=self._exposure[1],
                rotation=self._rotation,
                standby=self._is_standby,
                preset=self._preset_index,
            )

    def get_windows(self) -> list[messages.WindowEntry]:
        windows = self._parameters.windows
        return [
            messages.WindowEntry(len(windows), index, entry.window, entry.weight)
            for index, entry in enumerate(windows)
        ]

    def get_tracking(self) -> messages.Tracking:
        state, window = self._tracking_state, None
        if state != TrackingState.OFF:
            window = self._to_image_sides(self.engine.selector.selection.window)
        subject_count = len(self._detector.subjects) if self._detector else 0
        return messages.Tracking(state.value, self._lost_count, window, subject_count)

    def get_subjects(self) -> list[messages.Subject]:
        subjects = self._detector.subjects if self._detector else ()
        return [
            messages.Subject(
                len(subjects),
                index,
                messages.make_word(subject.label),
                float(subject.score),
                self._to_image_sides(subject.window),
                subject.distance_m and float(subject.distance_m),
                subject.is_selected,
            )
            for index, subject in enumerate(subjects)
        ]

    def snapshot_settings(self) -> StoredSettings:
        """Return all that STORE keeps. Raises `Refusal` during a trial."""
        with self._lock:
            self._require_no_trial()
            return StoredSettings(
                focus=self._parameters,
                lens_dioptres=self.status.dioptres if self._engine else self._initial_dioptres,
                exposure_ms=self._exposure[0],
                gain=self._exposure[1],
            )

    def require_devices(self) -> None:
        """Raise `Refusal` during a fault or in standby."""
        if self._is_standby:
            raise Refusal("STANDBY", "the daemon is in standby; send STANDBY off")
        if self._fault != "none":
            raise Refusal("FAULT", f"there is a {self._fault} fault")

    def wait_for_status(self, predicate: Callable[[Status], bool], timeout_s: float) -> Status:
        """Return the first status that satisfies `predicate`. Raises `TimeoutError`."""
        deadline_s = time.monotonic() + timeout_s
        while not predicate(status := self.status):
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"the state is still {status.state} after {timeout_s:g} s")
            time.sleep(POLL_INTERVAL_S)
        return status

    # Commands

    def execute(self, command: Command) -> Status:
        """Apply `command`, and return the new status. Raises `Refusal`, with nothing changed."""
        with self._lock:
            if self._is_trial_running and isinstance(command, messages.Cancel):
                self._abort_trial("a host cancelled it")
                return self.status
            self._require_no_trial()
            if isinstance(command, DEVICE_COMMANDS):
                self.require_devices()
            self._apply_command(command)
            self._record_command({type(command).__name__: asdict(command)})
            return self._update_status()

    def set_controls(self, controls: Mapping[str, Any]) -> Status:
        """Apply `AutofocusEngine.set_controls`. Raises `InputError`, with nothing changed."""
        with self._lock:
            self._require_no_trial()
            self.engine.set_controls(controls)
            values = read_parameters(self.engine, self._rotation)
            if "AfHoldTime" not in controls:  # the engine's may be that of low sensitivity
                del values["hold_s"]
            self._parameters = self._parameters.model_copy(update=values)
            trigger = controls.get("AfTrigger")
            if getattr(trigger, "value", trigger) == 0 and self._parameters.mode == "auto":
                self._cycle = (self._cycle + 1) % 2**16
            self._record_command({"SetControls": {key: repr(controls[key]) for key in controls}})
            return self._update_status()

    def restore_settings(self, settings: StoredSettings) -> None:
        """Replace every setting. Raises `Refusal` if the lens cannot reach the limits."""
        with self._lock:
            self._change_parameters(**dict(settings.focus))
            self._exposure = settings.exposure_ms, settings.gain
            self._preset_index = self._initial_dioptres = None
            self._update_status()

    def set_exposure(self, exposure: Exposure) -> None:
        """Record the exposure that the loop must apply to the camera."""
        self._exposure = exposure

    def set_standby(self, is_standby: bool) -> None:
        with self._lock:
            if is_standby != self._is_standby:
                self._is_standby = is_standby
                self.set_fault("none")

    def _require_no_trial(self) -> None:
        if self._is_trial_running:
            raise Refusal("BUSY", "an upload's trial is running")

    def _apply_command(self, command: Command) -> None:
        match command:
            case messages.SetMode(mode):
                self._change_parameters(mode=mode)
            case messages.SetSensitivity(sensitivity):
                self._change_parameters(sensitivity=sensitivity)
            case messages.SetParameter(name, value):
                if name == "pause" and value != "resume" and self._parameters.mode != "continuous":
                    raise Refusal("MODE", "only continuous mode can be paused")
                self._change_parameters(**{name: value})
            case messages.SetWindow(window):
                self._apply_command(messages.SetWindows((WeightedWindow(window),)))
            case messages.SetWindows(windows):
                self._change_parameters(
                    windows=[
                        {"window": get_window_sides(entry.window), "weight": entry.weight}
                        for entry in windows
                    ]
                )
            case messages.SetLimits(dioptres):
                self._change_parameters(limits_dioptres=dioptres)
            case messages.Trigger():
                self.engine.trigger()
                self._change_parameters(pause="resume")
                self._cycle = (self._cycle + 1) % 2**16
            case messages.Cancel():
                if self._engine:
                    self._engine.controller.cancel()
            case messages.MoveToCode(code, manual):
                self._move_lens(code, manual)
            case messages.MoveToDioptres(dioptres, manual):
                self._move_lens(self.engine.profile.get_code_at(dioptres), manual)
            case messages.RecallPreset(index):
                self._recall_preset(index)
            case messages.InitialiseLens():
                self.engine.controller.restart()
                self._is_lens_reopen_requested = True
            case _:
                assert_never(command)

    def _change_parameters(self, **values: object) -> None:
        if values.get("mode", self._parameters.mode) != self._parameters.mode:
            values.setdefault("pause", "resume")
        try:
            parameters = validate_document(
                FocusParameters, dict(self._parameters) | values, "invalid setting"
            )
        except InputError as error:
            raise Refusal("RANGE", str(error)) from None
        if self._engine:
            apply_parameters(self._engine, parameters, values, self._rotation)
        self._parameters = parameters

    def _move_lens(self, code: float, select_manual: bool) -> None:
        controller = self.engine.controller
        if self._parameters.mode == "continuous" and not select_manual:
            raise Refusal("MODE", "continuous mode moves the lens itself; choose manual or auto")
        low, high = controller.limits
        if not low - 0.5 <= code <= high + 0.5:
            far, near = convert_to_dioptres(controller.profile, (low, high))
            raise Refusal(
                "RANGE",
                f"the limits are codes {low} to {high}, or {far:.2f} to {near:.2f} dioptres",
            )
        if select_manual:
            self._change_parameters(mode="manual")
        controller.move_to(code)
        self._settled_code = None  # so that a move to the current code also ends with an arrival

    def _recall_preset(self, index: int) -> None:
        engine, preset = self.engine, self._get_preset(index)
        if preset is None:
            raise Refusal("RANGE", f"preset {index} is empty")
        self._change_parameters(mode=preset.mode, windows=preset.windows, pause="resume")
        if preset.mode == "continuous":
            engine.trigger()
        else:
            engine.controller.move_to(engine.profile.get_code_at(preset.lens_dioptres))
            self._settled_code = None
        self._preset_index = index

    # Engines and trials

    def configure_image(self, rotation: int, detector: "SubjectDetection | None") -> None:
        """Set the clockwise degrees from the readout to the user's image, before the engine."""
        self._rotation, self._detector = rotation, detector

    def attach_engine(self, engine: AutofocusEngine) -> None:
        """Run `engine` with the current settings and lens position.

        Raises `Refusal`, with nothing changed, if its lens cannot reach the limits.
        """
        with self._lock:
            low, high = compute_code_limits(engine.profile, self._parameters.limits_dioptres)
            code = engine.profile.get_code_at(self._initial_dioptres or 0.0)
            if self._engine:
                code = self._engine.controller.target
            engine.reset_lens(round(min(max(code, low), high)))
            self._engine = engine
            self._apply_all_parameters()

    def _apply_all_parameters(self) -> None:
        parameters = self._parameters
        if self._is_trial_running:
            parameters = parameters.model_copy(update={"mode": "auto"})
        apply_parameters(self.engine, parameters, FocusParameters.model_fields, self._rotation)
        self._update_status()

    def begin_trial(self) -> None:
        """Reserve the lens for `start_trial_cycle`. The state is `scanning` until `end_trial`."""
        with self._lock:
            self._require_no_trial()
            self.require_devices()
            self._is_trial_running, self._trial_error = True, None
            self._apply_all_parameters()

    def move_trial_lens(self, code: float) -> None:
        with self._lock:
            self.engine.controller.move_to(code)
            self._settled_code = None
            self._update_status()

    def start_trial_cycle(self) -> None:
        with self._lock:
            self.engine.trigger()

    def get_trial_state(self) -> State:
        """Return the engine's state; `SCANNING` while the lens moves. Raises `Refusal`."""
        with self._lock:
            self.require_devices()
            if self._is_stopping:
                raise Refusal("FAULT", "the daemon is stopping")
            if self._trial_error:
                raise Refusal("TRIAL", f"the trial was aborted: {self._trial_error}")
            return State.SCANNING if self.status.moving else self.engine.controller.state

    def stop_trials(self) -> None:
        """Make a running trial, and any later one, fail."""
        self._is_stopping = True

    def _abort_trial(self, reason: str) -> None:
        self._trial_error = self._trial_error or reason
        self.engine.controller.cancel()

    def end_trial(self, lens_code: int) -> None:
        """Return the lens to `lens_code`, and the engine to the hosts."""
        with self._lock:
            self.move_trial_lens(lens_code)
            self._is_trial_running = False
            self._apply_all_parameters()

    # The focus loop

    def process_frame(self, frame: Frame) -> FrameResult | None:
        """Measure `frame` and step the controller. Returns None if the controller did not run.

        Raises `InputError` if the frame is corrupt. During a fault, frames are only checked.
        """
        with self._lock:
            engine = self.engine
            measurement = engine.measure(frame)
            _validate_observation(measurement.observation)
            if self._fault != "none" or self._is_standby:
                return None
            try:
                return engine.decide(measurement)
            except Exception as error:
                if not self._is_trial_running:  # not to be mistaken for a bad frame or device
                    raise RuntimeError("the controller failed") from error
                self._abort_trial(f"the controller failed: {error}")
                return None

    def record_move(self, code: int, timestamp_ns: int) -> None:
        """Record that the loop sent `code` at `timestamp_ns`."""
        with self._lock:
            self.engine.record_move(code, timestamp_ns)

    def finish_frame(self, frame: Frame, result: FrameResult, settled_code: int | None) -> None:
        """Publish `result`. `settled_code` is where the lens has come to rest, if it has."""
        with self._lock:
            engine = self.engine
            self._sequence, self._observation = frame.sequence, result.observation
            tracking_state = result.selection.tracking_state
            if tracking_state == TrackingState.LOST != self._tracking_state:
                self._lost_count = (self._lost_count + 1) % 2**16
            self._tracking_state = tracking_state
            self.set_settled_code(settled_code)
            if self._detector:
                lens_code = engine.profile.get_code_at(result.lens_position)
                self._detector.update(engine.selector, frame, lens_code)

    def set_settled_code(self, settled_code: int | None) -> None:
        with self._lock:
            self._settled_code = settled_code
            self._update_status()

    def take_lens_reopen_request(self) -> bool:
        """Return whether a host has asked for the lens to be reopened since the last call."""
        with self._lock:
            is_requested, self._is_lens_reopen_requested = self._is_lens_reopen_requested, False
            if is_requested:
                self._settled_code = None
            return is_requested

    def reset_lens(self) -> int:
        """Discard the lens history and `focused`. Returns the code that the loop must now send."""
        with self._lock:
            code = self.engine.controller.target
            self.engine.reset_lens(code)
            self.set_settled_code(None)
            return code

    def set_fault(self, fault: str) -> None:
        """Enter the fault `camera`, `frames` or `lens`, or leave it with `none`."""
        with self._lock:
            self._fault, self._observation, self._settled_code = fault, None, None
            if self._engine:
                self._engine.controller.restart()
            self._update_status()

    def republish_status(self) -> None:
        with self._lock:
            self._publish_status(self.status)

    def _to_image_sides(self, window: Window) -> Rectangle:
        return get_window_sides(rotate_window(window, self._rotation))

    def _compute_state(self, is_moving: bool) -> str:
        if self._is_standby or self._fault != "none":
            return "standby" if self._is_standby else "fault"
        state = self._engine.controller.state if self._engine else State.IDLE
        is_arriving = is_moving and state == State.FOCUSED and self._parameters.mode != "continuous"
        return "scanning" if is_arriving or self._is_trial_running else state.value

    def _update_status(self) -> Status:
        parameters, engine, observation = self._parameters, self._engine, self._observation
        if observation and not observation.features:
            observation = None
        target = engine.controller.target if engine else None
        is_moving = target != self._settled_code or self._is_lens_reopen_requested
        self.status = Status(
            state=self._compute_state(is_moving),
            fault=self._fault,
            cycle=self._cycle,
            mode=parameters.mode,
            sensitivity=parameters.sensitivity,
            lens=target,
            dioptres=engine.profile.get_dioptres_at(engine.controller.target) if engine else None,
            moving=is_moving,
            frame=self._sequence % 2**32,
            shift=float(observation.shift) if observation else None,
            confidence=float(observation.confidence) if observation else None,
            window=parameters.windows[0].window,
            limits=convert_to_dioptres(engine.profile, engine.controller.limits)
            if engine
            else parameters.limits_dioptres,
            source="contrast" if engine and not _has_usable_phase(engine) else "phase",
        )
        self._publish_status(self.status)
        return self.status


def _has_usable_phase(engine: AutofocusEngine) -> bool:
    is_unusable = engine.phase_status in (PhaseStatus.MISSING, PhaseStatus.REJECTED)
    return bool(engine.module.layout or engine.module.grid) and not is_unusable


def _validate_observation(observation: Observation) -> None:
    contrast = observation.contrast
    total = observation.shift + sum(observation.features or ())
    if not math.isfinite(total + (contrast.fine + contrast.coarse if contrast else 0)):
        raise CorruptFrameError("the frame gives a measurement that is not a number")

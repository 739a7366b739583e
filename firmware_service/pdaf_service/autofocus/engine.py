"""The autofocus engine: frames in, lens codes out. It does no I/O and reads no clock."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pdaf_calibration.lens_history import MAX_MOVE_COUNT, Exposure, LensCommandHistory, Move
from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module, load_module
from pdaf_hw.sensor.raw_buffer import RawFormat, RawFrame
from pdaf_hw.window import WeightedWindow, Window
from pdaf_models.observation import DELAYS, MeasurementFlags, Observation, PhaseStatus
from pdaf_models.tuning import FocusTuning
from pdaf_service.autofocus.array_frame import ArrayFrame, Rectangle, convert_grid
from pdaf_service.autofocus.controls import (
    MODES,
    PAUSES,
    RANGES,
    SPEEDS,
    Controls,
    convert_rectangle,
    parse_controls,
)
from pdaf_service.autofocus.lens_response import LensResponseEstimator
from pdaf_service.controller import Controller, Decision, FocusMode, State, make_controller
from pdaf_service.subjects.selection import Priority, Selection
from pdaf_service.subjects.selector import SubjectSelector

PENDING_UNITS = 1.0
MAX_FRAMES_WITHOUT_PHASE = 3
"""After this many consecutive frames without phase data, its status is `missing`."""


@dataclass(slots=True)
class Measurement:
    """A measured frame, which no longer needs its pixels."""

    sequence: int
    timestamp_ns: int
    selection: Selection
    measured: MeasurementFlags
    observation: Observation
    command_count: int
    """The controller's, so that `decide` can discard a measurement that a command outdated."""


@dataclass(slots=True)
class FrameResult:
    sequence: int
    timestamp_ns: int
    selection: Selection
    measured: MeasurementFlags
    observation: Observation
    decision: Decision
    lens_position: float
    """The mean lens position during the exposure, in dioptres."""
    moved: bool
    """`lens_code` differs from the last code that was sent."""

    @property
    def lens_code(self) -> int:
        """The code to send to the lens."""
        return self.decision.target

    @property
    def state(self) -> State:
        return self.decision.state


class StepListener(Protocol):
    def before_step(self, controller: Controller) -> None: ...

    def after_step(self, result: FrameResult) -> None: ...


class AutofocusEngine:
    """Focuses a camera and a lens that the caller owns. It starts idle in auto mode.

    `module` is a built-in name or a path. `profile` is a path, or None for the nominal profile.
    `lens_code` is where the lens is now; by default, at infinity. `controller` is a name, and
    `model` an ONNX file for it. Raises `InputError` for an invalid argument. Not thread-safe.
    """

    def __init__(
        self,
        module: str | Path | Module,
        profile: str | Path | Profile | None = None,
        lens_code: int | None = None,
        controller: str | Controller = "actor",
        model: str | Path | None = None,
        tuning: FocusTuning | None = None,
    ):
        self.module = module if isinstance(module, Module) else load_module(module)
        if not isinstance(controller, Controller):
            if isinstance(profile, Profile):
                profile = profile.match_module(self.module)
            else:
                profile = Profile.load(None if profile is None else Path(profile), self.module)
            code = round(profile.infinity_code) if lens_code is None else lens_code
            _validate_code(code, profile)
            model_path = None if model is None else Path(model)
            controller = make_controller(controller, profile, code, model_path, tuning)
        self.controller, self.profile = controller, controller.profile
        self.pipeline = ObservationPipeline(self.module, self.profile)
        self.selector = SubjectSelector(self.pipeline)
        self.extra_measurements = MeasurementFlags.NOTHING
        """Taken in every frame, for display or recording, whatever the policy requires."""
        self.step_listener: StepListener | None = None
        self.phase_status = PhaseStatus.UNVERIFIED
        self._scale = self.pipeline.lens_scale
        self._history = LensCommandHistory(self.profile, controller.position)
        self._response = LensResponseEstimator(
            self._scale.units_per_code, self.profile.dcc_measured
        )
        self._sent_code = controller.target
        self._unrecorded_moves: deque[tuple[int, Move]] = deque(maxlen=MAX_MOVE_COUNT)
        self._frames_without_phase = 0
        self._limits: tuple[int, int] | None = None
        self._is_metering_windows = False
        self._windows: list[Window] = []
        self._weights: list[float] = []

    def set_controls(self, controls: Mapping[str, Any]) -> None:
        """Apply libcamera-style `controls`. Raises `InputError`, and then changes nothing.

        As in libcamera, `AfTrigger` acts only in auto mode, `AfPause` only in continuous mode, and
        `LensPosition` (dioptres) only in manual mode.
        """
        parsed, controller = parse_controls(controls), self.controller
        self._apply_window_controls(parsed)
        if "AfPriority" in controls:
            self.set_priority(parsed.AfPriority)
        if parsed.AfTrackWindow is not None:
            self.selector.set_tracking(parsed.AfTrackWindow)
        if parsed.AfRange is not None:
            controller.set_range(RANGES[parsed.AfRange])
        if parsed.AfSpeed is not None:
            controller.set_speed(SPEEDS[parsed.AfSpeed])
        if "AfTransitionTime" in controls:
            controller.set_transition_time(parsed.AfTransitionTime or 0.0)
        if "AfHoldTime" in controls:
            controller.set_hold_time(parsed.AfHoldTime)
        if parsed.AfMode is not None:
            self.set_mode(MODES[parsed.AfMode])
        if controller.mode == FocusMode.ONE_SHOT and parsed.AfTrigger is not None:
            (self.trigger, controller.cancel)[parsed.AfTrigger]()
        if controller.mode == FocusMode.CONTINUOUS and parsed.AfPause is not None:
            controller.set_pause(PAUSES[parsed.AfPause])
        if controller.mode == FocusMode.MANUAL and parsed.LensPosition is not None:
            controller.move_to(self.profile.get_code_at(parsed.LensPosition))

    def set_mode(self, mode: FocusMode) -> None:
        if mode != self.controller.mode:
            self.selector.restart()
            self.controller.set_mode(mode)

    def trigger(self) -> None:
        """Select the subject again, and start a cycle in any mode."""
        self.selector.restart()
        self._response.discard_previous_frame()
        self.controller.trigger()

    def set_windows(self, windows: Sequence[WeightedWindow]) -> None:
        """Set up to 10 windows; none means the default. A jump restarts focusing."""
        if self.selector.set_windows(windows):
            self._restart()

    def set_priority(self, priority: Priority | None) -> None:
        if priority != self.selector.priority:
            self.selector.set_priority(priority)
            self.selector.restart()
            self._restart()

    def process_frame(
        self,
        sequence: int,
        timestamp_ns: int,
        *,
        left: Pixels | None = None,
        right: Pixels | None = None,
        image: Pixels | None = None,
        image_rect: Rectangle | None = None,
        raw: np.ndarray | bytes | bytearray | memoryview | None = None,
        format: str | None = None,
        stride: int | None = None,
        grid: PhaseGrid | tuple[np.ndarray, np.ndarray] | None = None,
        exposure_ns: int | None = None,
        readout_ns: int | None = None,
    ) -> FrameResult:
        """Measure one frame, and return the lens code to send and the focus state.

        Give `left` and `right`, or `grid`, with an optional `image` of `image_rect`; or a Bayer
        buffer `raw` with its libcamera `format` and `stride` in bytes. `timestamp_ns` is when the
        first row's readout began. Raises `InputError` if the data does not fit the module.
        """
        for name, value in ("exposure_ns", exposure_ns), ("readout_ns", readout_ns):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be finite and at least 0, got {value}")
        phase_grid = None if grid is None else convert_grid(grid, self.module)
        frame: Frame
        if raw is not None:
            if format is None:
                raise InputError("raw needs its format", "give format='SRGGB10_CSI2P', for example")
            buffer = np.ascontiguousarray(raw) if isinstance(raw, np.ndarray) else raw
            raw_format = RawFormat.parse(format, self.module, stride)
            frame = RawFrame(
                np.frombuffer(buffer, np.uint8), raw_format, self.module, grid=phase_grid
            )
        elif left is None and right is None and image is None and self.module.grid is None:
            raise InputError("a frame needs left and right, image, raw or grid")
        else:
            frame = ArrayFrame(self.module, left, right, image, image_rect, phase_grid)
        frame.sequence, frame.timestamp_ns = int(sequence), int(timestamp_ns)
        frame.exposure_ns, frame.readout_ns = exposure_ns, readout_ns
        return self.process(frame)

    def process(self, frame: Frame) -> FrameResult:
        """`process_frame` for a driver's frame."""
        return self.decide(self.measure(frame))

    def measure(self, frame: Frame) -> Measurement:
        """Take the measurements that the controller requires. `frame` may then be closed."""
        controller, response, selector = self.controller, self._response, self.selector
        if controller.limits != self._limits:
            self._limits = controller.limits
            selector.set_limits(*self._limits)
        window = selector.selection.window
        exposure = self._history.get_exposure(frame, window)
        extra_delay = response.extra_delay
        code = exposure.compute_position(extra_delay)
        selector.hold_time_s = controller.hold_time_s
        is_acquiring, is_pending = controller.is_acquiring, self._is_pending(exposure, code)
        selection = selector.select(frame, code, is_acquiring, is_pending, controller.is_following)
        if selection.changed:
            self._restart()
        if selection.probe_code is not None:
            controller.hold_at(selection.probe_code)
        if selection.window is not window:
            exposure = self._history.get_exposure(frame, selection.window)
            code = exposure.compute_position(extra_delay)
        measured = controller.required_measurements
        if self.extra_measurements is not MeasurementFlags.NOTHING:
            measured |= self.extra_measurements
        observation = self.pipeline.observe(frame, selection.window, code, measured)
        if controller.is_acquiring:
            response.update(exposure, observation)
            if response.extra_delay != extra_delay:
                code = exposure.compute_position(response.extra_delay)
                observation.lens = self._scale.to_units(code)
            if observation.contrast:
                codes = exposure.compute_positions(DELAYS)
                observation.lens_by_delay = tuple(map(self._scale.to_units, codes))
                observation.delay_probabilities = response.delay_probabilities
        else:
            response.discard_previous_frame()
        self._add_lens_state(observation, exposure, code)
        self._add_phase_status(observation, measured)
        return Measurement(
            frame.sequence,
            frame.timestamp_ns,
            selection,
            measured,
            observation,
            controller.command_count,
        )

    def decide(self, measurement: Measurement) -> FrameResult:
        """Step the controller, unless a command has outdated `measurement`."""
        controller, observation = self.controller, measurement.observation
        is_current = measurement.command_count == controller.command_count
        listener = self.step_listener if is_current else None
        if listener:
            listener.before_step(controller)
        decision = controller.step(observation) if is_current else controller.get_decision()
        result = FrameResult(
            measurement.sequence,
            measurement.timestamp_ns,
            measurement.selection,
            measurement.measured,
            observation,
            decision,
            self.profile.get_dioptres_at(self._scale.to_code(observation.lens)),
            self._assume_target_sent(),
        )
        if listener:
            listener.after_step(result)
        return result

    def record_move(self, lens_code: int, timestamp_ns: int) -> None:
        """Record that `lens_code` was sent at `timestamp_ns`, on the clock of the frames.

        A code that the engine did not request is a manual move, which withdraws `focused`.
        Raises `InputError` if it is outside the lens range.
        """
        if lens_code == self.controller.target:
            self._assume_target_sent()
        moves = self._unrecorded_moves
        if any(code == lens_code for code, _ in moves):
            while True:  # earlier codes were skipped, and take effect with this one
                code, move = moves.popleft()
                move.sent_ns = int(timestamp_ns)
                if code == lens_code:
                    return
        if lens_code != self._sent_code:
            _validate_code(lens_code, self.profile)
            self.controller.reset_lens(lens_code)
            self._history.record(float(lens_code), int(timestamp_ns))
            self._sent_code = lens_code
            moves.clear()

    def reset_lens(self, lens_code: int) -> None:
        """Restart after the lens position was lost, with the lens sent to `lens_code`.

        `focused` is withdrawn. Raises `InputError` if the code is outside the lens range.
        """
        _validate_code(lens_code, self.profile)
        self.controller.reset_lens(lens_code)
        self._history.reset(float(lens_code))
        self._response.discard_previous_frame()
        self._sent_code = lens_code
        self._unrecorded_moves.clear()

    def _restart(self) -> None:
        self._response.discard_previous_frame()
        self.controller.restart()

    def _assume_target_sent(self) -> bool:
        """Add a new target to the lens history, and return whether there was one."""
        target = self.controller.target
        if target == self._sent_code:
            return False
        self._sent_code = target
        self._unrecorded_moves.append((target, self._history.record(self.controller.position)))
        return True

    def _is_pending(self, exposure: Exposure, code: float) -> bool:
        distance = abs(code - exposure.position) * self._scale.units_per_code
        return distance > PENDING_UNITS or self.controller.target != self._sent_code

    def _add_lens_state(self, observation: Observation, exposure: Exposure, code: float) -> None:
        response = self._response
        observation.time_s = exposure.time_s
        observation.extra_delay_frames = response.extra_delay
        observation.horizon_s = exposure.compute_horizon_s(response.extra_delay)
        observation.pending = self._is_pending(exposure, code)
        if exposure.moves:
            motion = exposure.compute_motion(
                response.max_extra_delay, self.profile.settle_ms / 1000
            )
            max_motion = self.controller.tuning.lock.max_motion_units
            observation.settling = motion * self._scale.units_per_code > max_motion
            observation.lens_unknown = observation.settling and exposure.is_from_unknown

    def _add_phase_status(self, observation: Observation, measured: MeasurementFlags) -> None:
        if observation.features is not None or observation.paper_defocus is not None:
            self._frames_without_phase = 0
        elif MeasurementFlags.PHASE in measured or not (self.profile.layout or self.profile.grid):
            self._frames_without_phase += 1
        is_missing = self._frames_without_phase >= MAX_FRAMES_WITHOUT_PHASE
        self.phase_status = PhaseStatus.MISSING if is_missing else self._response.phase_status
        observation.phase_status = self.phase_status
        observation.phase_gain = self._response.phase_gain

    def _apply_window_controls(self, controls: Controls) -> None:
        if not controls.model_fields_set & {"AfMetering", "AfWindows", "AfWindowWeights"}:
            return
        windows, weights = self._windows, self._weights
        if controls.AfWindows is not None:
            # An empty rectangle is libcamera's default, and means no window.
            rectangles = [rectangle for rectangle in controls.AfWindows if any(rectangle)]
            size = self.module.crop[2:] if self.module.crop else self.module.sensor
            windows = [convert_rectangle("AfWindows", rectangle, size) for rectangle in rectangles]
            weights = weights if len(weights) == len(windows) else [1.0] * len(windows)
        if controls.AfWindowWeights is not None:
            weights = controls.AfWindowWeights
            if len(weights) != len(windows):
                raise InputError(
                    f"AfWindowWeights needs one weight for each of the {len(windows)} AfWindows, "
                    f"got {len(weights)}"
                )
        weighted = [WeightedWindow(*pair) for pair in zip(windows, weights, strict=True) if pair[1]]
        if controls.AfMetering is not None:
            self._is_metering_windows = bool(controls.AfMetering)
        self._windows, self._weights = windows, weights
        self.set_windows(weighted if self._is_metering_windows else [])


def _validate_code(lens_code: float, profile: Profile) -> None:
    low, high = profile.lens_range
    if not low <= lens_code <= high:
        raise InputError(f"lens_code must be from {low} to {high}, got {lens_code}")

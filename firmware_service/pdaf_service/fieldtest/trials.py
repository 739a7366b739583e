"""Single trials: a triggered cycle, or continuous autofocus on a subject that moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.profile import MAX_FRAME_DELAY
from pdaf_hw.devices import Camera
from pdaf_hw.window import WeightedWindow
from pdaf_models.observation import SHARP_UNITS
from pdaf_service.analysis.controller_spec import ControllerSpec
from pdaf_service.analysis.focus_trial import FocusTrial, count_reversals
from pdaf_service.autofocus import Autofocus
from pdaf_service.autofocus.engine import AutofocusEngine, FrameResult
from pdaf_service.controller import FocusMode, State, make_controller
from pdaf_service.fieldtest.motion import MovingSubject
from pdaf_service.fieldtest.plan import FieldTestPlan
from pdaf_service.recording.capture import MemoryRecording

INITIAL_LOCK_TIMEOUT_S = 10.0
RECOVERY_TIMEOUT_S = 5.0
"""After the subject has stopped."""
MIN_LOCK_DURATION_S = 0.3
"""A lock in continuous mode counts once it has lasted this long."""


@dataclass(frozen=True)
class FrameSample:
    time_ms: float
    """From the start of the motion."""
    error_units: float
    is_focused: bool


@dataclass(frozen=True, kw_only=True)
class FieldTrial(FocusTrial):
    number: int
    units_per_code: float
    final_code: float
    time_ms: float
    """To the lock: from the trigger, or from the end of the subject's motion."""
    frame_count: int
    path: Sequence[tuple[float, int]]
    """The start and each command, as (ms after the trigger or the motion's start, code)."""
    motion_samples: Sequence[FrameSample] = ()
    """The frames of a tracking test, while the subject moves."""

    @property
    def reversal_count(self) -> int:
        """Of the commands, since the errors also follow the subject."""
        return count_reversals([code * self.units_per_code for _, code in self.path])

    @property
    def move_count(self) -> int:
        return len(self.path) - 1

    @property
    def error_codes(self) -> float:
        return self.final_error_units / self.units_per_code

    @property
    def tracking_percentages(self) -> dict[str, float]:
        """The percentages of `motion_samples` that are sharp, in tolerance, and falsely focused."""
        samples = self.motion_samples
        misses = [sample for sample in samples if abs(sample.error_units) > self.tolerance_units]
        counts = {
            "sharp_percent": sum(abs(sample.error_units) <= SHARP_UNITS for sample in samples),
            "in_tolerance_percent": len(samples) - len(misses),
            "false_focus_percent": sum(sample.is_focused for sample in misses),
        }
        return {key: 100 * count / len(samples) for key, count in counts.items() if samples}

    def to_json(self) -> dict[str, Any]:
        """Return the documented keys. All but `path` are also the CSV columns."""
        return {
            "number": self.number,
            "controller": self.controller,
            "start": self.path[0][1],
            "final": round(self.final_code, 1),
            "error": round(self.error_codes, 1),
            "state": self.state,
            "success": self.is_success,
            "time_ms": self.time_ms,
            "frames": self.frame_count,
            "moves": self.move_count,
            "reversals": self.reversal_count,
            **{key: round(value, 2) for key, value in self.tracking_percentages.items()},
            "path": self.path,
        }


def run_lock_trial(
    positioner: LensPositioner,
    plan: FieldTestPlan,
    spec: ControllerSpec,
    number: int,
    start_code: int,
    true_code: float,
) -> tuple[FieldTrial, MemoryRecording]:
    """Trigger one cycle with the lens at rest at `start_code`. Raises `DeviceError`."""
    positioner.move_and_wait(start_code)
    camera, lens = positioner.camera, positioner.lens
    controller = make_controller(spec.name, plan.profile, lens.position, spec.model)
    controller.set_state(controller.get_state() | {"position": positioner.position})
    autofocus = Autofocus(positioner.module, controller, lens, plan.window)
    with camera.capture() as frame:  # builds the filters, which a running daemon already has
        autofocus.engine.pipeline.observe(frame, plan.window, positioner.position)
    with camera.capture() as frame:
        trigger = autofocus.step(frame)
    recording = MemoryRecording(autofocus.engine, spec.name, spec.model)
    path, positions = [(0.0, lens.position)], [controller.position]
    for result in autofocus.cycle(camera):
        positions.append(controller.position)
        if result.moved:
            path.append((_get_elapsed_ms(trigger.timestamp_ns, result), lens.position))
    # A terminal state that comes with a move is not a lock until a frame shows that move.
    for _ in range(2 * MAX_FRAME_DELAY):
        if not (result.moved or result.observation.pending):
            break
        with camera.capture() as frame:
            result = autofocus.step(frame)
    positioner.position = controller.position
    start_error, *errors = ((position - true_code) * plan.units_per_code for position in positions)
    trial = FieldTrial(
        controller=spec.label,
        state=str(controller.state),
        start_error_units=start_error,
        errors_units=errors,
        tolerance_units=plan.tolerance_codes * plan.units_per_code,
        number=number,
        units_per_code=plan.units_per_code,
        final_code=controller.position,
        time_ms=_get_elapsed_ms(trigger.timestamp_ns, result),
        frame_count=result.sequence - trigger.sequence,
        path=path,
    )
    return trial, recording


def run_motion_trial(
    camera: Camera, subject: MovingSubject, plan: FieldTestPlan, spec: ControllerSpec, number: int
) -> tuple[FieldTrial, MemoryRecording]:
    """Lock in continuous mode, move `subject`, and run until the lock is regained or times out."""
    code = subject.prepare_lens()
    engine = AutofocusEngine(camera.module, subject.profile, code, spec.name, spec.model)
    engine.set_windows([WeightedWindow(plan.window)])
    recording = MemoryRecording(engine, spec.name, spec.model)
    engine.set_mode(FocusMode.CONTINUOUS)

    def process_frame(origin_ns: int | None) -> tuple[FrameResult, float]:
        with camera.capture() as frame:
            result = engine.process(frame)
            error_codes = subject.measure_error_codes(frame, plan.window)
        time_s = 0.0 if origin_ns is None else (camera.get_time_ns() - origin_ns) / 1e9
        subject.drive_lens(engine, time_s)
        return result, error_codes * plan.units_per_code

    deadline_ns = camera.get_time_ns() + INITIAL_LOCK_TIMEOUT_S * 1e9
    while engine.controller.state != State.FOCUSED and camera.get_time_ns() < deadline_ns:
        subject.restart_clock()
        process_frame(None)
    subject.restart_clock()
    origin_ns = camera.get_time_ns()
    start_ns, end_ns = (origin_ns + round(time_s * 1e9) for time_s in subject.motion_interval_s)
    while camera.get_time_ns() < start_ns:
        previous, error_units = process_frame(origin_ns)
    if plan.kind == "step":  # the jump was sent after this frame, and shows in a later one
        start_ns = end_ns = previous.timestamp_ns

    tolerance_units = plan.tolerance_codes * plan.units_per_code
    path, samples = [(0.0, previous.lens_code)], list[FrameSample]()
    result, lock = previous, None
    # A lock must outlast the frames that are still in flight when the subject stops.
    min_duration_ms = 1000 * MIN_LOCK_DURATION_S + plan.profile.lens_latency_ms
    while _get_elapsed_ms(end_ns, result) < 1000 * RECOVERY_TIMEOUT_S:
        result, error_units = process_frame(origin_ns)
        time_ms, is_focused = _get_elapsed_ms(start_ns, result), result.state == State.FOCUSED
        samples.append(FrameSample(time_ms, error_units, is_focused))
        if result.moved:
            path.append((time_ms, result.lens_code))
        is_locked = is_focused and abs(error_units) <= tolerance_units
        lock = (lock or result) if is_locked and result.timestamp_ns > end_ns else None
        if lock and _get_elapsed_ms(lock.timestamp_ns, result) >= min_duration_ms:
            break
    motion_ms = (end_ns - start_ns) / 1e6
    trial = FieldTrial(
        controller=spec.label,
        state=str(result.state),
        start_error_units=samples[0].error_units,
        errors_units=[sample.error_units for sample in samples],
        tolerance_units=tolerance_units,
        number=number,
        units_per_code=plan.units_per_code,
        final_code=engine.controller.position,
        time_ms=_get_elapsed_ms(end_ns, lock or result),
        frame_count=(lock or result).sequence - previous.sequence,
        path=path,
        motion_samples=[sample for sample in samples if sample.time_ms <= motion_ms],
    )
    return trial, recording


def _get_elapsed_ms(start_ns: int, result: FrameResult) -> float:
    return round((result.timestamp_ns - start_ns) / 1e6, 1)

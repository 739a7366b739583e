"""The trial of an uploaded profile or actor on the live camera. It runs on a worker thread."""

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from pdaf_calibration.profile import Profile
from pdaf_models.observation import MISS_UNITS, SHARP_UNITS
from pdaf_service.controller import State
from pdaf_service.daemon.command_handler import FocusCommandHandler
from pdaf_service.daemon.frame_tasks import FrameContext, FrameTaskQueue, measure_sharpness
from pdaf_service.protocol.messages import Refusal

STEP_TIMEOUT_S = 20.0
DEFOCUS_FRACTION = 0.25
"""Of the focus range: how far from the reference's position the candidate starts."""
MIN_SHARPNESS_RATIO = 0.85
MAX_DCC_ERROR = 0.5
"""The permitted error of a measured defocus, as a fraction of the true one."""
MAX_PHASE_ERROR_UNITS = MISS_UNITS / 2


@dataclass(frozen=True)
class WindowSample:
    """The focus window in a frame with the lens at rest."""

    code: int
    sharpness: float | None
    """None if the frames have no imaging pixels."""
    phase_focus_code: float | None
    """Where the profile puts focus. None without a precise phase measurement."""


@dataclass(frozen=True)
class CycleOutcome:
    state: State
    start: WindowSample
    end: WindowSample


def run_trial_cycle(handler: FocusCommandHandler, tasks: FrameTaskQueue) -> CycleOutcome:
    """Run one cycle with the handler's engine. Raises `Refusal`."""
    start = _sample_window_at_rest(handler, tasks)
    handler.start_trial_cycle()
    state = _wait_for_rest(handler)
    return CycleOutcome(state, start, _sample_window_at_rest(handler, tasks))


def defocus_lens(handler: FocusCommandHandler) -> None:
    """Move the lens towards the middle of its focus range, by `DEFOCUS_FRACTION` of that range."""
    (low, high), code = handler.engine.profile.focus_range, handler.engine.controller.target
    direction = 1 if code < (low + high) / 2 else -1
    handler.move_trial_lens(code + direction * DEFOCUS_FRACTION * (high - low))


def evaluate_trial(reference: CycleOutcome, candidate: CycleOutcome, units_per_code: float) -> None:
    """Raise `Refusal` unless `candidate` focused, and no worse than `reference`."""
    if candidate.state != State.FOCUSED:
        raise Refusal(
            "TRIAL",
            f"the new file's cycle ended in {candidate.state}, the old in {reference.state}",
        )
    new, old = candidate.end, reference.end
    if reference.state != State.FOCUSED or abs(new.code - old.code) * units_per_code <= SHARP_UNITS:
        return
    if not (new.sharpness and old.sharpness) or new.sharpness < MIN_SHARPNESS_RATIO * old.sharpness:
        raise Refusal(
            "TRIAL",
            f"the new file focused at code {new.code}, "
            f"where the image is less sharp than at the old one's {old.code}",
        )


def evaluate_phase_calibration(
    reference: CycleOutcome, candidate: CycleOutcome, profile: Profile, units_per_code: float
) -> None:
    """Raise `Refusal` if the phase, through `profile`, contradicts the candidate's lock.

    The contrast fallback completes a cycle despite a wrong DCC or phase offset, but continuous mode
    would then follow the phase out of focus.
    """

    def is_contradicted(sample: WindowSample, focus_code: int) -> bool:
        if sample.phase_focus_code is None:
            return False
        tolerance = MISS_UNITS / units_per_code + MAX_DCC_ERROR * abs(focus_code - sample.code)
        return abs(sample.phase_focus_code - focus_code) > tolerance

    if is_contradicted(reference.end, reference.end.code):
        return  # the scene may be the cause, as with two depths in the window
    for sample in (candidate.end, candidate.start) if profile.dcc_measured else (candidate.end,):
        if is_contradicted(sample, candidate.end.code):
            raise Refusal(
                "TRIAL",
                f"the new profile's dcc and phase_offset put focus at code "
                f"{sample.phase_focus_code:.0f}, but it is at {candidate.end.code}",
            )


def _sample_window_at_rest(handler: FocusCommandHandler, tasks: FrameTaskQueue) -> WindowSample:
    _wait_for_rest(handler)
    sample = tasks.add_task(_sample_window, wait_for_rest=True)
    _wait_for_rest(handler, sample)
    return sample.result()


def _sample_window(context: FrameContext) -> WindowSample:
    engine, sharpness, focus_code = context.engine, None, None
    window, code = engine.selector.selection.window, engine.controller.target
    with suppress(Refusal):
        sharpness = measure_sharpness(context, window).sharpness
    observation = engine.pipeline.observe(context.frame, window, code)
    if observation.has_trusted_phase and observation.get_feature("error") <= MAX_PHASE_ERROR_UNITS:
        focus_code = engine.pipeline.lens_scale.to_code(observation.lens + observation.defocus)
    return WindowSample(code, sharpness, focus_code)


def _wait_for_rest(
    handler: FocusCommandHandler, future: Future[WindowSample] | None = None
) -> State:
    def is_at_rest(_: object) -> bool:
        return handler.get_trial_state() != State.SCANNING and (future is None or future.done())

    try:
        handler.wait_for_status(is_at_rest, STEP_TIMEOUT_S)
    except TimeoutError:
        raise Refusal("TRIAL", f"the trial's cycle did not end in {STEP_TIMEOUT_S:g} s") from None
    return handler.get_trial_state()

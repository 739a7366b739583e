"""Continuous mode: acquire a subject, hold the lens while it is still, and follow it as it moves.

    stage    the lens              leaves when
    acquire  runs a cycle          the cycle ends, or the subject is found to move
    hold     rests                 the subject moves (follow), or is replaced (wait)
    follow   leads the subject     the subject stops (hold, or acquire), or is replaced (wait)
    wait     rests, not `focused`  the subject is back, or the hold time is over (acquire)

Where phase cannot establish focus, a change of contrast or brightness counts as a replacement.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from pdaf_models.observation import (
    MISS_UNITS,
    PHASE_AND_CONTRAST,
    SHARP_UNITS,
    TRAVEL_UNITS,
    MeasurementFlags,
    Observation,
    PhaseStatus,
)
from pdaf_models.policies.base import CycleState, PolicyOutput, State, TravelLimits
from pdaf_models.tracking.cycle import CycleRunner, RunningCycle
from pdaf_models.tracking.motion_filter import (
    MotionEstimate,
    get_corrected_phase,
    get_interval_from,
    get_phase_correction,
)
from pdaf_models.tracking.resting_phase import RestingPhase
from pdaf_models.tracking.scene_change import SceneChangeDetector
from pdaf_models.tuning import FocusTuning

MIN_WAIT_FRAMES = 2
"""One corrupt frame must not move the lens."""
MIN_FRAMES_BEFORE_FOLLOWING = 4
MAX_UNRELIABLE_FRAMES = 8
AVAILABILITY_GAIN, MIN_PHASE_AVAILABILITY = 0.15, 0.7
"""A grid that is trusted in only some frames is mostly noise in those too."""


@dataclass(frozen=True, slots=True)
class ContinuousSettings:
    hold_time_s: float
    transition_time_s: float
    follow_units: float
    is_paused: bool


@dataclass(slots=True)
class ContinuousState(Generic[CycleState]):
    position: float
    limits: TravelLimits
    stage: Literal["start", "acquire", "hold", "follow", "wait"] = "start"
    native: CycleState | None = None
    """The state of a policy that has its own continuous mode."""
    cycle: RunningCycle[CycleState] | None = None
    outcome: State = State.FOCUSED
    """Of the last cycle."""
    reason: str = ""
    estimate: MotionEstimate | None = None
    phase_bias: float = 0.0
    """The phase position less the position of a contrast lock, in units."""
    detector: SceneChangeDetector = field(default_factory=SceneChangeDetector)
    unconfirmed_lock: float | None = None
    """The position of a lock that phase contradicted, which the next cycle must repeat."""
    resting_phase: RestingPhase = field(default_factory=RestingPhase)
    has_phase: bool = True
    phase_availability: float = 1.0
    """The recent fraction of frames with usable phase."""
    is_occluded: bool = False
    uses_contrast: bool = False
    probation_s: float = 0.0
    """The time until a lock that phase cannot verify is reported."""
    was_following: bool = False
    last_time_s: float | None = None
    elapsed_s: float = 0.0
    """In `follow`, since the subject last moved; in `wait`, since it was replaced."""
    frame_count: int = 0
    """In `wait`, frames so far; otherwise, consecutive frames with an unreliable estimate."""
    farther_count: int = 0
    min_error: float = TRAVEL_UNITS
    """In `hold`, the lowest estimated error so far."""
    verified_position: float | None = None
    """Of the last cycle's lock, until the lens follows the subject away from it."""


class ContinuousFocus:
    """`near_sign` is the sign of a lens move towards macro."""

    def __init__(self, runner: CycleRunner, tuning: FocusTuning, has_phase: bool, near_sign: float):
        self._runner, self._policy, self._tuning = runner, runner.policy, tuning.continuous
        self._filter = runner.policy.motion_filter
        self._near_sign = near_sign
        self._phase = MeasurementFlags.PHASE if has_phase else MeasurementFlags.CONTRAST
        self._all = PHASE_AND_CONTRAST if has_phase else MeasurementFlags.CONTRAST
        if has_phase and MeasurementFlags.PAPER_PHASE in self._policy.initial_measurements:
            self._phase |= MeasurementFlags.PAPER_PHASE
            self._all |= MeasurementFlags.PAPER_PHASE

    def start(self, position: float, limits: TravelLimits) -> ContinuousState[Any]:
        native = self._policy.start_continuous(position, limits)
        return ContinuousState(position, limits, native=native)

    def step(
        self, state: ContinuousState[Any], observation: Observation, settings: ContinuousSettings
    ) -> PolicyOutput:
        interval_s = get_interval_from(state.last_time_s, observation)
        state.last_time_s = observation.time_s
        is_usable = (
            observation.has_trusted_phase and observation.phase_status != PhaseStatus.REJECTED
        )
        state.phase_availability += AVAILABILITY_GAIN * (is_usable - state.phase_availability)
        state.has_phase = is_usable and state.phase_availability > MIN_PHASE_AVAILABILITY
        if settings.is_paused and (state.native or state.stage in ("start", "acquire")):
            state.stage, state.cycle = "start", None
            return PolicyOutput(state.position, self._all, State.IDLE, reason="paused")
        if state.native is not None:
            output = self._policy.step(state.native, observation)
            state.position = output.target
        elif state.stage in ("start", "acquire"):
            output = self._acquire(state, observation, settings)
        else:
            state.elapsed_s += interval_s
            state.probation_s = max(state.probation_s - interval_s, 0)
            output = self._track(state, observation, settings)
        if settings.is_paused and output.state == State.SCANNING:
            output.state, output.reason = State.IDLE, "paused"
        return output

    def _acquire(
        self, state: ContinuousState[Any], observation: Observation, settings: ContinuousSettings
    ) -> PolicyOutput:
        if state.cycle is None:
            state.cycle = self._runner.start(
                state.position, state.limits, settings.transition_time_s
            )
            state.stage, state.estimate, state.phase_bias = "acquire", None, 0.0
            state.is_occluded, state.verified_position = False, None
        previous = state.estimate
        if self._filter and state.has_phase:
            state.estimate = self._filter.update(previous, observation)
        output = self._runner.step(state.cycle, observation)
        if output.state != State.SCANNING:
            state.position, state.outcome, state.reason = output.target, output.state, output.reason
            self._start_holding(state, observation, output.contrast_tolerances)
        elif (
            state.cycle.frame_count >= MIN_FRAMES_BEFORE_FOLLOWING
            and observation.phase_status == PhaseStatus.VERIFIED
            and state.has_phase
            and self._is_moving(previous)
            and self._is_moving(state.estimate)
        ):
            state.cycle, state.outcome = None, State.FOCUSED
            self._enter(state, "follow")
            return self._follow(state, observation, settings)
        state.position = output.target
        if output.state != State.SCANNING:
            output.measurements = self._all
            if output.state == State.FOCUSED and not (
                state.has_phase and self._is_followable(state, state.estimate)
            ):
                state.probation_s = self._tuning.probation_time_s
                output.state, output.reason = State.SCANNING, "focus uncertain"
        elif output.measurements is not PHASE_AND_CONTRAST:
            output.measurements |= self._phase
        return output

    def _is_moving(self, estimate: MotionEstimate | None) -> bool:
        return (
            estimate is not None
            and estimate.moving_probability > self._tuning.start_probability
            and estimate.error < self._tuning.max_following_error_units
        )

    def _start_holding(
        self,
        state: ContinuousState[Any],
        observation: Observation,
        contrast_tolerances: tuple[float, ...],
    ) -> None:
        if state.has_phase and self._is_followable(state, state.estimate):
            contrast_tolerances = ()  # shake exceeds it, and phase detects a defocus sooner
        state.cycle, state.detector = None, SceneChangeDetector(contrast_tolerances)
        state.verified_position = state.position
        self._enter(state, "hold")
        if observation.is_at_rest and abs(observation.lens - state.position) < SHARP_UNITS:
            state.detector.update(observation)
        previous_lock, state.unconfirmed_lock = state.unconfirmed_lock, None
        if estimate := state.estimate:
            bias = estimate.position - state.position
            if abs(bias) > 2 * estimate.error or state.outcome == State.FAILED:
                state.phase_bias = bias
        # Phase that contradicts a lock is of a second surface, or the subject moved during the
        # scan. Only the first gives the same lock twice.
        is_repeat = previous_lock is not None and abs(previous_lock - state.position) < MISS_UNITS
        is_refutable = state.outcome == State.FOCUSED and not is_repeat
        state.resting_phase = RestingPhase(0.0 if is_refutable else None)
        is_contradicted = abs(state.phase_bias) >= self._tuning.max_bias_units
        if is_refutable and is_contradicted:
            state.stage, state.unconfirmed_lock = "start", state.position

    def _enter(self, state: ContinuousState[Any], stage: Literal["hold", "follow", "wait"]) -> None:
        if stage == "follow":  # the bias of one lock is mostly noise, and does not hold elsewhere
            state.detector, state.phase_bias = SceneChangeDetector(), 0.0
            state.resting_phase = RestingPhase(0.0)
        state.was_following = state.stage == "follow"
        state.stage, state.elapsed_s, state.frame_count, state.farther_count = stage, 0.0, 0, 0
        state.min_error = TRAVEL_UNITS

    def _track(
        self, state: ContinuousState[Any], observation: Observation, settings: ContinuousSettings
    ) -> PolicyOutput:
        tuning, detector, has_phase = self._tuning, state.detector, state.has_phase
        jump = self._measure_jump(state, observation)
        is_watching = state.stage != "follow" and observation.is_at_rest
        has_changed = is_watching and detector.update(observation)
        is_occluded = bool(jump) or (is_watching and detector.is_abrupt)
        state.is_occluded = is_occluded or (state.is_occluded and detector.is_suspect)
        if jump:
            return self._wait(state, observation, settings, jump)
        # Precise phase at the predicted position shows that a change was not a defocus.
        is_vouched = (
            has_phase
            and self._is_followable(state, state.estimate)
            and observation.get_feature("error") < 2 * tuning.max_error_units
        )
        if state.is_occluded and (is_vouched or not has_changed):
            # An occluder that covers part of the window would drag the estimate towards it.
            if state.stage != "wait":
                self._enter(state, "wait")
            if state.elapsed_s < settings.hold_time_s:
                return self._rest(state, is_vouched and self._shows_focus(state, observation))
            state.is_occluded = False
        if self._filter and has_phase and not state.is_occluded:
            state.estimate = self._filter.update(state.estimate, observation)
        if has_changed and not is_vouched:
            if state.is_occluded or not (has_phase and self._is_drifting(state)):
                return self._wait(state, observation, settings, jump)
            self._enter(state, "follow")
        if has_changed:
            state.detector = SceneChangeDetector()
        if state.stage == "wait":
            self._enter(state, "follow" if state.was_following else "hold")
        if state.stage == "follow":
            return self._follow(state, observation, settings)
        return self._hold(state, observation, settings)

    def _shows_focus(self, state: ContinuousState[Any], observation: Observation) -> bool:
        """Return whether this frame's phase alone excludes a miss."""
        defocus, error = get_corrected_phase(observation)
        return abs(defocus - state.phase_bias) + error < self._tuning.focused_units

    def _is_drifting(self, state: ContinuousState[Any]) -> bool:
        """Return whether phase, though weak, shows which way a change of contrast leads."""
        estimate = state.estimate
        return (
            estimate is not None
            and self._is_followable(state, estimate, self._tuning.max_following_error_units)
            and abs(estimate.target - state.phase_bias - state.position) > estimate.error
        )

    def _rest(self, state: ContinuousState[Any], is_certain: bool) -> PolicyOutput:
        """Return the output of a resting lens, which keeps a lock only if `is_certain`."""
        error = state.estimate.error if state.estimate else None
        if is_certain or state.outcome == State.FAILED:
            return PolicyOutput(state.position, self._all, state.outcome, error, state.reason)
        return PolicyOutput(state.position, self._all, State.SCANNING, error, "focus uncertain")

    def _hold(
        self, state: ContinuousState[Any], observation: Observation, settings: ContinuousSettings
    ) -> PolicyOutput:
        tuning, detector = self._tuning, state.detector
        estimate = state.estimate if state.has_phase else None
        is_followable, defocus = self._is_followable(state, estimate), 0.0
        if not is_followable and state.resting_phase.is_lock_refuted(observation, tuning):
            state.unconfirmed_lock = state.position
            return self._restart(state, observation, settings)
        if estimate:
            defocus = abs(estimate.target - state.phase_bias - state.position)
            is_off = defocus > max(settings.follow_units, tuning.follow_sigmas * estimate.error)
            is_far = is_off and defocus > tuning.jump_units
            is_moving = self._is_moving(estimate) and self._is_followable(state, estimate, math.inf)
            is_within_noise = defocus < tuning.follow_sigmas * observation.get_feature("error")
            is_steady = detector.is_contrast_steady and is_within_noise and not is_far
            is_change_expected = is_moving or detector.has_drifted
            if state.resting_phase.is_steady(observation, tuning, is_change_expected) or is_steady:
                defocus = 0.0 if is_followable else defocus
            elif is_moving or (is_followable and is_off):
                self._enter(state, "follow")
                return self._follow(state, observation, settings)
            elif is_far:
                return self._restart(state, observation, settings)
            # A slow change of contrast raises the filter's error before phase shows its side.
            state.min_error = min(state.min_error, estimate.error)
            max_error = max(tuning.max_error_units, tuning.max_error_growth * state.min_error)
            was_reliable = (
                state.min_error < tuning.max_error_units and state.outcome == State.FOCUSED
            )
            is_unreliable = was_reliable and estimate.error > max_error and detector.has_drifted
            state.frame_count = (state.frame_count + 1) * is_unreliable
            if state.frame_count > MAX_UNRELIABLE_FRAMES:
                return self._restart(state, observation, settings)
            if is_unreliable:
                return self._rest(state, False)
        if not (estimate and is_followable):
            is_far = estimate is not None and defocus > max(tuning.jump_units, 1.5 * estimate.error)
            return self._rest(state, not (detector.is_suspect or state.probation_s or is_far))
        state.probation_s = 0.0
        output = self._rest(state, defocus + estimate.error < tuning.focused_units)
        output.measurements = self._select_measurements(state, observation)
        return output

    def _select_measurements(
        self, state: ContinuousState[Any], observation: Observation
    ) -> MeasurementFlags:
        """Add contrast where phase is weak, with hysteresis."""
        threshold = self._tuning.weak_phase_units / (2 if state.uses_contrast else 1)
        state.uses_contrast = observation.get_feature("error") > threshold
        return self._all if state.uses_contrast else self._phase

    def _is_followable(
        self,
        state: ContinuousState[Any],
        estimate: MotionEstimate | None,
        max_error_units: float | None = None,
    ) -> bool:
        return (
            estimate is not None
            and state.outcome == State.FOCUSED
            and estimate.error < (max_error_units or self._tuning.max_error_units)
            and abs(state.phase_bias) < self._tuning.max_bias_units
        )

    def _measure_jump(self, state: ContinuousState[Any], observation: Observation) -> float:
        """Return the measured less the predicted position if that is implausible, or else 0."""
        estimate, tuning = state.estimate, self._tuning
        if estimate is None or not state.has_phase:
            return 0.0
        correction = get_phase_correction(observation)
        predicted = estimate.predict_position(observation.time_s)
        innovation = observation.lens + observation.defocus * correction - predicted
        noise = math.hypot(observation.get_feature("error") * correction, estimate.error)
        threshold = max(tuning.jump_units, tuning.jump_sigmas * noise)
        # A moving subject may stop or turn at any moment.
        threshold += 2 * abs(predicted - estimate.position)
        innovation = min(
            innovation, state.resting_phase.get_change(observation) * correction, key=abs
        )
        return innovation if abs(innovation) > threshold else 0.0

    def _wait(
        self,
        state: ContinuousState[Any],
        observation: Observation,
        settings: ContinuousSettings,
        jump: float,
    ) -> PolicyOutput:
        if state.stage != "wait":
            self._enter(state, "wait")
        state.frame_count += 1
        # An occluder is nearer than the subject, so a farther surface needs no hold time.
        is_farther = jump * self._near_sign < 0 and observation.confidence > 0.9
        state.farther_count = (state.farther_count + 1) * is_farther
        is_expired = state.elapsed_s >= settings.hold_time_s and not state.detector.recovery_frames
        is_over = is_expired or state.outcome == State.FAILED
        if state.frame_count >= MIN_WAIT_FRAMES and (
            is_over or state.farther_count >= MIN_WAIT_FRAMES
        ):
            return self._restart(state, observation, settings)
        return PolicyOutput(state.position, self._all, reason="scene changed")

    def _restart(
        self, state: ContinuousState[Any], observation: Observation, settings: ContinuousSettings
    ) -> PolicyOutput:
        if settings.is_paused:
            return PolicyOutput(state.position, self._all)
        return self._acquire(state, observation, settings)

    def _follow(
        self, state: ContinuousState[Any], observation: Observation, settings: ContinuousSettings
    ) -> PolicyOutput:
        estimate, tuning = state.estimate, self._tuning
        assert estimate
        is_moving = estimate.moving_probability > tuning.stop_probability
        max_error = tuning.max_following_error_units if is_moving else tuning.max_error_units
        is_reliable = estimate.error < max_error and state.has_phase
        state.frame_count = (state.frame_count + 1) * (not is_reliable)
        if state.frame_count > MAX_UNRELIABLE_FRAMES:
            return self._restart(state, observation, settings)
        target = estimate.target
        if not settings.is_paused:
            state.position = state.limits.clip_to_margins(target)
        verified = state.verified_position
        if verified is not None and abs(state.position - verified) > MISS_UNITS:
            state.verified_position = None
        defocus = abs(estimate.position - observation.lens)
        error = max(estimate.error, tuning.min_error_fraction * observation.get_feature("error"))
        is_focused = (
            state.has_phase and defocus + tuning.focused_sigmas * error < tuning.focused_units
        )
        is_unreachable = abs(state.limits.clip_to_margins(target) - target) > SHARP_UNITS
        if is_moving or defocus > SHARP_UNITS:
            state.elapsed_s = 0.0
        elif state.elapsed_s > tuning.stop_time_s and is_reliable:
            # Weak phase has a bias that only a cycle's contrast removes.
            is_weak = observation.get_feature("error") > tuning.weak_phase_units
            if is_weak and verified is None and not (settings.is_paused or is_unreachable):
                return self._acquire(state, observation, settings)
            state.detector, state.reason = SceneChangeDetector(), "subject at rest"
            self._enter(state, "hold")
        focus_state = State.FOCUSED if is_focused else State.SCANNING
        if is_unreachable and not is_focused:
            focus_state = State.FAILED
        reason = "subject beyond the limits" if is_unreachable else "following"
        return PolicyOutput(
            state.position,
            self._select_measurements(state, observation),
            focus_state,
            estimate.error,
            reason,
        )

"""The focus state machine. It does no I/O and reads no clock.

    mode        starts a cycle            when the cycle ends
    manual      never                     -
    one-shot    on `trigger`              holds the lens and the state
    continuous  at once, and on a change  follows the subject

Whatever a policy outputs, the lens code stays inside the limits.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pdaf_calibration.observation_pipeline import LensScale
from pdaf_calibration.profile import Profile
from pdaf_hw.backlash import apply_backlash
from pdaf_hw.errors import InputError
from pdaf_models.errors import ModelInputError
from pdaf_models.observation import PHASE_AND_CONTRAST, MeasurementFlags, Observation
from pdaf_models.policies.base import Policy, PolicyOutput, State, TravelLimits
from pdaf_models.policies.registry import make_policy
from pdaf_models.tracking.continuous import ContinuousFocus, ContinuousSettings
from pdaf_models.tracking.cycle import CycleRunner
from pdaf_models.tuning import FocusTuning
from pdaf_service.controller.state import (
    ControllerState,
    Decision,
    FocusMode,
    FocusRange,
    FocusSpeed,
    Pause,
    PolicyState,
)

__all__ = [
    "Controller",
    "Decision",
    "FocusMode",
    "FocusRange",
    "FocusSpeed",
    "Pause",
    "State",
    "make_controller",
]

MACRO_RANGE_FRACTION = 0.2


class Controller:
    """Starts idle in one-shot mode, with the lens at `code`."""

    def __init__(
        self, policy: Policy[Any], profile: Profile, code: int, tuning: FocusTuning | None = None
    ):
        self.policy, self.profile, self.tuning = policy, profile, tuning or FocusTuning()
        self.command_count = 0
        """Counts the calls that changed the state, other than `step`."""
        self.last_command = ""
        self._scale = LensScale(profile)
        self._has_phase = bool(profile.layout or profile.grid)
        self._runner = CycleRunner(policy, self.tuning)
        near_sign = math.copysign(1, profile.codes_per_dioptre)
        self._continuous = ContinuousFocus(self._runner, self.tuning, self._has_phase, near_sign)
        code = min(max(int(code), profile.lens_range[0]), profile.lens_range[1])
        self._state = ControllerState[Any](profile.lens_range, code, float(code))
        self._update_continuous_settings()

    @property
    def _state_adapter(self) -> TypeAdapter[ControllerState[Any]]:
        cycle_type: Any = self.policy.state_type
        return _get_state_adapter(cycle_type)

    @property
    def snapshot(self) -> ControllerState[Any]:
        """The live state, for inspection only."""
        return self._state

    @property
    def mode(self) -> FocusMode:
        return self._state.mode

    @property
    def state(self) -> State:
        return self._state.state

    @property
    def limits(self) -> tuple[int, int]:
        return self._state.limits

    @property
    def target(self) -> int:
        return self._state.target

    @property
    def position(self) -> float:
        return self._state.position

    @property
    def required_measurements(self) -> MeasurementFlags:
        """The measurements that the next observation must hold."""
        return self._state.measurements

    @property
    def hold_time_s(self) -> float:
        return self._settings.hold_time_s

    @property
    def is_acquiring(self) -> bool:
        """Whether a cycle is starting or running."""
        state = self._state
        running = state.policy and (state.policy.continuous or state.policy)
        return state.is_starting or bool(running and running.cycle)

    @property
    def is_following(self) -> bool:
        """Whether continuous mode is running, and is not paused."""
        state = self._state
        return bool(state.policy and state.policy.continuous) and state.pause != Pause.IMMEDIATE

    def get_decision(self) -> Decision:
        return Decision(self._state.target, self._state.state, None, self._state.reason)

    def get_state(self) -> dict[str, Any]:
        """Return a copy of the complete state, as JSON values."""
        values: dict[str, Any] = self._state_adapter.dump_python(self._state, mode="json")
        return values

    def set_state(self, values: dict[str, Any]) -> None:
        """Restore a result of `get_state`. Raises `InputError` if it is invalid.

        If `values["policy"]` is None, a running cycle or continuous mode starts afresh.
        """
        try:
            state = self._state_adapter.validate_python(values)
        except ValidationError as error:
            location = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"the controller state has an invalid '{location}'") from None
        self._validate_limits(*state.limits)
        self._state = state
        self._command(state.target)
        self._note_command("set_state")
        is_continuous = state.mode == FocusMode.CONTINUOUS and state.state != State.IDLE
        is_running = state.state == State.SCANNING or is_continuous
        if is_running and not (state.policy or state.is_starting):
            self._start()

    def set_mode(self, mode: FocusMode) -> None:
        if mode != self.mode:
            self._state.mode, self._state.pause = mode, Pause.NONE
            self._note_command("mode")
            self._stop()
            if mode == FocusMode.CONTINUOUS:
                self._start()

    def trigger(self) -> None:
        """Start a cycle. In manual mode, this runs one and leaves the mode unchanged."""
        self._state.pause = Pause.NONE
        self._note_command("trigger")
        self._start()

    def cancel(self) -> None:
        """Stop the lens. Continuous mode then waits for a `trigger`."""
        self._note_command("cancel")
        self._stop()

    def restart(self) -> None:
        """Discard all measurements, because the subject changed or a device was reopened."""
        self._note_command("restart")
        self._restart()

    def reset_lens(self, code: int) -> None:
        """Restart with the lens at `code`, where something else has moved it."""
        self._state.position = float(code)
        self._command(code)
        self._note_command("reset_lens")
        self._restart()

    def hold_at(self, code: int) -> None:
        """Move to `code` and keep scanning, with no policy running, until `restart`."""
        state = self._state
        if not state.is_holding or code != state.target:
            self._note_command("hold")
            self._start()
            state.is_holding, state.reason = True, "selecting subject"
            self._command(code)

    def set_limits(self, low: int, high: int) -> None:
        """Keep the lens from code `low` to `high`. Raises `InputError`."""
        self._validate_limits(low, high)
        if (low, high) != self.limits:
            self._state.limits = low, high
            self._command(self.target)
            self._note_command("limits")
            self._restart()

    def move_to(self, code: float) -> None:
        """Stop any cycle, and move to `code` or the nearest limit. Raises `InputError`."""
        if not math.isfinite(code):
            raise InputError(f"a lens position must be a finite number, got {code}")
        self._note_command("move")
        self._stop()
        self._command(code)

    def set_range(self, focus_range: FocusRange) -> None:
        if focus_range != self._state.focus_range:
            self._state.focus_range = focus_range
            self._note_command("range")
            self._restart()

    def set_speed(self, speed: FocusSpeed) -> None:
        self._change_setting("speed", speed)

    def set_pause(self, pause: Pause) -> None:
        """Hold the lens in continuous mode. The state is `idle` while the subject is not sharp."""
        self._change_setting("pause", pause)

    def set_transition_time(self, duration_s: float) -> None:
        """Spread each refocus over `duration_s`. Raises `InputError`."""
        self._change_setting("transition_time_s", _validate_duration("transition", duration_s))

    def set_hold_time(self, duration_s: float | None) -> None:
        """Ignore an occluder for `duration_s`; None restores the default. Raises `InputError`."""
        self._change_setting("hold_time_s", duration_s and _validate_duration("hold", duration_s))

    def step(self, observation: Observation) -> Decision:
        """Advance by one frame, and return the lens code to command."""
        state = self._state
        if state.is_holding or observation.lens_unknown:
            return self.get_decision()
        if state.is_starting:
            self._start_policy()
        output: PolicyOutput
        if state.policy and state.policy.continuous:
            if state.pause == Pause.DEFERRED and state.state != State.SCANNING:
                state.pause = Pause.IMMEDIATE
                self._update_continuous_settings()
            output = self._continuous.step(state.policy.continuous, observation, self._settings)
        elif state.policy and state.policy.cycle:
            output = self._runner.step(state.policy.cycle, observation)
            if output.state != State.SCANNING:
                state.policy = None
        else:
            return self.get_decision()
        state.state, state.reason = output.state, output.reason
        state.measurements = output.measurements
        if output.target != state.policy_target:
            state.policy_target = output.target
            self._approach(self._scale.to_code(output.target))
        uncertainty = output.uncertainty and output.uncertainty / self._scale.units_per_code
        return Decision(state.target, state.state, uncertainty, state.reason)

    def _start(self) -> None:
        self._stop()
        state = self._state
        state.is_starting, state.state, state.reason = True, State.SCANNING, self.last_command
        state.measurements = self.policy.initial_measurements
        if not self._has_phase:
            state.measurements = MeasurementFlags.CONTRAST
        elif state.mode == FocusMode.CONTINUOUS and state.measurements != PHASE_AND_CONTRAST:
            state.measurements |= MeasurementFlags.PHASE

    def _start_policy(self) -> None:
        state, limits = self._state, self._get_travel_limits()
        state.is_starting = False
        state.policy_target = position = self._scale.to_units(state.position)
        if state.mode == FocusMode.CONTINUOUS:
            state.policy = PolicyState(continuous=self._continuous.start(position, limits))
        else:
            state.policy = PolicyState(
                self._runner.start(position, limits, state.transition_time_s)
            )

    def _stop(self) -> None:
        state = self._state
        state.policy, state.is_starting, state.is_holding = None, False, False
        state.state, state.reason = State.IDLE, self.last_command
        state.measurements = MeasurementFlags.NOTHING

    def _restart(self) -> None:
        if self._state.is_starting or self._state.policy:
            self._start()
        else:
            self._stop()

    def _get_travel_limits(self) -> TravelLimits:
        profile, focus_range = self.profile, self._state.focus_range
        margin = self.tuning.drift_margin_units
        low, high = (self._scale.to_units(code) for code in profile.focus_range)
        bounds = [low - margin, low, high, high + margin]
        if focus_range == FocusRange.FULL:
            bounds[1:3] = bounds[0], bounds[3]
        elif focus_range == FocusRange.MACRO:
            far_code = profile.get_code_at(MACRO_RANGE_FRACTION * profile.macro_dioptres)
            far_end = slice(2) if profile.codes_per_dioptre > 0 else slice(2, 4)
            bounds[far_end] = [self._scale.to_units(far_code)] * 2
        min_units, max_units = (self._scale.to_units(code) for code in self.limits)
        lowest, low, high, highest = (min(max(bound, min_units), max_units) for bound in bounds)
        return TravelLimits(low, high, low - lowest, highest - high)

    def _approach(self, code: float) -> None:
        """Command the code that leaves the lens at `code`, given its backlash."""
        travel = code - self._state.position
        if abs(travel) >= 0.5:
            self._command(code + math.copysign(self.profile.hysteresis_codes / 2, travel))

    def _command(self, code: float) -> None:
        state = self._state
        state.target = round(min(max(code, state.limits[0]), state.limits[1]))
        state.position = apply_backlash(state.position, state.target, self.profile.hysteresis_codes)

    def _validate_limits(self, low: int, high: int) -> None:
        min_code, max_code = self.profile.lens_range
        if not min_code <= low <= high <= max_code:
            raise InputError(
                f"limits must satisfy {min_code} <= low <= high <= {max_code}, "
                f"got low={low}, high={high}"
            )

    def _change_setting(self, name: str, value: object) -> None:
        if getattr(self._state, name) != value:
            setattr(self._state, name, value)
            self._note_command(name)

    def _note_command(self, name: str) -> None:
        self.command_count += 1
        self.last_command = name
        self._update_continuous_settings()

    def _update_continuous_settings(self) -> None:
        state, tuning = self._state, self.tuning.continuous
        is_fast = state.speed == FocusSpeed.FAST
        default_hold_time_s = tuning.fast_hold_time_s if is_fast else tuning.hold_time_s
        self._settings = ContinuousSettings(
            default_hold_time_s if state.hold_time_s is None else state.hold_time_s,
            state.transition_time_s,
            tuning.fast_follow_units if is_fast else tuning.follow_units,
            state.pause == Pause.IMMEDIATE,
        )


@cache
def _get_state_adapter(cycle_type: Any) -> TypeAdapter[ControllerState[Any]]:
    return TypeAdapter(ControllerState[cycle_type])


def _validate_duration(name: str, duration_s: float) -> float:
    if not 0 <= duration_s < math.inf:
        raise InputError(f"the {name} time must be finite and at least 0 s, got {duration_s}")
    return duration_s


def get_units_per_dioptre(profile: Profile) -> float:
    return abs(profile.codes_per_dioptre) * LensScale(profile).units_per_code


def make_controller(
    name: str,
    profile: Profile,
    code: int,
    model: Path | None = None,
    tuning: FocusTuning | None = None,
) -> Controller:
    """Return the controller `name`, with the shipped model unless `model` is given.

    The lens is at `code`. Raises `InputError` for an unknown name or an invalid model.
    """
    try:
        policy = make_policy(name, get_units_per_dioptre(profile), model, tuning)
    except ModelInputError as error:
        raise InputError(str(error)) from error
    return Controller(policy, profile, code, tuning)

"""The controller's settings and its complete state."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Generic

from pdaf_models.observation import MeasurementFlags
from pdaf_models.policies.base import CycleState, State
from pdaf_models.tracking.continuous import ContinuousState
from pdaf_models.tracking.cycle import RunningCycle


class FocusMode(StrEnum):
    MANUAL = "manual"
    ONE_SHOT = "one-shot"
    CONTINUOUS = "continuous"


class FocusRange(StrEnum):
    NORMAL = "normal"
    """Infinity to macro. The lens follows a measurement beyond either end."""
    MACRO = "macro"
    """From a fifth of the macro dioptres inwards."""
    FULL = "full"
    """A contrast scan also covers the margins for drift."""


class FocusSpeed(StrEnum):
    NORMAL = "normal"
    FAST = "fast"


class Pause(StrEnum):
    NONE = "none"
    IMMEDIATE = "immediate"
    DEFERRED = "deferred"
    """Becomes `IMMEDIATE` when the running cycle ends."""


@dataclass(slots=True)
class Decision:
    target: int
    """The lens code to command."""
    state: State
    uncertainty_codes: float | None = None
    reason: str = ""


@dataclass(slots=True)
class PolicyState(Generic[CycleState]):
    """At most one of `cycle` and `continuous` is set."""

    cycle: RunningCycle[CycleState] | None = None
    continuous: ContinuousState[CycleState] | None = None


@dataclass(slots=True)
class ControllerState(Generic[CycleState]):
    limits: tuple[int, int]
    """The lowest and highest codes that may be commanded."""
    target: int
    position: float
    """Where `target` leaves the lens, given its backlash, in codes."""
    mode: FocusMode = FocusMode.ONE_SHOT
    state: State = State.IDLE
    reason: str = ""
    measurements: MeasurementFlags = MeasurementFlags.NOTHING
    is_starting: bool = False
    is_holding: bool = False
    """The lens is at a probe position of subject selection, and no policy runs."""
    policy_target: float = 0.0
    """The policy's last target, in units."""
    focus_range: FocusRange = FocusRange.NORMAL
    speed: FocusSpeed = FocusSpeed.NORMAL
    pause: Pause = Pause.NONE
    transition_time_s: float = 0.0
    hold_time_s: float | None = None
    """None selects the tuning's value for `speed`."""
    policy: PolicyState[CycleState] | None = None

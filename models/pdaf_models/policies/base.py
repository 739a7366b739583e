"""The interface of every focus policy.

A policy holds only constants and models. All that changes during a cycle is in a dataclass that
`start` returns and `step` updates, so a cycle can be inspected, saved and restored.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Generic, TypeVar

from pdaf_models.observation import MeasurementFlags, Observation

if TYPE_CHECKING:
    from pdaf_models.tracking.motion_filter import MotionFilter

CycleState = TypeVar("CycleState")


class State(StrEnum):
    IDLE = "idle"
    SCANNING = "scanning"
    FOCUSED = "focused"
    FAILED = "failed"


@dataclass(slots=True)
class PolicyOutput:
    target: float
    """The lens position to command, in units."""
    measurements: MeasurementFlags
    """The measurements required in the next frame."""
    state: State = State.SCANNING
    uncertainty: float | None = None
    """The expected distance from `target` to true focus in units, if the policy estimates it."""
    reason: str = ""
    """Why the policy is in `state`."""
    contrast_tolerances: tuple[float, ...] = ()
    """After a lock, the drops of fine and coarse log amplitude that precede a miss."""


@dataclass(frozen=True, slots=True)
class TravelLimits:
    """Lens positions in units. Focus is expected from `low` to `high`."""

    low: float
    high: float
    low_margin: float = 0.0
    high_margin: float = 0.0
    """How far beyond each end the lens may follow a measurement."""

    def clip(self, units: float) -> float:
        return min(max(units, self.low), self.high)

    def clip_to_margins(self, units: float) -> float:
        low, high = self.low - self.low_margin, self.high + self.high_margin
        return low if units < low else high if units > high else units

    def extend_to(self, units: float) -> "TravelLimits":
        """Return limits that expect focus as far as `units`, which must be within the margins."""
        low, high = min(self.low, units), max(self.high, units)
        margins = self.low_margin - (self.low - low), self.high_margin - (high - self.high)
        return TravelLimits(low, high, *margins)


class Policy(ABC, Generic[CycleState]):
    state_type: type[CycleState]
    initial_measurements = MeasurementFlags.PHASE
    max_frames = 58
    """A cycle that takes longer has failed. At 30 fps, this is under 2 s."""
    motion_filter: "MotionFilter | None" = None
    """Follows a subject in continuous mode. Without one, a scene change starts a new cycle."""

    @abstractmethod
    def start(self, position: float, limits: TravelLimits) -> CycleState:
        """Return the state of a new cycle, with the lens commanded to `position` units."""

    @abstractmethod
    def step(self, cycle: CycleState, observation: Observation) -> PolicyOutput:
        """Update `cycle` with one frame. An output that is not `SCANNING` ends the cycle."""

    def start_continuous(self, position: float, limits: TravelLimits) -> CycleState | None:
        """Return the state of the policy's own continuous mode, which never ends, if it has one."""
        return None


def make_terminal_output(
    target: float, focused: bool, reason: str, uncertainty: float | None = None
) -> PolicyOutput:
    """Return the output that ends a cycle with the lens at `target` units."""
    state = State.FOCUSED if focused else State.FAILED
    return PolicyOutput(target, MeasurementFlags.NOTHING, state, uncertainty, reason)

"""The settings and the result of subject selection."""

from dataclasses import dataclass
from enum import StrEnum

from pdaf_hw.window import Window


class Priority(StrEnum):
    """Which subject to focus on when the windows hold several depths."""

    NEAREST = "nearest"
    CENTRE = "centre"
    LARGEST = "largest"


class TrackingState(StrEnum):
    OFF = "off"
    TRACKING = "tracking"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class Selection:
    window: Window
    """The region to measure in this frame."""
    changed: bool = False
    """Another subject was selected, so a running cycle must restart."""
    tracking_state: TrackingState = TrackingState.OFF
    probe_code: int | None = None
    """If set, the subject is undecided: move the lens to this code and step no policy."""

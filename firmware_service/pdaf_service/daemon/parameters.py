"""The focus settings that a host can change and store, with their limits."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from pdaf_hw.storage.schema import AnyCase, Document
from pdaf_hw.window import DEFAULT_WINDOW, MAX_WINDOW_COUNT, Window
from pdaf_service.protocol.messages import MAX_WINDOW_WEIGHT, Rectangle

MAX_LIMIT_DIOPTRES = 1000
MAX_DURATION_S = 10


def _validate_window(sides: Rectangle) -> Rectangle:
    Window(*sides)
    return sides


def _validate_limits(limits: tuple[float, float]) -> tuple[float, float]:
    if not -MAX_LIMIT_DIOPTRES <= limits[0] <= limits[1] <= MAX_LIMIT_DIOPTRES:
        raise ValueError(
            f"give far then near in dioptres, the smaller first, within +-{MAX_LIMIT_DIOPTRES}; "
            f"got {limits[0]:g}, {limits[1]:g}"
        )
    return limits


def get_window_sides(window: Window) -> Rectangle:
    return float(window.x), float(window.y), float(window.width), float(window.height)


Mode = Annotated[Literal["manual", "auto", "continuous"], AnyCase]
WindowSides = Annotated[Rectangle, AfterValidator(_validate_window)]
Duration = Annotated[float, Field(ge=0, le=MAX_DURATION_S)]


class WindowSetting(Document):
    window: WindowSides
    weight: Annotated[int, Field(ge=1, le=MAX_WINDOW_WEIGHT)] = 1


WindowList = Annotated[tuple[WindowSetting, ...], Field(min_length=1, max_length=MAX_WINDOW_COUNT)]


class FocusParameters(Document):
    mode: Mode = "continuous"
    sensitivity: Annotated[Literal["normal", "low"], AnyCase] = "normal"
    windows: WindowList = Field(
        default_factory=lambda: (WindowSetting(window=get_window_sides(DEFAULT_WINDOW)),)
    )
    """In fractions of the user's image."""
    limits_dioptres: Annotated[tuple[float, float], AfterValidator(_validate_limits)] | None = None
    speed: Annotated[Literal["normal", "fast"], AnyCase] = "normal"
    range: Annotated[Literal["normal", "macro", "full"], AnyCase] = "normal"
    pause: Annotated[Literal["immediate", "deferred", "resume"], AnyCase] = "resume"
    transition_s: Duration = 0.0
    hold_s: Duration | None = None
    """None selects the default of `speed`."""
    priority: Annotated[Literal["default", "nearest", "centre", "largest"], AnyCase] = "default"
    track: bool = False

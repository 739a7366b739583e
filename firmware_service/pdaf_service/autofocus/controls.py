"""The engine's controls: libcamera's names and numbers, and a few more."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    ValidationError,
)

from pdaf_hw.errors import InputError
from pdaf_hw.window import MAX_WINDOW_COUNT, Window
from pdaf_service.controller import FocusMode, FocusRange, FocusSpeed, Pause
from pdaf_service.subjects.selection import Priority

MAX_DURATION_S = 10.0
MODES = (FocusMode.MANUAL, FocusMode.ONE_SHOT, FocusMode.CONTINUOUS)
RANGES = (FocusRange.NORMAL, FocusRange.MACRO, FocusRange.FULL)
SPEEDS = (FocusSpeed.NORMAL, FocusSpeed.FAST)
PAUSES = (Pause.IMMEDIATE, Pause.DEFERRED, Pause.NONE)
"""Each is indexed by libcamera's number."""

_EnumValue = BeforeValidator(lambda value: getattr(value, "value", value))
_TwoValued = Annotated[Literal[0, 1], _EnumValue]
_ThreeValued = Annotated[Literal[0, 1, 2], _EnumValue]
_Duration = Annotated[float, Field(ge=0, le=MAX_DURATION_S)]
_Rectangle = tuple[float, float, float, float]


class Controls(BaseModel):
    """A control that is absent stays as it is. None restores the default of the last three."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    AfMode: _ThreeValued | None = None
    AfTrigger: _TwoValued | None = None
    AfRange: _ThreeValued | None = None
    AfSpeed: _TwoValued | None = None
    AfMetering: _TwoValued | None = None
    AfPause: _ThreeValued | None = None
    AfWindows: Annotated[list[_Rectangle], Field(max_length=MAX_WINDOW_COUNT)] | None = None
    LensPosition: float | None = None
    AfWindowWeights: list[NonNegativeFloat] | None = None
    AfTrackWindow: bool | None = None
    AfPriority: Priority | None = None
    AfTransitionTime: _Duration | None = None
    AfHoldTime: _Duration | None = None


def parse_controls(controls: Mapping[str, Any]) -> Controls:
    """Return the validated `controls`. Raises `InputError`, which names the control."""
    try:
        return Controls.model_validate(dict(controls))
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        if name not in Controls.model_fields:
            hint = f"use {', '.join(Controls.model_fields)}"
            raise InputError(f"no control '{name}'", hint) from None
        raise InputError(f"{name}: {detail['msg']}, got {controls[name]!r}") from None


def convert_rectangle(name: str, rectangle: _Rectangle, size: tuple[int, int]) -> Window:
    """Return the window of a pixel rectangle, clipped to an image of `size`.

    Raises `InputError`, which starts with `name`, if no part of it is inside.
    """
    image_width, image_height = size
    x, y, width, height = rectangle
    left, right = max(x / image_width, 0), min((x + width) / image_width, 1)
    top, bottom = max(y / image_height, 0), min((y + height) / image_height, 1)
    if right <= left or bottom <= top:
        raise InputError(
            f"{name}: {rectangle} must cover part of the {image_width}x{image_height} image"
        )
    return Window(left, top, right - left, bottom - top)

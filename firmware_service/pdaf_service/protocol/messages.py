"""Requests and reports of the host protocols. The client imports this: no numpy or pydantic.

A report's field names are its keys on the wire, and a command's class name is its key in
recordings. tests/service/protocol/test_messages.py pins both.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self, get_args, get_origin

from pdaf_hw.errors import InputError
from pdaf_hw.window import WeightedWindow, Window

PROTOCOL_VERSION = 1
MODES = ("manual", "auto", "continuous")
SENSITIVITIES = ("normal", "low")
SPEEDS = ("normal", "fast")
RANGES = ("normal", "macro", "full")
PAUSE_ACTIONS = ("immediate", "deferred", "resume")
PRIORITIES = ("default", "nearest", "centre", "largest")
TOPICS = ("state", "lens", "frame", "subject")
STILL_FORMATS = ("jpg", "dng")
UPLOAD_KINDS = ("profile", "actor")
RESET_SCOPES = ("settings", "presets", "uploads", "factory")
MAX_WINDOW_WEIGHT = 99
MAX_PRESET_INDEX = 127
MAX_BRACKET_COUNT = 32
MAX_UPLOAD_CHUNK_BYTES = 162
"""In base64 this fits a line with any sequence number and offset."""
MAX_PREVIEW_LINE_BYTES = 512 << 10
UNKNOWN = "-"

Rectangle = tuple[float, float, float, float]
"""x, y, width and height, in fractions of the user's image."""


class Refusal(InputError):
    """A request that was not executed. `code` is the word after ERR."""

    def __init__(self, code: str, message: str):
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class SetMode:
    mode: str


@dataclass(frozen=True)
class SetSensitivity:
    sensitivity: str


@dataclass(frozen=True)
class SetParameter:
    """Set one tracking parameter, named by its key in `Settings`."""

    name: str
    value: str | float | bool | None


@dataclass(frozen=True)
class Trigger:
    pass


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class SetWindow:
    window: Window


@dataclass(frozen=True)
class SetWindows:
    windows: tuple[WeightedWindow, ...]


@dataclass(frozen=True)
class SetLimits:
    dioptres: tuple[float, float] | None
    """Far and near; None for the lens's whole range."""


@dataclass(frozen=True)
class MoveToCode:
    code: int
    manual: bool = False
    """Also select manual mode, unless the move is refused."""


@dataclass(frozen=True)
class MoveToDioptres:
    dioptres: float
    manual: bool = False


@dataclass(frozen=True)
class RecallPreset:
    index: int


@dataclass(frozen=True)
class InitialiseLens:
    """Reopen the lens, and drive it to its commanded position again."""


Command = (
    SetMode
    | SetSensitivity
    | SetParameter
    | Trigger
    | Cancel
    | SetWindow
    | SetWindows
    | SetLimits
    | MoveToCode
    | MoveToDioptres
    | RecallPreset
    | InitialiseLens
)
"""A request that takes effect at once."""


@dataclass(frozen=True)
class SaveRecording:
    pass


@dataclass(frozen=True)
class RenderPreview:
    pass


@dataclass(frozen=True)
class RenderImage:
    centre: tuple[float, float] | None = None
    """The centre of a 1:1 crop; None for the whole image, reduced."""


@dataclass(frozen=True)
class SetExposure:
    exposure_ms: float | None
    """None for automatic exposure."""
    gain: float | None = None


@dataclass(frozen=True)
class SetStandby:
    enabled: bool


@dataclass(frozen=True)
class MeasureSharpness:
    window: Window | None = None
    """None for the first focus window."""


@dataclass(frozen=True)
class CaptureStill:
    still_format: str = "jpg"
    focus_first: bool = False
    bracket: tuple[int, float, float] | None = None
    """The number of stills, and the far and near ends in dioptres."""
    download: bool = False
    """Keep the stills for `ReadStill`, and not in the capture directory."""


@dataclass(frozen=True)
class ReadStill:
    name: str
    offset: int


@dataclass(frozen=True)
class StoreSettings:
    pass


@dataclass(frozen=True)
class Reset:
    scope: str


@dataclass(frozen=True)
class SetPreset:
    index: int


@dataclass(frozen=True)
class ClearPreset:
    index: int


@dataclass(frozen=True)
class CommitUpload:
    pass


DeferredCommand = (
    SaveRecording
    | RenderPreview
    | RenderImage
    | SetExposure
    | SetStandby
    | MeasureSharpness
    | CaptureStill
    | ReadStill
    | StoreSettings
    | Reset
    | SetPreset
    | ClearPreset
    | CommitUpload
)
"""A request that needs a frame, a device or the disk, and is answered on completion."""


def make_word(text: str) -> str:
    """Return a name from a user's file as one word of a reply, of at most 32 characters."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", text)[:32]


def format_value(value: Any) -> str:
    """Return `value` as one word of a reply."""
    if isinstance(value, tuple):
        return ",".join(map(format_value, value))
    if isinstance(value, float):
        # Fixed point and of bounded length, so that a host needs only a small buffer.
        return f"{value:z.3f}" if math.isfinite(value) and abs(value) < 1e5 else UNKNOWN
    if isinstance(value, bool):
        return str(int(value))
    return UNKNOWN if value is None else str(value)


@cache
def _make_parser(annotation: Any) -> Callable[[str], Any]:
    """Return the inverse of `format_value` for values of type `annotation`."""
    if get_origin(annotation) is tuple:
        return lambda text: tuple(map(_make_parser(get_args(annotation)[0]), text.split(",")))
    if type(None) in get_args(annotation):
        return lambda text: None if text == UNKNOWN else _make_parser(get_args(annotation)[0])(text)
    return (lambda text: text == "1") if annotation is bool else annotation


@dataclass(frozen=True)
class Report:
    """Sent as `key=value` words. A reader skips unknown keys."""

    def to_text(self, *keys: str) -> str:
        """Return the fields named in `keys`, or all fields."""
        return " ".join(f"{key}={format_value(getattr(self, key))}" for key in keys or vars(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `key=value` words. Fields that `text` lacks keep their defaults."""
        values = dict(word.split("=", 1) for word in text.split() if "=" in word)
        types: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        return cls(**{key: _make_parser(types[key])(values[key]) for key in types if key in values})


@dataclass(frozen=True)
class Identity(Report):
    product: str = "pdaf"
    protocol: int = PROTOCOL_VERSION
    version: str = ""
    controller: str = ""
    module: str | None = None
    codes: tuple[int, int] | None = None
    unit: str | None = None
    """The serial number of this camera."""
    profile: str | None = None
    """`nominal`, or the first 12 hex digits of the profile file's SHA-256."""
    actor: str | None = None
    """`shipped`, or the first 12 hex digits of the model file's SHA-256."""


@dataclass(frozen=True)
class Status(Report):
    state: str = "idle"
    """idle, scanning, focused, failed, fault or standby."""
    fault: str = "none"
    """none, camera, frames or lens."""
    cycle: int = 0
    """Counts triggers, to match a terminal state to its trigger."""
    mode: str = "manual"
    sensitivity: str = "normal"
    lens: int | None = None
    dioptres: float | None = None
    moving: bool = False
    frame: int = 0
    shift: float | None = None
    confidence: float | None = None
    window: Rectangle = (0.0, 0.0, 1.0, 1.0)
    """The first focus window."""
    limits: tuple[float, float] | None = None
    """Far and near, in dioptres."""
    source: str = "phase"
    """The focus signal in use: phase or contrast."""


@dataclass(frozen=True)
class Settings(Report):
    """The settings that `Status` has no room for."""

    speed: str = "normal"
    range: str = "normal"
    pause: str = "resume"
    transition_s: float = 0.0
    hold_s: float | None = None
    priority: str = "default"
    track: bool = False
    window_count: int = 1
    exposure_ms: float | None = None
    gain: float | None = None
    rotation: int = 0
    standby: bool = False
    preset: int | None = None
    """The index of the last preset that was recalled."""


@dataclass(frozen=True)
class WindowEntry(Report):
    window_count: int = 1
    index: int = 0
    window: Rectangle = (0.0, 0.0, 1.0, 1.0)
    weight: int = 1


@dataclass(frozen=True)
class Tracking(Report):
    subject: str = "off"
    """off, tracking or lost."""
    lost_count: int = 0
    """Counts transitions to `lost`, modulo 65536."""
    window: Rectangle | None = None
    """The tracked window."""
    subject_count: int = 0
    """The number of subjects that the detector reports."""


@dataclass(frozen=True)
class Subject(Report):
    subject_count: int = 0
    index: int = 0
    label: str = ""
    score: float = 0.0
    box: Rectangle = (0.0, 0.0, 1.0, 1.0)
    distance_m: float | None = None
    selected: bool = False


@dataclass(frozen=True)
class MediaCounters(Report):
    video: str = "off"
    """off, starting, running or failed."""
    video_frames: int = 0
    video_dropped: int = 0
    stills: int = 0


@dataclass(frozen=True)
class Sharpness(Report):
    sharpness: float = 0.0
    """RMS gradient, in percent of the mean signal level."""
    frame: int = 0
    moving: bool = False
    """The lens moved during that frame's exposure."""


@dataclass(frozen=True)
class Counters(Report):
    """Since the daemon started, modulo 10^8, except for `loop_us`."""

    uptime_s: int = 0
    frames: int = 0
    dropped: int = 0
    corrupt: int = 0
    faults: int = 0
    retries: int = 0
    lens_crc: int = 0
    requests: int = 0
    repeats: int = 0
    host_crc: int = 0
    unsent: int = 0
    unsaved: int = 0
    loop_us: tuple[int, int, int] = (0, 0, 0)
    """From a frame's arrival to its move: median, p99 and maximum of the latest frames."""


@dataclass(frozen=True)
class Event:
    topic: str
    """One of `TOPICS`."""
    status: Status
    """Only the fields in `EVENT_FIELDS[topic]` are set."""
    tracking: Tracking | None = None
    """Set for the topic `subject`, in place of `status`."""


EVENT_FIELDS = {
    "state": ("state", "fault", "cycle", "mode"),
    "lens": ("lens", "dioptres"),
    "frame": ("frame", "state", "lens", "dioptres", "shift", "confidence"),
    "subject": ("subject", "lost_count", "window"),
}


@dataclass(frozen=True)
class Preview:
    """A reduced image, with the phase map that covers it in equal cells."""

    frame: int
    width: int
    height: int
    grey: bytes
    """8-bit pixels with display gamma, row by row. Empty if the camera gives no image."""
    shift: list[list[float]]
    confidence: list[list[float]]
    """Both are [row][column], and empty for a sensor without phase detection."""

"""The messages of a recording. An alias is the key in the file, and must never change.

The attributes of `ContrastMessage`, `ObservationMessage` and `DecisionMessage` are those of the
classes that they record. A key that is absent from format 1 has a default.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pdaf_calibration.profile import Profile
from pdaf_models.observation import FEATURES, Contrast, Observation, PhaseStatus
from pdaf_service.controller import FocusMode, State
from pdaf_service.subjects.selection import Priority, TrackingState

UNITS = "normalised lens units (600 over the focus range)"
CODES = "lens codes"
ENERGY = "gradient energy over squared brightness"
FRACTION = "fraction of the image"


def define_field(key: str, description: str, unit: str | None = None, default: Any = ...) -> Any:
    """Return a field that is stored under `key`. Its schema states `description` and `unit`."""
    extra: dict[str, Any] = {"unit": unit} if unit else {}
    return Field(default, alias=key, description=description, json_schema_extra=extra)


class Message(BaseModel):
    model_config = ConfigDict(
        populate_by_name=True, from_attributes=True, defer_build=True, ser_json_inf_nan="strings"
    )


class SetupMessage(Message):
    version: str = define_field("version", "The version of pdaf")
    controller: str = define_field("controller", "The controller's name")
    model_sha256: str | None = define_field("model_sha256", "Of a user's model", default=None)
    profile: Profile = define_field("profile", "The module's calibration")
    tuning: dict[str, Any] | None = define_field("tuning", "The thresholds", default=None)


class ContrastMessage(Message):
    fine: float = define_field("fine", "At full resolution", ENERGY)
    coarse: float = define_field("coarse", "Binned 3x", ENERGY)
    very_coarse: float = define_field("broad", "Binned 9x", ENERGY)
    trimmed: float = define_field("calm", "The trimmed mean of fine", ENERGY)
    shading_corrected: float = define_field("even", "fine, corrected for lens shading", ENERGY)
    tiles: tuple[float, ...] = define_field("tiles", "fine in each tile, then coarse", ENERGY)
    clipped: bool = define_field("clipped", "The window has saturated highlights")
    pixels: int = define_field("pixels", "The number of pixels measured")
    brightness: float = define_field("brightness", "The mean above black", "DN")
    dark: bool = define_field("dark", "The window has no signal", default=False)


class ObservationMessage(Message):
    lens: float = define_field("lens", "The lens position during the exposure", UNITS)
    pending: bool = define_field("pending", "A move is not in effect yet", default=False)
    shift: float = define_field("shift", "The phase shift", "columns, or grid counts", 0.0)
    features: tuple[float, ...] | None = define_field(
        "features", f"In order: {', '.join(FEATURES)}", f"moves and errors in {UNITS}", None
    )
    paper_defocus: float | None = define_field("paper_move", "The paper's defocus", UNITS, None)
    contrast: ContrastMessage | None = define_field("contrast", "If measured", default=None)
    grid_cells: tuple[tuple[float, float], ...] | None = define_field(
        "grid_cells", "The defocus and raw confidence of each cell", UNITS, None
    )
    time_s: float = define_field("time_s", "The middle of the exposure", "s", 0.0)
    horizon_s: float = define_field("horizon_s", "Until a new move takes effect", "s", 1 / 30)
    settling: bool = define_field("settling", "The lens may have been moving", default=False)
    extra_delay_frames: float = define_field(
        "extra_delay_frames", "The estimated delay beyond the profile's", "frames", 0.0
    )
    lens_by_delay: tuple[float, ...] = define_field(
        "lens_by_delay", "lens, under each hypothesis of the delay", UNITS, ()
    )
    delay_probabilities: tuple[float, ...] = define_field(
        "delay_probabilities", "Of each hypothesis", "probability", ()
    )
    lens_unknown: bool = define_field("lens_unknown", "The position is lost", default=False)
    phase_status: PhaseStatus = define_field(
        "phase_status", "Whether phase follows the lens", default=PhaseStatus.VERIFIED
    )
    phase_gain: float = define_field("phase_gain", "Measured over true defocus", "ratio", 1.0)

    def to_observation(self) -> Observation:
        contrast = self.contrast and Contrast(**vars(self.contrast))
        fields: dict[str, Any] = vars(self) | {"contrast": contrast}
        return Observation(**fields)


class DecisionMessage(Message):
    target: int = define_field("target", "The position to command", CODES)
    state: State = define_field("state", "The focus state")
    uncertainty_codes: float | None = define_field(
        "uncertainty_codes", "The expected distance from target to true focus", CODES, None
    )
    reason: str = define_field("reason", "Why the controller is in this state", default="")


class WindowMessage(Message):
    x: float = define_field("x", "The left edge, in the sensor's readout", FRACTION)
    y: float = define_field("y", "The top edge", FRACTION)
    width: float = define_field("width", "The width", FRACTION)
    height: float = define_field("height", "The height", FRACTION)
    weight: float | None = define_field("weight", "Of a configured window", "ratio", None)


class StartMessage(Message):
    """A snapshot. The other keys of `Controller.get_state()` are stored beside these."""

    model_config = ConfigDict(extra="allow")

    mode: FocusMode = define_field("mode", "The focus mode")
    limits: tuple[int, int] = define_field("limits", "The lowest and highest position", CODES)
    target: int = define_field("target", "The last position commanded", CODES)
    position: float = define_field("position", "target, after backlash", CODES)
    aim: float | None = define_field("aim", "position; absent while idle", UNITS, None)
    commanded: bool = define_field("commanded", "A command changed the state before this step")
    command: str | None = define_field("command", "The last such command", default=None)


class StepMessage(Message):
    index: int = define_field("index", "Counts the controller's steps")
    since: int = define_field("since", "The index of the latest step that has a start")
    frame: int = define_field("frame", "The frame's sequence number")
    timestamp_ns: int | None = define_field("timestamp_ns", "On the camera's clock", "ns", None)
    measured: int = define_field("needs", "Bits: 1 phase, 2 paper, 4 contrast, 8 cells")
    observation: ObservationMessage = define_field("observation", "The controller's input")
    decision: DecisionMessage = define_field("decision", "The controller's output")
    lens_dioptres: float | None = define_field(
        "lens_dioptres", "The lens position during the exposure", "dioptres", None
    )
    confidence: float | None = define_field("confidence", "Of the phase", "probability", None)
    window: WindowMessage | None = define_field("window", "The region measured", default=None)
    windows: list[WindowMessage] | None = define_field(
        "windows", "The configured windows, with each start and each change", default=None
    )
    priority: Priority | None = define_field("priority", "The subject priority", default=None)
    tracking: TrackingState | None = define_field("tracking", "The tracker's state", default=None)
    start: StartMessage | None = define_field("start", "The state before this step", default=None)


class FaultMessage(Message):
    kind: str = define_field("fault", "camera, frames, lens or crash")
    message: str = define_field("cause", "The error message")


class TrafficMessage(Message):
    direction: str = define_field("direction", "Relative to the daemon")
    data: str = define_field("data", "The first bytes of a read or write, as Latin-1")


class CommandMessage(Message):
    """The only key is the command's name, and its value holds the arguments."""


class TimeMessage(Message):
    sec: int = define_field("sec", "Since 1970", "s")
    nsec: int = define_field("nsec", "The remainder", "ns")


class ThumbnailMessage(Message):
    """The fields of Foxglove's CompressedImage."""

    timestamp: TimeMessage = define_field("timestamp", "The time of the frame's step")
    frame_id: str = define_field("frame_id", "Always camera", default="camera")
    data: str = Field(description="The image file", json_schema_extra={"contentEncoding": "base64"})
    format: Literal["jpeg"] = define_field("format", "Always jpeg", default="jpeg")


MESSAGE_TYPES: dict[str, type[Message]] = {
    "setup": SetupMessage,
    "step": StepMessage,
    "command": CommandMessage,
    "fault": FaultMessage,
    "serial": TrafficMessage,
    "socket": TrafficMessage,
    "thumbnail": ThumbnailMessage,
}

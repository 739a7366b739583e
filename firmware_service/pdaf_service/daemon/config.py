"""The daemon's configuration file. deploy/pdaf.toml shows every key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pdaf_hw.drivers.settings import CameraSettings, LensSettings
from pdaf_hw.module import list_built_in_modules
from pdaf_hw.storage.schema import AnyCase, Document, load_toml, validate_document
from pdaf_models.tuning import FocusTuning
from pdaf_service.daemon.parameters import FocusParameters, WindowSetting, WindowSides
from pdaf_service.media.settings import CaptureSettings, VideoSettings, is_url
from pdaf_service.protocol.registry import HOST_PROTOCOLS
from pdaf_service.subjects.detector_settings import DetectorSettings

ViscaPosition = Annotated[int, Field(ge=0, le=0xFFFF)]


def _validate_protocol(name: str) -> str:
    if name not in HOST_PROTOCOLS:
        raise ValueError(f"must be {' or '.join(map(repr, HOST_PROTOCOLS))}, got {name!a:.60}")
    return name


class FocusSettings(FocusParameters):
    profile: Path | None = None
    controller: Annotated[str, AnyCase] = "actor"
    model: Path | None = None
    window: WindowSides | None = None
    """Short for `windows` with one entry."""
    park_dioptres: float = 0.0
    tuning: FocusTuning | None = None

    @model_validator(mode="after")
    def _validate_windows(self) -> Self:
        if self.window and "windows" in self.model_fields_set:
            raise ValueError("give window or windows, not both")
        return self

    def get_parameters(self) -> FocusParameters:
        """Return the settings that a host can change."""
        values = {key: getattr(self, key) for key in FocusParameters.model_fields}
        if self.window:
            values["windows"] = (WindowSetting(window=self.window),)
        return FocusParameters(**values)


class ImageSettings(Document):
    rotation: Literal[0, 90, 180, 270] | None = None
    """Clockwise degrees from the sensor's readout to the user's image."""


class HostSettings(Document):
    port: str | None = None
    baud: Annotated[int, Field(ge=300, le=4_000_000)] | None = None
    protocol: Annotated[str, AnyCase, AfterValidator(_validate_protocol)] = "native"
    visca_positions: tuple[ViscaPosition, ViscaPosition] | None = None
    visca_address: Annotated[int, Field(ge=1, le=7)] | None = None
    socket: Path | None = None
    unit: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,32}$")] | None = None
    """What ID reports. Defaults to the profile's serial number."""
    allow_uploads: bool = False

    @property
    def effective_baud(self) -> int:
        return self.baud or HOST_PROTOCOLS[self.protocol].default_baud

    @model_validator(mode="after")
    def _validate_positions(self) -> Self:
        if self.visca_positions and self.visca_positions[0] == self.visca_positions[1]:
            raise ValueError("visca_positions is [infinity, macro], two different numbers")
        return self


class RecorderSettings(Document):
    folder: Path | None = None
    ring_seconds: Annotated[float, Field(ge=1, le=300)] = 30.0
    quota_mb: Annotated[float, Field(ge=4, le=1e6)] = 200.0
    continuous: bool = False
    thumbnails: bool = False


class StateSettings(Document):
    directory: Path | None = None
    """Holds the stored settings, the presets and the uploads."""


class Config(Document):
    format: Literal[1, 2] = 2
    """In format 1, `image.rotation` defaults to 0; in format 2, to the module's rotation."""
    camera: CameraSettings = Field(default_factory=CameraSettings)
    lens: LensSettings = Field(default_factory=LensSettings)
    focus: FocusSettings = Field(default_factory=FocusSettings)
    image: ImageSettings = Field(default_factory=ImageSettings)
    host: HostSettings = Field(default_factory=HostSettings)
    recorder: RecorderSettings = Field(default_factory=RecorderSettings)
    state: StateSettings = Field(default_factory=StateSettings)
    video: VideoSettings = Field(default_factory=VideoSettings)
    capture: CaptureSettings = Field(default_factory=CaptureSettings)
    detector: DetectorSettings | None = None

    @model_validator(mode="after")
    def _validate_ports(self) -> Self:
        host, lens = self.host.port, self.lens.port
        if host and lens and Path(host).resolve() == Path(lens).resolve():
            raise ValueError(f"host.port and lens.port are one device, {host}")
        return self

    def get_rotation(self, module_rotation: int) -> int:
        """Return the clockwise degrees from the sensor's readout to the user's image."""
        if self.image.rotation is not None:
            return self.image.rotation
        return module_rotation if self.format >= 2 else 0


def load_config(path: Path | None, overrides: dict[str, dict[str, Any]]) -> Config:
    """Return the file at `path`, if any, with `overrides` applied. None overrides nothing.

    Raises `InputError` or `OSError`.
    """
    tables: dict[str, Any] = {}
    if path:  # a file without a `format` key predates format 2
        tables = {"format": 1} | load_toml(path, Config).model_dump(exclude_unset=True)
        _resolve_paths(tables, path.parent)
    for name, table in overrides.items():
        if given := {key: value for key, value in table.items() if value is not None}:
            tables[name] = (tables.get(name) or {}) | given
    return validate_document(Config, tables, path or "options")


def _resolve_paths(tables: dict[str, Any], directory: Path) -> None:
    """Make each relative path in `tables` relative to `directory`."""
    for name, table in tables.items():
        for key, value in table.items() if isinstance(table, dict) else ():
            if isinstance(value, Path):
                table[key] = directory / value.expanduser()
            elif isinstance(value, str) and _is_file_name(f"{name}.{key}", value):
                table[key] = str(directory / Path(value).expanduser())


def _is_file_name(key: str, value: str) -> bool:
    """Whether `value`, of a key that also takes built-in names or URLs, names a file."""
    match key:
        case "camera.module":
            return value.lower() not in list_built_in_modules()
        case "video.output":
            return not is_url(value)
        case "detector.model":
            return value.lower() != "faces"
    return False

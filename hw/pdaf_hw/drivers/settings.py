"""The settings that select and configure a camera and a lens."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from pdaf_hw.drivers.backends import CAMERA_BACKENDS, LENS_BACKENDS
from pdaf_hw.layout import Size
from pdaf_hw.storage.schema import Document, validate_document


def _make_backend_validator(backends: Iterable[str]) -> AfterValidator:
    names = ("auto", *backends)

    def validate_backend(name: str) -> str:
        if name.lower() not in names:
            raise ValueError(f"must be one of {', '.join(names)}, got {name!a:.60}")
        return name.lower()

    return AfterValidator(validate_backend)


def _convert_number_to_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"\s*(\d+)\s*[xX×]\s*(\d+)\s*", value):
        return match.groups()
    raise ValueError(f"'{value}' is not WIDTHxHEIGHT")


class CameraSettings(Document):
    """The daemon's [camera] table. The defaults select the only attached camera."""

    backend: Annotated[str, _make_backend_validator(CAMERA_BACKENDS)] = "auto"
    module: str | None = None
    """A built-in name or a TOML file. Defaults to the built-in module of the attached sensor."""
    device: Annotated[str | None, BeforeValidator(_convert_number_to_text)] = None
    """A media or video node for V4L2; a camera number for picamera2."""
    mode: Annotated[Size | None, BeforeValidator(_parse_size)] = None
    fps: Annotated[float, Field(ge=3, le=1000)] = 30.0
    """Clamped to the range of the sensor mode."""
    exposure_ms: Annotated[float, Field(gt=0, le=1000)] | None = None
    """A fixed exposure time. None selects automatic exposure."""
    gain: Annotated[float, Field(ge=1, le=256)] | None = None
    """The analogue gain of a fixed exposure. Defaults to the minimum."""

    @model_validator(mode="after")
    def _validate_exposure(self) -> Self:
        if self.gain is not None and self.exposure_ms is None:
            raise ValueError("gain needs exposure_ms, because automatic exposure sets the gain")
        if self.exposure_ms is not None and self.exposure_ms * self.fps > 1000:
            raise ValueError(
                f"exposure_ms={self.exposure_ms:g} is longer than a frame at {self.fps:g} fps; "
                "lower fps"
            )
        return self

    def replace_exposure(self, exposure_ms: float | None, gain: float | None) -> "CameraSettings":
        """Return a copy with the given exposure. Raises `InputError` if it is invalid."""
        table = self.model_dump() | {"exposure_ms": exposure_ms, "gain": gain}
        return validate_document(CameraSettings, table, "exposure")


class LensSettings(Document):
    """The daemon's [lens] table. The defaults select the camera's I2C VCM."""

    backend: Annotated[str, _make_backend_validator(LENS_BACKENDS)] = "auto"
    """`auto` selects the serial bridge if `port` is set, and V4L2 otherwise."""
    port: str | None = None
    baud: PositiveInt = 115200
    device: str | None = None
    """The VCM's V4L2 sub-device, if it is not the one linked to the camera."""

    @model_validator(mode="after")
    def _validate_backend(self) -> Self:
        if self.backend == "serial" and not self.port:
            raise ValueError("a serial lens needs its port")
        if self.port and (self.device or self.backend == "v4l2"):
            raise ValueError("a lens is on a serial port or a V4L2 device, not both")
        return self


def is_v4l2_node(path: str | Path) -> bool:
    """Test the name only, because opening a serial port resets some microcontrollers."""
    return Path(path).resolve().name.startswith(("v4l-subdev", "video"))

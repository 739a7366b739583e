"""The description of a camera module: its frame format, phase data and nominal optics."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    StringConstraints,
    model_validator,
)

from pdaf_hw.errors import InputError
from pdaf_hw.layout import Layout, Side, Size
from pdaf_hw.storage.schema import Document, load_toml

BUILT_IN_DIRECTORY = Path(__file__).with_name("modules")

Crop = tuple[NonNegativeInt, NonNegativeInt, Side, Side]
"""x, y, width and height on the full pixel array, before any binning."""


def _convert_to_upper_case(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


BayerOrder = Annotated[
    Literal["RGGB", "GRBG", "GBRG", "BGGR"], BeforeValidator(_convert_to_upper_case)
]


class SensorMode(Document):
    """One readout mode of a sensor."""

    size: Size
    crop: Crop | None = None
    readout_ms: PositiveFloat | None = None


class Module(Document):
    """PD pixels if it has a `layout`, an on-chip phase grid if it has a `grid`, else neither."""

    format: Literal[1] = 1
    name: Annotated[str, Field(min_length=1)]
    sensor_names: tuple[Annotated[str, StringConstraints(to_lower=True)], ...] = ()
    """The kernel drivers' names for this sensor. If empty, any sensor is accepted."""
    infrared_sensor_names: tuple[Annotated[str, StringConstraints(to_lower=True)], ...] = ()
    """The `sensor_names` without an infrared filter, whose phase is invalid under infrared."""
    sensor: Size
    """The size of the frames."""
    crop: Crop | None = None
    """The frames' area on the pixel array. If given, a driver with another crop is rejected."""
    readout_ms: PositiveFloat | None = None
    """The time from the first row's readout to the last row's."""
    other_modes: tuple[SensorMode, ...] = ()
    """Further modes in which this description holds."""
    bayer: BayerOrder | None = None
    """The colour order of the unflipped readout."""
    rotation: Literal[0, 90, 180, 270] = 0
    """The clockwise rotation in degrees from the unflipped readout to the upright image."""
    gain_model: tuple[float, float, float, float] | None = None
    """[a, b, c, d] in analogue gain = (a * code + b) / (c * code + d)."""
    unity_digital_gain: NonNegativeInt | None = None
    """The value of V4L2's digital gain control that means 1. Defaults to the driver's default."""
    black_level: NonNegativeInt = 64
    white_level: Annotated[int, Field(gt=0, le=0xFFFF)] = 1023
    layout: Layout | None = None
    grid: Size | None = None
    """Columns and rows of the on-chip phase grid."""
    grid_line: NonNegativeInt = 2
    """Which line of the embedded data holds the grid, counting from 0."""
    grid_min_confidence: Annotated[float, Field(ge=0, le=2047)] = 16.0
    """Grid cells with a lower raw confidence are ignored."""
    lens_range: tuple[int, int] = (0, 600)
    infinity_code: float | None = None
    macro_code: float | None = None
    """Infinity and macro default to the ends of `lens_range`."""
    macro_dioptres: PositiveFloat = 10.0
    dcc: float | None = None
    """Nominal lens codes to move per column of shift, or per count of grid phase."""
    frame_delay: NonNegativeInt = 2
    """Frames exposed at the previous position after a move is sent."""

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.black_level >= self.white_level:
            raise ValueError(
                f"black_level={self.black_level} must be below white_level={self.white_level}"
            )
        if self.lens_range[0] >= self.lens_range[1]:
            raise ValueError(f"lens_range must be [lowest, highest], got {list(self.lens_range)}")
        low, high = self.lens_range
        infinity = low if self.infinity_code is None else self.infinity_code
        macro = high if self.macro_code is None else self.macro_code
        if not (low <= infinity <= high and low <= macro <= high):
            raise ValueError(
                f"infinity_code={infinity:g} and macro_code={macro:g} must lie inside lens_range "
                f"[{low}, {high}]"
            )
        if infinity == macro:
            raise ValueError(f"infinity_code and macro_code must differ, got {macro:g} for both")
        if self.layout and self.grid:
            raise ValueError("a module has a layout or a grid, not both")
        if self.layout and self.layout.sensor != self.sensor:
            raise ValueError(
                f"layout.sensor={list(self.layout.sensor)} must equal sensor={list(self.sensor)}"
            )
        if self.dcc == 0:
            raise ValueError("dcc cannot be 0")
        if self.layout and self.other_modes:
            raise ValueError("a layout holds in one mode only; describe each mode in its own file")
        if self.gain_model:
            a, b, c, d = self.gain_model
            if a * d <= b * c:
                raise ValueError(f"gain_model={list(self.gain_model)} must increase with the code")
        return self

    @property
    def modes(self) -> tuple[SensorMode, ...]:
        """Every mode, starting with the selected one."""
        selected = SensorMode(size=self.sensor, crop=self.crop, readout_ms=self.readout_ms)
        return selected, *self.other_modes

    @property
    def full_size(self) -> tuple[int, int]:
        """The frame size of the mode with the most pixels."""
        return max((mode.size for mode in self.modes), key=lambda size: size[0] * size[1])

    def select_mode(self, size: tuple[int, int] | None) -> Self:
        """Return this module in the mode of `size`; windows and the grid cover that mode's crop.

        Raises `InputError` if no mode has that size.
        """
        if size is None or size == self.sensor:
            return self
        modes = self.modes
        for mode in modes:
            if mode.size == size:
                others = tuple(other for other in modes if other is not mode)
                fields = {"sensor": size, "crop": mode.crop, "readout_ms": mode.readout_ms}
                return self.model_copy(update=fields | {"other_modes": others})
        sizes = ", ".join(format_size(mode.size) for mode in modes)
        raise InputError(f"{self.name} is not described at {format_size(size)}", f"use {sizes}")


def format_size(size: tuple[int, int]) -> str:
    """Return `size` as WIDTHxHEIGHT."""
    return f"{size[0]}x{size[1]}"


def list_built_in_modules() -> list[str]:
    """Return the names of the built-in modules, sorted."""
    return sorted(path.stem for path in BUILT_IN_DIRECTORY.glob("*.toml"))


def load_module(name_or_path: str | Path) -> Module:
    """Return a built-in module by name, or read a TOML file. Raises `InputError`."""
    name = str(name_or_path).lower()
    if name in list_built_in_modules():
        return load_toml(BUILT_IN_DIRECTORY / f"{name}.toml", Module)
    if not Path(name_or_path).is_file():
        names = ", ".join(list_built_in_modules())
        raise InputError(f"no module '{name_or_path}': give a TOML file, or one of {names}")
    return load_toml(Path(name_or_path), Module)


def find_module_for_sensor(sensor_name: str) -> Module:
    """Return the built-in module for the kernel's `sensor_name`. Raises `InputError`."""
    for name in list_built_in_modules():
        module = load_module(name)
        if sensor_name in module.sensor_names:
            return module
    raise InputError(
        f"no built-in module describes the sensor '{sensor_name}'",
        "describe it in a TOML file, as docs/hardware.md shows, and give that as the module",
    )

"""Validation of a driver's stream against a module, and conversion to the unflipped readout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar
from weakref import WeakSet

from pdaf_hw.devices import Frame, PhaseGrid
from pdaf_hw.errors import InputError
from pdaf_hw.module import Crop, Module, format_size
from pdaf_hw.sensor.raw_buffer import RawFormat

KeyT = TypeVar("KeyT")

CROP_TOLERANCE_PIXELS = 16
"""Driver versions differ by a few rows, which moves PD sites but not a grid or a window."""


@dataclass(frozen=True)
class StreamFormat:
    """A configured raw stream, as its driver reports it."""

    format_name: str
    """libcamera's name, such as SRGGB10_CSI2P."""
    size: tuple[int, int]
    stride: int
    crop: Crop | None = None
    hflip: bool = False
    vflip: bool = False


def flip_bayer_order(bayer: str, hflip: bool, vflip: bool) -> str:
    """Return the colour order of `bayer` after the flips."""
    return "".join(bayer[index ^ hflip ^ 2 * vflip] for index in range(4))


def get_flip_slices(hflip: bool, vflip: bool) -> tuple[slice, slice]:
    """Return the row and column slices that apply, or undo, the flips."""
    return slice(None, None, -1 if vflip else 1), slice(None, None, -1 if hflip else 1)


def unflip_grid(grid: PhaseGrid, hflip: bool, vflip: bool) -> PhaseGrid:
    """Reorder the cells of a flipped readout. As in libcamera, the phase keeps its sign."""
    slices = get_flip_slices(hflip, vflip)
    return PhaseGrid(grid.phase[slices].copy(), grid.confidence[slices].copy())


def resolve_raw_format(module: Module, stream: StreamFormat, uncached: bool = False) -> RawFormat:
    """Return the format that reads `stream` as `module`'s unflipped frame.

    Raises `InputError` if the size, crop, bit depth or colour order contradicts `module`.
    """
    if stream.size != module.sensor:
        raise InputError(
            f"the camera delivers {format_size(stream.size)}, but {module.name} is described at "
            f"{format_size(module.sensor)}"
        )
    if module.crop and stream.crop:
        pairs = zip(module.crop, stream.crop, strict=True)
        error_pixels = max(abs(expected - actual) for expected, actual in pairs)
        if error_pixels > (0 if module.layout else CROP_TOLERANCE_PIXELS):
            raise InputError(
                f"the sensor is cropped to {list(stream.crop)}, but {module.name} is described "
                f"at {list(module.crop)}"
            )
    raw_format = RawFormat.parse(stream.format_name, module, stream.stride)
    bit_depth = int(stream.format_name[5:7])
    if bit_depth not in (16, module.white_level.bit_length()):
        raise InputError(
            f"the camera delivers {bit_depth}-bit pixels, but {module.name} has white_level "
            f"{module.white_level}"
        )
    bayer = flip_bayer_order(raw_format.bayer, stream.hflip, stream.vflip)
    if module.layout and module.bayer not in (None, bayer):
        raise InputError(
            f"the sensor's unflipped colour order is {bayer}, not {module.name}'s {module.bayer}: "
            "this driver shifts or mirrors the frame, and the PD sites with it",
            "locate them with `pdaf layout`",
        )
    return replace(
        raw_format, bayer=bayer, hflip=stream.hflip, vflip=stream.vflip, uncached=uncached
    )


def validate_sensor_name(module: Module, sensor_name: str) -> None:
    """Raise `InputError` if `module` lists sensor names and `sensor_name` is not among them."""
    if module.sensor_names and sensor_name not in module.sensor_names:
        raise InputError(
            f"the camera is {sensor_name}, but the module {module.name} describes "
            f"{' or '.join(module.sensor_names)}"
        )


def select_camera(sensor_names: Mapping[KeyT, str], module: Module | None) -> KeyT:
    """Return the key of the only camera that matches `module`, or of the only camera.

    Raises `InputError`, listing the keys, if there are several.
    """
    described = module.sensor_names if module else ()
    keys = [key for key, name in sensor_names.items() if name in described] or list(sensor_names)
    if len(keys) > 1:
        choices = ", ".join(f"{key} ({sensor_names[key]})" for key in keys)
        raise InputError("there are several cameras", f"give the device as one of {choices}")
    return keys[0]


class MappedFrames(WeakSet[Frame]):
    """The frames that map a driver's buffers, which must be closed before those are freed."""

    def close(self) -> None:
        for frame in list(self):
            frame.close()

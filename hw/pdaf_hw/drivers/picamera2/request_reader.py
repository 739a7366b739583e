"""The geometry, timing and phase grid of picamera2's completed requests."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

from pdaf_hw.devices import Frame, PhaseGrid, Resource
from pdaf_hw.drivers.picamera2.geometry import SensorGeometry
from pdaf_hw.drivers.picamera2.isp_stream import IspStream
from pdaf_hw.drivers.picamera2.library import get_sensor_flips, get_sensor_name
from pdaf_hw.drivers.v4l2.discovery import find_libcamera_source
from pdaf_hw.drivers.v4l2.shared_buffers import SharedBufferReader
from pdaf_hw.errors import DeviceError
from pdaf_hw.module import Module
from pdaf_hw.sensor.embedded_data import (
    INVALID_GRID_WARNING,
    NO_EMBEDDED_NODE_WARNING,
    GridLocator,
    GridStatus,
)
from pdaf_hw.sensor.infrared import INFRARED_WARNING, is_infrared_illuminated
from pdaf_hw.sensor.stream_format import StreamFormat, unflip_grid
from pdaf_hw.window import Window

Metadata = Mapping[str, Any]

UNMATCHED_BUFFER_WARNING = "libcamera's embedded buffers cannot be matched to their frames"


def read_geometry(picam2: Any, module: Module) -> SensorGeometry:
    """Return the geometry of the current configuration; before any, that of the full array."""
    config, properties = picam2.camera_configuration(), picam2.camera_properties
    transform = config["transform"] if config else import_module("libcamera").Transform()
    width, height = properties.get("PixelArraySize", module.sensor)
    module_crop = module.crop or (0, 0, width, height)
    mode_crop = properties.get("ScalerCropMaximum", module_crop) if config else module_crop
    return SensorGeometry(module_crop, mode_crop, *get_sensor_flips(picam2, transform))


@dataclass(frozen=True)
class CameraConfiguration:
    """What one call of `Picamera2.configure` produced."""

    geometry: SensorGeometry
    sensor_size: tuple[int, int]
    readout_ns: int
    raw: StreamFormat | None
    main: IspStream | None

    @classmethod
    def from_picamera2(cls, picam2: Any, module: Module) -> Self:
        """Read the current configuration. Windows will refer to `module`'s frame."""
        config, properties = picam2.camera_configuration(), picam2.camera_properties
        geometry = read_geometry(picam2, module)
        flips, mode_crop = (geometry.hflip, geometry.vflip), properties.get("ScalerCropMaximum")
        raw = config["raw"]
        sensor = config.get("sensor") or {}
        width, height = raw["size"] if raw else sensor.get("output_size") or module.sensor
        size = width, height
        readout_ms = next((mode.readout_ms for mode in module.modes if mode.size == size), None)
        # The shortest frame is the readout plus a few percent of blanking.
        readout_ms = readout_ms or picam2.camera_controls["FrameDurationLimits"][0] / 1000
        return cls(
            geometry,
            size,
            round(readout_ms * 1e6),
            StreamFormat(raw["format"], size, raw["stride"], mode_crop, *flips) if raw else None,
            IspStream.from_config(config["main"], flips),
        )

    def get_visible_window(self, metadata: Metadata) -> Window:
        """Return the part of the module's frame that the main stream shows."""
        crop = metadata.get("ScalerCrop", self.geometry.mode_crop)
        return self.geometry.convert_rectangle(crop) or self.geometry.mode_window

    def copy_timing(self, metadata: Metadata, frame: Frame) -> None:
        """Set `frame`'s timestamp, exposure time, readout time and gain."""
        # The timestamp is the start of readout, although libcamera's manual says otherwise.
        frame.timestamp_ns = metadata["SensorTimestamp"]
        frame.analogue_gain = metadata.get("AnalogueGain")
        if "ExposureTime" in metadata:
            frame.exposure_ns, frame.readout_ns = metadata["ExposureTime"] * 1000, self.readout_ns


class SequenceCounter:
    """Counts exposures by the clock, because requests are numbered without gaps."""

    def __init__(self) -> None:
        self._sequence = -1
        self._timestamp_ns: int | None = None

    def mark_restart(self) -> None:
        """Count no dropped frames before the next one."""
        self._timestamp_ns = None

    def count_frame(self, metadata: Metadata) -> int:
        """Return the sequence number of the request with `metadata`."""
        timestamp_ns, frame_us = metadata["SensorTimestamp"], metadata.get("FrameDuration")
        elapsed_us = (timestamp_ns - (self._timestamp_ns or timestamp_ns)) / 1000
        self._sequence += max(round(elapsed_us / frame_us), 1) if frame_us else 1
        self._timestamp_ns = timestamp_ns
        return self._sequence


class GridReader(Resource):
    """Reads each request's phase grid from libcamera's embedded buffers."""

    def __init__(self, picam2: Any, module: Module):
        self.warning: str | None = None
        """Why recent requests had no grid."""
        self._module = module
        sensor_name = get_sensor_name(picam2.camera_properties)
        self._has_no_infrared_filter = sensor_name in module.infrared_sensor_names
        self._status = GridStatus()
        self._locators: dict[tuple[int, int], GridLocator] = {}
        self._buffers: SharedBufferReader | None = None
        if module.grid:
            with suppress(DeviceError):
                source = find_libcamera_source(picam2.camera.id, sensor_name)
                if source and source.embedded_node:
                    self._alignment_bytes = source.embedded_alignment_bytes
                    self._buffers = SharedBufferReader(source.embedded_node)
            self.warning = None if self._buffers else NO_EMBEDDED_NODE_WARNING

    def read_grid(self, metadata: Metadata, config: CameraConfiguration) -> PhaseGrid | None:
        """Return the request's unflipped grid over the sensor mode's crop, or None."""
        if self._buffers is None:
            return None
        if config.sensor_size not in self._locators:
            mode = self._module.model_copy(update={"sensor": config.sensor_size})
            self._locators[config.sensor_size] = GridLocator(mode, self._alignment_bytes)
        locator = self._locators[config.sensor_size]
        # The colour gains are the raw ratios green/red and green/blue.
        gains = metadata.get("ColourGains") if self._has_no_infrared_filter else None
        grid = reason = None
        if gains and is_infrared_illuminated([[1.0], *([1 / max(gain, 1e-3)] for gain in gains)]):
            reason = INFRARED_WARNING
        elif (data := self.read_bytes(metadata, locator.byte_range)) is None:
            reason = UNMATCHED_BUFFER_WARNING
        elif (grid := locator.decode(data)) is None:
            reason = INVALID_GRID_WARNING
        self.warning = self._status.update(reason)
        return unflip_grid(grid, config.geometry.hflip, config.geometry.vflip) if grid else None

    def read_bytes(self, metadata: Metadata, byte_range: slice) -> bytes | None:
        """Return `byte_range` of the request's embedded buffer, or None if it is unavailable."""
        if self._buffers is None or not metadata.get("FrameDuration"):
            return None
        frame_ns = metadata["FrameDuration"] * 1000
        return self._buffers.read_buffer(metadata["SensorTimestamp"], frame_ns, byte_range)

    def close(self) -> None:
        if self._buffers:
            self._buffers.close()

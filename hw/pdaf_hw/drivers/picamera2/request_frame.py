"""A frame that reads an application's completed request, in the module's coordinates."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.drivers.picamera2.geometry import clip_window, crop_array, get_relative_window
from pdaf_hw.drivers.picamera2.isp_stream import linearise_luma
from pdaf_hw.drivers.picamera2.library import import_picamera2
from pdaf_hw.drivers.picamera2.request_reader import CameraConfiguration, Metadata
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module, format_size
from pdaf_hw.sensor.raw_buffer import Bytes, RawFormat, RawFrame
from pdaf_hw.sensor.stream_format import resolve_raw_format
from pdaf_hw.window import Window

T = TypeVar("T")

COPY_MARGIN = 0.1
"""Of the focus window's size on each side, so that the copy also covers a tracked window."""


@dataclass(frozen=True)
class StreamAccess:
    """How one configuration's streams are read for a module."""

    config: CameraConfiguration
    raw_module: Module
    """The module at the size of the raw stream, without its layout if that is invalid there."""
    raw_format: RawFormat | None
    """None if the raw stream is absent or compressed. Contrast then comes from the ISP."""
    layout_warning: str | None

    @classmethod
    def from_picamera2(cls, picam2: Any, module: Module) -> Self:
        config = CameraConfiguration.from_picamera2(picam2, module)
        fields = {"sensor": config.sensor_size, "crop": None, "layout": None}
        raw_module, raw_format, warning = module.model_copy(update=fields), None, None
        if config.raw:
            with suppress(InputError):
                raw_format = resolve_raw_format(raw_module, config.raw)
        if module.layout:
            requirement = f"PD pixels need an unpacked raw stream of {format_size(module.sensor)}"
            warning = requirement
            if config.raw:
                try:
                    raw_format = resolve_raw_format(module, config.raw)
                    raw_module, warning = module, None
                except InputError as error:
                    warning = f"{requirement}, but {error.message}"
        return cls(config, raw_module, raw_format, warning)


class RequestFrame(Frame):
    """Holds a reference to `request` until it is closed. Any thread may read it.

    Construct it in the camera's callback. The application may then draw on the main stream, so
    if contrast comes from there, the pixels around `focus_window` are copied at once.
    """

    def __init__(
        self, request: Any, metadata: Metadata, access: StreamAccess, focus_window: Window
    ):
        self.metadata, self.access = metadata, access
        self.grid: PhaseGrid | None = None
        self._lock = threading.Lock()
        self.visible_window = access.config.get_visible_window(metadata)
        self.image_coverage = access.config.geometry.mode_window
        self._copy: tuple[Window, Bytes] | None = None
        self._request: Any = request
        if access.raw_format is None:
            self.image_coverage = self.visible_window
            region = clip_window(focus_window, self.visible_window, COPY_MARGIN)
            if region and (luma := self._copy_luma(region)) is not None:
                self._copy = region, luma
        request.acquire()

    def read_grid(self) -> PhaseGrid | None:
        return self.grid

    def read_planes(self, window: Window) -> Pixels | None:
        if self.access.raw_module.layout is None:
            return None
        return self._read_raw(lambda frame: frame.read_planes(window))

    def read_image(self, window: Window) -> Pixels | None:
        return self._read_image(window, RawFrame.read_image)

    def read_decimated_image(self, window: Window) -> Pixels | None:
        return self._read_image(window, RawFrame.read_decimated_image)

    def read_rgb(self) -> Bytes | None:
        if (main := self.access.config.main) is None:
            return None
        return self._read_stream(
            "main", lambda data: main.convert_to_rgb(data, self.visible_window)
        )

    def close(self) -> None:
        """Release the request, once any read in progress has ended. Later reads return None."""
        with self._lock:
            request, self._request = self._request, None
            if request:
                request.release()

    def _read_image(
        self, window: Window, read: Callable[[RawFrame, Window], Pixels | None]
    ) -> Pixels | None:
        if (region := clip_window(window, self.image_coverage)) is None:
            return None
        if self.access.raw_format:
            relative = get_relative_window(region, self.image_coverage)
            return self._read_raw(lambda frame: read(frame, relative))
        luma: Bytes | None
        if self._copy and self._copy[0].compute_overlap_area(region) > 0.999 * region.area:
            luma = crop_array(self._copy[1], self._copy[0], region)
        elif (luma := self._copy_luma(region)) is None:
            return None
        module = self.access.raw_module
        return linearise_luma(luma, module.black_level, module.white_level)

    def _copy_luma(self, region: Window) -> Bytes | None:
        if (main := self.access.config.main) is None:
            return None
        return self._read_stream(
            "main", lambda data: main.copy_luma(data, self.visible_window, region)
        )

    def _read_raw(self, read: Callable[[RawFrame], T]) -> T | None:
        raw_format, module = self.access.raw_format, self.access.raw_module
        assert raw_format

        def read_buffer(data: Bytes) -> T:
            with RawFrame(data[: raw_format.frame_bytes], raw_format, module) as frame:
                return read(frame)

        return self._read_stream("raw", read_buffer)

    def _read_stream(self, name: str, read: Callable[[Bytes], T]) -> T | None:
        """Return `read(buffer)`, which must not keep a view of the buffer."""
        with self._lock:
            if self._request is None:
                return None
            mapping = import_picamera2().MappedArray(
                self._request, name, reshape=False, write=False
            )
            with mapping:
                return read(mapping.array)

"""Reading the ISP's processed streams, in every format that picamera2 offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import isqrt
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.devices import Pixels
from pdaf_hw.drivers.picamera2.geometry import crop_array
from pdaf_hw.sensor.raw_buffer import Bytes
from pdaf_hw.sensor.stream_format import get_flip_slices
from pdaf_hw.window import Window

MIN_SAMPLE_COUNT = 37_500
"""A larger window is decimated to between one and four times this many pixels."""
LUMA_LAYOUTS = {
    **dict.fromkeys(("XBGR8888", "XRGB8888"), (1, 4)),
    **dict.fromkeys(("BGR888", "RGB888"), (1, 3)),
    **dict.fromkeys(("BGR161616", "RGB161616"), (3, 6)),
    **dict.fromkeys(("YUV420", "YVU420", "NV12", "NV21"), (0, 1)),
    **dict.fromkeys(("YUYV", "YVYU"), (0, 2)),
    **dict.fromkeys(("UYVY", "VYUY"), (1, 2)),
}
"""The offset of the luma's or green's top byte, and the bytes per pixel."""
RED_OFFSETS = {
    "XBGR8888": 0,
    "BGR888": 0,
    "XRGB8888": 2,
    "RGB888": 2,
    "BGR161616": 1,
    "RGB161616": 5,
}


@dataclass(frozen=True)
class IspStream:
    """The layout of a processed stream's buffers."""

    format_name: str
    size: tuple[int, int]
    stride: int
    flips: tuple[bool, bool]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], flips: tuple[bool, bool]) -> Self | None:
        """Return the layout of a picamera2 stream configuration; None for a compressed format."""
        if config["format"] not in LUMA_LAYOUTS:
            return None
        width, height = config["size"]
        return cls(config["format"], (width, height), config["stride"], flips)

    def copy_luma(self, buffer: Bytes, bounds: Window, window: Window) -> Bytes:
        """Copy decimated, unflipped luma in `window` from a `buffer` that covers `bounds`."""
        channel = self._view_channel(buffer, LUMA_LAYOUTS[self.format_name][0])
        pixels = crop_array(channel[get_flip_slices(*self.flips)], bounds, window)
        step = max(isqrt(pixels.size // MIN_SAMPLE_COUNT), 1)
        return pixels[::step, ::step].copy()

    def convert_to_rgb(self, buffer: Bytes, bounds: Window) -> Bytes:
        """Return the module's full, unflipped frame as RGB, black outside `bounds`.

        YUV formats other than YUV420 give grey.
        """
        width, height = self.size
        if self.format_name == "YUV420":
            import av

            planes = buffer[: self.stride * height * 3 // 2].reshape(-1, self.stride)
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            rgb = frame.to_ndarray(format="rgb24")[:, :width]
        else:
            green = LUMA_LAYOUTS[self.format_name][0]
            red = RED_OFFSETS.get(self.format_name, green)
            offsets = red, green, 2 * green - red
            rgb = np.dstack([self._view_channel(buffer, offset) for offset in offsets])
        full = np.zeros((round(height / bounds.height), round(width / bounds.width), 3), np.uint8)
        top = min(round(bounds.y * full.shape[0]), full.shape[0] - height)
        left = min(round(bounds.x * full.shape[1]), full.shape[1] - width)
        full[top : top + height, left : left + width] = rgb[get_flip_slices(*self.flips)]
        return full

    def _view_channel(self, buffer: Bytes, offset: int) -> Bytes:
        strides = self.stride, LUMA_LAYOUTS[self.format_name][1]
        return np.ndarray(self.size[::-1], np.uint8, buffer, offset, strides)


def linearise_luma(luma: Bytes, black_level: int, white_level: int) -> Pixels:
    """Convert gamma-encoded `luma` to approximate raw digital numbers."""
    return _make_linearisation_table(black_level, white_level)[luma]


@cache
def _make_linearisation_table(black_level: int, white_level: int) -> NDArray[np.uint16]:
    linear = np.linspace(0, 1, 256) ** 2.2
    return np.rint(black_level + linear * (white_level - black_level)).astype(np.uint16)

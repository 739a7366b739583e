"""Copying colour images out of a frame, from its ISP output or else its raw pixels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.devices import Frame
from pdaf_hw.sensor import bayer
from pdaf_hw.sensor.bayer import BayerImage, Gains, RgbImage
from pdaf_hw.sensor.raw_buffer import RawFrame
from pdaf_service.media.messages import FrameInfo

Size = tuple[int, int]

MIN_RESOLUTION_FRACTION = 0.85
"""A raw frame is read at no less than this fraction of the output's width."""
MAX_CELL_STEP = 7
"""A step of 8 cells can land on a PD site in every tile."""
WHITE_BALANCE_STEP = 15
WHITE_BALANCE_INTERVAL_NS = 250_000_000
WHITE_BALANCE_TIME_CONSTANT_NS = 1_000_000_000


@dataclass(frozen=True)
class ColourImage:
    """An upright copy of the whole frame."""

    rgb: RgbImage
    sequence: int
    timestamp_ns: int
    info: FrameInfo


def fit_size(size: Size, box: Size) -> Size:
    """Return `size` reduced, if necessary, to fit `box` at the same aspect ratio."""
    scale = min(box[0] / size[0], box[1] / size[1], 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def rotate_size(size: Size, rotation_degrees: int) -> Size:
    return (size[1], size[0]) if rotation_degrees % 180 else size


def rotate_array(array: NDArray[Any], rotation_degrees: int) -> NDArray[Any]:
    """Return a view of the [row, column, ...] `array`, rotated clockwise."""
    return np.rot90(array, -rotation_degrees // 90)


def resize_to_fit(rgb: RgbImage, box: Size, rotation_degrees: int) -> RgbImage:
    """Return a contiguous copy of `rgb`, rotated clockwise and reduced to fit `box`."""
    from PIL import Image

    image = Image.fromarray(rgb)
    size = fit_size(image.size, rotate_size(box, rotation_degrees))
    resized = image.resize(size, Image.Resampling.BILINEAR)
    return np.asarray(resized.rotate(-rotation_degrees, expand=True))


class WhiteBalanceFilter:
    """Grey-world gains, low-pass filtered so that the colours of a video do not flicker."""

    def __init__(self) -> None:
        self._gains: Gains | None = None
        self._timestamp_ns = 0

    def update_gains(self, frame: RawFrame) -> Gains:
        """Return the gains for `frame`, measuring it if the last measurement is old enough."""
        elapsed_ns = abs(frame.timestamp_ns - self._timestamp_ns)
        if self._gains is None or elapsed_ns >= WHITE_BALANCE_INTERVAL_NS:
            measured = bayer.estimate_white_balance(
                bayer.read_bayer(frame, step=WHITE_BALANCE_STEP)
            )
            retention = math.exp(-elapsed_ns / WHITE_BALANCE_TIME_CONSTANT_NS)
            red, green, blue = (
                new + retention * (old - new)
                for old, new in zip(self._gains or measured, measured, strict=True)
            )
            self._gains, self._timestamp_ns = (red, green, blue), frame.timestamp_ns
        return self._gains


class FrameReader:
    """One open frame, shared by its consumers. All images are in the sensor's orientation."""

    def __init__(self, frame: Frame, info: FrameInfo, white_balance: WhiteBalanceFilter):
        self.frame, self.info = frame, info
        self._white_balance = white_balance
        self._isp_image: RgbImage | None = None
        self._binned_image: RgbImage | None = None

    def read_isp_image(self) -> RgbImage | None:
        if self._isp_image is None:
            self._isp_image = self.frame.read_rgb()
        return self._isp_image

    def read_rgb(self, width: int) -> RgbImage | None:
        """Return the whole frame at a resolution that suits an output `width` pixels wide.

        Returns None if the frame has neither ISP output nor raw pixels.
        """
        frame = self.frame
        if (image := self.read_isp_image()) is not None or not isinstance(frame, RawFrame):
            return image
        min_width = MIN_RESOLUTION_FRACTION * width
        if self._binned_image is None or self._binned_image.shape[1] < min_width:
            step = min(max(int(frame.module.sensor[0] / 2 / min_width), 1), MAX_CELL_STEP)
            self._binned_image = bayer.develop_binned(
                bayer.read_bayer(frame, step=step), self._white_balance.update_gains(frame)
            )
        return self._binned_image

    def read_mosaic(self, region: bayer.Region | None = None) -> tuple[BayerImage, Gains] | None:
        """Return the raw pixels of `region` with the white balance, or None if there are none."""
        if not isinstance(self.frame, RawFrame):
            return None
        return bayer.read_bayer(self.frame, region), self._white_balance.update_gains(self.frame)

"""Colour images on request: JPEGs for the monitor, and arrays for a detector."""

import io
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from pdaf_hw.devices import Resource
from pdaf_hw.sensor import bayer
from pdaf_hw.sensor.bayer import BayerImage, Gains, RgbImage
from pdaf_hw.sensor.raw_buffer import RawFrame
from pdaf_service.media.dispatcher import FrameDispatcher, FrameRequest
from pdaf_service.media.frames import ColourImage, FrameReader, Size, resize_to_fit, rotate_size
from pdaf_service.media.messages import EncodedImage
from pdaf_service.protocol.messages import Refusal

MAX_IMAGE_SIZE = (960, 720)
MAGNIFIER_SIDE_PX = 256
JPEG_QUALITIES = (85, 50, 15)
"""Tried in turn, because the noise of a dark scene can exceed `MAX_JPEG_BYTES`."""
MAX_JPEG_BYTES = 256 << 10

Point = tuple[float, float]
Source = RgbImage | tuple[BayerImage, Gains] | None


def _locate_crop(size: Size, centre: Point, rotation_degrees: int) -> bayer.Region:
    """Return the magnifier's region of a sensor image of `size`, around the upright `centre`."""
    x, y = centre
    for _ in range(rotation_degrees // 90):
        x, y = y, 1 - x
    width, height = (min(MAGNIFIER_SIDE_PX, side) for side in size)
    left = min(max(round(x * size[0] - width / 2), 0), size[0] - width)
    return left, min(max(round(y * size[1] - height / 2), 0), size[1] - height), width, height


def _encode_jpeg(rgb: RgbImage) -> bytes:
    from PIL import Image

    for quality in JPEG_QUALITIES:
        file = io.BytesIO()
        Image.fromarray(rgb).save(file, "JPEG", quality=quality)
        if file.tell() <= MAX_JPEG_BYTES:
            break
    return file.getvalue()


class LiveImageSource(Resource):
    def __init__(self, dispatcher: FrameDispatcher):
        self.rotation_degrees = 0
        self._dispatcher = dispatcher
        self._executor = ThreadPoolExecutor(1, "media-images")

    def request_image(self, centre: Point | None = None) -> Future[EncodedImage]:
        """Return the next frame within `MAX_IMAGE_SIZE`, or its 1:1 crop around `centre`.

        `centre` is in fractions of the upright image. Raises `Refusal` if it is outside.
        """
        if centre and not all(0 <= fraction <= 1 for fraction in centre):
            raise Refusal("RANGE", f"x and y must be 0 to 1, got {centre[0]:g} and {centre[1]:g}")
        request = FrameRequest(partial(self._copy_source, centre), self._encode, self._executor)
        return self._dispatcher.add_request(("jpeg", centre), request)

    def _copy_source(self, centre: Point | None, reader: FrameReader) -> tuple[int, Source]:
        frame, rotation_degrees = reader.frame, self.rotation_degrees
        if centre is None:
            return frame.sequence, reader.read_rgb(rotate_size(MAX_IMAGE_SIZE, rotation_degrees)[0])
        if isinstance(frame, RawFrame):
            region = _locate_crop(frame.module.sensor, centre, rotation_degrees)
            return frame.sequence, reader.read_mosaic(region)
        if (rgb := reader.read_isp_image()) is None:
            return frame.sequence, None
        x, y, width, height = _locate_crop((rgb.shape[1], rgb.shape[0]), centre, rotation_degrees)
        return frame.sequence, rgb[y : y + height, x : x + width]

    def _encode(self, copied: tuple[int, Source]) -> EncodedImage:
        sequence, source = copied
        if source is None:
            return EncodedImage(sequence, 0, 0, b"")
        rgb = bayer.develop(*source) if isinstance(source, tuple) else source
        rgb = resize_to_fit(rgb, MAX_IMAGE_SIZE, self.rotation_degrees)
        return EncodedImage(sequence, rgb.shape[1], rgb.shape[0], _encode_jpeg(rgb))

    def request_colour_image(self, max_size: Size) -> Future[ColourImage]:
        """Return the next frame, upright and within `max_size`."""

        def copy_image(reader: FrameReader) -> ColourImage:
            rgb = reader.read_rgb(rotate_size(max_size, self.rotation_degrees)[0])
            if rgb is None:
                raise Refusal("FAULT", "the camera gives no image")
            return ColourImage(rgb, reader.frame.sequence, reader.frame.timestamp_ns, reader.info)

        def resize_image(image: ColourImage) -> ColourImage:
            rgb = resize_to_fit(image.rgb, max_size, self.rotation_degrees)
            return ColourImage(rgb, image.sequence, image.timestamp_ns, image.info)

        request = FrameRequest(copy_image, resize_image, self._executor)
        return self._dispatcher.add_request(("array", tuple(max_size)), request)

    def close(self) -> None:
        self._executor.shutdown()

"""Encoding one exposure as JPEG or DNG, with the focus distance in its metadata."""

import io
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from pdaf_hw.sensor import bayer
from pdaf_hw.sensor.bayer import BayerImage, Gains, RgbImage
from pdaf_service.media.frames import FrameReader
from pdaf_service.media.messages import FrameInfo
from pdaf_service.protocol.messages import Refusal

INFINITY_DIOPTRES = 0.001
INFINITE_DISTANCE = (0xFFFFFFFF, 1)
"""EXIF's value of SubjectDistance for infinity."""
ISO_AT_UNIT_GAIN = 100
EXIF_IFD = 0x8769
IMAGE_DESCRIPTION, MAKE, MODEL, SOFTWARE = 270, 271, 272, 305
EXPOSURE_TIME, ISO_SPEED, DATE_TIME_ORIGINAL, SUBJECT_DISTANCE = 33434, 34855, 36867, 37382


@dataclass(frozen=True)
class Exposure:
    """A copy of one frame, in the sensor's orientation."""

    pixels: tuple[BayerImage, Gains] | RgbImage
    """The mosaic and its white balance, or the ISP's image if the frame has no raw pixels."""
    info: FrameInfo
    sequence: int
    exposure_ns: int | None
    analogue_gain: float | None
    time: datetime

    @classmethod
    def copy_frame(cls, reader: FrameReader) -> Self:
        """Raises `Refusal` if the frame has no image."""
        frame, time = reader.frame, datetime.now()
        if (pixels := reader.read_mosaic() or reader.read_isp_image()) is None:
            raise Refusal("FAULT", "the camera gives no image")
        return cls(
            pixels, reader.info, frame.sequence, frame.exposure_ns, frame.analogue_gain, time
        )


def _describe_focus(exposure: Exposure) -> str:
    info = exposure.info
    return json.dumps(
        {
            "dioptres": round(info.dioptres, 4),
            "lens": info.lens_code,
            "state": info.state,
            "frame": exposure.sequence,
        }
    )


def _list_exif_tags(exposure: Exposure) -> list[bayer.TiffTag]:
    dioptres = exposure.info.dioptres
    distance_m = (round(1e4 / dioptres), 10**4) if dioptres > INFINITY_DIOPTRES else None
    tags: list[bayer.TiffTag] = [
        (DATE_TIME_ORIGINAL, "s", 0, f"{exposure.time:%Y:%m:%d %H:%M:%S}"),
        (SUBJECT_DISTANCE, "2I", 1, distance_m or INFINITE_DISTANCE),
    ]
    if exposure.exposure_ns:
        tags.append((EXPOSURE_TIME, "2I", 1, (round(exposure.exposure_ns / 1000), 10**6)))
    if exposure.analogue_gain:
        tags.append((ISO_SPEED, "H", 1, round(ISO_AT_UNIT_GAIN * exposure.analogue_gain)))
    return tags


def encode_dng(exposure: Exposure, model: str, rotation_degrees: int) -> bytes:
    """Return a DNG file. Raises `Refusal` if `exposure` has no raw pixels."""
    if not isinstance(exposure.pixels, tuple):
        raise Refusal("ARGUMENT", "dng needs raw frames, which this camera does not give")
    tags = (IMAGE_DESCRIPTION, "s", 0, _describe_focus(exposure)), *_list_exif_tags(exposure)
    return bayer.encode_dng(*exposure.pixels, model, rotation_degrees, tags)


def encode_jpeg(exposure: Exposure, model: str, rotation_degrees: int, quality: int) -> bytes:
    """Return a JPEG file whose pixels are upright."""
    from PIL import Image
    from PIL.TiffImagePlugin import IFDRational

    pixels = exposure.pixels
    image = Image.fromarray(bayer.develop(*pixels) if isinstance(pixels, tuple) else pixels)
    exif = Image.Exif()
    exif.update(
        {IMAGE_DESCRIPTION: _describe_focus(exposure), MAKE: "pdaf", MODEL: model, SOFTWARE: "pdaf"}
    )
    exif[EXIF_IFD] = {
        code: IFDRational(*value) if isinstance(value, tuple) else value
        for code, _, _, value in _list_exif_tags(exposure)
    }
    if rotation_degrees:
        image = image.rotate(-rotation_degrees, expand=True)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, exif=exif)
    return file.getvalue()

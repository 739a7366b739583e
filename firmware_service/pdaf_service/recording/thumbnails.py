"""Small grey images of the frames, for recordings that enable them."""

import base64
import io
from functools import partial

import numpy as np
from PIL import Image

from pdaf_hw.devices import Frame
from pdaf_hw.module import Module
from pdaf_hw.window import FULL_FRAME
from pdaf_service.recording.mcap_io import Entry
from pdaf_service.recording.messages import ThumbnailMessage, TimeMessage
from pdaf_service.subjects.snapshot import encode_gamma, get_aspect_ratio

THUMBNAIL_WIDTH_PX = 192


def capture_thumbnail(frame: Frame, module: Module, time_ns: int) -> Entry | None:
    """Return an entry that encodes a copy of `frame` when it is written; None without pixels."""
    pixels = frame.read_decimated_image(FULL_FRAME)
    if pixels is None:
        return None
    size = THUMBNAIL_WIDTH_PX, max(round(THUMBNAIL_WIDTH_PX / get_aspect_ratio(module)), 1)
    resized = Image.fromarray(pixels.astype(np.float32)).resize(size, Image.Resampling.BOX)
    small = np.asarray(resized).astype(np.uint16)
    return Entry(time_ns, "thumbnail", partial(_encode_thumbnail, small, module, time_ns))


def _encode_thumbnail(pixels: np.ndarray, module: Module, time_ns: int) -> ThumbnailMessage:
    jpeg = io.BytesIO()
    Image.fromarray((255 * encode_gamma(pixels, module)).astype(np.uint8)).save(jpeg, "JPEG")
    seconds, nanoseconds = divmod(time_ns, 10**9)
    return ThumbnailMessage(
        timestamp=TimeMessage(sec=seconds, nsec=nanoseconds),
        data=base64.b64encode(jpeg.getvalue()).decode(),
    )

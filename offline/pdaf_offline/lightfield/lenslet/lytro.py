"""The raw frame of a Lytro `.lfp` or `.lfr` container.

After a 16-byte file header, each section has a 12-byte signature, a big-endian 32-bit length, an
80-byte name ("sha1-" and the digest) and its content, then zero padding. The JSON section with the
signature LFM refers to the frame's metadata and samples by name. The first camera packs 12-bit
samples most significant bit first; the Illum packs 10-bit samples as MIPI CSI-2 does.
"""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.light_field import Array

FILE_SIGNATURE = b"\x89LFP\r\n\x1a\n"
TABLE_SIGNATURE = b"\x89LFM\r\n\x1a\n"
CONTENT_SIGNATURE = b"\x89LFC\r\n\x1a\n"
FILE_HEADER_BYTES = 16
SECTION_HEADER = struct.Struct(">8s4xI80s")
MAX_PADDING_BYTES = 64
MAX_FILE_BYTES = 512 << 20
BAYER_OF_UPPER_LEFT_PIXEL = {"r": "RGGB", "gr": "GRBG", "gb": "GBRG", "b": "BGGR"}


def read_lytro_frame(path: Path) -> tuple[Array, str, float, float]:
    """Return `(samples [y, x], bayer, black_level, white_level)`.

    Raises `InputError` if the file is damaged, or has only processed images.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    content = path.read_bytes()
    if not content.startswith(FILE_SIGNATURE):
        raise InputError(f"{path} is not a Lytro file")
    try:
        sections = _split_sections(content)
        table = json.loads(bytes(sections["table"]))
        frames = table.get("frames") or table.get("picture", {}).get("frameArray") or [{}]
        frame = frames[0].get("frame", {})
        if frame.get("imageRef") not in sections:
            raise InputError(f"{path} has no raw frame", "use the camera's original file")
        image = json.loads(bytes(sections[frame["metadataRef"]]))["image"]
        details = image.get("rawDetails", image)
        samples = _unpack_samples(sections[frame["imageRef"]], details["pixelPacking"])
        black_level, white_level = (
            float(np.mean(list(details["pixelFormat"][level].values())))
            for level in ("black", "white")
        )
        bayer = BAYER_OF_UPPER_LEFT_PIXEL[details["mosaic"]["upperLeftPixel"]]
        if not black_level < white_level:
            raise ValueError(f"black level {black_level:g} is not below {white_level:g}")
        return samples.reshape(image["height"], image["width"]), bayer, black_level, white_level
    except InputError:
        raise
    except (
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        struct.error,
    ) as error:
        raise InputError(f"{path} is a damaged or unsupported Lytro file ({error})") from None


def _split_sections(content: bytes) -> dict[str, memoryview]:
    """Return each section's content by name, and the table of contents as "table"."""
    sections, offset = {}, FILE_HEADER_BYTES
    while offset < len(content):
        signature, length, name = SECTION_HEADER.unpack_from(content, offset)
        start = offset + SECTION_HEADER.size
        offset = start + length
        if signature not in (TABLE_SIGNATURE, CONTENT_SIGNATURE) or offset > len(content):
            raise ValueError(f"the section before byte {start} is invalid or truncated")
        key = "table" if signature == TABLE_SIGNATURE else name.rstrip(b"\0").decode("ascii")
        sections[key] = memoryview(content)[start:offset]
        padding = content[offset : offset + MAX_PADDING_BYTES]
        offset += len(padding) - len(padding.lstrip(b"\0"))
    return sections


def _unpack_samples(content: memoryview, packing: dict[str, Any]) -> Array:
    packed = np.frombuffer(content, np.uint8).astype(np.uint16)
    match packing["bitsPerPixel"], packing["endianness"]:
        case 12, "big":
            first, second, third = packed.reshape(-1, 3).T
            return np.stack([first << 4 | second >> 4, (second & 15) << 8 | third], axis=1)
        case 10, "little":
            groups = packed.reshape(-1, 5)
            low_bits = groups[:, 4:] >> np.arange(0, 8, 2, dtype=np.uint16) & 3
            return np.asarray(groups[:, :4] << 2 | low_bits)
    raise ValueError(f"pixelPacking is {packing}")

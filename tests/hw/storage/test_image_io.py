import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from pdaf_hw.errors import InputError
from pdaf_hw.storage.image_io import read_digital_numbers, read_grey, read_image

PIXELS_DN = np.random.default_rng(0).integers(64, 1024, (20, 30), dtype=np.uint16)


def encode_png(pixels, colour_type, size=None):
    def encode_chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", *(size or pixels.shape[1::-1]), 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = (
        encode_chunk(b"IHDR", header),
        encode_chunk(b"IDAT", zlib.compress(rows)),
        encode_chunk(b"IEND", b""),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("name", "channels", "tiff_compression"),
    [
        ("a.png", 3, None),
        ("a.png", 4, None),
        ("a.ppm", 3, None),
        ("a.pgm", 1, None),
        ("a.tif", 3, 1),
        ("a.tif", 3, 5),
        ("a.tif", 4, 8),
    ],
)
def test_16_bit_colour_keeps_its_low_bits(tmp_path, name, channels, tiff_compression):
    options = [cv2.IMWRITE_TIFF_COMPRESSION, tiff_compression] if tiff_compression else []
    planes = [PIXELS_DN] * 3 + [np.full_like(PIXELS_DN, 65535)]
    cv2.imwrite(str(tmp_path / name), np.dstack(planes[:channels]), options)
    assert np.array_equal(read_digital_numbers(tmp_path / name, 1023), PIXELS_DN)


def test_16_bit_colours_are_weighted_as_8_bit_ones(tmp_path):
    (tmp_path / "a.png").write_bytes(
        encode_png(np.dstack([PIXELS_DN, 0 * PIXELS_DN, 3 * PIXELS_DN]), 2)
    )
    assert read_grey(tmp_path / "a.png") == pytest.approx((0.299 + 3 * 0.114) * PIXELS_DN, abs=0.01)


def test_16_bit_grey_with_alpha_keeps_its_low_bits(tmp_path):
    (tmp_path / "a.png").write_bytes(
        encode_png(np.dstack([PIXELS_DN, np.full_like(PIXELS_DN, 65535)]), 4)
    )
    assert np.array_equal(read_grey(tmp_path / "a.png"), PIXELS_DN)


def test_a_10_bit_pgm_is_not_stretched(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 30 20 1023\n" + PIXELS_DN.astype(">u2").tobytes())
    assert np.array_equal(read_grey(tmp_path / "a.pgm"), PIXELS_DN)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        ((PIXELS_DN >> 2).astype(np.uint8), "is 8-bit"),
        (np.dstack([PIXELS_DN >> 2] * 3).astype(np.uint8), "is 8-bit"),
        (PIXELS_DN << 6, "reaches 65"),
        (PIXELS_DN / np.float32(1024), "reaches 0.99"),
        (PIXELS_DN * np.float32("nan"), "reaches nan"),
    ],
)
def test_rescaled_counts_are_refused(tmp_path, pixels, message):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=message):
        read_digital_numbers(tmp_path / "a.tif", 1023)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(PIXELS_DN, 0, size=(10_000, 10_000)))
    with pytest.raises(InputError, match="over the limit"):
        read_grey(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_colour_keeps_its_channels_and_bit_depth(tmp_path, name, dtype):
    rgb = np.random.default_rng(1).integers(0, np.iinfo(dtype).max, (20, 30, 3), dtype)
    cv2.imwrite(str(tmp_path / name), rgb[..., ::-1])
    pixels = read_image(tmp_path / name)
    assert pixels.dtype == dtype and np.array_equal(pixels, rgb)

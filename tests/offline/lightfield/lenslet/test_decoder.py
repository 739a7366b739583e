import hashlib
import json
import struct
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from support.lightfields import CARD, FAR, NEAR, make_card_field

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield import Box, estimate_depth, focal_stack, load_light_field
from pdaf_offline.lightfield.lenslet.lytro import read_lytro_frame
from pdaf_offline.lightfield.sim.real_cameras import PlenopticCamera, find_decoded_origin

SQUARE = PlenopticCamera(9.4, 0.8)
HEXAGONAL = PlenopticCamera(10.3, -0.5, is_hexagonal=True, bayer="GRBG")


@cache
def render_images(camera):
    return camera.render_images(make_card_field(9, 9))


def save_images(directory, images):
    paths = [directory / f"{name}.tif" for name in ("raw", "white", "dark")]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths[0], {"white_image": paths[1], "dark_image": paths[2]}


def assert_depth(field):
    x, y = find_decoded_origin(make_card_field(9, 9), field)
    disparity = estimate_depth(field).disparity
    card = CARD.expand(-4).relative_to(Box(x, y, 0, 0))
    assert np.percentile(disparity[card.slices], [10, 90]) == pytest.approx([NEAR] * 2, abs=0.07)
    assert np.median(disparity[4:10]) == pytest.approx(FAR, abs=0.05)


@pytest.mark.parametrize("camera", [SQUARE, HEXAGONAL], ids=["square grey", "hexagonal Bayer"])
@pytest.mark.parametrize("has_frames", [True, False])
def test_a_raw_image_gives_its_grid_and_depth(tmp_path, camera, has_frames):
    path, frames = save_images(tmp_path, render_images(camera))
    field = load_light_field(path, **(frames if has_frames else {}))
    calibration = field.lenslet_calibration
    assert calibration.grid.pitch_px == pytest.approx(camera.pitch_px, abs=0.02)
    assert calibration.grid.rotation_degrees == pytest.approx(camera.rotation_degrees, abs=0.02)
    assert (calibration.grid.is_hexagonal, calibration.bayer) == (camera.is_hexagonal, camera.bayer)
    assert_depth(field)


def test_a_white_image_restores_the_colours(tmp_path):
    path, frames = save_images(tmp_path, render_images(HEXAGONAL))
    field, source = load_light_field(path, **frames, bayer="grbg"), make_card_field(9, 9)
    region = Box(*find_decoded_origin(source, field), *field.bounds[2:]).slices
    ratios = field.view().mean(axis=(0, 1)) / source.view()[region].mean(axis=(0, 1))
    assert ratios / ratios[1] == pytest.approx([1, 1, 1], abs=0.02)


def test_a_hexagonal_grid_in_columns_gives_transposed_views(tmp_path):
    path, frames = save_images(tmp_path, render_images(HEXAGONAL))
    expected = load_light_field(path, **frames, bayer="GRBG").view(2, -1).swapaxes(0, 1)
    save_images(tmp_path, [image.T for image in render_images(HEXAGONAL)])
    field = load_light_field(path, **frames, bayer="GBRG")
    assert np.abs(field.view(-1, 2) - expected).mean() < 0.003


def test_a_stored_calibration_gives_the_same_views(tmp_path):
    path, frames = save_images(tmp_path, render_images(HEXAGONAL))
    field, stored = load_light_field(path, **frames), tmp_path / "camera.npz"
    field.lenslet_calibration.save(stored)
    assert torch.equal(load_light_field(path, calibration=stored).views, field.views)
    save_images(tmp_path, render_images(SQUARE))
    with pytest.raises(InputError, match=r"camera\.npz is 988x824"):
        load_light_field(path, calibration=stored)
    stored.write_bytes(stored.read_bytes()[:5000])
    with pytest.raises(InputError, match="not a lenslet calibration"):
        load_light_field(path, calibration=stored)


def test_large_lenslets_are_read_at_their_fractional_pitch(tmp_path):
    y, x = np.indices((960, 1280)) % 48.2 - 24.1
    Image.fromarray(np.uint8(10 + 150 * (np.hypot(x, y) < 22))).save(tmp_path / "raw.png")
    field = load_light_field(tmp_path / "raw.png")
    assert field.lenslet_pitch_px == pytest.approx(48.2, abs=0.02)
    assert field.bounds[2:] == pytest.approx((26, 19.5), abs=0.5)
    with pytest.raises(InputError, match="omit --grid"):
        load_light_field(tmp_path / "raw.png", grid=(48, 48))


@pytest.mark.parametrize("has_frames", [True, False])
def test_the_real_capture_decodes_and_refocuses(shared_data, has_frames):
    get_path = str(shared_data / "lenslet/guv/{}_GUVExperim1.tif").format
    frames = {"white_image": get_path("Radiometry"), "dark_image": get_path("DarkFrame")}
    field = load_light_field(get_path("Lightfield"), **(frames if has_frames else {}))
    assert field.lenslet_pitch_px == pytest.approx(15.4, abs=0.05)
    # The vesicle's equator is in the microscope's focal plane.
    before, focused, after = np.diff(focal_stack(field, [-1, 0, 1]), axis=1).var(axis=(1, 2, 3))
    assert focused > 2 * max(before, after)


def encode_lytro_file(samples, bit_count):
    """Return a first-generation (12-bit) or Illum (10-bit) container."""
    if bit_count == 12:
        bits = np.unpackbits(samples.astype(">u2").view(np.uint8)).reshape(-1, 16)
        packed = np.packbits(bits[:, 4:])
    else:
        groups = samples.reshape(-1, 4)
        packed = np.column_stack([groups >> 2, groups % 4 @ (1, 4, 16, 64)]).astype(np.uint8)
    levels = {"black": 2**bit_count // 64, "white": 2**bit_count - 1}
    details = {
        "pixelFormat": {k: dict.fromkeys(("r", "gr", "gb", "b"), v) for k, v in levels.items()},
        "pixelPacking": {
            "bitsPerPixel": bit_count,
            "endianness": {12: "big", 10: "little"}[bit_count],
        },
        "mosaic": {"tile": "r,gr:gb,b", "upperLeftPixel": "gr"},
    }
    image = {"height": len(samples), "width": samples.shape[1]}
    image |= {"rawDetails": details} if bit_count == 12 else details
    contents = {"imageRef": packed.tobytes(), "metadataRef": json.dumps({"image": image}).encode()}

    def get_name(content):
        return "sha1-" + hashlib.sha1(content).hexdigest()

    def encode_section(kind, content):
        header = b"\x89" + kind + b"\r\n\x1a\n" + struct.pack(">II", 0, len(content))
        return (
            header
            + get_name(content).encode().ljust(80, b"\0")
            + content
            + bytes(-len(content) % 16)
        )

    frames = [{"frame": {key: get_name(content) for key, content in contents.items()}}]
    table = {"picture": {"frameArray": frames}} if bit_count == 12 else {"frames": frames}
    sections = [encode_section(b"LFC", content) for content in contents.values()]
    sections.append(encode_section(b"LFM", json.dumps(table).encode()))
    return b"\x89LFP\r\n\x1a\n" + struct.pack(">II", 1, 0) + b"".join(sections)


@pytest.mark.parametrize(("name", "bit_count"), [("first.lfp", 12), ("ILLUM.LFR", 10)])
def test_a_lytro_container_is_decoded(tmp_path, name, bit_count):
    samples, path = render_images(HEXAGONAL)[0] >> (12 - bit_count), tmp_path / name
    path.write_bytes(encode_lytro_file(samples, bit_count))
    assert np.array_equal(read_lytro_frame(path)[0], samples)
    assert_depth(load_light_field(path))
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(InputError, match="damaged"):
        load_light_field(path)

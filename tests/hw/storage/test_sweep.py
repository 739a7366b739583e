import numpy as np
import pytest
from PIL import Image

from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.storage.sweep import ReplayCamera, Sweep, SweepManifest
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME

MANIFEST = """format = 1
black_level = 64
white_level = 1023
lens_range = [0, 600]
image_rect = [80, 64, 160, 128]
in_focus = 312

[layout]
sensor = [320, 256]
tile = [16, 16]
left = [[0, 0], [8, 8]]
right = [[0, 2], [8, 10]]
"""


def save_image(path, value, shape=(16, 40)):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(
        np.full(shape, value, np.uint16) + np.arange(shape[1], dtype=np.uint16) % 2
    ).save(path)


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "café sweep").mkdir()
    (directory / "sweep.toml").write_text(MANIFEST)
    for code in (0, 300, 600):
        save_image(directory / "left" / f"{code:04}.png", 100 + code)
        save_image(directory / "right" / f"{code:04}.png", 200 + code)
        save_image(directory / "image" / f"{code:04}.png", 300 + code, (64, 80))
    return directory


def read_corner_pixels(directory, code):
    return (
        ReplayCamera(Sweep(directory), code).capture().read_planes(FULL_FRAME)[:, :, 0, 0].tolist()
    )


def test_replay_serves_the_nearest_code_split_into_odd_and_even(directory):
    assert read_corner_pixels(directory, 440) == [[400, 401], [500, 501]]


def test_the_image_is_cut_to_the_window(directory):
    assert Sweep(directory).get_frame(0).read_image(DEFAULT_WINDOW).shape == (42, 80)


def test_file_name_and_encoding_variants_read_the_same(directory):
    text = MANIFEST.replace("black_level", "Black_Level").replace("\n", "\r\n")
    (directory / "sweep.toml").unlink()
    (directory / "Sweep.TOML").write_bytes(text.encode("utf-8-sig"))
    (directory / "left" / "0300.png").unlink()
    save_image(directory / "left" / "300.TIF", 400)
    for unrelated in ("Thumbs.db", "._0300.png", "0300 (copy).png"):
        (directory / "left" / unrelated).write_text("junk")
    (directory / "right").rename(directory / "Right")
    assert read_corner_pixels(directory, 300) == [[400, 401], [500, 501]]


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda f: (f / "right" / "0300.png").unlink(), "no image for lens code 300"),
        (lambda f: save_image(f / "left" / "300.tif", 1), "same lens code"),
        (lambda f: save_image(f / "left" / "0300.png", 1, (16, 38)), "38x16"),
        (lambda f: save_image(f / "left" / "0300.png", 40000), "white_level"),
        (lambda f: (f / "left" / "0300.png").write_text("junk"), "damaged"),
        (lambda f: (f / "sweep.toml").write_text(MANIFEST.replace("= 1\n", "= 2\n")), "format"),
        (lambda f: (f / "sweep.toml").write_text("blak_level = 1\n" + MANIFEST), "use black_level"),
        (lambda f: (f / "sweep.toml").unlink(), "no sweep.toml"),
    ],
)
def test_a_faulty_sweep_names_its_fault(directory, inject_fault, message):
    inject_fault(directory)
    with pytest.raises(InputError, match=message):
        read_corner_pixels(directory, 300)


@pytest.mark.parametrize(
    "encode",
    [
        lambda linear: (linear * 255).round().astype(np.uint8),
        lambda linear: (linear * 65535).round().astype(np.uint16),
        lambda linear: (linear * 959).round().astype(np.uint16),
        lambda linear: linear.astype(np.float32),
    ],
    ids=["8-bit", "scaled to 16 bits", "black subtracted", "float"],
)
def test_images_at_any_scale_are_converted_to_sensor_levels(directory, encode):
    linear = np.tile(np.linspace(0, 0.6, 80), (64, 1))
    for path in list((directory / "image").iterdir()):
        Image.fromarray(encode(linear)).save(path.with_suffix(".tif"))
        path.unlink()
    pixels = Sweep(directory).get_frame(300).read_image(FULL_FRAME)
    assert pixels == pytest.approx(64 + 959 * linear, abs=2.5)


def test_a_manifest_keeps_the_lens_map_and_the_crop_and_an_older_one_looks_them_up():
    module = load_module("imx708").select_mode((1536, 864))
    manifest = SweepManifest.from_module(module)
    optics = "crop", "infinity_code", "macro_code", "macro_dioptres"
    for variant in (manifest, manifest.model_copy(update=dict.fromkeys(optics))):
        restored = variant.to_module("manifest")
        assert [getattr(restored, key) for key in optics] == [(768, 432, 3072, 1728), 445, 925, 15]

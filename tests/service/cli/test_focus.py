import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy.ndimage import gaussian_filter
from support.subject_scenes import make_texture
from support.sweeps import write_sweep

from pdaf_hw.errors import InputError
from pdaf_service.cli.commands.focus import command

TEXTURE = make_texture(0, (160, 120), roughness=0.0, contrast=0.3)


def run_focus(directory, *arguments):
    arguments = ["--sweep", directory, "--json", *arguments]
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()]


def write_stack(directory, names, sharp_index, dtype=np.uint8, texture=TEXTURE):
    level = {np.uint8: 100, np.uint16: 300, np.float32: 0.3}[dtype]
    for index, name in enumerate(names):
        noise = np.random.default_rng(index).normal(0, 0.01, texture.shape)
        pixels = level * (gaussian_filter(texture, abs(index - sharp_index)) + noise)
        Image.fromarray(np.clip(pixels, 0, 2.5 * level).astype(dtype)).save(directory / name)


def test_a_sweep_is_focused_from_each_start(tmp_path):
    in_focus = write_sweep(tmp_path, step=20)
    lines = run_focus(tmp_path, "--start", 0, "--start", 600)
    assert [(line["start"], line["state"]) for line in lines] == [(0, "focused"), (600, "focused")]
    assert all(abs(line["lens"][-1] - in_focus) <= 25 for line in lines)


@pytest.mark.parametrize(
    ("names", "dtype", "expected_code"),
    [
        ([f"IMG_{number}.JPG" for number in range(6, 15)], np.uint8, 5),
        ([f"{code:04}.png" for code in range(100, 550, 50)], np.uint16, 350),
        ([f"z_{number / 4}.tif" for number in range(-4, 5)], np.float32, 5),
        ([f"2027010{day}120000.png" for day in range(1, 10)], np.uint8, 5),
    ],
    ids=["camera names", "lens codes", "signed decimals", "timestamps"],
)
def test_a_plain_focal_stack_is_focused_on_its_sharpest_image(
    tmp_path, names, dtype, expected_code
):
    write_stack(tmp_path, names, 5, dtype)
    (tmp_path / f"._{names[0]}").write_text("a resource fork")
    (tmp_path / "notes.txt").write_text("not an image")
    (line,) = run_focus(tmp_path)
    assert (line["state"], line["image"]) == ("focused", names[5])
    assert line["final"] == pytest.approx(expected_code, rel=0.05)


@pytest.mark.parametrize(("image_count", "sharp_index"), [(3, 1), (5, 1), (5, 2), (8, 6)])
def test_a_coarse_stack_is_focused_from_either_end(tmp_path, image_count, sharp_index):
    write_stack(tmp_path, [f"layer_{index}.png" for index in range(image_count)], sharp_index)
    write_stack(tmp_path, ["all_in_focus.png"], 0)
    for line in run_focus(tmp_path, "--start", 0, "--start", image_count - 1):
        assert (line["state"], line["lens"][-1]) == ("focused", sharp_index)
        assert line["image"] == f"layer_{sharp_index}.png"


@pytest.mark.parametrize("image_count", [3, 4, 5, 9, 20])
def test_a_stack_of_a_blank_wall_fails(tmp_path, image_count):
    names = [f"{index}.png" for index in range(image_count)]
    write_stack(tmp_path, names, 1, texture=np.ones((120, 160)))
    assert run_focus(tmp_path)[0]["state"] == "failed"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.png"], "no sweep.toml, and 2 images"),
        (["1.png", "01.png", "2.png"], "same position"),
        (["a.png", "a.jpg", "b.png"], "same position"),
        (["a.png", "b.png", "small.png"], "small.png is 80x60, but a.png is 160x120"),
    ],
)
def test_an_unusable_stack_is_refused(tmp_path, names, message):
    write_stack(tmp_path, names, 1)
    if "small.png" in names:
        Image.new("L", (80, 60)).save(tmp_path / "small.png")
    with pytest.raises(InputError, match=message):
        run_focus(tmp_path)

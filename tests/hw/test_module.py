from itertools import product

import pytest
from support.modules import DESCRIPTION, write_tiny_module

from pdaf_hw.drivers.settings import CameraSettings, LensSettings
from pdaf_hw.errors import InputError
from pdaf_hw.module import find_module_for_sensor, list_built_in_modules, load_module
from pdaf_hw.storage.schema import validate_document

# The first 32x32 block, as MediaTek's drivers list it.
BLOCKS = {
    "imx258": (
        [*product((26, 34, 42, 50), [29]), *product((30, 38, 46, 54), [45])],
        [*product((26, 34, 42, 50), [33]), *product((30, 38, 46, 54), [49])],
    ),
    "ov13855": (
        [*product((14, 30), (6, 22)), *product((6, 22), (10, 26))],
        [*product((14, 30), (2, 18)), *product((6, 22), (14, 30))],
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_tiles_repeat_into_the_vendors_block(name):
    layout = load_module(name).layout
    (x0, y0), (width, height) = layout.origin, layout.tile
    corners = list(product(range(x0, x0 + 32, width), range(y0, y0 + 32, height)))
    for sites, block in zip((layout.left, layout.right), BLOCKS[name], strict=True):
        assert {(x + dx, y + dy) for x, y in corners for dx, dy in sites} == set(block)


@pytest.mark.parametrize("name", list_built_in_modules())
def test_a_built_in_has_its_files_name_and_a_lens_that_focuses_nearer_upwards(name):
    module = load_module(name.upper())
    assert module.name == name
    assert module.lens_range[0] <= module.infinity_code < module.macro_code <= module.lens_range[1]
    assert module.dcc < 0 if module.layout or module.grid else module.dcc is None
    assert all(find_module_for_sensor(sensor) == module for sensor in module.sensor_names)


def test_a_mode_brings_its_own_crop_and_others_are_refused():
    fast = load_module("imx708").select_mode((1536, 864))
    assert (fast.sensor, fast.crop) == ((1536, 864), (768, 432, 3072, 1728))
    assert (fast.readout_ms, fast.full_size) == (7.96, (4608, 2592))
    with pytest.raises(InputError, match="not described at 2104x1560; use 4208x3120"):
        load_module("imx258").select_mode((2104, 1560))


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    clean = load_module(write_tiny_module(tmp_path))
    typed = DESCRIPTION.replace('bayer = "RGGB"', 'Bayer = "rggb"').replace('["tiny"]', '["Tiny"]')
    path = tmp_path / "Module.TOML"
    path.write_bytes(typed.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_module(path) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("other_modes = [{size = [132, 100]}]", "one mode only"),
        ("grid = [16, 12]", "not both"),
        ("white_level = 70000", "white_level"),
        ("infinity_code = 20", "inside lens_range"),
        ("infinity_code = 900", "must differ"),
    ],
)
def test_an_inconsistent_description_is_refused(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        load_module(write_tiny_module(tmp_path, line + DESCRIPTION))


@pytest.mark.parametrize(
    ("model", "table", "message"),
    [
        (CameraSettings, {"mode": "big"}, "not WIDTHxHEIGHT"),
        (CameraSettings, {"gain": 2}, "gain needs exposure_ms"),
        (CameraSettings, {"exposure_ms": 50}, "longer than a frame"),
        (CameraSettings, {"backend": "usb"}, "one of auto, v4l2, picamera2"),
        (LensSettings, {"backend": "Serial"}, "needs its port"),
        (LensSettings, {"port": "a", "device": "b"}, "not both"),
    ],
)
def test_settings_that_contradict_themselves_are_refused(model, table, message):
    with pytest.raises(InputError, match=message):
        validate_document(model, table, "pdaf.toml")

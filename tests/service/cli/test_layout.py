import numpy as np
import pytest
from PIL import Image
from support.cli_runner import invoke_command
from support.small_rig import make_small_rig, write_module

from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.sensor.raw_buffer import Lattice

SHIELDED = {
    "name": "shielded",
    "sensor": [640, 480],
    "layout": {
        "sensor": [640, 480],
        "tile": [16, 16],
        "left": [[2, 1], [10, 9]],
        "right": [[2, 5], [10, 13]],
    },
}


def test_layout_writes_the_same_module_from_raw_frames_and_from_images(tmp_path):
    rig = make_small_rig(SHIELDED)
    frame = rig.camera.capture()
    raw, image, output_path = tmp_path / "flat.raw", tmp_path / "FLAT.TIFF", tmp_path / "new.toml"
    np.pad(frame.render_raw_buffer(), ((0, 0), (0, 32))).tofile(raw)
    Image.fromarray(frame.read([Lattice(0, 0, 1, 1, 640, 480)])[0]).save(image)
    from_raw = raw, "--format", "srggb10_csi2p", "--mode", "640x480"
    with pytest.raises(InputError, match=r"flat\.raw: .* is the stride 832"):
        invoke_command("layout", *from_raw, "--out", output_path)
    for source in ((*from_raw, "--stride", 832), (image, "--white", 1023)):
        assert invoke_command("layout", *source, "--out", output_path).return_value == 0
        module = load_module(output_path)
        assert (module.name, module.black_level, module.layout) == ("new", 64, rig.module.layout)
        output_path.unlink()


def test_layout_keeps_the_modules_dcc_and_replaces_no_description(tmp_path):
    source, output_path = write_module(tmp_path, SHIELDED | {"dcc": -321}), tmp_path / "new.toml"
    for _ in range(2):
        assert (
            invoke_command("layout", "--sim", "--module", source, "--out", output_path).return_value
            == 0
        )
    assert load_module(output_path) == load_module(source)
    with pytest.raises(InputError, match="is an input"):
        invoke_command("layout", "--sim", "--module", source, "--out", source)
    with pytest.raises(InputError, match="would be lost: dcc"):
        invoke_command(
            "layout",
            "--sim",
            "--module",
            write_module(tmp_path, SHIELDED),
            "--out",
            output_path,
        )

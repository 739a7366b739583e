import pytest
from PIL import Image
from support.cli_runner import invoke_command

from pdaf_hw.errors import InputError
from pdaf_service.cli.output_validation import IMAGE, PROFILE, make_json_kind, validate_outputs

PROFILE_TEXT = '{"Module": "a", "lens_range": [0, 1], "dcc": [[1]]}'


@pytest.fixture(autouse=True)
def image_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.effect_noise((128, 128), 40).save(tmp_path / "l.png")
    return tmp_path / "l.png"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("phase l.png l.png --map l.png", "l.png is an input"),
        ("demo --scene l.png --picture ./l.png", "l.png is an input"),
        ("layout l.png --white 255 --out l.png", "l.png is an input"),
        ("calibrate --sim --profile l.png --out p.json --report l.png", "l.png is an input"),
        ("calibrate --sim --out l.png", "l.png is not a profile"),
        ("batch log --csv l.png", "l.png is not a batch's table"),
        ("phase l.png l.png --map map.psd", "must end in .png"),
        ("demo --picture nowhere/a.png", "nowhere does not exist"),
    ],
)
def test_a_command_refuses_a_bad_output_and_loses_no_file(image_path, arguments, message):
    before = image_path.read_bytes()
    with pytest.raises(InputError, match=message):
        invoke_command(*arguments.split())
    assert image_path.read_bytes() == before


def test_only_an_empty_file_or_one_of_the_same_kind_is_replaced(tmp_path):
    path = tmp_path / "results.json"
    for content in ("", PROFILE_TEXT):
        path.write_text(content)
        validate_outputs((path, PROFILE), inputs=[tmp_path])
    with pytest.raises(InputError, match="is not evaluation results"):
        validate_outputs((path, make_json_kind("evaluation results", "tables")))


@pytest.mark.parametrize("make_link", ["symlink_to", "hardlink_to"])
def test_an_input_is_recognised_through_a_link(tmp_path, image_path, make_link):
    getattr(tmp_path / "link.png", make_link)(image_path)
    with pytest.raises(InputError, match="is an input"):
        validate_outputs((tmp_path / "link.png", IMAGE), inputs=[image_path])


def test_an_image_in_an_input_directory_or_a_data_set_is_not_replaced(tmp_path, image_path):
    validate_outputs((image_path, IMAGE))
    with pytest.raises(InputError, match="in an input directory"):
        validate_outputs((image_path, IMAGE), inputs=[tmp_path])
    (tmp_path / "lightfield.toml").touch()
    with pytest.raises(InputError, match="part of a recorded data set"):
        validate_outputs((image_path, IMAGE))

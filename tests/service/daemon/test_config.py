import re
from pathlib import Path

import pytest

from pdaf_hw.errors import InputError
from pdaf_service.daemon.config import Config, load_config

EXAMPLE = Path(__file__).parents[3] / "deploy/pdaf.toml"


def load_text(tmp_path, text, **overrides):
    (tmp_path / "pdaf.toml").write_bytes(text.encode())
    return load_config(tmp_path / "pdaf.toml", overrides)


def test_the_example_changes_no_default():
    assert load_config(EXAMPLE, {}).model_dump() == Config().model_dump()


def test_the_example_shows_valid_values_for_every_key_of_the_daemons_own(tmp_path):
    config = load_text(tmp_path, re.sub(r"^#(?=[\w[])", "", EXAMPLE.read_text(), flags=re.M))
    for table in (config.focus, config.image, config.host, config.recorder, config.state):
        assert table.model_fields_set == set(type(table).model_fields) - {"window"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[focus]\nmdoe = 'auto'", "focus: unknown key 'mdoe'; use mode"),
        ("[hots]", "unknown key 'hots'; use host"),
        ("[host]\nprotocol = 'pelco'", "host.protocol: .*'native' or 'visca'"),
        ("[host]\nbaud = 0", "host.baud: .*300"),
        ("[focus]\nlimits_dioptres = [4, 0]", "focus.limits_dioptres: .*smaller first"),
        ("[focus]\nlimits_dioptres = [nan, 1]", "focus.limits_dioptres.0: .*finite"),
        ("[focus]\nwindow = [0, 0, 640, 480]", "focus.window: .*fractions"),
        ("[host]\nport = '/dev/x'\n[lens]\nport = '/dev/x'", "one device"),
        ("format = 3", "format: "),
        ("[image]\nrotation = 45", "image.rotation: .*90"),
        ("[host]\nvisca_address = 8", "host.visca_address: .*7"),
        ("[focus]\nwindow = [0, 0, 1, 1]\nwindows = [{window = [0, 0, 1, 1]}]", "not both"),
        ("[focus.tuning.lock]\nmax_risc = 1", "focus.tuning.lock.max_risc"),
    ],
)
def test_a_mistake_is_refused_with_its_name_and_hint(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text)


def test_a_file_from_windows_in_other_letter_case_reads_the_same(tmp_path):
    config = load_text(
        tmp_path, "\ufeff[HOST]\r\nProtocol = 'VISCA'\r\n[Focus]\r\nMODE = 'Auto'\r\n"
    )
    assert (config.host.protocol, config.host.effective_baud, config.focus.mode) == (
        "visca",
        9600,
        "auto",
    )


def test_paths_start_from_the_file_and_options_override_it(tmp_path):
    text = (
        "[camera]\nmodule = 'mine.toml'\n[focus]\nprofile = 'é a.json'\n[host]\nprotocol = 'visca'"
    )
    config = load_text(tmp_path, text, host={"protocol": "native", "baud": None})
    assert config.focus.profile == tmp_path / "é a.json"
    assert config.camera.module == str(tmp_path / "mine.toml")
    assert (config.host.protocol, config.host.effective_baud) == ("native", 115200)


@pytest.mark.parametrize(
    ("text", "rotation"),
    [("", 0), ("format = 1", 0), ("format = 2", 180), ("format = 1\n[image]\nrotation = 90", 90)],
)
def test_only_format_2_defaults_to_the_modules_rotation(tmp_path, text, rotation):
    assert load_text(tmp_path, text).get_rotation(180) == rotation


@pytest.mark.parametrize("output", ["clip.mp4", "udp://127.0.0.1:5000"])
def test_a_video_file_is_relative_to_the_configuration_and_a_url_is_unchanged(tmp_path, output):
    expected = output if "://" in output else str(tmp_path / output)
    assert load_text(tmp_path, f"[video]\noutput = '{output}'").video.output == expected

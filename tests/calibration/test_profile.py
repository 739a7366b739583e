import pytest

from pdaf_calibration.profile import Profile, compute_window_mean
from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.window import Window

FORMAT_1 = """{"format": 1, "module": "imx708", "grid": [16, 12], "crop": [0, 0, 4608, 2592],
"lens_range": [0, 1023], "infinity_code": 440.0, "macro_code": 920.0, "macro_dioptres": 15.0,
"dcc": [[-0.5, -0.7]], "dcc_measured": true, "phase_offset": [[1.0]], "dead_left": [],
"dead_right": [], "frame_delay": 3, "settle_ms": 20.0, "hysteresis_codes": 2.0}"""


@pytest.fixture
def profile_path(tmp_path):
    (tmp_path / "profile.json").write_text(FORMAT_1)
    return tmp_path / "profile.json"


def test_a_format_1_profile_opens_and_saves_without_loss(profile_path):
    profile = Profile.load(profile_path, load_module("imx708"))
    assert (profile.get_dioptres_at(504), profile.get_code_at(2), profile.frame_delay) == (
        2,
        504,
        3,
    )
    assert compute_window_mean(profile.dcc, Window(0.25, 0, 0.75, 1)) == pytest.approx(-1.9 / 3)
    profile.save(profile_path)
    assert Profile.load(profile_path, load_module("imx708")) == profile


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (load_module("chan2019"), "another PD layout"),
        (load_module("imx708").select_mode((1536, 864)), "another crop"),
        (load_module("imx519"), "calibrate this"),
    ],
)
def test_a_profile_for_another_camera_is_refused(profile_path, module, message):
    with pytest.raises(ValueError, match=message):
        Profile.load(profile_path, module)


def test_a_profile_of_another_module_with_the_same_sensor_is_refused(profile_path):
    with pytest.raises(InputError, match="module 'imx708', not 'imx708-wide'"):
        Profile.load(profile_path, load_module("imx708-wide"))


def test_modes_are_compared_by_crop_or_else_by_size():
    module = load_module("imx708")
    assert Profile.nominal(module).match_module(module.select_mode((4608, 2592)))
    cropped = Profile.nominal(module.select_mode((1536, 864)))
    with pytest.raises(InputError, match="another crop"):
        cropped.match_module(module)
    with pytest.raises(InputError, match="the mode 1536x864, not 2304x1296"):
        cropped.model_copy(update={"crop": None}).match_module(module)


def test_a_sweep_profile_without_a_lens_map_takes_the_modules():
    module = load_module("imx708")
    placeholders = {"infinity_code": 0, "macro_code": 1023, "macro_dioptres": 10, "module": "sweep"}
    profile = Profile.nominal(module).model_copy(update=placeholders)
    assert profile.match_module(module).get_code_at(10) == 765
    measured = profile.model_copy(update={"steps": ("infinity", "macro")})
    assert measured.match_module(module).get_code_at(10) == 1023


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"left_gain": [[1.0]], "right_gain": [[1.0, 0.0]]}, "above 0"),
        ({"infinity_code": 3000, "macro_code": 5700}, "part of lens_range"),
    ],
)
def test_an_edit_that_could_never_focus_is_refused(edit, message):
    with pytest.raises(ValueError, match=message):
        Profile(**Profile.nominal(load_module("chan2019")).model_dump() | edit)

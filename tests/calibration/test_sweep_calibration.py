import numpy as np
import pytest
from PIL import Image
from support.reference_sweeps import ReferenceOptics, write_sweep
from support.small_rig import (
    GRID,
    PLAIN,
    compute_geometric_dcc,
    get_failure_messages,
    make_grain_scene,
    make_small_rig,
)

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.acquisition.simulated_operator import make_calibration_chart
from pdaf_calibration.acquisition.sweep_capture import make_sweep_codes, record_sweep
from pdaf_calibration.profile import compute_window_mean
from pdaf_calibration.reporting.calibration_report import render_calibration_report
from pdaf_calibration.sweep_calibration import calibrate_sweep
from pdaf_hw.storage.sweep import MANIFEST, Sweep
from pdaf_hw.window import DEFAULT_WINDOW

DENSE = {"sparse": False, "columns_over_range": 24, "blur_over_range": 15}
VALID_OPTICS = {
    "sparse": ReferenceOptics(),
    "one column, no images": ReferenceOptics(
        columns_over_range=-1, blur_over_range=3, target="bars", image=None
    ),
    "offset, centre image": ReferenceOptics(
        offset_columns=0.2, image="centre", focus=417, flicker=0.02
    ),
    "dense, saturating": ReferenceOptics(**DENSE, saturation_codes=120, focus=173),
    "focus at the first code": ReferenceOptics(**DENSE, focus=0, image=None),
    "focus near the last code": ReferenceOptics(**DENSE, focus=588, offset_columns=-0.6),
    "thirteen positions": ReferenceOptics(**DENSE, step=50, focus=222),
}


def calibrate_reference_sweep(directory, rig):
    return calibrate_sweep(Sweep(write_sweep(directory, rig)))


@pytest.mark.parametrize("rig", VALID_OPTICS.values(), ids=VALID_OPTICS)
def test_a_valid_sweep_from_other_optics_gives_its_dcc_and_offset(tmp_path, rig):
    result = calibrate_reference_sweep(tmp_path, rig)
    assert result.is_passed
    profile = result.profile
    assert compute_window_mean(profile.dcc, DEFAULT_WINDOW) == pytest.approx(rig.dcc, rel=0.05)
    offset = compute_window_mean(profile.phase_offset, DEFAULT_WINDOW)
    assert abs((offset - rig.offset_columns) * rig.dcc) < 8
    assert profile.dcc_measured and profile.focus_range == (0, 600)


def test_the_dcc_map_follows_the_loss_of_sensitivity_at_the_edges(tmp_path):
    rig = ReferenceOptics(
        **DENSE | {"columns_over_range": 8, "blur_over_range": 6}, edge_loss=0.4, size=(320, 128)
    )
    dcc = np.array(calibrate_reference_sweep(tmp_path, rig).profile.dcc)
    assert dcc[2, [0, 3, 7]] == pytest.approx(rig.dcc / np.array([0.69, 0.99, 0.69]), rel=0.08)


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ({"target": "blank", "flicker": 0.02}, "no texture"),
        ({"level": 5}, "too dark"),
        ({"level": 4000}, "too bright"),
        ({"stuck_at": 300}, "lens did not move"),
        ({"stuck_at": 20, "image": None}, "lens did not move"),
        ({"other_depth": ("half", 100)}, "target is not planar"),
        ({"other_depth": ("box", -120)}, "target is not planar"),
        ({"other_depth": ("ramp", 120), "image": "centre"}, "target is not planar"),
        ({"other_depth": ("fence", 200), **DENSE}, "target is not planar"),
        ({"focus": 720}, "focus lies beyond"),
        ({"columns_over_range": 1e-6}, "shift does not follow the lens"),
        ({"target": "fine bars"}, "chart is too fine"),
    ],
)
def test_an_invalid_sweep_fails_with_its_diagnosis(tmp_path, defect, message):
    result = calibrate_reference_sweep(tmp_path, ReferenceOptics(**defect, step=30))
    assert not result.is_passed
    assert get_failure_messages(result.checks)[-1].startswith(message)


@pytest.mark.parametrize("target", ["faint", "white noise"])
@pytest.mark.parametrize("seed", range(3))
def test_a_faint_or_fine_target_is_rejected_or_gives_an_accurate_profile(tmp_path, target, seed):
    optics = ReferenceOptics(target=target, columns_over_range=1.5, level=120, step=30, seed=seed)
    result = calibrate_reference_sweep(tmp_path, optics)
    if result.is_passed:
        dcc = compute_window_mean(result.profile.dcc, DEFAULT_WINDOW)
        assert dcc == pytest.approx(optics.dcc, rel=0.05)
        assert abs(dcc * compute_window_mean(result.profile.phase_offset, DEFAULT_WINDOW)) < 12
    else:
        assert get_failure_messages(result.checks)[-1].startswith("chart is too faint")


def test_in_focus_is_never_read_and_a_dead_pixel_is_found(tmp_path):
    write_sweep(tmp_path, ReferenceOptics(step=40))
    for path in (tmp_path / "right").iterdir():
        pixels = np.array(Image.open(path))
        pixels[40, 101] = 1023
        Image.fromarray(pixels).save(path)
    expected = calibrate_sweep(Sweep(tmp_path)).profile
    (tmp_path / MANIFEST).write_text("in_focus = 90\n" + (tmp_path / MANIFEST).read_text())
    assert calibrate_sweep(Sweep(tmp_path)).profile == expected
    assert (expected.dead_left, expected.dead_right) == ((), ((101, 40),))
    assert expected.frame_delay > 0  # replay has none, but the camera does


def test_too_few_positions_are_refused(tmp_path):
    with pytest.raises(ValueError, match="at least 5 lens positions"):
        calibrate_reference_sweep(tmp_path, ReferenceOptics(step=200))


def record_rig_sweep(directory, rig, *area):
    record_sweep(
        LensPositioner(rig.camera, rig.lens),
        directory,
        make_sweep_codes(rig.module, step=40),
        *area,
    )
    return Sweep(directory)


def test_each_recorded_frame_shows_its_own_code_whatever_the_delay(tmp_path):
    rig = make_small_rig(scene=make_grain_scene(0.5), frame_delay=7, hysteresis_codes=0.0)
    sweep = record_rig_sweep(tmp_path, rig, DEFAULT_WINDOW)
    assert sweep.manifest.image_rect == (160, 56, 320, 128)
    result = calibrate_sweep(sweep)
    assert result.is_passed
    assert result.curves["chart"].best_code == pytest.approx(rig.in_focus_code(), abs=4)


def test_a_recorded_phase_grid_calibrates(tmp_path):
    rig = make_small_rig(GRID, blur_scale=1.0, separation=0.42, gain_mismatch=0.0)
    rig.set_scene(make_calibration_chart(rig.module, 0.4, 0))
    result = calibrate_sweep(record_rig_sweep(tmp_path, rig))
    assert result.is_passed
    assert compute_window_mean(result.profile.dcc, DEFAULT_WINDOW) == pytest.approx(
        compute_geometric_dcc(rig), rel=0.05
    )


def test_a_sweep_without_pd_data_needs_images_and_cannot_calibrate(tmp_path):
    rig = make_small_rig(PLAIN, scene=make_grain_scene(0.4))
    with pytest.raises(ValueError, match="needs images"):
        record_rig_sweep(tmp_path, rig, None)
    with pytest.raises(ValueError, match="no PD data"):
        calibrate_sweep(record_rig_sweep(tmp_path, rig))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("level", "message"), [(None, "lens did not move"), (300, "no texture"), (0, "too dark")]
)
def test_identical_noiseless_frames_fail_cleanly(tmp_path, level, message):
    write_sweep(tmp_path, ReferenceOptics(step=100, image=None))
    image = np.array(Image.open(tmp_path / "left" / "0300.png"))
    for path in tmp_path.glob("*/*.png"):
        Image.fromarray(image if level is None else np.full_like(image, level)).save(path)
    result = calibrate_sweep(Sweep(tmp_path))
    assert get_failure_messages(result.checks) == [message]
    assert b"nan" not in render_calibration_report(result, "test")

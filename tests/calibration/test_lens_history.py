import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdaf_calibration.lens_history import LensCommandHistory
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame
from pdaf_hw.module import load_module
from pdaf_hw.window import Window

PROFILE = Profile.nominal(load_module("chan2019"))
INTERVAL_NS = 33_000_000


def make_frame(sequence, exposure_ns=None, readout_ns=None):
    frame = Frame()
    frame.sequence, frame.timestamp_ns = sequence, sequence * INTERVAL_NS
    frame.exposure_ns, frame.readout_ns = exposure_ns, readout_ns
    return frame


def test_without_exposure_times_a_move_shows_after_the_frame_delay():
    history = LensCommandHistory(PROFILE, 100)
    history.get_exposure(make_frame(10))
    history.record(200)
    positions = [
        history.get_exposure(make_frame(index)).compute_position() for index in (11, 12, 13)
    ]
    assert positions == pytest.approx([100, 100, 200], abs=0.1)


@given(st.integers(1, 32), st.integers(1, 32), st.integers(0, 60), st.floats(0, 0.7))
def test_the_position_is_the_mean_over_the_rows_of_the_window(
    exposure_ms, readout_ms, sent_ms, top
):
    history = LensCommandHistory(PROFILE, 100)
    history.get_exposure(make_frame(0))
    history.record(200, sent_ms * 10**6)
    frame = make_frame(1, exposure_ms * 10**6, readout_ms * 10**6)
    position = history.get_exposure(frame, Window(0, top, 1, 0.3)).compute_position()
    row_ends_ms = 33 + np.linspace(top, top + 0.3, 400) * readout_ms
    fractions = np.clip((row_ends_ms - sent_ms) / exposure_ms, 0, 1)
    assert position == pytest.approx(100 + 100 * fractions.mean(), abs=0.3)


def test_motion_lasts_until_the_ringing_has_decayed():
    history = LensCommandHistory(PROFILE.model_copy(update={"settle_ms": 50.0}), 0)
    history.get_exposure(make_frame(0))
    history.record(300, 16 * 10**6)
    exposures = [history.get_exposure(make_frame(index, 10**5, 0)) for index in (1, 2)]
    assert exposures[0].compute_motion(0, 0.05) > 50
    assert exposures[1].compute_motion(0, 0.05) == pytest.approx(300 * 0.04, rel=0.05)


def test_a_restarted_camera_does_not_leave_a_move_pending_for_ever():
    history = LensCommandHistory(PROFILE, 100)
    history.get_exposure(make_frame(5000))
    history.record(200)
    positions = [history.get_exposure(make_frame(index)).compute_position() for index in range(4)]
    assert positions[-1] == 200

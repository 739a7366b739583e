from dataclasses import replace

import numpy as np
import pytest
from support.sweeps import make_small_module

from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.voice_coil import VoiceCoil, compute_mean_step_response
from pdaf_hw.sim.procedural import make_blank_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scene import Layer, Scene
from pdaf_hw.sim.timing import SensorTiming, SimClock
from pdaf_hw.window import FULL_FRAME

MODULE = make_small_module()
INSTANCE = replace(ModuleInstance.make_typical(MODULE), hysteresis_codes=0, hot_pixel_fraction=0)


def capture_centre_row_code(rig):
    rig.camera.capture()
    return rig.camera.last_exposure.sample_rows(np.array([0.5]), 1)[1].item()


@pytest.mark.parametrize(("start_s", "end_s"), [(-0.01, 0.02), (0.002, 0.005), (0.03, 0.06)])
def test_mean_step_response_equals_numerical_integration(start_s, end_s):
    times = np.linspace(start_s, end_s, 20001).clip(0)
    decay, omega = np.log(25) / 0.05, 2 * np.pi * 90
    ringing = np.exp(-decay * times) * (
        np.cos(omega * times) + decay / omega * np.sin(omega * times)
    )
    actual = compute_mean_step_response(start_s, end_s, 90, 50)
    assert actual == pytest.approx(1 - ringing.mean(), abs=1e-3)


def test_backlash_leaves_the_lens_short_from_either_side():
    coils = [VoiceCoil(replace(INSTANCE, hysteresis_codes=8), c, SimClock()) for c in (0, 600)]
    for coil in coils:
        coil.drive(300)
    assert [coil.resting_code for coil in coils] == [296, 304]


@pytest.mark.parametrize(
    ("has_times", "frame_delay", "expected_delay"),
    [(False, 0, 0), (False, 1, 1), (False, 3, 3), (True, 1, 0), (True, 2, 0), (True, 3, 1)],
)
def test_frame_delay_sets_the_first_frame_that_shows_a_move(has_times, frame_delay, expected_delay):
    timing = SensorTiming(has_exposure_times=has_times, drop_probability=0, exposure_ms=10)
    instance = replace(INSTANCE, frame_delay=frame_delay)
    rig = SimRig(MODULE, make_blank_scene(), instance, start_code=100, timing=timing)
    assert (rig.camera.capture().exposure_ns is not None) == has_times
    rig.lens.move(400)
    codes = [capture_centre_row_code(rig) for _ in range(8)]
    assert codes[:expected_delay] == [100] * expected_delay
    assert 1 < abs(codes[expected_delay] - 400) < 100
    assert codes[-1] == pytest.approx(400, abs=0.1)


def test_rows_exposed_before_a_move_show_the_old_position():
    noise = np.random.default_rng(0).uniform(0.2, 1.8, (150, 200)).astype(np.float32)
    timing = SensorTiming(exposure_ms=3, readout_ms=32, latency_ms=12, jitter_ms=0)
    start_code = round(INSTANCE.get_code_at(0))
    rig = SimRig(MODULE, Scene((Layer(noise, 0.0),)), INSTANCE, timing=timing)
    before = rig.camera.capture().read_image(FULL_FRAME)
    rig.lens.move(start_code + 400)
    after = rig.camera.capture().read_image(FULL_FRAME)
    ratios = np.diff(after.astype(float)).std(axis=1) / np.diff(before.astype(float)).std(axis=1)
    assert np.median(ratios[:60]) == pytest.approx(1, abs=0.05)
    assert np.median(ratios[-100:]) < 0.5


def test_frames_are_periodic_with_drops_and_latency_jitter():
    rig = SimRig(MODULE, make_blank_scene())
    rows = []
    for _ in range(600):
        frame = rig.camera.capture()
        latency_ns = rig.camera.get_time_ns() - frame.timestamp_ns - frame.readout_ns
        rows.append((frame.sequence, frame.timestamp_ns, latency_ns / 1e6))
    sequences, timestamps_ns, latencies_ms = np.transpose(rows)
    assert np.allclose(np.diff(timestamps_ns) / np.diff(sequences), 1e9 / 30)
    assert 1 <= (np.diff(sequences) > 1).sum() <= 20
    assert (latencies_ms.mean(), latencies_ms.std()) == pytest.approx((3, 1), abs=0.25)


@pytest.mark.parametrize(
    ("name", "readout_ms", "fps"),
    [("imx708", 17.3, 30), ("imx519", 26.7, 30), ("imx258", 65.6, 15)],
)
def test_modules_have_their_real_readout_time(name, readout_ms, fps):
    module, timing = load_module(name), SensorTiming()
    assert timing.get_readout_ns(module) / 1e6 == pytest.approx(readout_ms)
    assert 1e9 / timing.get_period_ns(module) == pytest.approx(fps, abs=0.1)


def test_exposure_longer_than_the_frame_period_is_refused():
    with pytest.raises(InputError, match="got 20"):
        SensorTiming(fps=60, exposure_ms=20)

"""`pdaf.AutofocusEngine`, as a program that owns its camera and lens uses it."""

import numpy as np
import pytest
from support.focus_rig import FocusRig, make_flat_scene

import pdaf
from pdaf_hw.module import load_module
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.storage.sweep import assemble_planes
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME
from pdaf_models.observation import SHARP_UNITS

BLANK = np.full((154, 410), 200, np.uint16)


def read_arrays(frame):
    left, right = assemble_planes(frame.read_planes(FULL_FRAME))
    image = frame.read_image(DEFAULT_WINDOW)
    return {"left": left, "right": right, "image": image, "image_rect": (820, 821, 1640, 821)}


def read_raw(frame):
    return {"raw": frame.render_raw_buffer().tobytes(), "format": "SRGGB10_CSI2P"}


def read_grid(frame):
    grid = frame.read_grid()
    return {"grid": (grid.phase, grid.confidence), "image": frame.read_image(FULL_FRAME)}


@pytest.mark.parametrize(
    ("module", "read_frame", "has_times"),
    [
        ("chan2019", read_arrays, True),
        ("chan2019", read_arrays, False),
        ("chan2019", read_raw, True),
        ("imx708", read_grid, True),
    ],
)
def test_each_kind_of_input_focuses(module, read_frame, has_times):
    rig = SimRig(load_module(module), make_flat_scene(0.6))
    engine = pdaf.AutofocusEngine(module=module, profile=None, lens_code=rig.lens.position)
    engine.set_controls({"AfTrigger": 0, "AfMode": 1})
    for _ in range(15):
        frame = rig.camera.capture()
        times = (
            {"exposure_ns": frame.exposure_ns, "readout_ns": frame.readout_ns} if has_times else {}
        )
        result = engine.process_frame(
            sequence=frame.sequence, timestamp_ns=frame.timestamp_ns, **read_frame(frame), **times
        )
        rig.lens.move(result.lens_code)
        if has_times:
            engine.record_move(result.lens_code, rig.camera.get_time_ns())
        if result.state != "scanning":
            break
    assert result.state == "focused"
    assert result.lens_code == pytest.approx(rig.in_focus_code(), abs=1.5 * SHARP_UNITS)
    assert result.lens_position == pytest.approx(0.6 * rig.module.macro_dioptres, abs=0.5)


def test_lens_position_acts_only_in_manual_mode_and_is_clipped():
    engine = pdaf.AutofocusEngine("chan2019", lens_code=300)
    codes = []
    for controls in {"LensPosition": 1}, {"AfMode": 0, "LensPosition": 1}, {"LensPosition": 99}:
        engine.set_controls(controls)
        codes.append(engine.process_frame(len(codes), 0, left=BLANK, right=BLANK).lens_code)
    assert codes == [300, 84, 600]


def test_windows_are_in_sensor_pixels_and_need_window_metering():
    engine = pdaf.AutofocusEngine("imx708")
    engine.set_controls({"AfWindows": [(2304, 0, 1152, 648)]})
    assert engine.selector.windows[0].window == DEFAULT_WINDOW
    engine.set_controls({"AfMetering": 1})
    assert vars(engine.selector.windows[0].window) == {
        "x": 0.5,
        "y": 0,
        "width": 0.25,
        "height": 0.25,
    }


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"AfMod": 1}, "no control 'AfMod'"),
        ({"AfRange": 3}, "AfRange"),
        ({"LensPosition": float("nan")}, "LensPosition"),
        ({"AfWindows": [(0, 0, 9, 9)] * 11}, "AfWindows"),
        ({"AfWindows": [(9000, 0, 9, 9)]}, "AfWindows"),
        ({"AfWindowWeights": [1.0]}, "one weight for each"),
        ({"AfHoldTime": -1}, "AfHoldTime"),
    ],
)
def test_an_invalid_control_changes_nothing(controls, message):
    engine = pdaf.AutofocusEngine("chan2019", controller="linear")
    state = engine.controller.get_state()
    with pytest.raises(pdaf.InputError, match=message):
        engine.set_controls({"AfMode": 2} | controls)
    assert engine.controller.get_state() == state


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "a frame needs"),
        ({"left": BLANK}, "together"),
        ({"left": BLANK.T, "right": BLANK.T}, r"must have shape \(154, 410\)"),
        ({"left": BLANK * 1.0, "right": BLANK}, "uint16"),
        ({"raw": b"abc", "format": "SRGGB10_CSI2P"}, "3 bytes"),
        ({"raw": b"abc"}, "format"),
        ({"grid": (BLANK, BLANK)}, "no phase grid"),
        ({"left": BLANK, "right": BLANK, "exposure_ns": -1}, "exposure_ns"),
    ],
)
def test_an_invalid_frame_names_its_cause(arguments, message):
    with pytest.raises(pdaf.InputError, match=message):
        pdaf.AutofocusEngine("chan2019", controller="linear").process_frame(0, 0, **arguments)


def test_a_lens_code_outside_the_range_is_refused():
    with pytest.raises(pdaf.InputError, match="from 0 to 600, got 601"):
        pdaf.AutofocusEngine("chan2019", lens_code=601)


@pytest.mark.parametrize("is_position_lost", [False, True])
def test_a_move_that_the_engine_did_not_request_withdraws_focused(is_position_lost):
    rig = FocusRig(make_flat_scene(0.6), "imx708")
    assert rig.run_cycle()[-1].state == "focused"
    rig.rig.lens.move(450)
    if is_position_lost:
        rig.engine.reset_lens(450)
    else:
        rig.engine.record_move(450, rig.rig.camera.get_time_ns())
    assert rig.controller.state == "idle"
    assert rig.run_cycle()[-1].state == "focused"
    assert rig.error_units <= 1.5 * SHARP_UNITS

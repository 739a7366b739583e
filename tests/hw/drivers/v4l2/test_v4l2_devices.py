from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import videodev2 as v4l2
from support import fake_pi
from support.backends import kernel  # noqa: F401
from support.fake_pi import (
    DIGITAL_GAIN,
    EXPOSURE,
    FOCUS,
    GAIN,
    HFLIP,
    IMX519,
    IMX708,
    TEST_PATTERN,
    TINY,
    VFLIP,
    SensorModel,
)
from support.modules import DESCRIPTION, make_speckle, make_tiny_planes, write_tiny_module

from pdaf_hw.devices import PhaseGrid
from pdaf_hw.drivers.registry import open_camera, open_lens
from pdaf_hw.drivers.settings import CameraSettings, LensSettings
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.sensor.embedded_data import encode_grid
from pdaf_hw.window import FULL_FRAME

# ruff: noqa: F811

COLUMNS = np.arange(16)
FIXED = {"exposure_ms": 10}


@pytest.fixture(params=["unicam", "rp1-cfe"])
def receiver(request):
    return request.param


@pytest.fixture
def tiny(kernel):
    return kernel.attach_camera("rp1-cfe", TINY)


@pytest.fixture
def open_tiny(tmp_path):
    def open_with_settings(description=DESCRIPTION, **settings):
        module = write_tiny_module(tmp_path, description)
        return open_camera(CameraSettings(module=module, backend="v4l2", **settings))

    return open_with_settings


def attach_grid_sensor(kernel, receiver, model=IMX708):
    """Each frame's grid holds that frame's number plus the column index."""
    board = kernel.attach_camera(receiver, model)
    cells = np.ones((12, 16), np.float32)
    board.grid_line = lambda: encode_grid(PhaseGrid(cells * board.sequence + COLUMNS, cells * 100))
    return board


@pytest.mark.parametrize(("model", "mode"), [(IMX708, None), (IMX708, "1536x864"), (IMX519, None)])
def test_the_grid_belongs_to_its_frame_with_nothing_configured(kernel, receiver, model, mode):
    board = attach_grid_sensor(kernel, receiver, model)
    with open_camera(CameraSettings(mode=mode)) as camera:
        assert camera.module.name == model.name[:6]
        assert board.sensor.size == camera.module.sensor
        assert board.sensor.flips == (0, 0)
        for late_frames in (0, 2, 9):
            board.run_frames(late_frames)
            with camera.capture() as frame:
                assert frame.sequence == board.sequence
                assert (frame.read_grid().phase == frame.sequence + COLUMNS).all()


@pytest.mark.parametrize("fault", ["header", "flagged", "lost"])
def test_a_bad_grid_line_costs_one_grid_and_no_frame(kernel, receiver, fault):
    board = attach_grid_sensor(kernel, receiver)
    good_line = board.grid_line
    with open_camera(CameraSettings(mode="1536x864", **FIXED)) as camera:
        if fault == "header":
            board.grid_line = lambda: b"\x55" + good_line()[1:]
        board.buffer_flags[board.embedded] = v4l2.V4L2_BUF_FLAG_ERROR * (fault == "flagged")
        board.lose_embedded = fault == "lost"
        with camera.capture() as frame:
            assert frame.read_grid() is None
        board.grid_line, board.buffer_flags[board.embedded], board.lose_embedded = (
            good_line,
            0,
            False,
        )
        with camera.capture() as frame:
            assert (frame.read_grid().phase == frame.sequence + COLUMNS).all()


def test_without_an_embedded_node_frames_have_no_grid_and_the_camera_says_why(kernel):
    kernel.attach_camera("unicam", SensorModel("imx708", IMX708.modes))
    with open_camera(CameraSettings(mode="1536x864", **FIXED)) as camera, camera.capture() as frame:
        assert frame.read_grid() is None
        assert frame.read_image(FULL_FRAME).size
        assert "no embedded-data node" in camera.phase_warning


@pytest.mark.parametrize("alignment", [1, 16, 64])
def test_the_imx519_grid_is_found_whatever_the_line_padding(kernel, receiver, alignment):
    board = kernel.attach_camera(receiver, IMX519)
    board.line_alignment = alignment
    rng = np.random.default_rng(0)
    grid = PhaseGrid(rng.integers(-90, -50, (12, 16)), rng.integers(30, 900, (12, 16)))
    board.grid_line = lambda: encode_grid(grid)
    with open_camera(CameraSettings(**FIXED)) as camera, camera.capture() as frame:
        np.testing.assert_array_equal(frame.read_grid().phase, grid.phase)


@pytest.mark.parametrize(
    ("sensor_name", "red_and_blue", "has_grid"),
    [("imx708_noir", 240, False), ("imx708_noir", 160, True), ("imx708", 240, True)],
)
def test_a_noir_module_drops_its_grid_under_infrared(kernel, sensor_name, red_and_blue, has_grid):
    board = attach_grid_sensor(kernel, "unicam", replace(IMX708, name=sensor_name))
    bayer = np.array([[red_and_blue, 240], [240, red_and_blue]])
    board.render_image = lambda size: np.tile(bayer, (size[1] // 2, size[0] // 2))
    with open_camera(CameraSettings(mode="1536x864", **FIXED)) as camera:
        for _ in range(3):
            with camera.capture() as frame:
                assert (frame.read_grid() is not None) == has_grid
        assert ("infrared" in (camera.phase_warning or "")) != has_grid


@pytest.mark.parametrize(("line", "expected"), [("unity_digital_gain = 256", 256), ("", 1024)])
def test_digital_gain_and_test_pattern_are_reset(tiny, open_tiny, line, expected):
    open_tiny(line + DESCRIPTION).close()
    assert [tiny.sensor.controls[c].value for c in (DIGITAL_GAIN, TEST_PATTERN)] == [expected, 0]


def test_a_full_size_frame_is_captured_and_the_mode_is_restored(kernel):
    board = attach_grid_sensor(kernel, "rp1-cfe")
    with open_camera(CameraSettings(mode="1536x864", **FIXED)) as camera:
        before = camera.capture()
        with camera.switch_to_full_size(), camera.capture() as still:
            assert still.module.sensor == board.sensor.size == (4608, 2592)
            assert still.readout_ns == pytest.approx(still.module.readout_ms * 1e6, rel=0.01)
            assert still.exposure_ns == pytest.approx(10e6, rel=0.01)
        with camera.capture() as after:
            assert after.module == camera.module
            assert after.read_grid() is not None
    assert before.sequence < still.sequence < after.sequence


def test_pd_pixels_come_from_their_sites(kernel, receiver, open_tiny):
    kernel.attach_camera(receiver, TINY).render_image = make_speckle
    with open_tiny(**FIXED) as camera, camera.capture() as frame:
        np.testing.assert_array_equal(
            frame.read_planes(FULL_FRAME), make_tiny_planes(make_speckle())
        )


@pytest.mark.parametrize("flips", [(1, 0), (0, 1), (1, 1)])
def test_a_flip_that_the_driver_keeps_is_undone(tiny, open_tiny, flips):
    tiny.render_image = make_speckle
    for control, flip in zip((HFLIP, VFLIP), flips, strict=True):
        tiny.sensor.controls[control] = fake_pi.Control(flip, 0, 1, read_only=True)
    with open_tiny(**FIXED) as camera, camera.capture() as frame:
        np.testing.assert_array_equal(
            frame.read_planes(FULL_FRAME), make_tiny_planes(make_speckle())
        )
        np.testing.assert_array_equal(frame.read_image(FULL_FRAME), make_speckle()[::4, 1::4])


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("264, 200]", "272, 208]", "delivers 264x200"),
        ("crop = [0, 0", "crop = [2, 0", "cropped to"),
        ('"RGGB"', '"GRBG"', "colour order"),
        ('["tiny"]', '["imx258"]', "the camera is tiny"),
        ("lens_range", "white_level = 4095\nlens_range", "10-bit"),
    ],
)
def test_a_stream_in_which_the_layout_fails_is_refused(
    tiny, open_tiny, original, replacement, message
):
    with pytest.raises(InputError, match=message):
        open_tiny(DESCRIPTION.replace(original, replacement))
    open_tiny().close()


def test_a_corrupt_image_is_skipped(tiny, open_tiny):
    with open_tiny() as camera:
        tiny.run_frames()
        good = tiny.sequence
        tiny.buffer_flags[tiny.image] = v4l2.V4L2_BUF_FLAG_ERROR
        tiny.run_frames()
        with camera.capture() as frame:
            assert frame.sequence == good


@pytest.mark.parametrize("holding_a_frame", [False, True])
def test_a_late_caller_gets_no_stale_frame(kernel, tiny, open_tiny, holding_a_frame):
    with open_tiny() as camera:
        with camera.capture() if holding_a_frame else nullcontext():
            tiny.run_frames(30)
        request_ns = kernel.now_ns
        with camera.capture() as frame:
            assert frame.timestamp_ns >= request_ns - 1000


def test_a_silent_camera_times_out_and_can_recover(kernel, tiny, open_tiny):
    with open_tiny() as camera:
        tiny.is_silent = True
        request_ns = kernel.now_ns
        with pytest.raises(DeviceError, match=r"no frame in 0\.2 s"):
            camera.capture(0.2)
        assert kernel.now_ns - request_ns == pytest.approx(0.2e9, rel=0.01)
        tiny.is_silent = False
        camera.capture().close()


def test_a_camera_that_vanishes_is_a_device_error_and_closes_quietly(kernel, tiny, open_tiny):
    with open_tiny() as camera, camera.capture():
        kernel.is_unplugged = True
        with pytest.raises(DeviceError, match="no such device"):
            camera.capture()


def test_a_second_user_is_refused_without_disturbing_the_first(tiny, open_tiny):
    with open_tiny() as camera:
        with pytest.raises(DeviceError, match="in use by another pdaf"):
            open_tiny()
        camera.capture().close()
    assert (tiny.sensor.streaming, tiny.image.count) == (False, 0)
    open_tiny().close()


@pytest.mark.parametrize("counts_at_10_ms", [68, 100, 240, 1500, 20000])
def test_exposure_is_right_from_the_first_frame_and_then_holds(tiny, open_tiny, counts_at_10_ms):
    tiny.render_image = lambda size: np.full(size[::-1], counts_at_10_ms)
    with open_tiny() as camera:
        levels = set()
        for _ in range(10):
            with camera.capture() as frame:
                levels.add(frame.read_image(FULL_FRAME).mean())
    (level,) = levels
    assert (level - 64) / 959 == pytest.approx(0.18, rel=0.3)
    at_longest = tiny.sensor.controls[EXPOSURE].value > 3200
    assert at_longest == (tiny.sensor.controls[GAIN].value > 112)


def test_each_frame_has_its_own_exposure_time_while_the_illumination_changes(tiny, open_tiny):
    with open_tiny() as camera:
        for level in (2000, 80, 600):
            tiny.render_image = lambda size, level=level: np.full(size[::-1], level)
            for _ in range(20):
                with camera.capture() as frame:
                    assert frame.exposure_ns == pytest.approx(tiny.exposed_ns[frame.sequence])
                    assert frame.readout_ns == 200 * tiny.sensor.line_ns


def test_exposure_can_be_fixed_and_released_while_streaming(tiny, open_tiny):
    def capture_exposure():
        for _ in range(12):
            with camera.capture() as frame:
                exposure = frame.exposure_ns, frame.analogue_gain
        return exposure

    with open_tiny() as camera:
        camera.set_exposure(1, 2)
        assert capture_exposure() == (1e6, 2)
        with pytest.raises(InputError, match="longer than a frame"):
            camera.set_exposure(50)
        assert capture_exposure() == (1e6, 2)
        camera.set_exposure(None)
        assert capture_exposure()[0] == pytest.approx(10e6, rel=0.3)


@pytest.mark.parametrize(("highest_code", "reached"), [(960, 960), (8191, 992)])
def test_darkness_drives_the_gain_to_its_limit(tiny, open_tiny, highest_code, reached):
    tiny.sensor.controls[GAIN].maximum = highest_code
    tiny.render_image = lambda size: np.full(size[::-1], 64)
    with open_tiny():
        assert tiny.sensor.controls[GAIN].value == reached


def test_frame_rate_exposure_and_gain_can_be_fixed(tiny, open_tiny):
    with open_tiny(fps=50, exposure_ms=4, gain=2) as camera:
        for _ in range(10):
            camera.capture().close()
    assert tiny.sensor.frame_ns == 20e6
    assert [tiny.sensor.controls[control].value for control in (EXPOSURE, GAIN)] == [400, 512]


def test_the_lens_is_held_to_the_modules_range(tiny, tmp_path):
    with open_lens(LensSettings(), CameraSettings(module=write_tiny_module(tmp_path))) as lens:
        assert (lens.code_range, lens.position) == ((100, 900), 480)
        lens.move(700)
        assert tiny.lens.controls[FOCUS].value == 700
        tiny.lens.controls[FOCUS].value = 512
        with pytest.raises(DeviceError, match="another program moved"):
            lens.check()


def test_after_a_failed_move_the_position_is_unknown_until_the_chip_is_rewritten(kernel):
    vcm = kernel.attach_camera("unicam", IMX708).lens
    with open_lens(LensSettings(), CameraSettings()) as lens:
        lens.move(600)
        vcm.is_ack_lost = True
        with pytest.raises(DeviceError, match="cannot move the lens"):
            lens.move(800)
        vcm.is_ack_lost = False
        with pytest.raises(DeviceError, match="unknown"):
            lens.check()
        lens.move(600)
        lens.check()
    assert vcm.writes[-1][1] == 600


def test_a_lens_with_too_short_a_range_is_refused(kernel):
    kernel.attach_camera("unicam", SensorModel("imx519", IMX519.modes, lens_maximum=1023))
    with pytest.raises(InputError, match=r"takes only \[0, 1023\]"):
        open_lens(LensSettings(), CameraSettings())


def test_each_of_two_cameras_has_its_own_lens(kernel):
    boards = [attach_grid_sensor(kernel, "rp1-cfe") for _ in range(2)]
    with pytest.raises(InputError, match=r"several cameras.*v4l-subdev0 \(imx708\)"):
        open_camera(CameraSettings())
    for board, node in zip(boards, (boards[0], boards[1].image), strict=True):
        with open_lens(LensSettings(), CameraSettings(device=str(node.path))) as lens:
            assert lens.name == str(board.lens.path)


def test_a_camera_without_a_motor_is_not_given_another_cameras_lens(kernel, tmp_path):
    kernel.attach_camera("rp1-cfe", IMX708)
    kernel.attach_camera("rp1-cfe", SensorModel("tiny", TINY.modes, lens_maximum=None))
    with pytest.raises(DeviceError, match="tiny has no focus motor"):
        open_lens(LensSettings(), CameraSettings(module=write_tiny_module(tmp_path)))


def test_errors_name_the_missing_or_invalid_device(kernel):
    with pytest.raises(DeviceError, match="no camera found"):
        open_camera(CameraSettings())
    board = kernel.attach_camera("unicam", SensorModel("imx219 10-0010", TINY.modes, 4000))
    with pytest.raises(InputError, match="no built-in module describes the sensor 'imx219'"):
        open_camera(CameraSettings())
    with pytest.raises(DeviceError, match="no camera at"):
        open_camera(CameraSettings(device=str(kernel.dev / "video9")))
    with pytest.raises(InputError, match="not a camera's media or video node"):
        open_camera(CameraSettings(device=str(board.embedded.path)))
    with pytest.raises(InputError, match="no focus control"):
        open_lens(LensSettings(device=str(board.sensor.path)), CameraSettings(module="imx708"))

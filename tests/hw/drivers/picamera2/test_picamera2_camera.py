import io
import os
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
from support.backends import attach_libcamera_sensor, kernel  # noqa: F401
from support.backends import libcamera_board as board  # noqa: F401
from support.fake_pi import IMX708
from support.modules import DESCRIPTION, make_speckle, make_tiny_planes, write_tiny_module

from pdaf_hw.drivers.picamera2.camera import Picamera2Camera
from pdaf_hw.drivers.picamera2.library import TUNING_VARIABLE
from pdaf_hw.drivers.registry import open_camera
from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.window import FULL_FRAME

# ruff: noqa: F811


@pytest.fixture
def open_tiny(tmp_path):
    def open_with_settings(description=DESCRIPTION, **settings):
        module = write_tiny_module(tmp_path, description)
        return open_camera(CameraSettings(**{"module": module, "backend": "picamera2"} | settings))

    return open_with_settings


@pytest.mark.parametrize(
    ("is_pi5", "rotation", "can_flip"),
    [(False, 180, True), (True, 180, True), (True, 0, True), (False, 180, False), (True, 0, False)],
)
def test_pixels_are_unflipped_and_in_the_modules_digital_numbers(
    board, open_tiny, is_pi5, rotation, can_flip
):
    board.is_pi5, board.rotation, board.can_flip = is_pi5, rotation, can_flip
    with open_tiny() as camera, camera.capture(10) as frame:
        np.testing.assert_array_equal(
            frame.read_planes(FULL_FRAME), make_tiny_planes(make_speckle())
        )
        np.testing.assert_array_equal(frame.read_image(FULL_FRAME), make_speckle()[::4, 1::4])


def test_libcameras_autofocus_is_removed(board, open_tiny):
    with open_tiny():
        assert not board.camera.runs_autofocus
    assert TUNING_VARIABLE not in os.environ


def test_opening_fails_if_libcamera_ignores_the_tuning(board, open_tiny):
    board.reads_custom_tuning = False
    with pytest.raises(DeviceError, match="would also drive the lens"):
        open_tiny()
    assert not board.camera.is_acquired


def test_frames_have_their_timing_and_dropped_frames_leave_gaps(board, open_tiny):
    board.skipped_frame_count = 2
    with open_tiny(fps=50, exposure_ms=4, gain=2) as camera:
        with camera.capture(10) as first, camera.capture(10) as second:
            assert (first.exposure_ns, first.readout_ns, first.analogue_gain) == (4e6, 10e6, 2)
            gap = second.sequence - first.sequence
            assert gap >= 3
            assert gap * 20e6 == second.timestamp_ns - first.timestamp_ns
        assert board.camera.settings["AnalogueGain"] == 2


def test_timeouts_lose_no_request(board, open_tiny):
    with open_tiny(fps=100) as camera:
        board.is_silent = True
        with pytest.raises(DeviceError, match="no frame"):
            for _ in range(10):
                camera.capture(0.05).close()
        board.is_silent = False
        # Deadlines about as long as a frame, so that some pass just as it arrives.
        for attempt in range(60):
            try:
                camera.capture(attempt % 4 * 0.004).close()
            except DeviceError:
                continue
        held = [camera.capture(10) for _ in range(4)]
        assert len({frame.sequence for frame in held}) == 4


def test_a_tuning_with_a_trailing_comma_is_accepted(board, open_tiny):
    (board.tuning_directory / "tiny.json").write_text(
        '{"algorithms": [{"rpi.awb": {"curve": [1, 2,\n]}, }, {"rpi.af": {}}]}'
    )
    with open_tiny():
        assert board.camera.tuning == {"algorithms": [{"rpi.awb": {"curve": [1, 2]}}]}


def test_exposure_can_be_fixed_while_streaming(board, open_tiny):
    with open_tiny(fps=100) as camera:
        camera.set_exposure(2, 4)
        for _ in range(12):
            with camera.capture(10) as frame:
                exposure = frame.exposure_ns, frame.analogue_gain
    assert exposure == (2e6, 4)


@pytest.mark.parametrize("rotation_degrees", [0, 180])
def test_the_encoder_rotates_only_the_video(board, open_tiny, rotation_degrees):
    board.scene.image[:100, :132] += 500
    packets = []
    with open_tiny() as camera:
        assert not camera.start_encoder((128, 96), 90, 10**6, 5, print)
        assert camera.start_encoder(
            (128, 96), rotation_degrees, 10**6, 5, lambda *p: packets.append(p)
        )
        while len(packets) < 6:
            with camera.capture(10) as frame:
                rgb, planes = frame.read_rgb(), frame.read_planes(FULL_FRAME)
    np.testing.assert_array_equal(planes, make_tiny_planes(board.scene.image))
    assert rgb[:40, :60].mean() > rgb[-40:, -60:].mean() + 50
    assert packets[0][2] and abs(packets[-1][1] - frame.timestamp_ns) < 5e9
    with av.open(io.BytesIO(b"".join(packet[0] for packet in packets)), format="h264") as video:
        grey = next(video.decode()).to_ndarray(format="gray")
    assert grey.shape == (96, 128)
    assert (grey[:40, :60].mean() > grey[-40:, -60:].mean()) == (rotation_degrees == 0)


def collect_grids(camera, count):
    grids = {}
    for _ in range(20 * count):
        with camera.capture(10) as frame:
            if grid := frame.read_grid():
                grids[frame.timestamp_ns] = grid
        if len(grids) == count:
            break
    return grids


@pytest.mark.parametrize(("receiver", "can_flip"), [("unicam", True), ("rp1-cfe", False)])
def test_each_grid_belongs_to_its_frame_across_a_mode_switch(board, kernel, receiver, can_flip):
    attach_libcamera_sensor(board, kernel, IMX708, receiver)
    board.can_flip = can_flip
    with open_camera(CameraSettings(), prefer_isp=True) as camera:
        assert isinstance(camera, Picamera2Camera)
        grids = collect_grids(camera, 15)
        with camera.switch_to_full_size(), camera.capture(10) as still:
            assert (still.module.sensor, still.readout_ns) == ((4608, 2592), 68_100_000)
        grids |= collect_grids(camera, 5)
    assert len(grids) == 20
    for timestamp_ns, grid in grids.items():
        assert (grid.phase == timestamp_ns // 10**6 % 1000).all()
        np.testing.assert_array_equal(grid.confidence.ravel(), 100 + np.arange(192))


def test_a_noir_module_drops_its_grid_under_infrared(board, kernel):
    attach_libcamera_sensor(board, kernel, replace(IMX708, name="imx708_noir"))
    board.colour_gains = 1.05, 0.98
    with open_camera(CameraSettings(backend="picamera2", mode="1536x864")) as camera:
        for _ in range(3):
            with camera.capture(10) as frame:
                assert frame.read_grid() is None
        assert "infrared" in camera.phase_warning


def test_a_busy_camera_is_a_device_error_with_the_reason(board, open_tiny):
    board.is_busy = True
    with pytest.raises(DeviceError, match="resource busy"):
        open_tiny()


def test_a_crop_that_moves_the_sites_is_refused(board, open_tiny):
    board.modes = {(264, 200): (8, 0, 264, 200)}
    with pytest.raises(InputError, match="cropped to"):
        open_tiny()
    assert not board.camera.is_acquired


def test_a_contrast_only_module_goes_through_libcamera_by_default(board, open_tiny):
    with open_tiny(DESCRIPTION.partition("[layout]")[0], backend="auto") as camera:
        assert isinstance(camera, Picamera2Camera)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"module": "imx708"}, InputError, "the camera is tiny"),
        ({"device": 3}, DeviceError, "no camera 3"),
        ({"device": "/dev/video0"}, InputError, "takes a camera number"),
        ({"module": None}, InputError, "no built-in module describes the sensor 'tiny'"),
    ],
)
def test_a_wrong_choice_is_named(board, open_tiny, settings, error, message):
    with pytest.raises(error, match=message):
        open_tiny(**settings)


def test_a_missing_picamera2_says_how_to_install_it(open_tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "picamera2", None)
    with pytest.raises(InputError, match="apt install"):
        open_tiny()

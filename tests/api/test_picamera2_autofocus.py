"""`Picamera2Autofocus` on the real picamera2, over a fake libcamera and kernel."""

import io
import sys
import threading
import time
import urllib.request
from dataclasses import replace

import pytest
from support import fake_libcamera
from support.backends import attach_camera_module_3, attach_libcamera_sensor, kernel  # noqa: F401
from support.backends import libcamera_board as board  # noqa: F401
from support.fake_libcamera import Transform, controls
from support.fake_pi import FOCUS, IMX708, SensorModel
from support.fake_scenes import DefocusScene

import pdaf
from pdaf_hw.module import load_module
from pdaf_service.client import Client

# ruff: noqa: F811

TOLERANCE_CODES = 30
"""A sixteenth of the IMX708's focus range."""
AUTO = {"AfMode": controls.AfModeEnum.Auto}
LEFT_WINDOW = {"AfMetering": controls.AfMeteringEnum.Windows, "AfWindows": [(300, 800, 1400, 1000)]}
PD_MODULE = """
name = "pd"
sensor = [576, 324]
crop = [0, 0, 576, 324]
readout_ms = 10
lens_range = [0, 1023]
infinity_code = 300
macro_code = 800
dcc = -200
layout = {sensor = [576, 324], tile = [8, 4], left = [[0, 0], [4, 2]], right = [[0, 1], [4, 3]]}
"""


@pytest.fixture
def open_picamera2(board):
    return sys.modules["picamera2"].Picamera2


def start_camera(picam2, mode=(2304, 1296), **options):
    options.setdefault("raw", {"size": mode})
    picam2.start(picam2.create_preview_configuration({"size": (640, 360)}, **options))


def wait_for_focus(picam2, vcm, code, timeout_s=30):
    """Return the metadata of the first frame that is reported focused with the lens at `code`."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        metadata = picam2.capture_metadata(wait=10)
        if metadata["AfState"] == 2 and abs(vcm.controls[FOCUS].value - code) <= TOLERANCE_CODES:
            return metadata
        assert time.monotonic() < deadline_s, f"lens at {vcm.controls[FOCUS].value}: {metadata}"


@pytest.mark.parametrize("receiver", ["unicam", "rp1-cfe"])
def test_one_line_adds_continuous_focus_to_a_configured_camera(
    board, kernel, open_picamera2, receiver
):
    vcm = attach_camera_module_3(board, kernel, (700, 700), receiver)
    picam2, states = open_picamera2(), []
    picam2.configure(picam2.create_video_configuration({"size": (640, 360)}))
    picam2.set_controls({"ExposureTime": 20000})
    picam2.post_callback = lambda request: states.append(request.get_metadata()["AfState"])
    autofocus = pdaf.Picamera2Autofocus(picam2)
    picam2.start()
    metadata = wait_for_focus(picam2, vcm, 700)
    assert metadata["ExposureTime"] == 20000
    assert metadata["LensPosition"] == pytest.approx((700 - 445) / 32, abs=0.6)
    board.scene.focus_codes = 520, 520
    wait_for_focus(picam2, vcm, 520)
    assert {1, 2} <= set(states)
    assert (autofocus.get_status().source, autofocus.phase_warning) == ("phase", None)
    picam2.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pdaf")]


@pytest.mark.parametrize(
    ("transform", "mode", "expected_code"),
    [
        (Transform(), (2304, 1296), 800),
        (Transform(hflip=True), (2304, 1296), 520),
        (Transform(hflip=True, vflip=True), (1536, 864), 520),
    ],
)
def test_windows_follow_the_delivered_image(
    board, kernel, open_picamera2, transform, mode, expected_code
):
    vcm = attach_camera_module_3(board, kernel, (520, 800))
    picam2 = open_picamera2()
    autofocus = pdaf.Picamera2Autofocus(picam2, AUTO | LEFT_WINDOW)
    start_camera(picam2, mode, transform=transform)
    assert autofocus.autofocus_cycle()
    assert vcm.controls[FOCUS].value == pytest.approx(expected_code, abs=TOLERANCE_CODES)


def test_the_default_window_follows_scaler_crop(board, kernel, open_picamera2):
    vcm = attach_camera_module_3(board, kernel, (520, 800), "rp1-cfe")
    picam2 = open_picamera2()
    autofocus = pdaf.Picamera2Autofocus(picam2)
    start_camera(picam2)
    for x, code in ((0, 800), (2560, 520)):
        autofocus.set_controls({"ScalerCrop": (x, 700, 2048, 1152)})
        wait_for_focus(picam2, vcm, code)


def test_it_survives_a_still_and_a_restart_with_the_lens_held(board, kernel, open_picamera2):
    vcm = attach_camera_module_3(board, kernel, (640, 640), "rp1-cfe")
    picam2 = open_picamera2()
    autofocus = pdaf.Picamera2Autofocus(picam2)
    start_camera(picam2)
    assert picam2.wait(autofocus.autofocus_cycle(wait=False), timeout=30)
    write_count = len(vcm.writes)
    still_config = picam2.create_still_configuration(
        {"size": (640, 360)}, raw={"size": (4608, 2592)}
    )
    metadata = picam2.switch_mode_and_capture_file(still_config, io.BytesIO(), format="jpeg")
    assert (metadata["AfState"], len(vcm.writes)) == (2, write_count)
    picam2.stop()
    board.scene.focus_codes = 850, 850
    picam2.start()
    assert autofocus.autofocus_cycle()
    assert vcm.controls[FOCUS].value == pytest.approx(850, abs=TOLERANCE_CODES)
    assert autofocus.get_status().source == "phase"


@pytest.mark.parametrize(
    ("defect", "receiver", "warning"),
    [
        ("no node", "unicam", "no embedded-data node"),
        ("no node", "rp1-cfe", "no embedded-data node"),
        ("constant", "unicam", "do not follow the lens"),
    ],
)
def test_an_unusable_grid_falls_back_to_contrast_and_says_so(
    board, kernel, open_picamera2, defect, receiver, warning
):
    model = replace(IMX708, embedded_bytes=0) if defect == "no node" else IMX708
    vcm = attach_camera_module_3(board, kernel, (650, 650), receiver, model)
    board.scene.grid_response = 0
    picam2 = open_picamera2()
    autofocus = pdaf.Picamera2Autofocus(picam2, AUTO)

    def draw_overlay(request):
        with sys.modules["picamera2"].MappedArray(request, "main") as mapped:
            mapped.array[::4] = 255 * (request.get_metadata()["SensorTimestamp"] // 10**6 % 2)

    picam2.pre_callback = draw_overlay
    start_camera(picam2, (1536, 864))
    assert autofocus.autofocus_cycle()
    assert vcm.controls[FOCUS].value == pytest.approx(650, abs=TOLERANCE_CODES)
    assert autofocus.get_status().source == "contrast"
    assert warning in autofocus.phase_warning


@pytest.mark.parametrize(("raw_format", "source"), [("SRGGB10", "phase"), (None, "contrast")])
def test_pd_pixels_come_from_an_unpacked_raw_stream(
    board, kernel, open_picamera2, tmp_path, raw_format, source
):
    (path := tmp_path / "pd.toml").write_text(PD_MODULE)
    model = SensorModel("tiny", {(576, 324): ((0, 0, 576, 324), 1000, 100_000_000)})
    vcm = attach_libcamera_sensor(board, kernel, model, "rp1-cfe").lens
    board.scene = DefocusScene(load_module(path), (600, 600))
    picam2 = open_picamera2()
    autofocus = pdaf.Picamera2Autofocus(picam2, AUTO, module=path)
    start_camera(picam2, raw={"format": raw_format} if raw_format else {})
    assert autofocus.autofocus_cycle()
    assert vcm.controls[FOCUS].value == pytest.approx(600, abs=TOLERANCE_CODES)
    assert autofocus.get_status().source == source
    assert ("unpacked raw stream" in (autofocus.phase_warning or "")) == (source == "contrast")


def test_callbacks_are_chained_once_and_restored(board, kernel, open_picamera2):
    attach_camera_module_3(board, kernel, (600, 600), "rp1-cfe")
    picam2, calls, results = open_picamera2(), [], []
    picam2.pre_callback = lambda request: calls.append("first")
    autofocus = pdaf.Picamera2Autofocus(picam2, on_result=results.append)
    start_camera(picam2)
    picam2.capture_metadata()
    previous = picam2.pre_callback

    def run_both(request):
        previous(request)
        calls.append("second")

    picam2.pre_callback = run_both
    assert autofocus.autofocus_cycle()
    autofocus.close()
    assert picam2.pre_callback is run_both
    picam2.capture_metadata()
    assert "AfState" not in picam2.capture_metadata()
    picam2.stop()
    assert calls[-4:] == ["first", "second"] * 2
    assert len({result.timestamp_ns for result in results}) == len(results) > 0
    with pytest.raises(pdaf.DeviceError, match="stopped"):
        autofocus.autofocus_cycle()


def test_manual_moves_work_before_the_camera_starts(board, kernel, open_picamera2):
    vcm = attach_camera_module_3(board, kernel, (600, 600))
    autofocus = pdaf.Picamera2Autofocus(open_picamera2(), {"AfMode": 0, "LensPosition": 5})
    deadline_s = time.monotonic() + 20
    while vcm.controls[FOCUS].value != 445 + 5 * 32:
        assert time.monotonic() < deadline_s
        time.sleep(0.01)
    for invalid in ({"AfMode": 7}, {"AfWindows": [(9000, 0, 9, 9)]}, {"AfWindowWeights": [1]}):
        with pytest.raises(pdaf.InputError, match=next(iter(invalid))):
            autofocus.set_controls({"LensPosition": 1} | invalid)
    assert autofocus.get_metadata() == {"AfState": 0, "AfPauseState": 0, "LensPosition": 5}


def test_a_running_camera_is_refused_and_keeps_running(board, kernel, open_picamera2):
    attach_camera_module_3(board, kernel, (600, 600), "rp1-cfe")
    picam2 = open_picamera2()
    start_camera(picam2)
    with pytest.raises(pdaf.InputError, match="before starting the camera"):
        pdaf.Picamera2Autofocus(picam2)
    assert picam2.capture_metadata(wait=10)


def test_a_custom_tuning_is_kept_and_libcameras_autofocus_is_detected(
    board, kernel, open_picamera2, monkeypatch, caplog
):
    attach_camera_module_3(board, kernel, (600, 600), "rp1-cfe")
    monkeypatch.setenv("LIBCAMERA_RPI_TUNING_FILE", "")
    tuning = fake_libcamera.TUNING | {"target": "custom"}
    with open_picamera2() as picam2:
        pdaf.Picamera2Autofocus(picam2, tuning=tuning)
        assert (board.camera.tuning["target"], board.camera.runs_autofocus) == ("custom", False)
    picam2 = open_picamera2(tuning=tuning)
    autofocus = pdaf.Picamera2Autofocus(picam2)
    start_camera(picam2)
    with pytest.raises(pdaf.DeviceError, match="camera fault"):
        autofocus.autofocus_cycle()
    assert "would also drive the lens" in caplog.text


def test_a_lens_fault_fails_the_cycle_and_leaves_the_stream_running(board, kernel, open_picamera2):
    vcm = attach_camera_module_3(board, kernel, (750, 750), "rp1-cfe")
    picam2 = open_picamera2()
    autofocus = pdaf.Picamera2Autofocus(picam2, AUTO)
    start_camera(picam2)
    vcm.is_ack_lost = True
    with pytest.raises(pdaf.DeviceError, match="lens fault"):
        autofocus.autofocus_cycle()
    assert picam2.capture_metadata(wait=10)
    vcm.is_ack_lost = False
    autofocus.set_controls({"AfMode": 2})
    wait_for_focus(picam2, vcm, 750)


def test_hosts_and_the_monitor_are_served(board, kernel, open_picamera2, tmp_path):
    vcm = attach_camera_module_3(board, kernel, (750, 750), "rp1-cfe")
    (config := tmp_path / "pdaf.toml").write_text('host.socket = "s"\nfocus.mode = "auto"')
    picam2 = open_picamera2()
    autofocus = pdaf.Picamera2Autofocus(picam2, config=config, monitor_port=0)
    start_camera(picam2)
    with Client(tmp_path / "s") as client:
        assert client.focus(30).state == "focused"
        assert client.preview().width > 0
    wait_for_focus(picam2, vcm, 750)
    with urllib.request.urlopen(autofocus.monitor_url) as response:
        assert b"<html" in response.read()

"""Images on request, and the ownership of frames."""

import base64
import io
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from support.colour_frames import MODULE, classify_quadrants, make_quadrant_scene
from support.media_rig import MediaRig, QuadrantCamera

from pdaf_hw.devices import Frame, PhaseGrid
from pdaf_hw.module import load_module
from pdaf_service.media import live_images
from pdaf_service.media.messages import CaptureRequest, EncodedImage
from pdaf_service.protocol.messages import Refusal

QUADRANTS_BY_ROTATION = {0: "RGB-", 90: "BR-G", 180: "-BGR", 270: "G-RB"}


class IspFrame(Frame):
    sequence = timestamp_ns = 0

    def read_rgb(self):
        return (255 * make_quadrant_scene()).astype(np.uint8)

    def read_grid(self):
        phase = np.zeros((12, 16), np.float32)
        phase[0, 0] = 100
        return PhaseGrid(phase, np.full((12, 16), 400, np.float32))


class IspCamera(QuadrantCamera):
    module = load_module("imx708")

    def capture(self, timeout_s=1.0):
        return IspFrame()


def decode_image(image):
    return np.asarray(Image.open(io.BytesIO(EncodedImage.from_json(image.to_json()).jpeg)))


@pytest.mark.parametrize("camera_class", [QuadrantCamera, IspCamera])
@pytest.mark.parametrize(("rotation_degrees", "expected"), QUADRANTS_BY_ROTATION.items())
def test_every_image_is_upright(tmp_path, monkeypatch, camera_class, rotation_degrees, expected):
    monkeypatch.setattr(live_images, "MAGNIFIER_SIDE_PX", 32)
    with MediaRig(tmp_path, None, None, rotation_degrees, camera_class()) as rig:
        whole = decode_image(rig.wait_for_result(rig.media.request_image()))
        assert classify_quadrants(whole) == expected
        small = rig.wait_for_result(rig.media.request_colour_image((48, 48)))
        assert (max(small.rgb.shape), classify_quadrants(small.rgb)) == (48, expected)
        for index, centre in enumerate([(0, 0), (0.8, 0.2), (0.2, 0.8), (1, 1)]):
            crop = decode_image(rig.wait_for_result(rig.media.request_image(centre)))
            assert (crop.shape, classify_quadrants(crop)) == ((32, 32, 3), expected[index] * 4)


def test_the_preview_and_its_phase_map_are_upright(tmp_path):
    with MediaRig(tmp_path, rotation_degrees=90, camera=IspCamera()) as rig:
        shift = np.array(json.loads(rig.wait_for_result(rig.media.request_preview()))["shift"])
    assert (shift.shape, shift[0, -1]) == ((16, 12), 100)
    with MediaRig(tmp_path, rotation_degrees=90) as rig:
        preview = json.loads(rig.wait_for_result(rig.media.request_preview()))
    assert (preview["height"], preview["width"]) == MODULE.sensor
    grey = np.frombuffer(base64.b64decode(preview["grey"]), np.uint8).reshape(MODULE.sensor)
    assert grey[-10, -10] == grey.max() > grey[10, -10]  # the green quadrant


def test_a_camera_without_raw_frames_gives_a_jpeg_still_but_no_dng(tmp_path):
    with MediaRig(tmp_path, camera=IspCamera()) as rig:
        (name,) = rig.wait_for_result(rig.media.request_capture(CaptureRequest()))
        with Image.open(rig.capture_directory / name) as image:
            assert classify_quadrants(image) == "RGB-"
        with pytest.raises(Refusal, match="dng needs raw frames"):
            rig.wait_for_result(rig.media.request_capture(CaptureRequest("dng")))


def test_noise_stays_within_the_reply_limit():
    noise = np.random.default_rng(0).integers(0, 256, (720, 960, 3), np.uint8)
    assert len(live_images._encode_jpeg(noise)) <= live_images.MAX_JPEG_BYTES


def test_frames_are_closed_at_once_while_the_worker_is_busy(tmp_path):
    release_event = threading.Event()
    with MediaRig(tmp_path) as rig:
        rig.callback(release_event.set)
        rig.submit_frame()
        assert (rig.media.is_frame_needed, rig.camera.open_frame_count) == (False, 0)
        first = rig.media.request_image()
        assert rig.media.request_image() is first
        slow_frame = rig.camera.capture()
        slow_frame.read_rgb = lambda: release_event.wait() and None
        rig.media.submit_frame(slow_frame, rig.focus.advance_frame())
        second = rig.media.request_image()
        for _ in range(5):
            rig.submit_frame()
        assert (rig.camera.open_frame_count, second.done()) == (1, False)
        release_event.set()
        assert first.result().frame == slow_frame.sequence < rig.wait_for_result(second).frame


def test_an_error_or_a_fault_refuses_only_the_waiting_requests(tmp_path):
    with MediaRig(tmp_path) as rig:
        future = rig.media.request_preview()
        rig.media.reject_requests("there is a lens fault")
        with pytest.raises(Refusal, match="lens fault"):
            future.result()
        future, broken_frame = rig.media.request_image(), rig.camera.capture()
        broken_frame.read_rgb = lambda: 1 / 0
        rig.media.submit_frame(broken_frame, rig.focus.advance_frame())
        with pytest.raises(Refusal, match="could not be processed"):
            future.result()
        assert rig.media.request_colour_image().cancel()
        assert rig.wait_for_result(rig.media.request_colour_image()).rgb.any()
        with pytest.raises(Refusal, match="x and y must be 0 to 1"):
            rig.media.request_image((0.5, 1.5))


def test_importing_the_service_loads_no_media_library():
    script = "import sys, pdaf_service.media.service; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"av", "rawpy", "tifffile"} & set(modules)

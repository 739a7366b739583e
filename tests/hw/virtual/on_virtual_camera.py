"""The picamera2 back end on the real libcamera. `run-on-libcamera` runs this.

The virtual camera gives only NV12, so its luma plane replaces a raw stream of half the width.
That leaves the requests' life cycle, the buffers and the camera manager real.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import libcamera
import pytest
from support.contract import CameraContract
from support.real_picamera2 import import_without_a_board

from pdaf_hw.drivers.picamera2.camera import Picamera2Camera
from pdaf_hw.drivers.picamera2.library import disable_libcamera_autofocus, list_cameras
from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.stream_format import StreamFormat, resolve_raw_format

WIDTH, HEIGHT = MAIN_SIZE = 320, 240
MODULE = Module(name="virtual", sensor=(WIDTH // 2, HEIGHT))
CAMERAS = Path("/usr/share/libcamera/pipeline/virtual/virtual.yaml")


def attach_camera(model):
    CAMERAS.parent.mkdir(parents=True, exist_ok=True)
    CAMERAS.write_text(
        f"Virtual0: {{model: {model}, test_pattern: bars, location: CameraLocationFront, "
        f"supported_formats: [{{width: {WIDTH}, height: {HEIGHT}, frame_rates: [30, 60]}}]}}"
    )


@pytest.fixture(autouse=True)
def picamera2(monkeypatch):
    attach_camera("first")
    package = import_without_a_board(monkeypatch)
    modes = [{"format": "NV12", "size": MAIN_SIZE}]
    monkeypatch.setattr(package.Picamera2, "_get_raw_modes", lambda _: modes)
    monkeypatch.setattr(package.Picamera2, "load_tuning_file", lambda _: {"algorithms": []})

    class TwoPlanes(libcamera.FrameBuffer):
        def __init__(self, planes):
            luma, chroma = planes[0], self.Plane()
            luma.length = WIDTH * HEIGHT
            chroma.fd, chroma.offset, chroma.length = luma.fd, luma.length, luma.length // 2
            super().__init__([luma, chroma])

    allocator = sys.modules["picamera2.allocators.dmaallocator"]
    monkeypatch.setattr(allocator, "libcamera", SimpleNamespace(FrameBuffer=TwoPlanes))
    start = package.Picamera2.start_

    def start_before_any_frame(camera):
        # This camera answers at once, and picamera2 drops a request that ends while it is starting.
        with camera.lock:
            start(camera)

    monkeypatch.setattr(package.Picamera2, "start_", start_before_any_frame)


class LumaAsRaw(Picamera2Camera):
    def _configure_streams(self, module):
        self._main_size = MAIN_SIZE
        with pytest.raises(InputError, match="no raw stream"):
            super()._configure_streams(module)
        self._picam2.stream_map["raw"] = self._picam2.stream_map["main"]
        self._format = resolve_raw_format(module, StreamFormat("SRGGB16", module.sensor, WIDTH))
        self._stream_module = module


@pytest.fixture
def camera():
    with LumaAsRaw(MODULE, CameraSettings()) as camera:
        yield camera


class TestCamera(CameraContract):
    pass


def test_opening_restarts_libcamera_so_that_it_reads_the_new_tuning():
    assert list_cameras()[0].sensor_name == "first"
    attach_camera("second")
    assert list_cameras()[0].sensor_name == "first"
    with LumaAsRaw(MODULE, CameraSettings()):
        assert list_cameras()[0].sensor_name == "second"


def test_reopening_a_configured_camera_in_place_restarts_libcamera():
    with sys.modules["picamera2"].Picamera2() as picam2:
        picam2.configure(picam2.create_video_configuration({"size": MAIN_SIZE, "format": "NV12"}))
        attach_camera("second")
        disable_libcamera_autofocus(picam2, {"algorithms": []})
        assert picam2.camera_properties["Model"] == "second"
        picam2.start()
        assert picam2.capture_metadata(wait=10)["SensorTimestamp"] > 0


def test_capture_times_out_while_every_buffer_is_held_and_then_recovers(camera):
    buffer_count = camera._picam2.streams[0].configuration.buffer_count  # libcamera may adjust it
    held = [camera.capture(10) for _ in range(buffer_count)]
    with pytest.raises(DeviceError, match="no frame"):
        camera.capture(0.2)
    for frame in held:
        frame.close()
    again = [camera.capture(10) for _ in range(buffer_count)]
    assert again[0].sequence > held[-1].sequence

"""libcamera's Python bindings over a Raspberry Pi pipeline, for the real picamera2 to drive.

It models these behaviours: the tuning is read once, when the manager starts; autofocus runs if the
tuning has it; an upside-down sensor is flipped; a Pi 5 compresses or left-aligns raw pixels; and
twelve embedded buffers rotate, each losing its timestamp before its request completes.
"""

import json
import os
import sys
import threading
import time
import weakref
from collections import deque, namedtuple
from enum import Enum, IntEnum
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
from support.fake_pi import BAYER_ORDERS, DmaBuffer, align_size, pack_raw10

_libcamera = sys.modules[__name__]
TUNING = {"version": 2.0, "algorithms": [{"rpi.agc": {}}, {"rpi.af": {}}]}
EMBEDDED_BUFFER_COUNT = 12
BYTES_PER_PIXEL = {"YUV420": 1, "BGR888": 3, "RGB888": 3, "XBGR8888": 4, "XRGB8888": 4}

board = SimpleNamespace()
"""The attached camera, and its state. `reset_board` lists the fields."""


def reset_board(scene):
    vars(board).update(
        scene=scene,
        sensor_name="tiny",
        modes={scene.size: (0, 0, *scene.size)},
        readout_ns=10_000_000,
        kernel_board=None,
        is_pi5=False,
        rotation=180,
        can_flip=True,
        is_busy=False,
        is_silent=False,
        reads_custom_tuning=True,
        colour_gains=(2.0, 1.6),
        skipped_frame_count=0,
        camera=None,
    )


ControlType, StreamRole, properties = MagicMock(), MagicMock(), MagicMock()
Id = namedtuple("Id", "name type", defaults=[None])
Size = type("Size", (namedtuple("Size", "width height"),), {})
Rectangle = type("Rectangle", (namedtuple("Rectangle", "x y width height"),), {})
PixelFormat, SensorConfiguration = str, SimpleNamespace
controls = MagicMock(
    **{name: Id(name) for name in ("ExposureTime", "AnalogueGain", "SensorTimestamp")},
    AfModeEnum=IntEnum("AfModeEnum", "Manual Auto Continuous", start=0),
    AfMeteringEnum=IntEnum("AfMeteringEnum", "Auto Windows", start=0),
    AfRangeEnum=IntEnum("AfRangeEnum", "Normal Macro Full", start=0),
    AfStateEnum=IntEnum("AfStateEnum", "Idle Scanning Focused Failed", start=0),
)
Orientation = Enum(
    "Orientation",
    [f"Rotate{angle}{mirror}" for angle in (0, 90, 180, 270) for mirror in ("", "Mirror")],
)
ORIENTATION_FLIPS = {
    Orientation.Rotate0: (False, False),
    Orientation.Rotate0Mirror: (True, False),
    Orientation.Rotate180Mirror: (False, True),
    Orientation.Rotate180: (True, True),
}
Status = Enum("Status", "Complete Success Valid Adjusted Invalid")
FrameMetadata = CameraConfiguration = SimpleNamespace(Status=Status)


class Printable:
    def __str__(self):
        return str(vars(self))


class Transform(Printable):
    def __init__(self, other=None, hflip=False, vflip=False, transpose=False):
        vars(self).update(hflip=bool(hflip), vflip=bool(vflip), transpose=bool(transpose))
        vars(self).update(vars(other) if other else {})


class ColorSpace(Printable):
    YcbcrEncoding = Range = MagicMock()
    primaries = transferFunction = ycbcrEncoding = range = None

    def __init__(self, other=None):
        pass

    Sycc = Smpte170m = Rec709 = Raw = classmethod(lambda cls: cls())


class FrameBuffer:
    class Plane:
        """Like libcamera's, it duplicates the descriptor that it is given."""

        def __setattr__(self, name, value):
            if name == "fd":
                value = os.dup(value)
                weakref.finalize(self, os.close, value)
            super().__setattr__(name, value)

    def __init__(self, planes):
        self.planes = planes
        self.metadata = SimpleNamespace(status=Status.Success)


class Request:
    Status = Status
    status = Status.Complete

    def __init__(self, cookie):
        self.cookie, self.buffers, self.metadata, self.controls = cookie, {}, {}, {}

    def add_buffer(self, stream, buffer):
        self.buffers[stream] = buffer

    def set_control(self, control, value):
        self.controls[control] = value

    def reuse(self):
        self.metadata, self.controls = {}, {}


class Configuration(list):
    at = list.__getitem__
    sensor_config = None

    def validate(self):
        is_upside_down = board.rotation == 180
        if not board.can_flip:
            self.orientation = Orientation.Rotate0 if is_upside_down else Orientation.Rotate180
        self.flips = [flip != is_upside_down for flip in ORIENTATION_FLIPS[self.orientation]]
        self.processed = [stream for stream in self if stream.pixel_format in BYTES_PER_PIXEL]
        self.raw = next((stream for stream in self if stream not in self.processed), None)
        requested = getattr(self.sensor_config, "output_size", None) or self[-1].size
        large_enough = [size for size in board.modes if np.greater_equal(size, requested).all()]
        self.mode = min(large_enough, default=max(board.modes))
        self.sensor_config = SimpleNamespace(bit_depth=10, output_size=Size(*self.mode))
        for stream in self.processed:
            stream.stride = align_size(stream.size.width * BYTES_PER_PIXEL[stream.pixel_format], 64)
            row_count = stream.size.height * (3 if stream.pixel_format == "YUV420" else 2) // 2
            stream.frame_size = stream.stride * row_count
        if raw := self.raw:
            raw.size = Size(*self.mode)
            order = BAYER_ORDERS[self.flips[0] + 2 * self.flips[1]]
            if raw.pixel_format.endswith(("CSI2P", "COMP1")):
                raw.pixel_format = f"{order}_PISP_COMP1" if board.is_pi5 else f"S{order}10_CSI2P"
            else:
                raw.pixel_format = f"S{order}{16 if board.is_pi5 else 10}"
            bit_count = 10 if raw.pixel_format.endswith("CSI2P") else 16
            raw.stride = align_size(raw.size.width * bit_count // 8, 64 if board.is_pi5 else 32)
            raw.frame_size = raw.stride * raw.size.height
        return Status.Adjusted


class Camera:
    id = "/base/soc/i2c0mux/i2c@1/sensor@1a"

    def __init__(self, manager, tuning):
        self._manager = weakref.proxy(manager)
        self.tuning = tuning
        self.runs_autofocus = any("rpi.af" in step for step in tuning["algorithms"])
        self.is_acquired = self.is_running = False
        self.queued = deque()
        self.settings = {}
        self.array_size = board.modes[max(board.modes)][2:]
        self.properties = {
            Id("Model"): board.sensor_name,
            Id("Rotation"): board.rotation,
            Id("ColorFilterArrangement"): 0,
            Id("PixelArraySize"): Size(*self.array_size),
            Id("ScalerCropMaximum"): Rectangle(0, 0, 0, 0),
        }
        names = ("FrameDurationLimits", "ExposureTime", "AnalogueGain", "NoiseReductionMode")
        limits = SimpleNamespace(min=board.readout_ns // 1000, max=10**6, default=0)
        self.controls = dict.fromkeys(
            [*map(Id, names), Id("ScalerCrop", ControlType.Rectangle)], limits
        )

    def acquire(self):
        if board.is_busy or self.is_acquired:
            raise RuntimeError("Failed to acquire camera: Device or resource busy")
        self.is_acquired, board.camera = True, self

    def release(self):
        self.is_acquired = False

    def generate_configuration(self, roles):
        formats = SimpleNamespace(
            pixel_formats=["SRGGB10_CSI2P"], sizes=lambda _: [Size(*size) for size in board.modes]
        )
        return Configuration(SimpleNamespace(formats=formats, stream=object()) for _ in roles)

    def configure(self, configuration):
        self.configuration = configuration
        self.mode_crop = board.modes[configuration.mode]
        self.properties[Id("ScalerCropMaximum")] = Rectangle(*self.mode_crop)
        self.settings = {"FrameDurationLimits": (33333, 33333), "ScalerCrop": self.mode_crop}
        self._encoded = None, []

    def create_request(self, cookie):
        return Request(cookie)

    def queue_request(self, request):
        assert request not in self.queued
        self.queued.append(request)

    def start(self, start_controls):
        self._apply_controls(start_controls)
        self._embedded = deque()
        if (kernel_board := board.kernel_board) and kernel_board.sensor.model.embedded_bytes:
            size_bytes = kernel_board.sensor.model.embedded_bytes
            self._embedded.extend(
                DmaBuffer(kernel_board.kernel, size_bytes) for _ in range(EMBEDDED_BUFFER_COUNT)
            )
            kernel_board.embedded.dma_buffers = list(self._embedded)
        self.is_running = True
        self._thread = threading.Thread(target=self._stream_frames, daemon=True)
        self._thread.start()

    def stop(self):
        self.is_running = False
        self._thread.join()
        self.queued.clear()
        if board.kernel_board:
            board.kernel_board.embedded.dma_buffers = []

    def _apply_controls(self, values):
        self.settings |= {key.name: value for key, value in values.items() if isinstance(key, Id)}

    def _stream_frames(self):
        timestamp_ns = time.monotonic_ns() // 1000 * 1000
        while self.is_running:
            frame_us = max(self.settings["FrameDurationLimits"][0], board.readout_ns // 1000)
            late_count = max(time.monotonic_ns() - timestamp_ns, 0) // (frame_us * 1000)
            timestamp_ns += frame_us * 1000 * max(1 + board.skipped_frame_count, late_count)
            time.sleep(max(timestamp_ns - time.monotonic_ns(), 0) / 1e9)
            if not board.is_silent and self.queued:
                self._complete_request(self.queued.popleft(), timestamp_ns, frame_us)

    def _complete_request(self, request, timestamp_ns, frame_us):
        self._apply_controls(request.controls)
        if self._embedded:
            self._embedded[0].timestamp_queried.clear()
            self._embedded[0].timestamp_ns = timestamp_ns
        time.sleep(board.readout_ns / 1e9)
        exposure_us = self.settings.get("ExposureTime", 7000)
        code = self._get_mean_lens_code(timestamp_ns + board.readout_ns // 2, exposure_us * 1000)
        for stream, content in self._encode_streams(code):
            os.pwrite(request.buffers[stream.stream].planes[0].fd, content, 0)
        if self._embedded:
            line = board.scene.make_grid_line(code, self._get_region(self.mode_crop), timestamp_ns)
            content = board.kernel_board.make_embedded_data(self.configuration.mode[0], line)
            os.pwrite(self._embedded[0].fd, content, 0)
            # A loaded test machine may not schedule pdaf's sampler within the readout time.
            if any(thread.name == "pdaf-embedded" for thread in threading.enumerate()):
                self._embedded[0].timestamp_queried.wait(0.3)
            self._embedded[0].timestamp_ns = 0
            self._embedded.rotate(-1)
        metadata = {
            "SensorTimestamp": timestamp_ns,
            "FrameDuration": frame_us,
            "ExposureTime": exposure_us,
            "AnalogueGain": self.settings.get("AnalogueGain", 1.0),
            "DigitalGain": 1.0,
            "ColourGains": board.colour_gains,
            "ScalerCrop": Rectangle(*self.settings["ScalerCrop"]),
        } | ({"AfState": 0} if self.runs_autofocus else {})
        request.metadata = {Id(name): value for name, value in metadata.items()}
        self._manager.ready.append(request)
        os.eventfd_write(self._manager.event_fd, 1)

    def _get_mean_lens_code(self, end_ns, exposure_ns):
        if not (board.kernel_board and board.kernel_board.lens):
            return 0
        times_ns = np.linspace(end_ns - exposure_ns, end_ns, 8)
        return round(np.mean([board.kernel_board.lens.get_code_at(t) for t in times_ns]))

    def _get_region(self, rectangle):
        """Return the scene's x and y, as fractions, at the edges of a delivered rectangle."""
        edges = []
        for axis, is_flipped in enumerate(self.configuration.flips):
            start, size = self.mode_crop[axis::2]
            ends = np.array([rectangle[axis], rectangle[axis] + rectangle[axis + 2]])
            ends = 2 * start + size - ends if is_flipped else ends
            edges.append(tuple(ends / self.array_size[axis]))
        return tuple(edges)

    def _encode_streams(self, code):
        key = code, tuple(self.settings["ScalerCrop"]), board.scene.version
        if self._encoded[0] != key:
            streams = [(s, self._encode_processed(s, code)) for s in self.configuration.processed]
            if (raw := self.configuration.raw) and not raw.pixel_format.endswith("COMP1"):
                streams.append((raw, self._encode_raw(raw, code)))
            self._encoded = key, streams
        return self._encoded[1]

    def _encode_raw(self, raw, code):
        # For speed, the rows are packed at the scene's resolution and then repeated.
        row_count = min(raw.size.height, board.scene.size[1])
        size = raw.size.width, row_count
        pixels = board.scene.render_raw(code, self._get_region(self.mode_crop), size)
        if raw.pixel_format.endswith("CSI2P"):
            rows = np.frombuffer(pack_raw10(pixels, raw.stride), np.uint8).reshape(row_count, -1)
        else:
            rows = np.zeros((row_count, raw.stride // 2), "<u2")
            rows[:, : raw.size.width] = pixels << 6 * board.is_pi5
        return rows[np.arange(raw.size.height) * row_count // raw.size.height]

    def _encode_processed(self, stream, code):
        region = self._get_region(self.settings["ScalerCrop"])
        luma = board.scene.render_luma(code, region, stream.size)
        rows = np.full((stream.frame_size // stream.stride, stream.stride), 128, np.uint8)
        pixel_bytes = BYTES_PER_PIXEL[stream.pixel_format]
        rows[: len(luma), : luma.shape[1] * pixel_bytes] = luma.repeat(pixel_bytes, axis=1)
        return rows


_managers = weakref.WeakSet()


class CameraManager:
    @classmethod
    def singleton(cls):
        return next(iter(_managers), None) or cls()

    def __init__(self):
        _managers.add(self)
        tuning = TUNING
        if board.reads_custom_tuning and (path := os.environ.get("LIBCAMERA_RPI_TUNING_FILE")):
            tuning = json.loads(Path(path).read_text())
        self.cameras = [Camera(self, tuning)]
        self.ready = deque()
        self.event_fd = os.eventfd(0, os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self.event_fd)

    def get_ready_requests(self):
        os.eventfd_write(self.event_fd, 1)
        os.eventfd_read(self.event_fd)
        return [self.ready.popleft() for _ in range(len(self.ready))]

"""A camera that pdaf opens through picamera2, which provides exposure, an ISP and encoders."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from pdaf_hw.devices import Camera, PacketCallback
from pdaf_hw.drivers.picamera2.library import (
    LIBCAMERA_AUTOFOCUS_MESSAGE,
    find_camera,
    get_sensor_flips,
    import_picamera2,
    make_exposure_controls,
    open_without_autofocus,
    translate_errors,
)
from pdaf_hw.drivers.picamera2.request_reader import (
    CameraConfiguration,
    GridReader,
    Metadata,
    SequenceCounter,
)
from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import Bytes, RawFrame
from pdaf_hw.sensor.stream_format import MappedFrames, resolve_raw_format, validate_sensor_name

BUFFER_COUNT = 6
FULL_SIZE_BUFFER_COUNT = 3
DEFAULT_MAIN_WIDTH = 1280
START_TIMEOUT_S = 3.0


class IspFrame(RawFrame):
    """A raw frame whose request also has a processed image."""

    rgb_reader: Callable[[], Bytes] | None = None

    def read_rgb(self) -> Bytes | None:
        return self.rgb_reader() if self.rgb_reader else None

    def close(self) -> None:
        self.rgb_reader = None
        super().close()


class Picamera2Camera(Camera):
    """Streams from construction. Raises `InputError` if the camera contradicts `module`."""

    def __init__(self, module: Module, settings: CameraSettings):
        self.module = module
        self.has_full_size_mode = module.full_size != module.sensor
        self._settings = settings
        self._library = import_picamera2()
        self._frames = MappedFrames()
        self._counter = SequenceCounter()
        self._metadata: Metadata = {}
        self._encoder: Any = None
        self._is_rotated = False
        width = min(DEFAULT_MAIN_WIDTH, module.sensor[0])
        self._main_size = width, round(width * module.sensor[1] / module.sensor[0] / 2) * 2
        info = find_camera(settings.device, module)
        validate_sensor_name(module, info.sensor_name)
        with ExitStack() as resources:
            self._picam2 = open_without_autofocus(info)
            resources.callback(self._picam2.close)
            self._grids = resources.enter_context(GridReader(self._picam2, module))
            resources.callback(self._stop_streaming)
            self._restart_streaming(module)
            self._resources = resources.pop_all()

    @staticmethod
    def find_sensor_name(device: str | None) -> str:
        """Return the name of the sensor numbered `device`, or of the only one."""
        return find_camera(device).sensor_name

    def close(self) -> None:
        self._resources.close()

    def capture(self, timeout_s: float = 1.0) -> RawFrame:
        with translate_errors("capture"), ExitStack() as mappings:
            request = self._wait_for_request(timeout_s)
            mappings.callback(request.release)
            self._metadata = metadata = request.get_metadata()
            if "AfState" in metadata:
                raise DeviceError(LIBCAMERA_AUTOFOCUS_MESSAGE, "use the v4l2 back end")
            raw = self._library.MappedArray(request, "raw", reshape=False, write=False)
            frame = IspFrame(
                mappings.enter_context(raw).array[: self._format.frame_bytes],
                self._format,
                self._stream_module,
                self._counter.count_frame(metadata),
                grid=self._grids.read_grid(metadata, self._config),
                release=mappings.pop_all().close,
            )
        self._config.copy_timing(metadata, frame)
        if self._config.main:
            frame.rgb_reader = partial(self._read_rgb, request, metadata)
        self.phase_warning = self._grids.warning
        self._frames.add(frame)
        return frame

    def set_exposure(self, exposure_ms: float | None, gain: float | None = None) -> None:
        self._settings = self._settings.replace_exposure(exposure_ms, gain)
        with translate_errors("set the exposure"):
            self._picam2.set_controls(make_exposure_controls(self._settings))

    @contextmanager
    def switch_to_full_size(self) -> Iterator[None]:
        if not self.has_full_size_mode:
            yield
            return
        try:
            self._restart_streaming(self.module.select_mode(self.module.full_size))
            yield
        finally:
            self._restart_streaming(self.module)

    def start_encoder(
        self,
        size: tuple[int, int],
        rotation_degrees: int,
        bitrate_bps: int,
        keyframe_interval: int,
        on_packet: PacketCallback,
    ) -> bool:
        # The sensor's flips give 180 degrees. The ISP cannot transpose.
        if rotation_degrees not in (0, 180) or self._encoder:
            return False
        previous = self._main_size, self._is_rotated
        self._main_size, self._is_rotated = size, rotation_degrees == 180
        self._restart_streaming(self.module)
        main = self._config.main
        if not main or (main.size, main.flips) != (size, (self._is_rotated,) * 2):
            self._main_size, self._is_rotated = previous
            self._restart_streaming(self.module)
            return False
        encoder = import_module("picamera2.encoders").H264Encoder(
            bitrate_bps, repeat=True, iperiod=keyframe_interval, framerate=round(self._settings.fps)
        )

        def forward_packet(data: bytes, is_keyframe: bool, elapsed_us: int, *_: Any) -> None:
            on_packet(bytes(data), (encoder.firsttimestamp + elapsed_us) * 1000, is_keyframe)

        output = import_module("picamera2.outputs").Output()
        output.outputframe = forward_packet
        with translate_errors("start the encoder"):
            self._picam2.start_encoder(encoder, output)
        self._encoder = encoder
        return True

    def capture_embedded_data(self) -> bytes | None:
        self.capture().close()
        return self._grids.read_bytes(self._metadata, slice(None))

    def _stop_streaming(self) -> None:
        self._frames.close()
        self._picam2.stop_encoder()
        self._picam2.stop()

    def _restart_streaming(self, module: Module) -> None:
        with translate_errors("start the camera"):
            self._stop_streaming()
            self._configure_streams(module)
            self._counter.mark_restart()
            self._picam2.start()
            if self._encoder and module is self.module:
                self._picam2.start_encoder(self._encoder)
        self.capture(START_TIMEOUT_S).close()

    def _configure_streams(self, module: Module) -> None:
        transform_class = import_module("libcamera").Transform
        flips = transform_class(hflip=self._is_rotated, vflip=self._is_rotated)
        hflip, vflip = get_sensor_flips(self._picam2, flips)
        bit_depth = module.white_level.bit_length()
        frame_us = round(1e6 / self._settings.fps)
        controls: dict[str, object] = {"FrameDurationLimits": (frame_us, frame_us)}
        if self._settings.exposure_ms is not None:
            controls |= make_exposure_controls(self._settings)
        self._picam2.configure(
            self._picam2.create_video_configuration(
                main={"size": self._main_size, "format": "YUV420"},
                # Unpacked, because a Pi 5 replaces packed pixels with lossy ones.
                raw={"format": f"SRGGB{bit_depth}", "size": module.sensor},
                sensor={"output_size": module.sensor, "bit_depth": bit_depth},
                transform=transform_class(hflip=hflip, vflip=vflip),
                buffer_count=BUFFER_COUNT if module is self.module else FULL_SIZE_BUFFER_COUNT,
                controls=controls,
                display=None,
                queue=True,
            )
        )
        self._config = CameraConfiguration.from_picamera2(self._picam2, module)
        if self._config.raw is None:
            raise InputError(f"libcamera gives no raw stream for {module.name}")
        self._format = resolve_raw_format(module, self._config.raw)
        self._stream_module = module

    def _read_rgb(self, request: Any, metadata: Metadata) -> Bytes:
        assert self._config.main
        bounds = self._config.get_visible_window(metadata)
        return self._config.main.convert_to_rgb(request.make_buffer("main"), bounds)

    def _wait_for_request(self, timeout_s: float) -> Any:
        if not self._picam2.started:
            raise DeviceError("the camera is closed")
        job = self._picam2.capture_request(wait=False)
        try:
            return self._picam2.wait(job, timeout=timeout_s)
        except TimeoutError:
            self._picam2.cancel_all_and_flush()
        # The job is now cancelled, unless it completed in the meantime and holds a request.
        try:
            return self._picam2.wait(job)
        except CancelledError:
            raise DeviceError(
                f"libcamera sent no frame in {timeout_s:g} s", "check the ribbon cable"
            ) from None

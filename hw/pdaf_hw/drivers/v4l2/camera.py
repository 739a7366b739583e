"""A camera streamed directly from the kernel, with its embedded phase grid if it has one."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

import videodev2 as v4l2

from pdaf_hw.devices import Camera, PhaseGrid
from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.drivers.v4l2.discovery import MediaSource, find_source
from pdaf_hw.drivers.v4l2.embedded_stream import EmbeddedStream
from pdaf_hw.drivers.v4l2.exposure import (
    Exposure,
    ExposureController,
    get_metering_lattice,
    has_exposure_controls,
)
from pdaf_hw.drivers.v4l2.pipeline import configure_pipeline
from pdaf_hw.drivers.v4l2.stream import FilledBuffer, Stream
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.embedded_data import (
    INVALID_GRID_WARNING,
    NO_EMBEDDED_NODE_WARNING,
    GridLocator,
    GridStatus,
)
from pdaf_hw.sensor.infrared import INFRARED_WARNING, is_infrared_illuminated
from pdaf_hw.sensor.raw_buffer import RawFrame
from pdaf_hw.sensor.stream_format import (
    MappedFrames,
    resolve_raw_format,
    unflip_grid,
    validate_sensor_name,
)

MAX_HELD_FRAME_COUNT = 2
"""One for the focus loop and one for video or a still."""
IMAGE_BUFFER_COUNT = MAX_HELD_FRAME_COUNT + 4
"""One more is being filled, one is programmed as the next, and two absorb a late caller."""
START_TIMEOUT_S = 3.0
EXPOSURE_TIMEOUT_S = 2.0
"""At 30 fps, enough for automatic exposure to cross its range."""
INFRARED_CHECK_INTERVAL_NS = 100_000_000


class V4l2Camera(Camera):
    """Streams from construction. Raises `InputError` if the camera contradicts `module`."""

    def __init__(self, module: Module, settings: CameraSettings):
        self.module = module
        self.has_full_size_mode = module.full_size != module.sensor
        self._settings = settings
        self._frames = MappedFrames()
        self._grid_status = GridStatus()
        self._last_sequence = -1
        self._is_infrared, self._next_infrared_check_ns = False, 0
        self._start_streaming(module, Exposure())

    @staticmethod
    def find_sensor_name(device: str | None) -> str:
        """Return the kernel's name for the sensor at `device`, or for the only one."""
        return find_source(device).sensor_name

    def close(self) -> None:
        self._resources.close()

    def capture(self, timeout_s: float = 1.0) -> RawFrame:
        deadline_s = time.monotonic() + timeout_s
        while (filled := self._dequeue_newest_image()) is None:
            if time.monotonic() >= deadline_s:
                raise DeviceError(
                    f"{self._image.node.path} sent no frame in {timeout_s:g} s",
                    "check the ribbon cable",
                )
            self._image.node.wait_for_buffer(deadline_s - time.monotonic())
        self._last_sequence = self._first_sequence + filled.sequence
        make_frame = partial(
            RawFrame,
            self._image.view_buffer(filled)[: self._format.frame_bytes],
            self._format,
            self._stream_module,
            self._last_sequence,
            filled.timestamp_ns,
        )
        if self._has_no_infrared_filter and filled.timestamp_ns >= self._next_infrared_check_ns:
            self._next_infrared_check_ns = filled.timestamp_ns + INFRARED_CHECK_INTERVAL_NS
            with make_frame() as probe:
                self._is_infrared = _is_infrared_frame(probe)
        frame = make_frame(
            grid=self._read_grid(filled.timestamp_ns),
            release=partial(_requeue_buffer, self._image, filled.index),
        )
        self._frames.add(frame)
        if self._exposure:
            exposure = self._exposure.get_frame_exposure(filled.timestamp_ns)
            frame.exposure_ns, frame.readout_ns = exposure.duration_ns, self._exposure.readout_ns
            frame.analogue_gain = exposure.gain
            self._exposure.update(frame)
        return frame

    def set_exposure(self, exposure_ms: float | None, gain: float | None = None) -> None:
        settings = self._settings.replace_exposure(exposure_ms, gain)
        if self._exposure is None:
            return super().set_exposure(exposure_ms, gain)
        self._exposure.apply_settings(settings)
        self._settings = settings
        return None

    @contextmanager
    def switch_to_full_size(self) -> Iterator[None]:
        if not self.has_full_size_mode:
            yield
            return
        exposure = self._exposure.latest if self._exposure else Exposure()
        self.close()
        try:
            self._start_streaming(self.module.select_mode(self.module.full_size), exposure)
            yield
        finally:
            self.close()
            self._start_streaming(self.module, exposure)

    def capture_embedded_data(self) -> bytes | None:
        if self._embedded is None:
            return None
        self._embedded.keeps_buffers = True
        try:
            self.capture().close()
        finally:
            self._embedded.keeps_buffers = False
        return self._embedded.latest_buffer

    def _start_streaming(self, module: Module, initial_exposure: Exposure) -> None:
        source = find_source(self._settings.device, module)
        validate_sensor_name(module, source.sensor_name)
        self._has_no_infrared_filter = source.sensor_name in module.infrared_sensor_names
        self._stream_module = module
        self._first_sequence = self._last_sequence + 1
        self._exposure: ExposureController | None = None
        self._embedded: EmbeddedStream | None = None
        with ExitStack() as resources:
            pipeline = configure_pipeline(source, module, resources)
            # The Pi's receivers map their buffers uncached.
            self._format = resolve_raw_format(module, pipeline.stream_format, uncached=True)
            if has_exposure_controls(pipeline.sensor):
                self._exposure = ExposureController(
                    pipeline.sensor, module, self._settings, initial_exposure
                )
            elif self._settings.exposure_ms is not None:
                raise InputError(f"{pipeline.sensor.path} lacks the controls for exposure_ms")
            # Unicam starts the sensor with the image node, so the embedded node starts first.
            if pipeline.embedded and isinstance(source, MediaSource):
                locator = GridLocator(module, source.embedded_alignment_bytes)
                self._embedded = EmbeddedStream(pipeline.embedded, locator, IMAGE_BUFFER_COUNT + 1)
                resources.enter_context(self._embedded).start()
            self._image = Stream(pipeline.image, v4l2.V4L2_BUF_TYPE_VIDEO_CAPTURE)
            resources.enter_context(self._image).start(IMAGE_BUFFER_COUNT)
            resources.callback(self._frames.close)
            self._wait_for_exposure()
            self._resources = resources.pop_all()

    def _wait_for_exposure(self) -> None:
        self.capture(START_TIMEOUT_S).close()
        deadline_s = time.monotonic() + EXPOSURE_TIMEOUT_S
        while self._exposure and not self._exposure.is_converged and time.monotonic() < deadline_s:
            self.capture().close()

    def _dequeue_newest_image(self) -> FilledBuffer | None:
        completed = self._image.dequeue_buffers()
        valid = [
            filled
            for filled in completed
            if not filled.is_corrupt and filled.bytes_used >= self._format.frame_bytes
        ]
        # If the queue ran empty, the driver has dropped frames since, and these are of any age.
        is_stale = len(completed) >= IMAGE_BUFFER_COUNT - MAX_HELD_FRAME_COUNT
        newest = valid[-1] if valid and not is_stale else None
        # rp1-cfe captures nothing unless both nodes have a buffer.
        if self._embedded:
            self._embedded.recycle_buffers()
        for filled in completed:
            if filled is not newest:
                self._image.queue_buffer(filled.index)
        return newest

    def _read_grid(self, timestamp_ns: int) -> PhaseGrid | None:
        if not self.module.grid:
            return None
        if self._embedded is None:
            self.phase_warning = NO_EMBEDDED_NODE_WARNING
            return None
        grid = self._embedded.pop_grid(timestamp_ns)
        if grid is None or self._is_infrared:
            reason = INVALID_GRID_WARNING if grid is None else INFRARED_WARNING
            self.phase_warning = self._grid_status.update(reason)
            return None
        self.phase_warning = self._grid_status.update(None)
        return unflip_grid(grid, self._format.hflip, self._format.vflip)


def _is_infrared_frame(frame: RawFrame) -> bool:
    lattice = get_metering_lattice(frame.module)
    x, y = lattice.x & ~1, lattice.y & ~1
    bayer_lattices = [replace(lattice, x=x + dx, y=y + dy) for dy in (0, 1) for dx in (0, 1)]
    # Averaging each row of samples suppresses noise, which would mask the channels' equality.
    return is_infrared_illuminated(
        frame.read(bayer_lattices).mean(axis=2) - frame.module.black_level
    )


def _requeue_buffer(stream: Stream, index: int) -> None:
    # Closing a frame must not fail. If the camera is disconnected, the next capture reports it.
    with suppress(DeviceError):
        stream.queue_buffer(index)

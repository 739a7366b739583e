"""The reply to `PREVIEW`: a small grey image, and the phase map that covers it."""

import base64
import json
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Pixels, Resource
from pdaf_hw.module import Module
from pdaf_hw.window import FULL_FRAME
from pdaf_service.media.dispatcher import FrameDispatcher, FrameRequest
from pdaf_service.media.frames import FrameReader, fit_size, rotate_array, rotate_size
from pdaf_service.subjects.snapshot import PhaseSnapshot, encode_gamma

MAX_IMAGE_SIZE = (320, 240)
MAP_CELL_COUNTS = (12, 9)
MIN_INTERVAL_S = 0.1
IDLE_TIME_RATIO = 4
"""After a preview, none is started for this many times as long as it took."""
MAX_IDLE_TIME_S = 1.0

FrameCopy = tuple[PhaseSnapshot, Pixels | None]
"""The phase data and the grey pixels of a whole frame."""


def _render_grey(pixels: Pixels, module: Module, rotation_degrees: int) -> np.ndarray:
    """Return the upright image within `MAX_IMAGE_SIZE`, scaled to its own brightness."""
    from PIL import Image

    size = fit_size(module.sensor, rotate_size(MAX_IMAGE_SIZE, rotation_degrees))
    small = Image.fromarray(pixels.astype(np.float32)).resize(size, Image.Resampling.BOX)
    grey = (255 * encode_gamma(np.asarray(small), module)).astype(np.uint8)
    return rotate_array(grey, rotation_degrees)


class PreviewRenderer(Resource):
    def __init__(self, dispatcher: FrameDispatcher):
        self._dispatcher = dispatcher
        self._executor = ThreadPoolExecutor(1, "media-preview")
        self._started_s = self._not_before_s = 0.0
        self._camera_setup: tuple[Module, Profile, int] | None = None
        self._pipeline: ObservationPipeline | None = None

    def set_camera(self, module: Module, profile: Profile, rotation_degrees: int) -> None:
        self._camera_setup = module, profile, rotation_degrees

    def request_preview(self) -> Future[str]:
        """Return the next `Preview` as JSON. Concurrent requests share one."""
        request = FrameRequest(
            self._copy_frame,
            self._render_preview,
            self._executor,
            lambda info: time.monotonic() >= self._not_before_s,
        )
        return self._dispatcher.add_request("preview", request)

    def _copy_frame(self, reader: FrameReader) -> FrameCopy:
        self._started_s = time.monotonic()
        assert self._camera_setup
        frame, module = reader.frame, self._camera_setup[0]
        copy = PhaseSnapshot(frame, module), frame.read_image(FULL_FRAME)
        self._not_before_s = math.inf
        return copy

    def _render_preview(self, copy: FrameCopy) -> str:
        try:
            return json.dumps(self._measure_frame(*copy), separators=(",", ":"))
        finally:
            now_s = time.monotonic()
            idle_time_s = min(IDLE_TIME_RATIO * (now_s - self._started_s), MAX_IDLE_TIME_S)
            self._not_before_s = max(now_s + idle_time_s, self._started_s + MIN_INTERVAL_S)

    def _measure_frame(self, frame: PhaseSnapshot, pixels: Pixels | None) -> dict[str, object]:
        assert self._camera_setup
        module, profile, rotation_degrees = self._camera_setup
        # Not the loop's pipeline, whose cache holds the windows that it is focusing on.
        if self._pipeline is None or self._pipeline.profile is not profile:
            self._pipeline = ObservationPipeline(module, profile)
        grey = np.zeros((0, 0), np.uint8)
        if pixels is not None:
            grey = _render_grey(pixels, module, rotation_degrees)
        phase_map = self._pipeline.measure_phase_map(frame, *(module.grid or MAP_CELL_COUNTS))
        shift, confidence = (
            rotate_array(np.nan_to_num(values), rotation_degrees).astype(float).round(3).tolist()
            for values in (
                (phase_map.shift, phase_map.confidence) if phase_map else np.zeros((2, 0, 0))
            )
        )
        return {
            "frame": frame.sequence,
            "width": grey.shape[1],
            "height": grey.shape[0],
            "grey": base64.b64encode(grey.tobytes()).decode(),
            "shift": shift,
            "confidence": confidence,
        }

    def close(self) -> None:
        self._executor.shutdown()

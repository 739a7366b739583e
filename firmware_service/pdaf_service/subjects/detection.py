"""Runs an object detector off the focus loop, and makes the engine follow one of its subjects.

A result is as old as the detector is slow. So the tracker takes its template from the frame that
the detector was given, and finds that in the current frame.
"""

import logging
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_hw.devices import Frame, Resource
from pdaf_hw.window import FULL_FRAME, Window
from pdaf_models.detection.boxes import PixelBox, merge_duplicates
from pdaf_models.detection.preprocessing import Floats
from pdaf_models.errors import ModelInputError
from pdaf_service.subjects.detector_loader import Detector, load_detector
from pdaf_service.subjects.detector_settings import DetectorSettings
from pdaf_service.subjects.selection import Priority, TrackingState
from pdaf_service.subjects.selector import SubjectSelector
from pdaf_service.subjects.snapshot import PhaseSnapshot, encode_gamma, get_aspect_ratio
from pdaf_service.subjects.tracker import GreyImage, TemplateTracker, read_grey_image

log = logging.getLogger(__name__)

MAX_SUBJECT_COUNT = 10
MAX_INPUT_WIDTH_PX = 640
CORE_FRACTION = 0.7
"""The part of a box's width and height that is focused on. Its edges show the background."""
MIN_DISTANCE_CONFIDENCE = 0.5
MAX_DISTANCE_M = 20.0
"""A greater distance cannot be told from infinity, and is reported as this."""
SWITCH_RATIO = 1.3
"""Another subject must rank higher than the current one by this factor to replace it."""
CLOSE_TIMEOUT_S = 3.0
MAX_MISS_COUNT = 3
"""The subject is given up after this many results without it."""


@dataclass(frozen=True)
class Subject:
    label: str
    score: float
    window: Window
    """The detector's box, in fractions of the sensor's unflipped readout."""
    distance_m: float | None
    """From the phase inside the box; None where that is not reliable."""
    is_selected: bool = False

    @property
    def core(self) -> Window:
        size = self.window.width * CORE_FRACTION, self.window.height * CORE_FRACTION
        return Window.from_centre(*self.window.centre, *size)


@dataclass(frozen=True)
class _Request:
    image: GreyImage
    rgb: np.ndarray | None
    phase: PhaseSnapshot
    lens_code: float
    tracked_window: Window | None
    """Where the followed subject was in this frame."""


class SubjectDetection(Resource):
    """Call `update` after every frame. `subjects` is the latest result, best score first.

    `rotation_degrees` is the clockwise rotation that makes the readout upright. The constructor
    loads the model, and raises `InputError` or `ModelInputError` if it is unusable.
    """

    def __init__(
        self,
        settings: DetectorSettings,
        rotation_degrees: int = 0,
        detector: Detector | None = None,
    ):
        self.subjects: tuple[Subject, ...] = ()
        self.error: str | None = None
        """Why the detector failed on the latest frame, if it did."""
        self._settings, self._quarter_turns = settings, rotation_degrees // 90 % 4
        self._detector = detector or load_detector(settings)
        self._selector: SubjectSelector | None = None
        self._pipeline: ObservationPipeline | None = None
        self._job: tuple[_Request, Future[list[Subject]]] | None = None
        self._request_timestamp_ns = -math.inf
        self._tracker: TemplateTracker | None = None
        self._miss_count = 0

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job[1].done()

    def update(self, selector: SubjectSelector, frame: Frame, lens_code: float) -> None:
        """Pass a finished result to `selector`, and copy `frame` if the detector is free.

        `lens_code` is the lens position during the exposure. This never waits for the detector.
        """
        if self.is_busy:
            return
        if selector is not self._selector:
            # The worker has its own pipeline, because a pipeline's buffers belong to one thread.
            source = selector.pipeline
            self._pipeline = ObservationPipeline(source.module, source.profile)
            self._selector, self._tracker, self._job = selector, None, None
        if self._job:
            (request, result), self._job = self._job, None
            self._apply_result(selector, request, result.result())
            return  # the next frame shows where the new tracker is
        interval_s = abs(frame.timestamp_ns - self._request_timestamp_ns) / 1e9
        if interval_s * self._settings.max_rate_hz >= 1:
            self._submit_frame(selector, frame, lens_code)

    def close(self) -> None:
        """Return the selector to its windows. This waits briefly for a running detection."""
        if self._job:
            wait([self._job[1]], CLOSE_TIMEOUT_S)
        if self._selector and self._tracker:
            self._selector.set_detected_subject(None, is_new=True)
        self._selector, self._tracker, self.subjects = None, None, ()

    def _submit_frame(self, selector: SubjectSelector, frame: Frame, lens_code: float) -> None:
        self._request_timestamp_ns = frame.timestamp_ns
        module = selector.pipeline.module
        image = read_grey_image(frame, FULL_FRAME, module.black_level)
        if image is None:
            self.error = "the frames have no imaging pixels"
            return
        rgb = frame.read_rgb()
        if rgb is not None:
            step = max(rgb.shape[1] // MAX_INPUT_WIDTH_PX, 1)
            rgb = rgb[::step, ::step].copy()
        tracked_window = self._tracker.window if self._tracker else None
        request = _Request(image, rgb, PhaseSnapshot(frame, module), lens_code, tracked_window)
        self._job = request, Future()
        threading.Thread(target=self._run_job, args=self._job, name="detector", daemon=True).start()

    def _run_job(self, request: _Request, result: Future[list[Subject]]) -> None:
        subjects: list[Subject] = []
        try:
            subjects, self.error = self._detect_subjects(request), None
        except ModelInputError as error:
            if self.error != str(error):
                log.error("the detector failed: %s", error)
            self.error = str(error)
        finally:
            result.set_result(subjects)

    def _detect_subjects(self, request: _Request) -> list[Subject]:
        assert self._pipeline
        image, coverage = _render_input(request, self._pipeline)
        upright = np.rot90(image, -self._quarter_turns)
        label = (self._settings.label or "").lower()
        objects = merge_duplicates(
            detected
            for detected in self._detector.detect_objects(upright)
            if label in ("", detected.label.lower())
        )
        subjects = []
        for detected in objects[:MAX_SUBJECT_COUNT]:
            window = _convert_box(detected.box, upright.shape, self._quarter_turns, coverage)
            subject = Subject(detected.label, detected.score, window, None)
            distance_m = _measure_distance_m(self._pipeline, request, subject.core)
            subjects.append(replace(subject, distance_m=distance_m))
        return subjects

    def _apply_result(
        self, selector: SubjectSelector, request: _Request, subjects: Sequence[Subject]
    ) -> None:
        current = _find_subject_at(subjects, request.tracked_window)
        self._miss_count = 0 if current else self._miss_count + 1
        is_tracking = self._tracker is not None and self._tracker.state == TrackingState.TRACKING
        if current is None and is_tracking and self._miss_count < MAX_MISS_COUNT:
            self.subjects = tuple(subjects)
            return
        chosen = max(
            subjects,
            key=lambda subject: (
                _compute_rank(subject, selector.priority, subjects)
                * (SWITCH_RATIO if subject is current else 1)
            ),
            default=None,
        )
        self.subjects = tuple(replace(item, is_selected=item is chosen) for item in subjects)
        previous, self._tracker = self._tracker, None
        if chosen:
            self._miss_count = 0
            self._tracker = TemplateTracker(chosen.core, request.image.black_level)
            self._tracker.learn_template(request.image)
        if self._tracker and previous and request.tracked_window and chosen is current:
            self._tracker.translate(
                np.subtract(previous.window.centre, request.tracked_window.centre)
            )
        if self._tracker or previous:
            selector.set_detected_subject(self._tracker, chosen is None or chosen is not current)


def _render_input(request: _Request, pipeline: ObservationPipeline) -> tuple[Floats, Window]:
    """Return the detector's input with square pixels, and the region that it shows."""
    if request.rgb is not None:
        return np.asarray(request.rgb / 255, np.float32), FULL_FRAME
    module, coverage = pipeline.module, request.image.coverage
    aspect_ratio = get_aspect_ratio(module) * coverage.width / coverage.height
    size = MAX_INPUT_WIDTH_PX, max(round(MAX_INPUT_WIDTH_PX / aspect_ratio), 1)
    linear = Image.fromarray(request.image.pixels.astype(np.float32))
    resized = np.asarray(linear.resize(size, Image.Resampling.BILINEAR))
    return encode_gamma(resized, module)[..., None], coverage


def _convert_box(
    box: PixelBox, shape: tuple[int, ...], quarter_turns: int, coverage: Window
) -> Window:
    """Return the sensor window of `box`, found in an image that was rotated clockwise."""
    x, y = (box.x + box.width / 2) / shape[1], (box.y + box.height / 2) / shape[0]
    width, height = box.width / shape[1], box.height / shape[0]
    for _ in range(quarter_turns):
        x, y, width, height = y, 1 - x, height, width
    return Window.from_centre(
        coverage.x + x * coverage.width,
        coverage.y + y * coverage.height,
        width * coverage.width,
        height * coverage.height,
    )


def _measure_distance_m(
    pipeline: ObservationPipeline, request: _Request, window: Window
) -> float | None:
    observation = pipeline.observe(request.phase, window, request.lens_code)
    if observation.confidence < MIN_DISTANCE_CONFIDENCE:
        return None
    code = request.lens_code + observation.defocus / pipeline.lens_scale.units_per_code
    return 1 / max(pipeline.profile.get_dioptres_at(code), 1 / MAX_DISTANCE_M)


def _find_subject_at(subjects: Sequence[Subject], window: Window | None) -> Subject | None:
    """Return the subject that coincides best with the tracked `window`, if any covers half."""
    if window is None:
        return None
    overlaps = [(subject.window.compute_overlap_area(window), subject) for subject in subjects]
    candidates = [
        (overlap / max(subject.window.area, window.area), subject)
        for overlap, subject in overlaps
        if overlap >= min(window.area, subject.window.area) / 2
    ]
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _compute_rank(
    subject: Subject, priority: Priority | None, subjects: Sequence[Subject]
) -> float:
    """Return a positive value that is higher for a preferred subject."""
    if priority == Priority.CENTRE:
        return 1 / (0.05 + math.dist(subject.window.centre, FULL_FRAME.centre))
    if priority == Priority.NEAREST and all(other.distance_m for other in subjects):
        return 1 / (subject.distance_m or MAX_DISTANCE_M)
    return subject.window.area

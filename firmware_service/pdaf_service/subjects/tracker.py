"""Follows a window's content across the image, by normalised cross-correlation.

The window is resampled to a small template, whatever its size, which makes the match insensitive
to defocus and its cost constant. The logarithm and a high-pass filter remove exposure changes and
lens shading. The template adapts only while it matches well, so an occluder is not learned.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.devices import Frame
from pdaf_hw.window import FULL_FRAME, Window
from pdaf_models.tracking.template_kernels import TEMPLATE_SIDE, match_template, resample_image
from pdaf_service.subjects.selection import TrackingState

Floats = NDArray[np.float32]
Point = tuple[float, float]

SEARCH_RADIUS = 16
"""In template samples: the subject may move by half of its size between frames."""
MIN_TEMPLATE_FRACTION = 0.1
"""A narrower window is tracked with its surroundings, as it has too few pixels of its own."""
HIGH_PASS_SIGMA = 3.0
SCALE_STEP = 1.04
MAX_SCALE = 3.0
MIN_MATCH_SCORE = 0.5
MIN_UPDATE_SCORE = 0.65
MIN_REACQUIRE_SCORE = 0.7
UPDATE_RATE = 0.1
MOTION_PENALTY = 0.1
"""Subtracted from the score at the search radius, so that a periodic texture does not jump."""
REACQUIRE_INTERVAL_FRAMES = 5
PATCH_SIDE = TEMPLATE_SIDE + 2 * SEARCH_RADIUS
VIEW_MARGIN = 8
"""The samples around a template that its high-pass filter reads."""

_SINE = np.sin(np.pi * (np.arange(TEMPLATE_SIDE) + 0.5) / TEMPLATE_SIDE)
_PROFILE = (_SINE / _SINE.sum()).astype(np.float32)
_TAPER = np.outer(_PROFILE, _PROFILE)
"""The template's weights. They favour its centre: the background shows at the edges."""


@dataclass(frozen=True)
class GreyImage:
    pixels: NDArray[np.uint16]
    coverage: Window
    black_level: float


def read_grey_image(
    frame: Frame, window: Window, black_level: float, is_decimated: bool = False
) -> GreyImage | None:
    """Return the imaging pixels of `window`, or None if the frame has none there."""
    region = window.intersect(frame.image_coverage)
    read = frame.read_decimated_image if is_decimated else frame.read_image
    if region is None or (pixels := read(region)) is None:
        return None
    return GreyImage(np.ascontiguousarray(pixels), region, black_level)


class TemplateTracker:
    """Tracks what `window` shows in the first frame that `update` is given."""

    def __init__(self, window: Window, black_level: float):
        self.window = window
        self.state = TrackingState.TRACKING
        self._black_level = black_level
        self._window_size = window.width, window.height
        self._template_size = tuple(max(side, MIN_TEMPLATE_FRACTION) for side in self._window_size)
        self._centre = window.centre
        self._velocity = 0.0, 0.0
        """In fractions of the image per frame."""
        self._scale = 1.0
        self._template: Floats | None = None
        self._has_matched = False
        self._needs_global_search = False
        self._match_timestamp_ns: int | None = None
        self._frame_count = 0

    def learn_template(self, image: GreyImage) -> None:
        """Take the template from an earlier image. The subject may have moved far since."""
        self._template = self._sample_view(image, self._centre, self._scale)
        self._has_matched = self._needs_global_search = True

    def translate(self, offset: np.ndarray) -> None:
        """Move the expected position by (x, y), in fractions of the image."""
        self._centre = _clip_point(self._centre[0] + offset[0], self._centre[1] + offset[1])
        self._update_window()

    def update(self, frame: Frame, timeout_s: float) -> None:
        """Move `window` to the subject. The state is `lost` after `timeout_s` without a match."""
        self._frame_count += 1
        if self._match_timestamp_ns is None or frame.timestamp_ns < self._match_timestamp_ns:
            self._match_timestamp_ns = frame.timestamp_ns
        if self._match_subject(frame):
            self.state, self._match_timestamp_ns = TrackingState.TRACKING, frame.timestamp_ns
            self._update_window()
        elif frame.timestamp_ns - self._match_timestamp_ns > timeout_s * 1e9:
            self.state = TrackingState.LOST

    def _update_window(self) -> None:
        width, height = self._window_size
        self.window = Window.from_centre(*self._centre, width * self._scale, height * self._scale)

    def _match_subject(self, frame: Frame) -> bool:
        is_lost = self.state == TrackingState.LOST
        needs_global_search, self._needs_global_search = self._needs_global_search, False
        if self._search_locally(frame, MIN_REACQUIRE_SCORE if is_lost else MIN_MATCH_SCORE):
            return True
        self._velocity = 0.0, 0.0
        needs_global_search |= self._frame_count % REACQUIRE_INTERVAL_FRAMES == 0
        return self._has_matched and needs_global_search and self._search_globally(frame)

    def _search_locally(self, frame: Frame, min_score: float) -> bool:
        (start_x, start_y), (speed_x, speed_y) = self._centre, self._velocity
        predicted = _clip_point(start_x + speed_x, start_y + speed_y)
        pitch_x, pitch_y = pitch = self._get_pitch(self._scale)
        region = Window.from_centre(*predicted, pitch_x * PATCH_SIDE, pitch_y * PATCH_SIDE)
        if (image := read_grey_image(frame, region, self._black_level, is_decimated=True)) is None:
            return False
        if self._template is None:
            self._template = self._sample_view(image, predicted, self._scale)
            return False
        patch = _sample_patch(image, predicted, pitch, PATCH_SIDE, PATCH_SIDE)
        column, row, score = match_template(patch, self._template, _PROFILE, MOTION_PENALTY)
        if score < min_score:
            if not self._has_matched:  # the first frames may be too defocused to show any texture
                self._template = self._sample_view(image, predicted, self._scale)
            return False
        x = predicted[0] + (column - SEARCH_RADIUS) * pitch_x
        y = predicted[1] + (row - SEARCH_RADIUS) * pitch_y
        if not (0 <= x <= 1 and 0 <= y <= 1):
            return False
        self._velocity = (speed_x + x - start_x) / 2, (speed_y + y - start_y) / 2
        self._centre, self._has_matched = (x, y), True
        if score >= MIN_UPDATE_SCORE:
            self._adapt_template(image, self._template)
        return True

    def _search_globally(self, frame: Frame) -> bool:
        image = read_grey_image(frame, FULL_FRAME, self._black_level)
        if image is None or self._template is None:
            return False
        pitch_x, pitch_y = pitch = self._get_pitch(self._scale)
        radius_x, radius_y = math.ceil(0.5 / pitch_x), math.ceil(0.5 / pitch_y)
        size = TEMPLATE_SIDE + 2 * radius_x, TEMPLATE_SIDE + 2 * radius_y
        patch = _sample_patch(image, (0.5, 0.5), pitch, *size)
        column, row, score = match_template(patch, self._template, _PROFILE, 0.0)
        if score >= MIN_REACQUIRE_SCORE:
            x, y = 0.5 + (column - radius_x) * pitch_x, 0.5 + (row - radius_y) * pitch_y
            self._centre = _clip_point(x, y)
        return score >= MIN_REACQUIRE_SCORE

    def _adapt_template(self, image: GreyImage, template: Floats) -> None:
        """Compare the present scale with one neighbour, and blend in the better view."""
        trial = self._scale * SCALE_STEP ** (1 if self._frame_count % 2 else -1)
        view = self._sample_view(image, self._centre, self._scale)
        if 1 / MAX_SCALE <= trial <= min(MAX_SCALE, 1 / max(self._window_size)):
            trial_view = self._sample_view(image, self._centre, trial)
            if np.vdot((trial_view - view) * _TAPER, template) > 0:
                self._scale, view = trial, trial_view
        self._template = _normalise(template + UPDATE_RATE * (view - template))

    def _get_pitch(self, scale: float) -> Point:
        width, height = self._template_size
        return width * scale / TEMPLATE_SIDE, height * scale / TEMPLATE_SIDE

    def _sample_view(self, image: GreyImage, centre: Point, scale: float) -> Floats:
        side = TEMPLATE_SIDE + 2 * VIEW_MARGIN
        patch = _sample_patch(image, centre, self._get_pitch(scale), side, side)
        return _normalise(patch[VIEW_MARGIN:-VIEW_MARGIN, VIEW_MARGIN:-VIEW_MARGIN])


def _clip_point(x: float, y: float) -> Point:
    return min(max(float(x), 0.0), 1.0), min(max(float(y), 0.0), 1.0)


def _sample_patch(
    image: GreyImage, centre: Point, pitch: Point, column_count: int, row_count: int
) -> Floats:
    """Return the high-passed log of the samples around `centre`, `pitch` apart."""
    coverage, (height, width) = image.coverage, image.pixels.shape
    scale_x, scale_y = width / coverage.width, height / coverage.height
    level: Floats
    level, mean = resample_image(
        image.pixels,
        image.black_level,
        (centre[0] - coverage.x) * scale_x,
        (centre[1] - coverage.y) * scale_y,
        pitch[0] * scale_x,
        pitch[1] * scale_y,
        column_count,
        row_count,
    )
    level += 0.25 * mean + 1  # keeps noise in the shadows from dominating the logarithm
    np.log(level, out=level)
    level -= _get_low_pass(row_count).dot(level).dot(_get_low_pass(column_count).T)
    return level


@lru_cache(maxsize=16)
def _get_low_pass(sample_count: int) -> Floats:
    """Return the matrix of a local linear fit, which passes a ramp exactly, at the edges too."""
    offsets = np.arange(sample_count) - np.arange(sample_count)[:, None]
    weights = np.exp(-0.5 * np.minimum(np.square(offsets / HIGH_PASS_SIGMA), 50))
    first, second = ((weights * offsets**power).sum(axis=1, keepdims=True) for power in (1, 2))
    weights *= second - first * offsets
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _normalise(template: Floats) -> Floats:
    """Return `template` with zero weighted mean and unit weighted variance."""
    centred = template - np.float32(np.vdot(_TAPER, template))
    return centred / np.float32(math.sqrt(np.vdot(_TAPER, centred * centred) + 1e-8))

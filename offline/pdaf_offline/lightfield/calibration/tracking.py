"""Corner tracking between views, by pyramidal Lucas-Kanade."""

from collections.abc import Callable, Sequence
from math import log2

import cv2
import numpy as np

from pdaf_offline.lightfield.light_field import Array
from pdaf_offline.lightfield.parallel import map_in_threads

MAX_CORNER_COUNT = 600
KEPT_FRACTION = 0.35
MIN_KEPT_COUNT = 100
MAX_ERROR_RATIO = 0.6
"""Of a window's mean absolute difference to its standard deviation. Unrelated ones give 1.1."""
SCREENING_IMAGE_COUNT = 6
MIN_TRACK_COUNT = 12
MAX_ROUND_TRIP_PX = 0.4
WINDOW_PX = 11
HIGH_PASS_FRACTION = 1 / 8
"""The high-pass filter's width, as a fraction of the image's shorter side."""
MAX_CONTRAST_GAIN = 4.0


def track_corners(reference: Array, get_image: Callable[[int], Array], image_count: int) -> Array:
    """Return [image, corner]: the position x + iy of `reference`'s corners in each grey image.

    A corner that does not track back to its origin is NaN. The images are high-pass filtered, so
    a small difference in gain does not bias the result.
    """
    side = min(reference.shape)
    kernel_size = (int(side * HIGH_PASS_FRACTION) | 1,) * 2

    def apply_high_pass(image: Array) -> Array:
        image = np.asarray(image, np.float32)
        return cv2.subtract(image, cv2.blur(image, kernel_size))

    def quantise_detail(detail: Array) -> Array:
        return np.asarray((detail * gain + np.float32(128.5)).clip(0, 255), np.uint8)

    detail = apply_high_pass(reference)
    magnitudes: Array = np.abs(detail)
    amplitude = max(np.percentile(magnitudes, 99.5), reference.max() / 2 / MAX_CONTRAST_GAIN)
    gain = np.float32(127 / max(amplitude, 1e-6))
    origin_image = quantise_detail(detail)
    mask = np.zeros(reference.shape, np.uint8)
    margin = WINDOW_PX // 2
    mask[margin:-margin, margin:-margin] = 1
    spacing_px = max(reference.size**0.5 / 30, 3)
    corners = cv2.goodFeaturesToTrack(
        origin_image, MAX_CORNER_COUNT, 1e-4, spacing_px, mask=mask, blockSize=5
    )
    if corners is None:
        return np.empty((image_count, 0), complex)
    corners = corners.reshape(-1, 2)
    max_level = max(int(log2(side / WINDOW_PX)), 0)

    def run_lucas_kanade(
        source: Array, target: Array, points: Array, guesses: Array, level: int
    ) -> tuple[Array, Array]:
        moved, is_found, errors = cv2.calcOpticalFlowPyrLK(
            source,
            target,
            points,
            guesses.copy(),
            winSize=(WINDOW_PX,) * 2,
            maxLevel=level,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        return moved.reshape(-1, 2), np.where(is_found, errors, np.inf).ravel()

    def track_points(image: Array) -> tuple[Array, Array]:
        # The coarse levels follow the background past a small object, so try without them too.
        far, far_errors = run_lucas_kanade(origin_image, image, corners, corners, max_level)
        near, near_errors = run_lucas_kanade(origin_image, image, corners, corners, 1)
        is_near = near_errors < far_errors
        return np.where(is_near[:, None], near, far), np.minimum(near_errors, far_errors)

    def prepare_image(index: int) -> Array:
        return quantise_detail(apply_high_pass(get_image(index)))

    # The strongest corners often straddle depth edges, where the window's content changes with
    # the viewpoint. Keep those that match best, for their contrast, in a sample of the images.
    sample_indices = np.unique(np.linspace(0, image_count - 1, SCREENING_IMAGE_COUNT).astype(int))
    columns, rows = corners.astype(int).T
    contrasts = np.array(
        [
            origin_image[y - margin : y + margin + 1, x - margin : x + margin + 1].std()
            for x, y in zip(columns, rows, strict=True)
        ]
    )
    errors = map_in_threads(lambda index: track_points(prepare_image(index))[1], sample_indices)
    error_ratios: Array = np.array(errors) / (contrasts + 1e-3)
    ranking = error_ratios.clip(max=1).mean(axis=0).argsort()
    kept = ranking[: max(int(len(corners) * KEPT_FRACTION), MIN_KEPT_COUNT)]
    corners, contrasts = corners[kept], contrasts[kept]

    def track_image(index: int) -> Array:
        image = prepare_image(index)
        moved, errors = track_points(image)
        returned = run_lucas_kanade(image, origin_image, moved, corners, 0)[0]
        round_trips_px: Array = np.abs(returned - corners).max(axis=1)
        is_valid = (errors < MAX_ERROR_RATIO * contrasts) & (round_trips_px < MAX_ROUND_TRIP_PX)
        positions: Array = moved @ (1, 1j)
        positions[~is_valid] = complex(np.nan, np.nan)
        return positions

    return np.array(map_in_threads(track_image, range(image_count)))


def track_common_corners(reference: Array, images: Sequence[Array]) -> Array:
    """Return [image, corner, (x, y)] for the corners that are tracked in all of `images`."""
    tracks = track_corners(reference, images.__getitem__, len(images))
    tracks = tracks[:, np.isfinite(tracks).all(axis=0)]
    return np.stack([tracks.real, tracks.imag], axis=-1)


def compute_track_weights(residuals: Array, is_valid: Array) -> tuple[Array, float]:
    """Return Cauchy weights for `residuals` [view, corner], and their median magnitude in pixels.

    A corner with large residuals in many views straddles a depth edge, and loses weight in all.
    """
    errors = np.abs(residuals) * is_valid
    median_px = max(float(np.median(errors[is_valid])), 0.005)
    view_scales = [
        max(np.median(row[valid]), median_px) for row, valid in zip(errors, is_valid, strict=True)
    ]
    ratios = errors / np.array(view_scales)[:, None]
    corner_ratios = ratios.clip(max=10).sum(axis=0) / is_valid.sum(axis=0).clip(min=1)
    return is_valid / (1 + (ratios / 2) ** 2) / (1 + (corner_ratios / 2) ** 2), median_px


def solve_each_view(regressors: Array, targets: Array, weights: Array) -> Array:
    """Return [view, k]: weighted least squares of `targets` [view, corner] on [..., corner, k]."""
    weighted = (regressors.conj() * weights[..., None]).transpose(0, 2, 1)
    normal = weighted @ regressors + 1e-9 * np.eye(regressors.shape[-1])
    return np.asarray(np.linalg.solve(normal, weighted @ targets[..., None])[..., 0])

"""Rectification of views from a stage to a two-plane light field.

The optical axis is never exactly perpendicular to the stage. A translation makes points flow
towards its epipole, so tracked corners give both stage axes in the camera's frame. Each view is
warped to a perpendicular camera, and the carriage's translation jitter is removed.
"""

import cv2
import numpy as np
import torch

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.calibration.tracking import MIN_TRACK_COUNT, track_common_corners
from pdaf_offline.lightfield.light_field import Array, Geometry, LightField

MIN_PARALLAX_PX = 0.02
MAX_SKEW = 0.2
"""The largest accepted cosine of the angle between the two stage axes."""
REWEIGHTING_COUNT = 8


def _estimate_axis_direction(rays: Array, flow: Array, name: str) -> Array:
    """Return the unit translation that causes `flow` [corner, 2], in pixels."""
    if np.percentile(np.hypot(*flow.T), 90) < MIN_PARALLAX_PX:
        raise InputError(f"nothing moved with the stage's {name} axis", "check it, or the baseline")
    # The motion lies in the plane of each ray and its flow.
    normals = np.cross(rays, np.pad(flow, ((0, 0), (0, 1))))
    weights = np.ones(len(rays))
    for _ in range(REWEIGHTING_COUNT):
        direction = np.linalg.svd(normals * weights[:, None], full_matrices=False)[2][-1]
        residuals = np.abs(normals @ direction)
        weights = 1 / np.hypot(1, residuals / (2 * np.median(residuals) + 1e-9))
    return np.asarray(-direction * np.sign(np.median(flow @ direction[:2])))


def rectify_views(raw: LightField, geometry: Geometry) -> LightField:
    """Return `raw` rectified. Its offsets are steps of the stage's X and Y, in any orientation.

    Raises `InputError` if tracking fails, or the motion is not that of an XY stage.
    """
    images = [raw.crop_views([view], raw.bounds)[0].numpy() for view in range(len(raw.offsets))]
    tracks = track_common_corners(images[raw.centre_index], images)
    if tracks.shape[1] < MIN_TRACK_COUNT:
        raise InputError(
            f"only {tracks.shape[1]} corners are tracked in every view", "check the focus"
        )
    steps = np.pad(raw.offsets, ((0, 0), (0, 1)), constant_values=1).astype(float)
    fit = np.tensordot(np.linalg.pinv(steps), tracks, 1)
    residuals = tracks - np.tensordot(steps, fit, 1)
    jitters_px = np.median(residuals, axis=1)
    # Tracks at depth edges are not linear, so keep the half with the smaller residuals.
    track_errors = np.abs(residuals - jitters_px[:, None]).mean(axis=(0, 2))
    flow_x, flow_y, positions = fit[:, track_errors <= np.median(track_errors)]

    size = np.array([raw.bounds.width, raw.bounds.height])
    camera = np.diag([geometry.focal_px, geometry.focal_px, 1.0])
    camera[:2, 2] = (size - 1) / 2
    rays = np.pad(positions, ((0, 0), (0, 1)), constant_values=1) @ np.linalg.inv(camera).T
    axes = np.array(
        [_estimate_axis_direction(rays, flow_x, "X"), _estimate_axis_direction(rays, flow_y, "Y")]
    )
    # Multiples of 90 degrees and reflections only permute the view offsets.
    permutation = np.sign(axes[:, :2]) * (
        np.abs(axes[:, :2]) == np.abs(axes[:, :2]).max(1, keepdims=True)
    )
    if abs(axes[0] @ axes[1]) > MAX_SKEW or not np.linalg.det(permutation):
        raise InputError("the optical axis must be perpendicular to the stage's plane")
    x_axis, y_axis = permutation.T @ axes
    left_factor, _, right_factor = np.linalg.svd(
        np.stack([x_axis, y_axis, np.cross(x_axis, y_axis)], 1)
    )
    to_raw = camera @ left_factor @ right_factor @ np.linalg.inv(camera)
    # Keep the image centre fixed.
    middle = np.linalg.solve(to_raw, camera[:, 2])
    to_raw = to_raw @ _make_translation(middle[:2] / middle[2] - camera[:2, 2])

    views = raw.views.numpy().copy()
    for view, jitter_px in zip(views, jitters_px, strict=True):
        for plane in view:
            plane[:] = cv2.warpPerspective(
                plane,
                _make_translation(jitter_px) @ to_raw,
                size.tolist(),
                flags=cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
    offsets = raw.offsets @ permutation.astype(np.int64)
    return LightField(torch.from_numpy(views), offsets, geometry, raw.notes)


def _make_translation(shift_px: Array) -> Array:
    matrix = np.eye(3)
    matrix[:2, 2] = shift_px
    return matrix

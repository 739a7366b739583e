from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from support.lightfields import to_view_array

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield import estimate_depth, load_light_field
from pdaf_offline.lightfield.sim import scenes
from pdaf_offline.lightfield.sim.real_cameras import misalign_views

SIDE = 160


@pytest.fixture(scope="module")
def scene():
    return scenes.make_cluttered_scene(5, SIDE)


@pytest.fixture(scope="module")
def field(scene):
    return scene.render_light_field(5, 5)


def compute_badpix(field, scene):
    errors = (estimate_depth(field).disparity - scene.render_disparity())[15:-15, 15:-15]
    return np.mean(np.abs(errors - np.median(errors)) > 0.07)


def test_mounting_and_gain_errors_are_corrected_by_default(scene, field):
    views = to_view_array(misalign_views(field, 1.5, 0.2, gain=0.03))
    aligned = load_light_field(views)
    assert "misaligned" in aligned.notes[0]
    assert compute_badpix(aligned, scene) < compute_badpix(field, scene) + 0.03
    assert compute_badpix(load_light_field(views, align=False), scene) > 0.4
    assert aligned.view(2, -1).mean() == pytest.approx(field.view(2, -1).mean(), rel=0.01)


def test_a_misaligned_transposed_grid_is_detected(field):
    views = to_view_array(misalign_views(field, 1.5, 0.2)).swapaxes(0, 1)
    assert "transposed" in load_light_field(views).notes[0]


def test_aligned_views_are_unchanged(field):
    loaded = load_light_field(to_view_array(field))
    assert loaded.notes == ()
    assert torch.equal(loaded.views, field.views)


def distort_image(image, k1=-0.1):
    """Apply OpenCV's radial model, with a focal length of one half-diagonal."""
    centre = (SIDE - 1) / 2
    camera = np.array([[centre * 2**0.5, 0, centre], [0, centre * 2**0.5, centre], [0, 0, 1]])
    pixels = np.indices((SIDE, SIDE), np.float32)[::-1].reshape(2, -1).T.copy()
    ideal = cv2.undistortPoints(pixels[:, None], camera, np.array([k1, 0, 0, 0]), P=camera)
    points = ideal.reshape(SIDE, SIDE, 2)
    return cv2.remap(image, points, None, cv2.INTER_LANCZOS4, None, cv2.BORDER_REPLICATE)


def test_a_chart_removes_lens_distortion(tmp_path, field):
    chart = np.full((SIDE, SIDE), 230, np.uint8)
    chart[10:150, 10:150] = np.kron(
        np.indices((10, 10)).sum(axis=0) % 2 * 200 + 30, np.ones((14, 14))
    )
    cv2.imwrite(tmp_path / "chart.png", distort_image(cv2.GaussianBlur(chart, (0, 0), 0.8)))
    views = np.array([[distort_image(plane) for plane in view] for view in field.views.numpy()])
    distorted = replace(field, views=torch.from_numpy(views))
    corrected = load_light_field(to_view_array(distorted), chart=tmp_path / "chart.png")
    before, after = (np.abs(f.view(2, 1) - field.view(2, 1)).mean() for f in (distorted, corrected))
    assert after < before / 3


def test_a_chart_without_a_chessboard_is_refused(tmp_path, field):
    cv2.imwrite(tmp_path / "chart.png", field.views[0, 0].numpy())
    with pytest.raises(InputError, match="no chessboard"):
        load_light_field(to_view_array(field), chart=tmp_path / "chart.png")

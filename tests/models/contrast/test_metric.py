import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from pdaf_models.contrast.metric import compute_shading_weights, measure_contrast
from pdaf_models.observation import TILE_COLUMNS, TILES

SCENE = 200 + 60 * gaussian_filter(np.random.default_rng(0).standard_normal((146, 290)), 1)


def test_contrast_falls_with_blur_and_ignores_exposure():
    sharp, blurred = (measure_contrast(gaussian_filter(SCENE, blur)) for blur in (0, 1))
    assert sharp.fine > 2 * blurred.fine
    assert (
        sharp.fine / blurred.fine
        > sharp.coarse / blurred.coarse
        > sharp.very_coarse / blurred.very_coarse
        > 1
    )
    assert measure_contrast(3 * SCENE + 64, 64).features == pytest.approx(sharp.features, rel=1e-3)


def test_fine_contrast_is_the_gradient_energy():
    image = SCENE[:145, :289]
    energy = np.diff(image, axis=0)[:, :-1] ** 2 + np.diff(image, axis=1)[:-1] ** 2
    expected = energy.mean() / image.mean() ** 2
    assert measure_contrast(image).fine == pytest.approx(expected, rel=1e-3)


def test_tiles_locate_the_detail():
    image = np.full_like(SCENE, 200)
    image[52:92, 200:236] = SCENE[52:92, 200:236]
    contrast = measure_contrast(image)
    for tiles, total in zip(
        np.reshape(contrast.tiles, (2, TILES)), (contrast.fine, contrast.coarse), strict=True
    ):
        assert tiles[TILE_COLUMNS + 4] / TILES == pytest.approx(total, rel=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (2, 2, 1, 9), (8, 8)])
def test_any_image_has_finite_contrast(shape):
    assert np.isfinite(measure_contrast(np.zeros(shape, np.uint16), 64, 1023).features).all()


def test_shading_correction_equalises_the_edge_and_the_centre():
    y, x = np.ogrid[-0.3:0.3:146j, -0.8:0.8:290j]
    illumination = np.cos(np.arctan(np.hypot(x, y) * np.tan(np.radians(37.5)))) ** 4
    contrasts = []
    for left in (2, 98):
        image = np.full_like(SCENE, 200)
        image[52:92, left : left + 44] = 200 + 8 * (SCENE[52:92, :44] - 200)
        contrasts.append(
            measure_contrast(
                image * illumination, tile_weights=compute_shading_weights(-0.8, -0.3, 0.8, 0.3)
            )
        )
    edge, centre = contrasts
    assert edge.fine < 0.5 * centre.fine
    assert edge.shading_corrected == pytest.approx(centre.shading_corrected, rel=0.05)


@pytest.mark.parametrize("flat_columns", [0, 100, 250, 289])
def test_the_trimmed_mean_keeps_the_lowest_blocks(flat_columns):
    image = SCENE[:145, :289].copy()
    image[:, :flat_columns] = 200
    energy = np.diff(image, axis=0)[:, :-1] ** 2 + np.diff(image, axis=1)[:-1] ** 2
    blocks = np.sort(energy.reshape(12, 12, 24, 12).mean(axis=(1, 3)), axis=None)
    contrast = measure_contrast(image)
    expected = blocks[:173].mean() / contrast.brightness**2
    assert contrast.features[3] == pytest.approx(expected, rel=1e-3, abs=1e-12)

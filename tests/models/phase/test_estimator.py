import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, shift
from scipy.stats import spearmanr

from pdaf_hw.storage.image_io import read_grey
from pdaf_hw.storage.sweep import split_planes
from pdaf_models import measure_phase, measure_phase_grid
from pdaf_models.errors import ModelInputError
from pdaf_models.phase.chan2017 import measure_paper_shift


def make_texture(shape, blur=2.0, seed=0):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), blur)
    return 2000 + 400 * noise / noise.std()


def make_pair(columns, shape=(154, 410), noise=0.0, blur=2.0, seed=0, rows=0.0):
    scene = make_texture((shape[0] + 40, shape[1] + 80), blur, seed)
    rng = np.random.default_rng(seed + 1)
    sides = scene, shift(scene, (-rows, columns))
    return [side[20:-20, 40:-40] + rng.normal(0, noise, shape) for side in sides]


@pytest.mark.parametrize("interleave", [1, 2, 3])
@pytest.mark.parametrize("columns", [-12, -3.4, -0.3, 0, 0.1, 1.5, 12])
def test_recovers_a_known_shift(columns, interleave):
    phase = measure_phase(*make_pair(columns, noise=20), interleave)
    assert phase.shift == pytest.approx(columns, abs=0.06 + 0.02 * abs(columns))
    assert phase.confidence > 0.9


@pytest.mark.parametrize("interleave", [1, 2])
@pytest.mark.parametrize("columns", [-12, -5, 0.5, 12])
def test_a_small_tile_measures_long_shifts_in_14_bit_pixels(columns, interleave):
    left, right = (side.astype(np.uint16) * 4 + 1024 for side in make_pair(columns, (64, 64), 30))
    assert measure_phase(left, right, interleave).shift == pytest.approx(columns, abs=0.5)


def test_gain_shading_and_black_level_do_not_matter():
    left, right = make_pair(0.6)
    shading = np.linspace(1.0, 1.5, left.shape[1])
    assert measure_phase(left + 500, right * shading).shift == pytest.approx(0.6, abs=0.05)


def test_a_row_offset_does_not_turn_diagonals_into_shift():
    y, x = np.mgrid[:60, :200]
    left, right = (1000 + 300 * np.sin((x + 2 * (y + offset)) / 9) for offset in (0, 0.125))
    assert measure_phase(left, right).shift == pytest.approx(-0.25, abs=0.03)
    assert measure_phase(left, right, row_offset=0.125).shift == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("period", [8, 12, 40])
def test_stripes_give_the_nearest_shift(period):
    x = np.tile(np.arange(400), (50, 1))
    left, right = (500 + 200 * np.sin(2 * np.pi * (x - lag) / period) for lag in (0, 1.2))
    assert measure_phase(left, right).shift == pytest.approx(1.2, abs=0.1)


@pytest.mark.parametrize("shape", [(1, 64), (3, 16), (64, 64), (154, 410)])
def test_flat_images_and_noise_have_no_confidence(shape):
    flat = measure_phase(np.full(shape, 700), np.full(shape, 900))
    assert (flat.shift, flat.confidence) == (0, 0)
    rng = np.random.default_rng(0)
    assert (
        np.mean([measure_phase(*rng.normal(size=(2, *shape))).confidence for _ in range(20)]) < 0.1
    )


def test_confidence_is_the_probability_of_being_correct():
    rng = np.random.default_rng(3)
    is_correct, confidences = [], []
    for seed in range(200):
        columns, noise = rng.uniform(-2, 2), np.exp(rng.uniform(np.log(100), np.log(4000)))
        phase = measure_phase(*make_pair(columns, (48, 96), noise, seed=seed))
        is_correct.append(abs(phase.shift - columns) <= 0.25 + 0.2 * abs(columns))
        confidences.append(phase.confidence)
    is_correct, confidences = np.array(is_correct), np.array(confidences)
    assert is_correct[confidences > 0.8].mean() > 0.9
    assert is_correct[confidences < 0.2].mean() < 0.5


def test_grid_cells_are_measured_separately():
    (left, near), (_, far) = make_pair(-1, (128, 256)), make_pair(2, (128, 256))
    right = near.copy()
    right[64:, 128:] = far[64:, 128:]
    shifts = [[cell.shift for cell in row] for row in measure_phase_grid(left, right, 2, 2)]
    assert np.allclose(shifts, [[-1, -1], [-1, 2]], atol=0.35)


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        (np.zeros((8, 32)), np.zeros((8, 30)), "one size"),
        (np.zeros((8, 32, 3)), np.zeros((8, 32, 3)), "grey"),
        (np.zeros((8, 6)), np.zeros((8, 6)), "at least 16 columns"),
        (np.zeros((8, 1)), np.zeros((8, 1)), "at least 16 columns"),
        (np.zeros((8, 32)), np.full((8, 32), np.nan), "finite"),
    ],
)
def test_bad_images_are_rejected(left, right, message):
    with pytest.raises(ModelInputError, match=message):
        measure_phase(left, right)


def test_the_papers_estimator_averages_odd_and_even_columns():
    left, right = make_pair(2, blur=1.0)
    assert measure_paper_shift(split_planes(left, right, 2)) == pytest.approx(2, abs=0.05)
    right[:, ::2] = left[:, ::2]
    assert measure_paper_shift(split_planes(left, right, 2)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("camera", "per_metre", "tiles", "min_correlation"),
    [("iphone", 25.5, 424, 0.95), ("orbbec", 1000, 374, 0.67)],
)
def test_shift_follows_depth_on_real_captures(
    shared_data, camera, per_metre, tiles, min_correlation
):
    rows = []
    for directory in sorted((shared_data / "dual-pixel" / camera).iterdir()):
        left, right, depth = (read_grey(directory / f"{name}.png") for name in "lrd")
        grid = measure_phase_grid(left, right, 12, 8, interleave=1)
        for row, column in np.ndindex(8, 12):
            tile = np.s_[row * 64 : row * 64 + 64, column * 64 : column * 64 + 64]
            metres = depth[tile] / per_metre
            inverse = 1 / metres[(metres > 0) & (metres < 10)]
            if inverse.size >= 0.9 * metres.size and inverse.std() <= 0.05:
                tile_phase = measure_phase(left[tile], right[tile])
                rows.append((np.median(inverse), tile_phase.shift, grid[row][column].shift))
    inverse_depth, *estimates = np.array(rows).T
    assert len(rows) == tiles
    assert all(-spearmanr(inverse_depth, shifts)[0] >= min_correlation for shifts in estimates)

import numpy as np
from scipy import ndimage

from pdaf_offline.lightfield import estimate_depth, load_light_field


def test_plain_bricks_take_the_disparity_of_their_joints():
    rng = np.random.default_rng(1)
    wall = np.full((192, 192), 0.6)
    wall[20::48] = wall[:, 30::64] = 0.1
    wall = ndimage.gaussian_filter(wall, 0.8)
    floor = 3 * ndimage.gaussian_filter(rng.random(wall.shape), 1.2) - 1
    views = rng.normal(0, 0.002, (3, 3, *wall.shape))
    for row, column in np.ndindex(3, 3):
        image = np.roll(wall, (3 * (row - 1), 3 * (column - 1)), (0, 1))
        image[150:] = np.roll(floor, (4 * (1 - row), 4 * (1 - column)), (0, 1))[150:]
        views[row, column] += image
    errors = np.abs(estimate_depth(load_light_field(views)).disparity[:116] + 3)
    assert np.mean(errors > 2) < 0.02
    assert np.median(errors) < 0.15

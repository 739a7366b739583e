"""A small sensor with PD pixels, for tests of the back ends."""

import numpy as np

SIZE = (264, 200)
DESCRIPTION = """
name = "tiny"
sensor_names = ["tiny"]
sensor = [264, 200]
crop = [0, 0, 264, 200]
bayer = "RGGB"
gain_model = [0, 1024, -1, 1024]
lens_range = [100, 900]

[layout]
sensor = [264, 200]
origin = [2, 4]
tile = [8, 8]
left = [[0, 1], [4, 5]]
right = [[0, 3], [4, 7]]
"""


def write_tiny_module(directory, description=DESCRIPTION):
    path = directory / "tiny module é.toml"
    path.write_text(description)
    return str(path)


def make_speckle(size=SIZE):
    """Return white noise, so that any addressing error changes the values read."""
    return np.random.default_rng(0).integers(64, 420, size[::-1], np.uint16)


def make_tiny_planes(image):
    """Return the expected `read_planes(FULL_FRAME)`, computed by plain slicing."""
    sites = [[(0, 1), (4, 5)], [(0, 3), (4, 7)]]
    return np.array([[image[4 + y :: 8, 2 + x :: 8][:24, :32] for x, y in side] for side in sites])

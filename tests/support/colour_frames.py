"""Small raw frames of known colours."""

import numpy as np

from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import Lattice, RawFormat, RawFrame

MODULE = Module(name="test-sensor", sensor=(192, 128), lens_range=(0, 600))
SENSITIVITY = {"R": 0.5, "G": 1.0, "B": 0.625}
GAINS = (2.0, 1.0, 1.6)
RED, GREEN, BLUE, GREY = (0.8, 0.1, 0.1), (0.1, 0.8, 0.1), (0.1, 0.1, 0.8), (0.4, 0.4, 0.4)


def make_quadrant_scene(size=MODULE.sensor):
    """Return linear RGB with red and green above blue and grey. Its mean is grey."""
    quadrants = np.array([[RED, GREEN], [BLUE, GREY]])
    return quadrants.repeat(size[1] // 2, axis=0).repeat(size[0] // 2, axis=1)


def make_mosaic(scene, module=MODULE, pattern="RGGB"):
    mosaic = np.empty(scene.shape[:2])
    for index, letter in enumerate(pattern):
        sites = np.s_[index // 2 :: 2, index % 2 :: 2]
        mosaic[sites] = scene[sites][..., "RGB".index(letter)] * SENSITIVITY[letter]
    signal_range = module.white_level - module.black_level
    return np.rint(module.black_level + mosaic * signal_range).astype(np.uint16)


def make_raw_frame(mosaic=None, module=MODULE, pattern="RGGB", **frame_arguments):
    """Return a packed RAW10 frame of `mosaic`, by default of the quadrant scene."""
    if mosaic is None:
        mosaic = make_mosaic(make_quadrant_scene(module.sensor), module, pattern)
    raw_format = RawFormat.parse(f"S{pattern}10_CSI2P", module)
    buffer = np.zeros((raw_format.height, raw_format.stride), np.uint8)
    raw_format.write(buffer, Lattice(0, 0, 1, 1, *module.sensor), mosaic)
    return RawFrame(buffer, raw_format, module, **frame_arguments)


def classify_quadrants(rgb):
    """Return the dominant channel of each quadrant, row by row, with `-` for grey."""
    rgb = np.asarray(rgb, float)
    height, width = rgb.shape[:2]
    colours = [rgb[y * height // 4, x * width // 4] for y in (1, 3) for x in (1, 3)]
    return "".join(
        "RGB"[colour.argmax()] if np.ptp(colour) > 0.15 * colour.max() else "-"
        for colour in colours
    )

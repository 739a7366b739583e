"""Small scenes with rectangular subjects, for subject selection and tracking."""

import numpy as np

from pdaf_hw.devices import Frame
from pdaf_hw.sim import textures
from pdaf_hw.sim.scene import Layer, Scene

SCENE_SIZE = (820, 616)
FRAME_NS = 33_333_333


def get_pixel_slices(window, shape):
    return window.get_cell_slices(shape[1], shape[0])


def make_texture(seed, size=SCENE_SIZE, roughness=-0.3, contrast=0.5):
    """Return a positive fractal texture of mean about 1. A higher `roughness` is finer."""
    return np.exp(
        contrast * textures.make_fractal_noise(np.random.default_rng(seed), size, roughness)
    )


def make_card_scene(wall_dioptres, cards, electrons=600, wall_level=1.0):
    """Return a textured wall behind `cards`, each `(window, normalised dioptres[, texture])`."""
    layers = [Layer(wall_level * make_texture(0), wall_dioptres)]
    for seed, (window, dioptres, *texture) in enumerate(cards, start=1):
        opacity = np.zeros(SCENE_SIZE[::-1], np.float32)
        opacity[get_pixel_slices(window, opacity.shape)] = 1
        layers.append(Layer(texture[0] if texture else make_texture(seed), dioptres, opacity))
    return Scene(tuple(layers), electrons)


class ImageFrame(Frame):
    """A frame that has only imaging pixels."""

    def __init__(self, pixels, sequence):
        self._pixels = pixels.astype(np.uint16)
        self.sequence, self.timestamp_ns = sequence, sequence * FRAME_NS

    def read_image(self, window):
        return self._pixels[get_pixel_slices(window, self._pixels.shape)]


def render_sprites(sequence, background, sprites, level=200):
    """Return a noisy frame of `background` behind `sprites`, each `(texture, x, y)` in pixels."""
    radiance = np.pad(background, 200)
    for texture, x, y in sprites:
        height, width = texture.shape
        radiance[200 + y : 200 + y + height, 200 + x : 200 + x + width] = texture
    signal = np.random.default_rng(sequence).poisson(level * radiance[200:-200, 200:-200])
    return ImageFrame(np.minimum(signal + 64, 1023), sequence)

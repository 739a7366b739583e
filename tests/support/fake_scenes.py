"""Scenes for the fake libcamera, with optics that are independent of pdaf's simulator.

A `region` is ((x at the left edge, x at the right edge), (y at the top, y at the bottom)) of the
delivered image, in fractions of the unflipped pixel array. A flip reverses a pair.
"""

import cv2
import numpy as np

from pdaf_hw.devices import PhaseGrid
from pdaf_hw.sensor.embedded_data import encode_grid


def get_sample_indices(edges, count, source_count):
    fractions = edges[0] + (np.arange(count) + 0.5) / count * (edges[1] - edges[0])
    return (fractions * source_count).astype(int).clip(0, source_count - 1)


def sample_region(image, region, size):
    columns, rows = map(get_sample_indices, region, size, image.shape[::-1])
    return image.take(columns, axis=1).take(rows, axis=0)


class StaticScene:
    """`image` at any lens code. The grid's phase is the frame's timestamp in ms, modulo 1000."""

    version = 0

    def __init__(self, image):
        self.image, self.size = image, image.shape[::-1]

    def render_sensor(self, code):
        return self.image

    def render_raw(self, code, region, size):
        return sample_region(self.render_sensor(code), region, size)

    def render_luma(self, code, region, size):
        linear = (self.render_sensor(code) - 64.0).clip(0) / 959
        return sample_region((255 * linear ** (1 / 2.2)).astype(np.uint8), region, size)

    def make_grid_line(self, code, region, timestamp_ns):
        cells = np.ones((12, 16))
        confidence = sample_region(100 + np.arange(192).reshape(12, 16), region, (16, 12))
        return encode_grid(PhaseGrid(cells * (timestamp_ns // 10**6 % 1000), confidence))


class DefocusScene(StaticScene):
    """A texture whose left and right parts are in focus at `focus_codes`, split at x = `split`."""

    def __init__(self, module, focus_codes, split=0.5, size=(576, 324)):
        self.module, self.size, self.split = module, size, split
        self.focus_codes = focus_codes
        self.grid_response = 1.0
        """The grid's slope relative to the module's DCC. At 0 the grid ignores the lens."""
        self._rng = np.random.default_rng(0)
        texture = sum(
            cv2.resize(self._rng.normal(size=(size[1] // scale, size[0] // scale)), size)
            for scale in (2, 4, 8, 16)
        )
        self.texture = (330 + 90 * texture / texture.std()).clip(70, 900).astype(np.float32)
        self._codes_per_pixel = abs(module.macro_code - module.infinity_code) / 12

    @property
    def version(self):
        return self.focus_codes, self.split

    def render_sensor(self, code):
        left, right = (self._render_part(focus - code) for focus in self.focus_codes)
        column = round(self.split * self.size[0])
        return np.hstack([left[:, :column], right[:, column:]]).round().astype(np.uint16)

    def _render_part(self, defocus_codes):
        sigma = np.hypot(0.4, defocus_codes / self._codes_per_pixel)
        image = cv2.GaussianBlur(self.texture, (0, 0), sigma)
        if layout := self.module.layout:
            blurred = image.copy()
            shift_pixels = defocus_codes / self.module.dcc * layout.tile[0] / layout.pairs
            for sites, sign in ((layout.left, -1), (layout.right, 1)):
                matrix = np.float32([[1, 0, sign * shift_pixels / 2], [0, 1, 0]])
                view = cv2.warpAffine(blurred, matrix, self.size, borderMode=cv2.BORDER_REFLECT)
                for x, y in np.add(sites, layout.origin):
                    lattice = np.s_[y :: layout.tile[1], x :: layout.tile[0]]
                    image[lattice] = 32 + view[lattice] / 2
        return image

    def make_grid_line(self, code, region, timestamp_ns):
        columns = get_sample_indices(region[0], 16, 1000) / 1000
        focus = np.where(columns < self.split, *self.focus_codes)
        start_code = self.module.infinity_code
        defocus = focus - start_code - self.grid_response * (code - start_code)
        phase = defocus / self.module.dcc + self._rng.normal(0, 3, (12, 16))
        return encode_grid(PhaseGrid(phase, np.full((12, 16), 400)))

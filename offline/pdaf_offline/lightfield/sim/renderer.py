"""Renders layered scenes from any point of the camera plane, with exact disparity.

A layer is a coloured relief, drawn as the centre view sees it. Another view's ray meets it where
x_centre = x_view + d(x_centre) * offset, which a few fixed-point steps solve. Views are sampled
twice as finely as their pixels, so that edges mix as they do on a sensor.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

from pdaf_offline.lightfield.light_field import Box, Floats, Geometry, LightField

OVERSAMPLE = 2
RELIEF_STEPS = 3
GLOSS_DEPTH = 1.0


@dataclass(frozen=True, eq=False)
class SceneLayer:
    box: Box
    rgba: Tensor
    """[4, y, x] over `box`, at any resolution."""
    disparity: Tensor
    """[y, x] over `box`, at any resolution, and defined where the layer is clear too."""
    label: str | None = None
    """Set for the scene's objects."""
    gloss: Tensor | None = None
    """[y, x]: a highlight, which lies `GLOSS_DEPTH` behind the surface as a reflection does."""

    def sample_texture(
        self, texture: Tensor, points: Tensor, padding_mode: str = "border"
    ) -> Tensor:
        """Return `texture` [channel, y, x] at centre-view `points` [y, x, 2]."""
        corner, size = torch.tensor(self.box).view(2, 2)
        grid = (points - corner) * (2 / size) - 1
        return grid_sample(
            texture[None], grid[None], padding_mode=padding_mode, align_corners=False
        )[0]


@dataclass(frozen=True, eq=False)
class LayeredScene:
    width: int
    height: int
    layers: list[SceneLayer]
    """From the back to the front."""
    noise: float = 1 / 255
    geometry: Geometry | None = None

    @property
    def objects(self) -> list[SceneLayer]:
        return [layer for layer in self.layers if layer.label]

    def make_pixel_centres(self, oversample: int = OVERSAMPLE) -> Tensor:
        """Return [y, x, 2] sample positions, with the image's corner at (0, 0)."""
        x, y = (
            (torch.arange(side * oversample) + 0.5) / oversample
            for side in (self.width, self.height)
        )
        return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)

    def render_view(
        self, offset: tuple[float, float], rng: np.random.Generator, rays: Tensor | None = None
    ) -> Tensor:
        """Return the 8-bit view [3, y, x] at `offset`, in view steps from the centre.

        `rays` replaces `make_pixel_centres()` for a rotated or distorted camera.
        """
        rays = self.make_pixel_centres() if rays is None else rays
        step = torch.tensor(offset, dtype=torch.float32)
        canvas = torch.zeros(3, *rays.shape[:2])
        max_ray_offset = float(
            (rays[::16, ::16] - self.make_pixel_centres()[::16, ::16]).abs().max()
        )
        for layer in self.layers:
            margin = int(float(layer.disparity.abs().max() * step.abs().max()) + max_ray_offset) + 3
            visible = layer.box.expand(margin).intersect(Box(0, 0, self.width, self.height))
            if not visible.area:
                continue
            rows, columns = Box(*(OVERSAMPLE * value for value in visible)).slices
            start = rays[rows, columns]
            points = start + layer.disparity.mean() * step
            for _ in range(RELIEF_STEPS if layer.disparity.numel() > 1 else 0):
                points = (
                    start + layer.sample_texture(layer.disparity[None], points)[0, ..., None] * step
                )
            rgba = layer.sample_texture(layer.rgba, points, "zeros")
            if layer.gloss is not None:
                rgba[:3] += layer.sample_texture(layer.gloss[None], points - GLOSS_DEPTH * step)
            canvas[:, rows, columns].lerp_(rgba[:3], rgba[3])
        view = avg_pool2d(canvas, OVERSAMPLE)
        view += self.noise * torch.from_numpy(rng.standard_normal(view.shape, np.float32))
        return view.mul_(255).round_().clamp_(0, 255).to(torch.uint8)

    def render_light_field(self, columns: int = 9, rows: int = 9, seed: int = 0) -> LightField:
        """Return a full grid of views. `seed` sets the sensor noise."""
        rng = np.random.default_rng(seed)
        offsets = [(c - columns // 2, r - rows // 2) for r in range(rows) for c in range(columns)]
        views = torch.stack([self.render_view(offset, rng) for offset in offsets])
        return LightField(views, np.array(offsets), self.geometry)

    def render_mask(self, layer: SceneLayer) -> Tensor:
        """Return the centre-view pixels that `layer` covers, including occluded ones."""
        return layer.sample_texture(layer.rgba[3:], self.make_pixel_centres(1), "zeros")[0] > 0.5

    def render_disparity(self) -> Floats:
        """Return the ground-truth disparity of the centre view."""
        truth = torch.zeros(self.height, self.width)
        for layer in self.layers:
            relief = layer.sample_texture(layer.disparity[None], self.make_pixel_centres(1))[0]
            truth = torch.where(self.render_mask(layer), relief, truth)
        return truth.numpy()

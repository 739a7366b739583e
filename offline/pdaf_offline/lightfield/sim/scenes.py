"""Scenes with known depth, for the simulated capture, the tests and the benchmarks."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.functional import interpolate

from pdaf_offline.lightfield.light_field import Box, Geometry
from pdaf_offline.lightfield.sim.renderer import OVERSAMPLE, LayeredScene, SceneLayer

BACKDROP_MARGIN = 96
DRAWING_SIDE = 400


def _make_noise(rng: np.random.Generator, box: Box, *grains_px: float, channels: int = 1) -> Tensor:
    """Random texture [channel, y, x] with a deviation of about 1, at each of the grain sizes."""
    size = (box.height * OVERSAMPLE, box.width * OVERSAMPLE)
    total = torch.zeros(channels, *size)
    for grain in grains_px:
        shape = (1, channels, int(box.height / grain) + 2, int(box.width / grain) + 2)
        knots = torch.from_numpy(rng.standard_normal(shape, np.float32))
        total += interpolate(knots, size, mode="bicubic")[0]
    return total / math.sqrt(len(grains_px))


def _make_axes(box: Box) -> tuple[Tensor, ...]:
    """x and y over `box`, from -1 to 1."""
    x, y = (torch.linspace(-1, 1, side * OVERSAMPLE) for side in (box.width, box.height))
    return torch.meshgrid(x, y, indexing="xy")


def _make_texture(rng: np.random.Generator, box: Box, contrast: float) -> Tensor:
    colour = torch.tensor(rng.uniform(0.25, 0.65) + rng.uniform(-0.12, 0.12, 3)).float()
    grain = rng.uniform(1, 2.5)
    patchy = _make_noise(rng, box, 40).mul(0.5).exp()
    texture = _make_noise(rng, box, grain, 3 * grain, 10 * grain) * patchy
    return colour.view(3, 1, 1) + contrast * (texture + 0.3 * _make_noise(rng, box, 12, channels=3))


def _make_rgba(colour: Tensor, mask: Tensor) -> Tensor:
    return torch.cat([colour.clamp(0, 1), mask.float()[None]])


def make_backdrop(
    rng: np.random.Generator, frame: Box, disparity: float, contrast: float, slant: float = 0.0
) -> SceneLayer:
    """Return an opaque textured plane that extends `BACKDROP_MARGIN` beyond `frame`."""
    box = frame.expand(BACKDROP_MARGIN)
    x, y = _make_axes(box)
    relief = (
        disparity + slant * (rng.uniform(-1, 1) * x + y)
        if slant
        else torch.full((1, 1), float(disparity))
    )
    colour = _make_texture(rng, box, contrast) * (1 + 0.12 * _make_noise(rng, box, 120))
    return SceneLayer(box, _make_rgba(colour, torch.ones_like(x)), relief)


def make_pebble(
    rng: np.random.Generator, box: Box, disparity: float, contrast: float, bulge: float = 0.5
) -> SceneLayer:
    """Return a rounded, uneven, slightly glossy object under one light source."""
    x, y = _make_axes(box)
    radius = torch.hypot(x, y) * (1.12 + 0.05 * _make_noise(rng, box, box.width / 4)[0])
    height = (1.05 - radius.square()).clamp(min=0.05).sqrt()
    height = height + 0.025 * _make_noise(rng, box, box.width / 8)[0]
    slope_y, slope_x = torch.gradient(height * box.width * OVERSAMPLE / 2)
    facing = (1 + 0.4 * slope_x + 0.5 * slope_y) / (1.19 * (1 + slope_x**2 + slope_y**2).sqrt())
    colour = _make_texture(rng, box, contrast) * (0.5 + 0.8 * facing.clamp(min=0))
    relief = disparity + bulge * (height - 0.8)
    gloss = 0.04 * facing.clamp(min=0) ** 30
    return SceneLayer(box, _make_rgba(colour, radius < 1), relief, "pebble", gloss)


def make_fence(
    rng: np.random.Generator,
    frame: Box,
    disparity: float,
    pitch_px: float,
    coverage: float,
    contrast: float = 0.06,
) -> SceneLayer:
    """Return crossed diagonal slats that occlude the fraction `coverage` of the frame."""
    box = frame.expand(BACKDROP_MARGIN)
    x, y = _make_axes(box)
    x, y = x * box.width / 2, y * box.height / 2
    slat = 1 - (1 - coverage) ** 0.5
    mask = ((x + 0.7 * y) / pitch_px % 1 < slat) | ((y - 0.7 * x) / pitch_px % 1 < slat)
    return SceneLayer(
        box,
        _make_rgba(_make_texture(rng, box, contrast), mask),
        torch.full((1, 1), float(disparity)),
    )


def _make_comb(rng: np.random.Generator, box: Box, disparity: float, contrast: float) -> SceneLayer:
    """Tapering teeth on a slanted card: thin structure, and occlusion on both sides of a gap."""
    x, y = _make_axes(box)
    angle = rng.uniform(0, np.pi)
    axial, lateral = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    teeth = (lateral * box.width / rng.uniform(30, 60)) % 1 < 0.5 + 0.6 * axial
    mask = teeth & (torch.maximum(x.abs(), y.abs()) < 0.97)
    return SceneLayer(
        box, _make_rgba(_make_texture(rng, box, contrast), mask), disparity + 0.15 * x, "comb"
    )


def _sample_box(rng: np.random.Generator, side: int, smallest: float, largest: float) -> Box:
    width, height = (rng.uniform(smallest, largest, 2) * side).astype(int).tolist()
    return Box(int(rng.integers(side - width)), int(rng.integers(side - height)), width, height)


def make_smooth_scene(seed: int, side: int = 512) -> LayeredScene:
    """Two rounded objects before a wall, all with texture of one or two grey levels."""
    rng = np.random.default_rng(seed)
    far = rng.uniform(-2.5, -0.5)
    layers = [make_backdrop(rng, Box(0, 0, side, side), far, rng.uniform(1, 2) / 255, slant=0.3)]
    for disparity in np.sort(rng.uniform(far + 1, 2.2, 2)):
        box = _sample_box(rng, side, 0.35, 0.6)
        layers.append(make_pebble(rng, box, disparity, rng.uniform(1, 2) / 255))
    return LayeredScene(side, side, layers, noise=1 / 255)


def make_cluttered_scene(seed: int, side: int = 512) -> LayeredScene:
    """Combs and rounded objects that hide each other, with textures from faint to strong."""
    rng = np.random.default_rng(seed)
    far = rng.uniform(-2, -0.5)
    contrasts = np.exp(rng.uniform(np.log(3), np.log(25), 5)) / 255
    layers = [make_backdrop(rng, Box(0, 0, side, side), far, contrasts[4], slant=0.4)]
    for index, disparity in enumerate(far + np.cumsum(rng.uniform(0.5, 0.9, 4))):
        shape = make_pebble if index % 2 else _make_comb
        layers.append(shape(rng, _sample_box(rng, side, 0.25, 0.5), disparity, contrasts[index]))
    return LayeredScene(side, side, layers, noise=rng.uniform(0.5, 2) / 255)


def make_patterned_scene(seed: int, side: int = 512) -> LayeredScene:
    """Slanted cards with stripes and checks: hard edges along the axes, and little else."""
    rng = np.random.default_rng(seed)
    layers = [make_backdrop(rng, Box(0, 0, side, side), rng.uniform(-2, -1), 0.02, slant=0.3)]
    for index, disparity in enumerate(np.cumsum(rng.uniform(0.4, 0.8, 3)) - 0.5):
        box = _sample_box(rng, side, 0.3, 0.5)
        x, y = _make_axes(box)
        columns, rows = (axis * side / rng.uniform(60, 100) % 1 < 0.5 for axis in (x, y))
        colour = _make_texture(rng, box, 0.006) * (
            0.3 + 1.2 * (columns, columns ^ rows, rows)[index]
        )
        layers.append(
            SceneLayer(box, _make_rgba(colour, torch.ones_like(x)), disparity + 0.2 * x, "card")
        )
    return LayeredScene(side, side, layers)


def _draw_stop_sign(pen: ImageDraw.ImageDraw) -> None:
    for radius, colour in ((212, "white"), (198, "#c1121f")):
        pen.regular_polygon((200, 200, radius), 8, fill=colour)
    pen.text((200, 200), "STOP", "white", ImageFont.load_default(128), "mm", stroke_width=3)


def _draw_clock(pen: ImageDraw.ImageDraw) -> None:
    pen.ellipse((4, 4, 396, 396), "#f4efe2", "#3b2a1a", 22)
    for hour in range(1, 13):
        position = 200 + 140 * np.sin(hour * np.pi / 6), 200 - 140 * np.cos(hour * np.pi / 6)
        pen.text(position, str(hour), "black", ImageFont.load_default(46), "mm", stroke_width=1)
    pen.line([(128, 152), (200, 200), (305, 135)], "black", 11, "curve")


DRAWINGS = {"stop sign": _draw_stop_sign, "clock": _draw_clock}


def make_sign(rng: np.random.Generator, label: str, box: Box, disparity: float) -> SceneLayer:
    """Return a flat, textured drawing of a COCO class. `label` is a key of `DRAWINGS`."""
    drawing = Image.new("RGBA", (DRAWING_SIDE, DRAWING_SIDE))
    DRAWINGS[label](ImageDraw.Draw(drawing))
    drawing = drawing.resize((box.width * OVERSAMPLE, box.height * OVERSAMPLE))
    rgba = torch.from_numpy(np.array(drawing)).permute(2, 0, 1) / 255
    colour = rgba[:3] * (0.92 + 0.025 * _make_noise(rng, box, 1.5, 6))
    return SceneLayer(box, _make_rgba(colour, rgba[3]), torch.full((1, 1), float(disparity)), label)


def _make_square(frame: Box, x: float, y: float, side: float) -> Box:
    """A box given in fractions of `frame`."""
    pixels = round(side * frame.height)
    return Box(round(x * frame.width), round(y * frame.height), pixels, pixels)


def make_room_scene(width: int, height: int, geometry: Geometry, seed: int = 0) -> LayeredScene:
    """A clock at 1.1 m and a stop sign at 0.7 m, before a wall at 1.6 m."""
    rng = np.random.default_rng(seed)
    frame = Box(0, 0, width, height)
    layers = [
        make_backdrop(rng, frame, geometry.to_disparity(1.6), 0.03),
        make_sign(rng, "clock", _make_square(frame, 0.58, 0.16, 0.38), geometry.to_disparity(1.1)),
        make_sign(
            rng, "stop sign", _make_square(frame, 0.14, 0.36, 0.46), geometry.to_disparity(0.7)
        ),
    ]
    return LayeredScene(width, height, layers, geometry=geometry)


def make_fenced_scene(side: int = 320, coverage: float = 0.7, seed: int = 0) -> LayeredScene:
    """Return a stop sign behind a fence, which occludes most of it in any one view."""
    rng = np.random.default_rng(seed)
    frame = Box(0, 0, side, side)
    layers = [
        make_backdrop(rng, frame, -1.6, 0.03),
        make_sign(rng, "stop sign", _make_square(frame, 0.3, 0.3, 0.4), -0.7),
        make_fence(rng, frame, 2.2, side / 16, coverage, contrast=0.12),
    ]
    return LayeredScene(side, side, layers)

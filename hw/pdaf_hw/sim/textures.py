"""Seeded surfaces for procedural scenes. Each is a positive array of the given (width, height)."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from pdaf_hw.sim.scene import Plane, resize_plane

Size = tuple[int, int]


def project_coordinates(size: Size, angle: float) -> Plane:
    """Return the distance from the centre along the direction `angle`."""
    x, y = (np.arange(side, dtype=np.float32) - side / 2 for side in size)
    return x * np.float32(np.cos(angle)) + y[:, None] * np.float32(np.sin(angle))


def make_fractal_noise(
    rng: Generator, size: Size, roughness: float, finest_octave: int = 0
) -> Plane:
    """Return fractal noise of unit variance. At `roughness` 0, every octave is equally strong."""
    total = np.zeros((2, 2), np.float32)
    for octave in range(8, finest_octave - 1, -1):
        shape = tuple(side // 2**octave + 2 for side in size)
        noise = rng.standard_normal(shape[::-1], np.float32)
        total = resize_plane(total, (shape[0], shape[1])) + noise * np.float32(
            2 ** (-roughness * octave)
        )
    total = resize_plane(total, size) if finest_octave else total[: size[1], : size[0]]
    normalised: Plane = (total - total.mean()) / total.std()
    return normalised


def make_grain(rng: Generator, size: Size) -> Plane:
    """Return log-normal noise, like stone, bark, foliage or cloth."""
    noise = make_fractal_noise(rng, size, rng.uniform(-0.5, 0.2), int(rng.integers(2)))
    surface: Plane = np.exp(noise * np.float32(rng.uniform(0.15, 0.8)))
    return surface


def make_dead_leaves(rng: Generator, size: Size) -> Plane:
    """Return overlapping shapes of all sizes (a dead-leaves image) with smooth shading."""
    canvas = Image.new("F", size, 1.0)
    draw = ImageDraw.Draw(canvas)
    count = int(size[0] * size[1] * np.exp(rng.uniform(np.log(4e-5), np.log(4e-3)))) + 3
    radii = np.sqrt(size[0] * size[1] / count) * 0.22 / np.sqrt(rng.uniform(0.004, 1, count))
    level_std, upright_probability, stretch_std = (
        rng.uniform(0.3, 1.0),
        rng.uniform(),
        rng.uniform(0.2, 1.4),
    )
    for radius in radii:
        centre = complex(*rng.uniform(0, size))
        stretch = np.exp(rng.normal(0, stretch_std))
        if rng.uniform() < upright_probability:
            outline, rotation = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j]), rng.normal(0, 0.04)
        else:
            corners = rng.choice([3, 5, 24])
            outline = np.exp(2j * np.pi * np.arange(corners) / corners)
            rotation = rng.uniform(0, np.pi)
        outline = outline.real * stretch + 1j * outline.imag / stretch
        points = centre + radius * outline * np.exp(1j * rotation)
        draw.polygon(
            [(p.real, p.imag) for p in points], fill=float(np.exp(rng.normal(0, level_std)))
        )
    detail = make_fractal_noise(rng, size, rng.uniform(-0.8, 0.0), 1) * np.float32(
        rng.uniform(0.02, 0.35)
    )
    shaded: Plane = np.asarray(canvas) * np.exp(detail)
    return shaded


def make_text(rng: Generator, size: Size) -> Plane:
    """Return lines of glyph-like strokes on paper."""
    stroke = int(rng.integers(2, 9))
    rows, columns = size[1] // stroke + 1, size[0] // stroke + 1
    ink = rng.random((rows, columns)) < 0.5
    ink[np.arange(rows) % 9 > 5] = False
    ink[:, np.arange(columns) % 4 == 3] = False
    words = rng.random((rows // 9 + 1, columns // 8 + 1)) < rng.uniform(0.25, 0.85)
    ink &= words.repeat(9, 0).repeat(8, 1)[:rows, :columns]
    page = Image.fromarray(np.where(ink, rng.uniform(0.08, 0.5), 1).astype(np.float32))
    page = page.resize((columns * stroke, rows * stroke), Image.Resampling.NEAREST)
    page = page.rotate(rng.normal(0, 5), fillcolor=1.0)
    return np.asarray(page)[: size[1], : size[0]]


def make_stripes(
    rng: Generator, size: Size, angle: float, period: float, is_periodic: bool
) -> Plane:
    """Return bars perpendicular to `angle`: periodic if `is_periodic`, else of random widths."""
    position = project_coordinates(size, angle)
    extent = float(np.abs(position).max()) + period
    count = int(4 * extent / period) + 2
    widths = np.ones(count) if is_periodic else rng.uniform(0.3, 1.7, count)
    edges = np.cumsum(widths) * 2 * extent / widths.sum() - extent
    modulation = rng.uniform(0.3, 0.85)
    levels = 1 + modulation * (-1) ** np.arange(count + 1) * (
        is_periodic or rng.uniform(0.3, 1, count + 1)
    )
    # Quarter-pixel samples, smoothed over one pixel, keep slanted edges from aliasing.
    profile = levels[np.searchsorted(edges, np.arange(-extent, extent, 0.25))]
    profile = np.convolve(profile, np.full(4, 0.25), "same").astype(np.float32)
    bars: Plane = profile[((position + extent) * 4).astype(np.int32)]
    return bars


def make_highlights(rng: Generator, size: Size) -> Plane:
    """Return highlights that saturate the sensor, over a dark background."""
    canvas = Image.fromarray(
        make_dead_leaves(rng, size) * np.float32(rng.uniform(0.05, 0.4))
    ).copy()
    draw = ImageDraw.Draw(canvas)
    for _ in range(int(size[0] * size[1] * rng.uniform(2e-5, 1.5e-4)) + 1):
        (x, y), radius = rng.uniform(0, size), rng.uniform(1, 6)
        brightness = float(np.exp(rng.uniform(np.log(8), np.log(200))))
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=brightness)
    return np.asarray(canvas)

"""Seeded procedural scenes."""

import numpy as np
from numpy.random import Generator

from pdaf_hw.errors import InputError
from pdaf_hw.sim import textures
from pdaf_hw.sim.scene import DAYLIGHT_ELECTRONS, Layer, Plane, Scene
from pdaf_hw.sim.textures import Size
from pdaf_hw.window import FULL_FRAME, Window

IMAGE_SIZE = (1640, 1232)
MIN_ELECTRONS = 20.0
KIND_PROBABILITIES = {
    "objects": 0.36,
    "grain": 0.15,
    "print": 0.06,
    "slanted": 0.15,
    "two_depths": 0.07,
    "low_contrast": 0.08,
    "stripes": 0.04,
    "diagonal": 0.04,
    "point_lights": 0.05,
}


def procedural_scene(
    seed: int,
    kind: str | None = None,
    electrons: float | None = None,
    covers: Window = FULL_FRAME,
) -> Scene:
    """Return the scene for `seed`. `kind` and `electrons` are drawn at random unless given."""
    rng = np.random.default_rng([seed, 1])
    drawn_electrons = sample_signal_level(rng)
    size = round(covers.width * IMAGE_SIZE[0]), round(covers.height * IMAGE_SIZE[1])
    layers = _make_layers(kind or get_scene_kind(seed), rng, size)
    return Scene(layers, electrons or drawn_electrons, covers, _make_colour(seed))


def get_scene_kind(seed: int) -> str:
    """Return the kind that `procedural_scene` draws for `seed`."""
    rng = np.random.default_rng([seed, 0])
    return str(rng.choice(list(KIND_PROBABILITIES), p=list(KIND_PROBABILITIES.values())))


def sample_signal_level(rng: Generator) -> float:
    """Return electrons per pixel, from `MIN_ELECTRONS` to daylight. A fifth are below 75."""
    return float(MIN_ELECTRONS * (DAYLIGHT_ELECTRONS / MIN_ELECTRONS) ** rng.uniform() ** 0.7)


def make_three_depth_scene(seed: int) -> Scene:
    """Return a scene with a far left edge, a subject in the middle, and a near right edge."""
    (subject,) = procedural_scene(seed, "objects").layers
    x = np.linspace(0, 1, IMAGE_SIZE[0], dtype=np.float32)[None]
    normalised_dioptres = np.select([x < 0.2, x > 0.8], [0.03, 0.92], subject.normalised_dioptres)
    return Scene(
        (Layer(subject.radiance, normalised_dioptres.astype(np.float32)),),
        DAYLIGHT_ELECTRONS / 2,
        colour=_make_colour(seed),
    )


def make_blank_scene(electrons: float = DAYLIGHT_ELECTRONS) -> Scene:
    """Return a uniform grey surface, which is also a flat field."""
    return Scene((Layer(np.ones((8, 8), np.float32), 0.5),), electrons)


def _make_colour(seed: int) -> Plane:
    return np.exp(0.3 * np.random.default_rng([seed, 9]).standard_normal((2, 6, 8), np.float32))


def _make_layers(kind: str, rng: Generator, size: Size) -> tuple[Layer, ...]:
    normalised_dioptres = float(rng.uniform())
    if kind == "two_depths":
        far = float(rng.uniform(0, 0.8))
        near = float(rng.uniform(far + 0.15, min(far + 0.6, 1)))
        outline = textures.make_fractal_noise(rng, size, -1.6, finest_octave=4)
        opacity = (outline > rng.uniform(-0.8, 0.8)).astype(np.float32)
        behind, front = (_normalise_mean(_make_surface("any", rng, size)) for _ in range(2))
        return Layer(behind, far), Layer(front, near, opacity)
    if kind == "cluttered":
        return (_make_clutter(rng, size, normalised_dioptres),)
    if kind == "slanted":
        slope = textures.project_coordinates(size, rng.uniform(0, 2 * np.pi)) / IMAGE_SIZE[0]
        relief = textures.make_fractal_noise(rng, size, -1.2, finest_octave=4)
        depth = normalised_dioptres + slope * rng.uniform(0.05, 0.4) + relief * rng.uniform(0, 0.02)
        radiance = _normalise_mean(_make_surface("any", rng, size))
        return (Layer(radiance, np.clip(depth, 0, 1).astype(np.float32)),)
    return (Layer(_normalise_mean(_make_surface(kind, rng, size)), normalised_dioptres),)


def _make_clutter(rng: Generator, size: Size, normalised_dioptres: float) -> Layer:
    """Return a few objects, each with its own depth, slant, brightness and contrast."""
    span = rng.uniform(0.04, 0.4)
    surfaces = [_normalise_mean(_make_surface("any", rng, size)) for _ in range(2)]
    radiance, depth = np.empty((2, *size[::-1]), np.float32)
    for index, offset in enumerate(np.sort(rng.uniform(-0.5, 0.5, rng.integers(2, 7)))):
        outline = textures.make_fractal_noise(rng, size, rng.uniform(-2, -0.8), finest_octave=4)
        inside = outline > (rng.uniform(0, 1.5) if index else -np.inf)
        surface = surfaces[rng.integers(2)][:: rng.choice([-1, 1]), :: rng.choice([-1, 1])]
        radiance[inside] = surface[inside] ** rng.uniform(0.1, 1.2) * np.exp(rng.normal(0, 0.7))
        slope = (
            textures.project_coordinates(size, rng.uniform(0, 2 * np.pi))[inside] / IMAGE_SIZE[0]
        )
        depth[inside] = normalised_dioptres + span * (offset + slope * rng.uniform(0, 1))
    return Layer(_normalise_mean(radiance), np.clip(depth, 0, 1))


def _make_surface(kind: str, rng: Generator, size: Size) -> Plane:
    match kind:
        case "any":
            return _make_surface(
                rng.choice(["objects", "grain", "print"], p=[0.6, 0.25, 0.15]), rng, size
            )
        case "objects":
            return textures.make_dead_leaves(rng, size)
        case "grain":
            return textures.make_grain(rng, size)
        case "print":
            return textures.make_text(rng, size)
        case "point_lights":
            return textures.make_highlights(rng, size)
        case "low_contrast":
            return _make_surface("any", rng, size) ** np.float32(rng.uniform(0.12, 0.35))
        case "stripes":
            period = np.exp(rng.uniform(np.log(10), np.log(120)))
            bars = textures.make_stripes(rng, size, rng.normal(0, 0.06), period, is_periodic=True)
            return bars * textures.make_grain(rng, size) ** np.float32(rng.uniform(0.05, 0.3))
        case "diagonal":
            angle = rng.choice([-1, 1]) * rng.uniform(0.45, 1.15)
            period = np.exp(rng.uniform(np.log(30), np.log(300)))
            bars = textures.make_stripes(rng, size, angle, period, is_periodic=False)
            return bars * textures.make_grain(rng, size) ** np.float32(rng.uniform(0.02, 0.2))
    raise InputError(
        f"there is no scene kind '{kind}'", f"use one of {', '.join(KIND_PROBABILITIES)}"
    )


def _normalise_mean(radiance: Plane) -> Plane:
    scaled: Plane = radiance / radiance.mean()
    return scaled

"""A scene as a function of time: flat textured layers that move in depth and across the image."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdaf_hw.sim.scene import DAYLIGHT_ELECTRONS, Plane
from pdaf_hw.window import FULL_FRAME, Window

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Curve:
    """A piecewise linear function of time, constant before the first point and after the last."""

    times_s: ArrayLike
    values: ArrayLike

    @classmethod
    def make_constant(cls, value: float) -> Self:
        return cls([0.0], [value])

    def __call__(self, times_s: ArrayLike) -> Floats:
        return np.asarray(np.interp(times_s, self.times_s, self.values))  # type: ignore[arg-type]


ZERO, HALF, ONE = (Curve.make_constant(value) for value in (0.0, 0.5, 1.0))


@dataclass(frozen=True, eq=False)
class MovingLayer:
    """A textured rectangle. Positions and sizes are in fractions of the image."""

    radiance: Plane
    """Linear, with a mean of about 1. It is tiled over the layer."""
    texture_size: tuple[float, float]
    """The width and height of `radiance` at a magnification of 1."""
    normalised_dioptres: Curve
    """0 is infinity and 1 is the module's macro distance."""
    magnification: Curve = ONE
    centre_x: Curve = HALF
    centre_y: Curve = HALF
    size: tuple[float, float] | None = None
    """The width and height at a magnification of 1. None is unbounded."""
    colour: tuple[float, float] = (1.0, 1.0)
    """Red and blue, relative to green."""
    is_transient: bool = False
    """For scoring: while this layer hides another, focus on either is correct."""


@dataclass(frozen=True, eq=False)
class MovingScene:
    layers: tuple[MovingLayer, ...]
    """From far to near. The first is unbounded."""
    motion_interval_s: tuple[float, float]
    """The scene is at rest before and after this interval."""
    duration_s: float
    electrons: float = DAYLIGHT_ELECTRONS
    """Collected in one frame by an imaging pixel at the centre, for a radiance of 1."""
    covers: Window = FULL_FRAME
    """The part of the image for which a phase grid is computed."""
    shift_x: Curve = ZERO
    shift_y: Curve = ZERO
    """Translation of the whole image by hand shake or a pan."""
    brightness: Curve = ONE
    flicker_hz: float = 100.0
    flicker_depth: float = 0.0
    """The amplitude of the illumination's sinusoid, relative to its mean."""
    breathing: float = 0.045
    """The growth of the image as the lens moves from infinity to macro."""
    infinity_drift: Curve = ZERO
    """Thermal shift of every in-focus lens position, as a fraction of infinity to macro."""
    is_looped: bool = False
    """After `duration_s`, play backwards and forwards for ever."""

    def wrap_time(self, times_s: ArrayLike) -> Floats:
        """Return the argument of the curves at `times_s` since the scene started."""
        times = np.asarray(times_s, float)
        if not self.is_looped:
            return times
        return np.asarray(self.duration_s - np.abs(times % (2 * self.duration_s) - self.duration_s))

    def get_layer_bounds(self, layer: MovingLayer, time_s: float) -> tuple[float, ...]:
        """Return the layer's left, top, right and bottom edges, ignoring focus breathing."""
        if layer.size is None:
            return -np.inf, -np.inf, np.inf, np.inf
        time = self.wrap_time(time_s)
        x, y = layer.centre_x(time) + self.shift_x(time), layer.centre_y(time) + self.shift_y(time)
        half_width, half_height = np.multiply(layer.size, layer.magnification(time) / 2)
        return tuple(map(float, (x - half_width, y - half_height, x + half_width, y + half_height)))

    def get_visible_depths(self, window: Window, time_s: float) -> list[tuple[float, float]]:
        """Return `(fraction of window, normalised dioptres)` for each layer, from near to far.

        Transient layers hide nothing here. The depths include the infinity drift.
        """
        steps = (np.arange(20) + 0.5) / 20
        x, y = window.x + steps * window.width, (window.y + steps * window.height)[:, None]
        is_uncovered = np.ones((len(steps), len(steps)), bool)
        time, depths = self.wrap_time(time_s), []
        for layer in self.layers[::-1]:
            left, top, right, bottom = self.get_layer_bounds(layer, time_s)
            is_inside = (left <= x) & (x < right) & (top <= y) & (y < bottom)
            depth = layer.normalised_dioptres(time) + self.infinity_drift(time)
            depths.append((float((is_inside & is_uncovered).mean()), float(depth)))
            if not layer.is_transient:
                is_uncovered &= ~is_inside
        return depths

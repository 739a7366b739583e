"""From radiance to digital numbers: shading, per-pixel gain, noise, hot pixels and clipping."""

import numpy as np

from pdaf_hw.devices import Pixels
from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import Lattice
from pdaf_hw.sim.physics.caching import cache_method
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.optics import (
    PD_KINDS,
    PixelKind,
    get_field_position,
    get_lattice_coordinates,
)
from pdaf_hw.sim.scene import DAYLIGHT_ELECTRONS, Plane

EXPOSURE_TARGET = 0.22
"""Automatic exposure brings a radiance of 1 to this fraction of white, if the gain allows."""
FULL_SCALE_ELECTRONS = DAYLIGHT_ELECTRONS / EXPOSURE_TARGET
"""The signal that gives the white level at a gain of 1."""
MAX_GAIN = 16
PD_RELATIVE_SENSITIVITY = 0.5
CORNER_RELATIVE_ILLUMINATION = 1 / 3
PIXEL_GAIN_STD = 0.01
COLUMN_GAIN_STD = 0.002
SHIELD_GAIN_STD = 0.015


def get_auto_gain(electrons: float) -> float:
    """Return the analogue gain that automatic exposure selects for a signal of `electrons`."""
    return DAYLIGHT_ELECTRONS / max(electrons, DAYLIGHT_ELECTRONS / MAX_GAIN)


class Sensor:
    def __init__(self, module: Module, instance: ModuleInstance):
        self._module, self._instance = module, instance
        self._get_fixed_pattern = cache_method(self._make_fixed_pattern, 16)

    def digitise(
        self,
        lattice: Lattice,
        kind: PixelKind,
        radiance: Plane,
        electrons: float,
        noise: Plane,
        analogue_gain: float | None = None,
    ) -> Pixels:
        """Return the pixel values for `radiance`, where a radiance of 1 gives `electrons`.

        `noise` is standard normal, and may have leading axes of independent draws.
        `analogue_gain` defaults to that of automatic exposure.
        """
        gain, hot_pixels, hot_levels = self._get_fixed_pattern(lattice, kind)
        black, white = self._module.black_level, self._module.white_level
        full_scale = FULL_SCALE_ELECTRONS / (analogue_gain or get_auto_gain(electrons))
        signal = radiance * gain * np.float32(electrons)
        signal.flat[hot_pixels] += hot_levels * full_scale
        # Shot noise is Gaussian with the Poisson variance, which is close above a few electrons.
        std = np.sqrt(np.maximum(signal, 0) + np.float32(self._instance.read_noise_electrons**2))
        values = (signal + std * noise) * np.float32((white - black) / full_scale)
        values += np.float32(black + 0.5)
        return np.clip(values, 0, white, out=values).astype(np.uint16)

    def _compute_shading(self, lattice: Lattice, kind: PixelKind) -> Plane:
        """Return the smooth component of each pixel's gain."""
        instance = self._instance
        x, y = get_field_position(self._module, instance, lattice)
        falloff = np.float32(CORNER_RELATIVE_ILLUMINATION**-0.5 - 1)
        gain: Plane = 1 / (1 + falloff * (x**2 + y**2)) ** 2
        if kind not in PD_KINDS:
            return gain
        offset, slope, ripple, curvature = np.random.default_rng([instance.seed, 3]).uniform(
            -1, 1, 4
        )
        pattern = (
            offset + (0.8 + 0.2 * slope) * x + 0.3 * (ripple * np.sin(5 * x) + curvature * y**2)
        )
        side = 0.5 if (kind == "left") != instance.swapped else -0.5
        mismatch: Plane = np.exp(side * instance.gain_mismatch * pattern).astype(np.float32)
        return gain * mismatch * np.float32(PD_RELATIVE_SENSITIVITY)

    def _make_fixed_pattern(
        self, lattice: Lattice, kind: PixelKind
    ) -> tuple[Plane, np.ndarray, Plane]:
        """Return each pixel's gain, and the flat indices and levels of the hot pixels.

        They are functions of the pixel's address, so they do not depend on the window.
        """
        x, y = (axis.astype(np.uint64) for axis in get_lattice_coordinates(lattice))
        draws = self._hash_addresses(x + (y[:, None] << np.uint64(16)))
        error = PIXEL_GAIN_STD * _standardise_draws(draws)
        column_draws = self._hash_addresses(x + np.uint64(0xFFFF << 16))
        error += COLUMN_GAIN_STD * _standardise_draws(column_draws)
        if kind in PD_KINDS and min(lattice.step_x, lattice.step_y) > 2:
            # The two shields of a pair are adjacent, so they have the same gain error.
            column, row = x // np.uint64(lattice.step_x // 2), y // np.uint64(lattice.step_y // 2)
            pairs = column + (row[:, None] + np.uint64(0x8000) << np.uint64(16))
            error += SHIELD_GAIN_STD * _standardise_draws(self._hash_addresses(pairs))
        hot_pixels = np.flatnonzero(draws[..., 2] < self._instance.hot_pixel_fraction)
        gain = self._compute_shading(lattice, kind) * (1 + error)
        return gain, hot_pixels, draws[..., 3].flat[hot_pixels] ** 2

    def _hash_addresses(self, addresses: np.ndarray) -> Plane:
        """Return four uniform numbers for each address."""
        bits = addresses + np.uint64(self._instance.seed % 2**31 << 32)
        for _ in range(3):
            bits *= np.uint64(0x9E3779B97F4A7C15)
            bits ^= bits >> np.uint64(31)
        draws: Plane = bits.view(np.uint16).reshape(*bits.shape, 4).astype(np.float32) / 65536
        return draws


def _standardise_draws(draws: Plane) -> Plane:
    """Return a triangular variate with a mean of 0 and a variance of 1."""
    return (draws[..., 0] - draws[..., 1]) * np.float32(6**0.5)

"""One manufactured instance of a module: the hidden parameters that calibration estimates."""

from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.module import Module

Codes = TypeVar("Codes", float, NDArray[np.float64])

MEASURED_SEPARATION = 0.42
"""Left and right kernels' centroids on a Pixel 4, in blur radii. Ideal half discs give 0.85."""


@dataclass(frozen=True)
class ModuleInstance:
    infinity_code: float
    macro_code: float
    frame_delay: int
    """See `SensorTiming.get_actuator_latency_ns`."""
    seed: int = 0
    """Fixes the shading pattern, each pixel's gain and the hot pixels."""
    blur_scale: float = 1.0
    """Blur radius per lens code, relative to the module's nominal value."""
    separation: float = MEASURED_SEPARATION
    split_offset: float = 0.15
    """Offset of the split from the pupil's centre, in radii. It makes the kernels unequal."""
    split_angle: float = 0.02
    pupil_aspect: float = 0.95
    pd_focus_error: float = 0.01
    """Focus offset of PD pixels from imaging pixels, as a fraction of infinity to macro."""
    gain_mismatch: float = 0.2
    """Half of the range of log(left gain / right gain) over the field."""
    decentre: tuple[float, float] = (0.0, 0.0)
    """The optical axis from the sensor's centre, in fractions of the image."""
    read_noise_electrons: float = 2.0
    hot_pixel_fraction: float = 2e-4
    resonance_hz: float = 90.0
    settle_ms: float = 50.0
    """The time until the ringing is below 4% of a step."""
    hysteresis_codes: float = 0.0
    """The difference between the positions that one code gives from above and from below."""
    command_latency_ms: float = 0.5
    """From a command until the driver chip changes the coil current."""
    has_pd_pixels: bool = True
    """If false, PD sites hold imaging pixels, and an on-chip phase grid is missing."""
    stuck: bool = False
    swapped: bool = False
    """Left and right are exchanged relative to the layout."""

    @classmethod
    def make_typical(cls, module: Module) -> Self:
        """Return an instance that matches the module's description."""
        low, high = module.lens_range
        infinity = low if module.infinity_code is None else module.infinity_code
        macro = high if module.macro_code is None else module.macro_code
        return cls(
            infinity, macro, module.frame_delay, hysteresis_codes=abs(macro - infinity) / 135
        )

    @classmethod
    def make_random(cls, module: Module, seed: int) -> Self:
        """Return a working instance, with parameters drawn from plausible production ranges."""
        rng = np.random.default_rng([seed, 2])
        typical = cls.make_typical(module)
        travel = typical.macro_code - typical.infinity_code
        ends = np.array([typical.infinity_code, typical.macro_code])
        ends = np.clip(ends + rng.uniform(-0.035, 0.035, 2) * travel, *module.lens_range)
        return replace(
            typical,
            infinity_code=float(ends[0]),
            macro_code=float(ends[1]),
            frame_delay=module.frame_delay + int(rng.integers(5) == 4),
            seed=seed,
            blur_scale=rng.uniform(0.8, 1.25),
            separation=rng.uniform(0.34, 0.5),
            split_offset=rng.uniform(-0.3, 0.3),
            split_angle=rng.normal(0, 0.03),
            pupil_aspect=rng.uniform(0.85, 1.1),
            pd_focus_error=rng.normal(0, 0.012),
            gain_mismatch=rng.uniform(0.1, 0.25),
            decentre=(rng.normal(0, 0.012), rng.normal(0, 0.012)),
            read_noise_electrons=rng.uniform(1.3, 3),
            hot_pixel_fraction=rng.uniform(0, 5e-4),
            resonance_hz=rng.uniform(65, 130),
            settle_ms=rng.uniform(25, 65),
            hysteresis_codes=rng.uniform(0, 0.015) * abs(travel),
            command_latency_ms=rng.uniform(0.2, 1.5),
        )

    def get_code_at(self, normalised_dioptres: float) -> float:
        return self.infinity_code + normalised_dioptres * (self.macro_code - self.infinity_code)

    def get_normalised_dioptres_at(self, code: Codes) -> Codes:
        return (code - self.infinity_code) / (self.macro_code - self.infinity_code)

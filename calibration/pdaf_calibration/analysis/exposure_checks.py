"""Signal level and texture of a calibration target."""

import numpy as np

from pdaf_calibration.reporting.checks import Checklist
from pdaf_hw.devices import Frame, Pixels
from pdaf_hw.module import Module
from pdaf_hw.window import Window

MIN_TEXTURE = 0.04
"""About twice the pixels' gain non-uniformity."""


def read_pixels(frame: Frame, window: Window) -> Pixels | None:
    """Return the PD pixels in `window`, or else the imaging pixels, as [..., row, column]."""
    planes = frame.read_planes(window)
    return frame.read_image(window) if planes is None else planes


def require_exposure(
    checks: Checklist,
    name: str,
    module: Module,
    pixels: Pixels,
    min_level: float,
    max_clipped_fraction: float,
) -> None:
    """Check the mean signal level, as a fraction of full scale, and the clipped fraction."""
    full_scale = module.white_level - module.black_level
    level = max(float(pixels.mean()) - module.black_level, 0) / full_scale
    clipped_fraction = float(np.mean(pixels >= module.white_level - 0.01 * full_scale))
    hint = "too bright: dim the light, or shorten the exposure"
    if clipped_fraction > max_clipped_fraction:
        summary = f"{clipped_fraction:.0%} of the pixels clip (at most {max_clipped_fraction:.0%})"
        checks.require_check(name, False, summary, level, hint)
    if level < 0.5:
        hint = "too dark: add light, or lengthen the exposure"
    text = f"{level:.1%} of full scale"
    checks.require_limit(name, level, text, hint, low=min_level, number_format=".1%")


def measure_texture(first: Pixels, second: Pixels, black_level: int) -> float:
    """Return the RMS horizontal modulation common to two frames, which excludes temporal noise."""
    pair = np.stack([first, second]).astype(np.float32) - black_level
    brightness = max(float(pair.mean()), 1.0)
    pair = np.minimum(pair, np.percentile(pair, 99))  # suppresses hot pixels
    covariance = 0.0
    for lag in {1, 3, max(pair.shape[-1] // 12, 1)}:
        # A second difference cancels the slope of the shading.
        curvature = pair[..., 2 * lag :] - 2 * pair[..., lag:-lag] + pair[..., : -2 * lag]
        covariance = max(covariance, float(np.mean(curvature[0] * curvature[1])) / 6)
    return float(covariance**0.5 / brightness)

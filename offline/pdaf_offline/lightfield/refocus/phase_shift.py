"""Sub-pixel shifts as Fourier phase ramps, which unlike interpolation do not blur."""

from collections.abc import Sequence
from math import ceil

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from pdaf_offline.lightfield.light_field import Box

TAPER_POWER = 16
OVERSHOOT = 0.25
GUARD_PX = 4
"""Margin between the pixels in use and the transform's periodic boundary, where it rings."""


def pad_for_shift(box: Box, shift_px: float) -> Box:
    """Return `box` padded for shifts up to `shift_px`, at a fast FFT size."""
    x, y, *sides = box.expand(ceil(shift_px) + GUARD_PX)
    width, height = (8 * next_fast_len(ceil(side / 8)) for side in sides)
    return Box(x, y, width, height)


def make_phase_ramps(
    shifts_px: Tensor | Sequence[float], length: int, is_real: bool = False
) -> Tensor:
    """Return [..., frequency]: the spectra that delay a signal of `length` by each shift."""
    frequencies = torch.fft.rfftfreq(length) if is_real else torch.fft.fftfreq(length)
    angles = torch.as_tensor(shifts_px, dtype=torch.float32)[..., None] * frequencies
    angles *= -2 * torch.pi
    return torch.complex(angles.cos(), angles.sin())


def shift_with_ringing_suppression(images: Tensor, fractions: Sequence[float], dim: int) -> Tensor:
    """Shift `images` [copy or 1, y, x] along `dim` (-1 or -2) by `fractions` of a pixel.

    Ringing at a sharp edge masks low-contrast texture beside it. The ramp is therefore tapered into
    its alias near the Nyquist frequency, and each value's overshoot past its two neighbouring
    samples is limited by the smaller of the adjacent gradients.
    """
    length = images.shape[dim]
    taper = (torch.pi * torch.fft.rfftfreq(length)).sin() ** TAPER_POWER / 2
    alias = torch.exp(2j * torch.pi * torch.tensor(fractions))[:, None]
    ramps = make_phase_ramps(fractions, length, is_real=True) * (1 + taper * (alias - 1))
    spectra = torch.fft.rfft(images, dim=dim) * ramps.unsqueeze(-3 - dim).to(images.device)
    shifted: Tensor = torch.fft.irfft(spectra, length, dim).contiguous()
    inner = length - 3
    before, current = images.narrow(dim, 1, inner), images.narrow(dim, 2, inner)
    steps = images.diff(dim=dim).abs_()
    margin = torch.minimum(steps.narrow(dim, 0, inner), steps.narrow(dim, 2, inner))
    low = torch.minimum(before, current).sub_(margin, alpha=OVERSHOOT)
    high = torch.maximum(before, current).add_(margin, alpha=OVERSHOOT)
    shifted.narrow(dim, 2, inner).clamp_(low, high)
    return shifted

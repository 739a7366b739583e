"""Digital refocusing: shift every view back by a disparity, and average.

The sum is taken over spectra, so each view is transformed once and each layer once. The phase
ramp splits into a row and a column part, which makes the sum over one column of views a matrix
product for all layers at once.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield.light_field import MAX_BYTES, Box, Floats, LightField, sum_bins
from pdaf_offline.lightfield.refocus.phase_shift import make_phase_ramps, pad_for_shift

BATCH_PIXELS = 48 << 20
"""The number of samples that `iterate_focal_slices` holds at once."""
CACHE_BYTES = 4 << 20


@torch.inference_mode()
def refocus_plane(
    field: LightField,
    disparities: Sequence[float] | Floats,
    box: Box,
    channel: int | None = None,
    weights: Floats | None = None,
) -> Tensor:
    """Return the luma, or one channel, of `box` at each disparity, as [layer, y, x].

    `weights` is the aperture function, with one weight for each view.
    """
    layers = torch.tensor(np.asarray(disparities, np.float32))
    weights = np.ones(len(field.offsets), np.float32) if weights is None else weights
    shift_px = float(layers.abs().max()) * field.angular_radius
    _validate_shift(field, shift_px)
    area = pad_for_shift(box, shift_px)
    device = field.views.device
    total = torch.zeros(
        area.height, len(layers), area.width // 2 + 1, dtype=torch.complex64, device=device
    )
    band = max(CACHE_BYTES // total[0].nbytes, 1) if device.type == "cpu" else area.height
    scratch = torch.empty_like(total[:band])
    steps = torch.arange(-field.angular_radius, field.angular_radius + 1)
    row_ramps = make_phase_ramps(layers[:, None] * steps, area.height).permute(2, 0, 1).to(device)
    column_ramps = make_phase_ramps(steps[:, None] * layers, area.width, is_real=True).to(device)
    normalised_weights = torch.from_numpy(weights / weights.sum()).to(device)
    columns, rows = field.offsets.T + field.angular_radius
    for column in np.unique(columns[weights > 0]):
        view_indices = np.flatnonzero((columns == column) & (weights > 0)).tolist()
        spectra = torch.fft.rfft2(field.crop_views(view_indices, area, channel)).transpose(0, 1)
        ramps = (
            row_ramps[:, :, rows[view_indices].tolist()] * normalised_weights[view_indices]
        ).contiguous()
        bands = zip(
            torch.split(total, band),
            torch.split(ramps, band),
            torch.split(spectra, band),
            strict=True,
        )
        for total_band, ramp, spectrum in bands:
            summed = torch.bmm(ramp, spectrum, out=scratch[: len(ramp)])
            total_band.addcmul_(summed, column_ramps[column])
    stack = torch.empty(len(layers), box.height, box.width, device=device)
    group = max(band * len(layers) // area.height // 2, 1)
    for out, spectrum in zip(
        torch.split(stack, group), torch.split(total.transpose(0, 1), group), strict=True
    ):
        out.copy_(torch.fft.irfft2(spectrum)[:, *box.relative_to(area).slices])
    return stack


def refocus_by_integer_shifts(
    field: LightField, views: list[int], disparities: Floats, box: Box, binning: int
) -> Tensor:
    """Return the luma of `box` at each disparity, binned by `binning`, as [layer, y, x].

    `disparities` must be evenly spaced, and shift each of `views` by whole pixels. That needs no
    transform: a view's layers are one strided slice of it, and are summed as int16.
    """
    shifts_px = np.rint(disparities[:, None, None] * field.offsets[views]).astype(int)
    _validate_shift(field, float(np.abs(shifts_px).max()))
    margin = int(np.abs(shifts_px).max())
    full_scale = torch.iinfo(torch.int16).max // len(views) - 1
    area = box.expand(margin)
    shape = len(disparities), box.height // binning, box.width
    # Strides cannot be negative, so views that move backwards are summed in reverse layer order.
    forward, backward = field.views.new_zeros((2, *shape), dtype=torch.int16)
    view_starts = ((margin - shifts_px) @ (1, area.width)).T.tolist()
    batch_size = max(CACHE_BYTES // (32 * area.area), 1)
    for first in range(0, len(views), batch_size):
        images = field.crop_views(
            views[first : first + batch_size], area, None, full_scale / binning
        )
        # Each row becomes the sum of `binning` rows, so any vertical shift is still a slice.
        rows = reduce(torch.add, images.unfold(1, binning, 1).unbind(3)).short()
        for image, starts in zip(rows, view_starts[first:], strict=False):
            strides = abs(starts[1] - starts[0]), area.width * binning, 1
            layers = image.as_strided(shape, strides, int(image.storage_offset()) + min(starts))
            (forward if starts[1] >= starts[0] else backward).add_(layers)
    total = forward.add_(backward.flip(0)).float()
    return sum_bins(total, binning, 2) * (1 / (full_scale * len(views) * binning))


def _validate_shift(field: LightField, shift_px: float) -> None:
    if not shift_px <= max(field.bounds):
        disparity = shift_px / field.angular_radius
        raise InputError(f"a disparity of {disparity:g} moves views out of the frame")


def focal_stack(
    field: LightField, disparities: Sequence[float] | Floats, weights: Floats | None = None
) -> Floats:
    """Return the image refocused at each disparity, as [layer, y, x, channel], from 0 to 1.

    `weights` has one weight for each view. Raises `InputError` if a disparity moves the views out
    of the frame, or the stack exceeds `MAX_BYTES`.
    """
    channels, height, width = field.views.shape[1:]
    if not 0 < len(disparities) * channels * height * width * 4 <= MAX_BYTES:
        raise InputError(
            f"a stack must have at least 1 layer and at most {MAX_BYTES >> 30} GiB, "
            f"got {len(disparities)} layers"
        )
    stack = torch.empty(channels, len(disparities), height, width, device=field.views.device)
    for channel, planes in enumerate(stack):
        refocused = refocus_plane(field, disparities, field.bounds, channel, weights)
        torch.clamp(refocused, 0, 1, out=planes)
    return stack.permute(1, 2, 3, 0).cpu().numpy()


def iterate_focal_slices(
    field: LightField, disparities: Floats, weights: Floats | None = None
) -> Iterator[Floats]:
    """Yield the layers of `focal_stack` one at a time, in bounded memory."""
    batch = max(BATCH_PIXELS // field.views[0].numel(), 1)
    for first in range(0, len(disparities), batch):
        yield from focal_stack(field, disparities[first : first + batch], weights)

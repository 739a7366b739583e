"""Sub-pixel refinement of integer disparity indices.

With the views warped to a pixel's index, the residual against the centre view is (disparity error)
x (offset . gradient), so least squares over the views gives the error. Directions with a large
residual are occluded, and are down-weighted. The signal is band-passed, because shading and
highlights depend on the viewpoint. The estimates are then smoothed within each surface, weighted by
their information.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from pdaf_offline.lightfield.depth.cost_volume import FIXED_POINT_SCALE, Matcher

OCCLUSION_VARIANCE = 2.0 * FIXED_POINT_SCALE**2
"""A direction whose variance exceeds the minimum by this much has about half the weight."""
NOISE_FLOOR = 0.2 * FIXED_POINT_SCALE**2
ROUNDING_VARIANCE = 0.04 * FIXED_POINT_SCALE**2
EDGE_TOLERANCE = 0.03
"""The residual expected across an edge without occlusion, as a fraction of its height."""
NOISE_GAIN = 0.4
"""The fraction of the mean view's noise variance in its band-passed gradient."""
MIN_SIGNAL_FRACTION = 0.35
MAX_CORRECTION_INDICES = 4
DISCONTINUITY_INDICES = 2.5
CREASE_INDICES = 0.25
EDGE_WEIGHT = 0.02
UNIT_INFORMATION = 12.0
"""The information at which a pixel's estimate has the weight of one neighbour link."""
MIN_WEIGHT = 0.003
MAX_WEIGHT = 2.0
PASS_COUNT = 2
SMOOTHING_ROUNDS = 2
SMOOTHING_STEPS = 14
OUTLINE_CONTRAST = 3.0
"""The minimum ratio of an outline's gradient to that of the adjacent texture."""
MIXED_PIXEL_BIAS = 1.4
SINGLE_VIEW_NOISE_BIAS = 1.4
"""With one view for each direction, the minimum variance underestimates the noise by this much."""


@dataclass(frozen=True)
class SubpixelFit:
    indices: Tensor
    """Fractional disparity indices."""
    confidence: Tensor
    """From 0 to 1: the fraction of the local gradient energy that is not noise."""
    mismatch: Tensor
    """Mean squared residual over all directions, which is high where some are occluded."""


def sum_3x3(planes: Tensor, spacing: int = 1) -> Tensor:
    """Return the sum of 3x3 samples `spacing` apart."""
    for dim in (-1, -2):
        inner = planes.shape[dim] - spacing
        if inner <= 0:
            continue
        total = planes.clone()
        total.narrow(dim, spacing, inner).add_(planes.narrow(dim, 0, inner))
        total.narrow(dim, 0, inner).add_(planes.narrow(dim, spacing, inner))
        planes = total
    return planes


def _compute_local_range(image: Tensor) -> Tensor:
    """Return the maximum minus the minimum of each 3x3 neighbourhood."""
    extremes = pad(torch.stack([image, -image]), (1, 1, 1, 1), mode="replicate")
    for dim in (1, 2):
        first, second, third = extremes.unfold(dim, 3, 1).unbind(3)
        extremes = torch.maximum(torch.maximum(first, second), third)
    return extremes.sum(dim=0)


def _compute_gradient(image: Tensor) -> tuple[Tensor, Tensor]:
    """Five-point derivatives along x and y, limited so as not to ring beside an edge."""
    wide = pad(image[None], (2, 2, 2, 2), mode="replicate")[0]

    def differentiate_along(lines: Tensor, dim: int) -> Tensor:
        taps = [lines.narrow(dim, start, image.shape[dim]) for start in range(5)]
        near = taps[3] - taps[1]
        limit = near.abs().mul_(0.75)
        return (near * (2 / 3)).add_(taps[0] - taps[4], alpha=1 / 12).clamp_(-limit, limit)

    return differentiate_along(wide[2:-2], 1), differentiate_along(wide[:, 2:-2], 0)


def _apply_band_pass(planes: Tensor, weights: Tensor) -> Tensor:
    """Remove pixel noise and shading, by convolution normalised with `weights`."""
    near = sum_3x3(torch.cat([planes * weights, weights[None]]))
    wide = sum_3x3(near, spacing=2)
    return planes.lerp_(near[:-1].div_(near[-1]), 0.4).sub_(wide[:-1].div_(wide[-1]))


def _estimate_correction(matcher: Matcher, indices: Tensor, interior: Tensor) -> tuple[Tensor, ...]:
    """Return the error in indices, its information, the confidence and the mismatch."""
    view_groups = matcher.view_groups
    # For each direction: the mean difference, its slope against the offset, and its mean square.
    sums = interior.new_empty(3, len(view_groups), *indices.shape)
    directions, squared_baselines = [], []
    for view_group, differences, out in zip(
        view_groups, matcher.compute_differences(indices), sums.unbind(1), strict=True
    ):
        offsets = (
            interior.new_tensor([view.offset for view in view_group]) / matcher.plan.indices_per_px
        )
        lengths = offsets.norm(dim=1)
        directions.append(offsets[-1] / lengths[-1])
        squared_baselines.append(lengths.square().sum())
        torch.mean(differences, dim=0, out=out[0])
        torch.mv(differences.flatten(1).T, lengths, out=out[1].view(-1))
        torch.mean(differences.square_(), dim=0, out=out[2])
    means, slopes, squares = sums
    variances = sum_3x3(squares).mul_(1 / 9)
    min_variance = variances.amin(dim=0)
    tolerance = (
        EDGE_TOLERANCE * _compute_local_range(matcher.centre.float())
    ) ** 2 + OCCLUSION_VARIANCE
    weights = (min_variance + tolerance) / (variances + tolerance)
    weight = weights.sum(dim=0)
    noise = variances.mul_(weights).sum(dim=0).div_(weight).add_(NOISE_FLOOR)
    # The mean of the views has far less noise than the centre view alone.
    horizontal, vertical = _compute_gradient(
        means.mul_(weights).sum(dim=0).div_(weight + 0.25) + matcher.centre
    )

    x, y = torch.stack(directions, dim=1)
    moments = torch.stack([x * x, x * y, y * y]) * torch.stack(squared_baselines)
    xx, xy, yy = torch.tensordot(moments, weights, dims=1)
    observed = torch.tensordot(torch.stack([x, y]), slopes.mul_(weights), dims=1)
    per_index = [xx * horizontal + xy * vertical, xy * horizontal + yy * vertical]
    planes = _apply_band_pass(
        torch.stack([horizontal, vertical, *per_index, *observed]), interior / noise
    )
    gradient, expected, observed = torch.split(planes, 2)
    energy = (gradient * expected).sum(dim=0).clamp_(min=0)

    # Noise in the gradient adds to its energy, and would shrink the correction.
    noise_energy = (
        NOISE_GAIN * min_variance.clamp(min=ROUNDING_VARIANCE) * (xx + yy) / (2.5 * weight + 1)
    )
    local_energy, local_noise = sum_3x3(sum_3x3(torch.stack([energy, noise_energy])), spacing=2)
    signal_fraction = 1 - (local_noise + 1e-3) / (local_energy + 1e-3)
    energy.mul_(signal_fraction.clamp(min=MIN_SIGNAL_FRACTION))
    error = (gradient * observed).sum(dim=0).div_(energy + 1e-3)
    error.clamp_(-MAX_CORRECTION_INDICES, MAX_CORRECTION_INDICES)
    return error, energy.div_(noise), signal_fraction.clamp_(min=0), squares.mean(dim=0)


def _solve_smoothing(
    start: Tensor, target: Tensor, weights: Tensor, link_weights: list[Tensor]
) -> Tensor:
    """Solve weighted least squares by conjugate gradients.

    `link_weights` couples vertical, then horizontal, neighbours.
    """
    vertical, horizontal = link_weights
    diagonal = weights + pad(vertical, (0, 0, 1, 0)) + pad(vertical, (0, 0, 0, 1))
    diagonal += pad(horizontal, (1, 0)) + pad(horizontal, (0, 1))
    # Scaled to a unit diagonal, which preconditions it.
    scale = diagonal.rsqrt()
    vertical, horizontal = (
        vertical * scale[1:] * scale[:-1],
        horizontal * scale[:, 1:] * scale[:, :-1],
    )
    direction, image = start / scale, torch.empty_like(start)
    couplings = [
        (image[1:], vertical, direction[:-1]),
        (image[:-1], vertical, direction[1:]),
        (image[:, 1:], horizontal, direction[:, :-1]),
        (image[:, :-1], horizontal, direction[:, 1:]),
    ]

    def apply_operator() -> Tensor:
        image.copy_(direction)
        for out, link, neighbour in couplings:
            out.addcmul_(link, neighbour, value=-1)
        return image

    solution = direction.clone()
    residual = weights * target * scale - apply_operator()
    direction.copy_(residual)
    flat_residual, flat_direction = residual.view(-1), direction.view(-1)
    norm = flat_residual.dot(flat_residual) + 1e-20
    for _ in range(SMOOTHING_STEPS):
        step = norm / (flat_direction.dot(apply_operator().view(-1)) + 1e-20)
        solution.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        norm, previous = flat_residual.dot(flat_residual) + 1e-20, norm
        torch.addcmul(residual, direction, norm / previous, out=direction)
    return solution.mul_(scale)


def _unmix_edges(indices: Tensor, guide: Tensor) -> Tensor:
    """Assign outline pixels by colour, because a mixed pixel always matches as foreground."""
    result = indices.clone()
    for dim in (0, 1):
        inner = indices.shape[dim]
        margins = (0, 0, 2, 2) if dim == 0 else (2, 2, 0, 0)
        steps = pad(guide, margins, mode="replicate").diff(dim=dim + 1).abs_().sum(dim=0)
        beyond_before, before, after, beyond_after = steps.unfold(dim, 4, 1).unbind(2)
        outline = before + after > OUTLINE_CONTRAST * (beyond_before + beyond_after)
        wide = pad(indices[None], margins, mode="replicate")[0]
        for start, towards, away in ((1, before, after), (3, after, before)):
            beside = wide.narrow(dim, start, inner)
            behind = outline & (indices - beside > DISCONTINUITY_INDICES)
            result = torch.where(behind & (towards < MIXED_PIXEL_BIAS * away), beside, result)
    return result


def refine_disparity_indices(
    matcher: Matcher, integer_indices: Tensor, guide: Tensor
) -> SubpixelFit:
    """Return `integer_indices` refined. `guide` is the centre view, [channel, y, x]."""
    indices = integer_indices.float()
    is_continuous = [
        (indices.diff(dim=dim).abs_() < DISCONTINUITY_INDICES).float() for dim in (0, 1)
    ]
    interior = torch.where(_compute_local_range(indices) > DISCONTINUITY_INDICES, EDGE_WEIGHT, 1.0)
    link_weights = is_continuous
    for _ in range(PASS_COUNT):
        rounded = indices.round().clamp_(0, len(matcher.plan.indices) - 1)
        error, information, confidence, mismatch = _estimate_correction(
            matcher, rounded.int(), interior
        )
        weights = (information * interior / UNIT_INFORMATION).clamp_(max=MAX_WEIGHT) + MIN_WEIGHT
        for _ in range(SMOOTHING_ROUNDS):
            indices = _solve_smoothing(indices, rounded + error, weights, link_weights)
            # Weaken the links at steps that survive smoothing, so that they stay sharp.
            link_weights = [
                link / (indices.diff(dim=dim).div_(CREASE_INDICES).square_() + 1).square_()
                for dim, link in enumerate(is_continuous)
            ]
    return SubpixelFit(_unmix_edges(indices, guide), confidence, mismatch)


def refine_indices_locally(matcher: Matcher, integer_indices: Tensor) -> SubpixelFit:
    """Return `integer_indices` after one correction, averaged over 9x9 pixels by information."""
    interior = torch.ones_like(integer_indices, dtype=torch.float32)
    error, information, confidence, mismatch = _estimate_correction(
        matcher, integer_indices, interior
    )
    weights = information.div_(UNIT_INFORMATION).clamp_(MIN_WEIGHT, MAX_WEIGHT)
    weighted = torch.stack([error.add_(integer_indices).mul_(weights), weights])
    total, weight = sum_3x3(sum_3x3(weighted), spacing=3)
    confidence = (1 - SINGLE_VIEW_NOISE_BIAS * (1 - confidence)).clamp_(min=0)
    return SubpixelFit(total.div_(weight), confidence, mismatch)

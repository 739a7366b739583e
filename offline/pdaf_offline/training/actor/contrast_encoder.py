"""The part of the actor that compares each image's contrast with the earlier ones.

The change of contrast between two lens positions gives the direction of focus, and three positions
give its location. Tiles that sharpen while others soften show a second surface.
"""

import torch
from torch import Tensor, nn

from pdaf_models.contrast.metric import NOISE_FACTOR
from pdaf_models.observation import ENERGIES, SCALES, TILES
from pdaf_offline.training.data.contrast_noise import INDEPENDENT_FRACTIONS
from pdaf_offline.training.layers import compress

SLOTS = 4
"""The latest images at distinct positions. The sharpest is kept beside them."""
POSITION_TOLERANCE_UNITS = 3.0
MAX_PEAK_DISTANCE_UNITS = 100.0
TILE_FEATURES = 16
POSITIONS = ("sharpest", *(f"{scale}_peak" for scale in SCALES))
"""Its candidates for focus."""


def _divide_softly(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return a quotient that goes to zero where `denominator` is too short a distance."""
    return numerator * denominator / (denominator * denominator + POSITION_TOLERANCE_UNITS**2)


class ContrastEncoder(nn.Module):
    precision: Tensor

    def __init__(self) -> None:
        super().__init__()
        scales = len(SCALES)
        self.sizes = [1, SLOTS * (1 + scales), 1 + scales, 3 * len(ENERGIES)]
        self.state_size = sum(self.sizes)
        self.view_size = SLOTS * (2 + 3 * scales) + 6 * scales + 3 + 3 * TILE_FEATURES
        self.tile_layer = nn.Linear(10, TILE_FEATURES)
        self.register_buffer("precision", INDEPENDENT_FRACTIONS[:scales].sqrt() / NOISE_FACTOR / 3)

    def forward(
        self, lens: Tensor, contrast: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the encoding, `POSITIONS` and the next state; neutral without an image."""
        scales = len(SCALES)
        energies, clipped, pixels = torch.split(contrast, [len(ENERGIES), 1, 1], dim=1)
        present = pixels.clamp(max=1)
        logs = energies.clamp(min=1e-9).log()
        levels = logs[:, :scales]
        now = torch.cat([lens, levels], dim=1)
        first = torch.cat([present, *[now] * (SLOTS + 1), logs, logs, logs], dim=1)
        state = torch.where(state[:, :1] > 0, state, first)
        _, slots, sharpest, earlier = torch.split(state, self.sizes, dim=1)
        moved = (lens - slots[:, :1]).abs() > POSITION_TOLERANCE_UNITS
        slots = torch.where(moved, slots[:, : -1 - scales], slots[:, 1 + scales :])
        last, highest, lowest = torch.split(earlier, [len(ENERGIES)] * 3, dim=1)
        highest, lowest = torch.maximum(highest, logs), torch.minimum(lowest, logs)
        changes = logs[:, None] - torch.stack([last, highest, lowest], dim=1)

        others = torch.cat([slots, sharpest], dim=1).view(-1, SLOTS, 1 + scales)
        travel, gain = torch.split(now[:, None] - others, [1, scales], dim=2)
        slope = _divide_softly(gain, travel)
        # The vertex of the parabola through the last three positions.
        curvature = 2 * _divide_softly(slope[:, 1] - slope[:, 0], travel[:, 1] - travel[:, 0])
        min_curvature = (slope[:, 0].abs() / MAX_PEAK_DISTANCE_UNITS).clamp(min=1e-12)
        peaks = slope[:, 0] / torch.maximum(curvature, min_curvature) - travel[:, 0] / 2
        sharper = gain[:, -1, :2].sum(dim=1, keepdim=True) > 0
        sharpest = torch.where(sharper, now, sharpest)

        precision = (pixels.sqrt() * self.precision)[:, None]
        direction, significance = (travel / 10).tanh(), gain * precision
        pairs = [
            travel / 10,
            travel.abs() / 10,
            significance,
            significance * direction,
            200 * slope,
        ]
        views = [
            torch.cat(pairs, dim=2).flatten(1),
            (changes[:, :, :scales] * precision).flatten(1),
            1e4 * curvature,
            levels / 2 + 2,
            levels - levels[:, 1:2],
            present,
            clipped,
            pixels / 50_000,
        ]
        tiles = self._encode_tiles(logs, changes[:, :, scales:], direction[:, :1])
        encoded = torch.cat([compress(torch.cat(views, dim=1)), tiles], dim=1)
        positions = torch.cat([sharpest[:, :1] - lens, peaks], dim=1) * present + lens
        next_state = torch.cat([present, now, slots, sharpest, logs, highest, lowest], dim=1)
        return encoded * present, positions, next_state

    def _encode_tiles(self, logs: Tensor, changes: Tensor, direction: Tensor) -> Tensor:
        """Apply one layer to every tile, and pool it uniformly and by each scale's energy."""
        log_fractions = logs[:, len(SCALES) :].view(-1, 2, TILES) - logs[:, :2, None]
        changes = compress(20 * changes).view(-1, 6, TILES)
        inputs = torch.cat([2 * log_fractions, changes, changes[:, :2] * direction], dim=1)
        read = self.tile_layer(inputs.transpose(1, 2)).relu()
        weights = torch.cat([0 * log_fractions[:, :1], log_fractions], dim=1).softmax(dim=2)
        pooled: Tensor = (weights @ read).flatten(1)
        return pooled


class ConditionalContrastEncoder(nn.Module):
    """For export: the encoder is skipped in a frame without contrast."""

    def __init__(self, encoder: ContrastEncoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, lens: Tensor, contrast: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        def skip_encoder(lens: Tensor, _contrast: Tensor, state: Tensor) -> tuple[Tensor, ...]:
            blank = lens.new_zeros(1, self.encoder.view_size)
            return blank, lens.repeat(1, len(POSITIONS)), torch.zeros_like(state)

        operands = lens.clone(), contrast.clone(), state.clone()  # they must not be aliases
        outputs: tuple[Tensor, ...] = torch.cond(
            contrast[:, -1:] > 0, self.encoder, skip_encoder, operands
        )
        return outputs

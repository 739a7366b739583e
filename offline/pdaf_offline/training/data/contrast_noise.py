"""Synthetic noise on a dataset's contrast, which is far cheaper than rendering more images."""

import torch
from torch import Tensor

from pdaf_models.contrast.metric import BINNING, NOISE_FACTOR, TRIMMED_FRACTION
from pdaf_models.observation import ENERGIES, SCALES, TILES

TILE_SHAKE_FACTOR = 3.0
"""Detail crosses a tile's edges, so a tile varies this much more than the window."""
_BINNED = [1.0, BINNING**-2, BINNING**-4, 1.0] + [1.0] * TILES + [BINNING**-2] * TILES
_COVERED = [1.0, 1.0, 1.0, TRIMMED_FRACTION] + [1 / TILES] * 2 * TILES
INDEPENDENT_FRACTIONS = torch.tensor(_BINNED) * torch.tensor(_COVERED)
"""Independent samples behind each of `ENERGIES`, as a fraction of the image's pixels."""


class ContrastNoise:
    """The noise of `contrasts`, which is [scene, distance, feature]."""

    def __init__(self, contrasts: Tensor):
        lowest = contrasts.amin(dim=1)
        fine, trimmed, tiles = lowest[:, :1], lowest[:, 3:4], lowest[:, len(SCALES) :][:, :TILES]
        # What remains of an energy at the most blur is noise.
        floor = torch.cat([fine, fine, fine, trimmed, tiles, tiles], dim=1)
        self._floor = floor * lowest.new_tensor(_BINNED)
        self._independent = INDEPENDENT_FRACTIONS.to(lowest)
        self._shake_factors = lowest.new_tensor(
            [1.0] * len(SCALES) + [TILE_SHAKE_FACTOR] * 2 * TILES
        )

    def sample_normals(self, count: int) -> Tensor:
        """Return standard normals for `ENERGIES`, with the window's correlated to its tiles'."""
        tiles = torch.randn(count, 3, TILES, device=self._floor.device)
        whole = tiles.sum(dim=2) / TILES**0.5
        return torch.cat([whole, whole[:, :1], tiles[:, :2].flatten(1)], dim=1)

    def scale_detail(self, contrast: Tensor, scene: Tensor, factor: Tensor) -> Tensor:
        """Return `contrast` with the part above its noise multiplied by `factor`."""
        energies, rest = contrast.tensor_split([len(ENERGIES)], dim=1)
        detail = (energies - self._floor[scene]).clamp(min=0)
        return torch.cat([energies + detail * (factor[:, None] - 1), rest], dim=1)

    def apply(self, contrast: Tensor, scene: Tensor, shake: Tensor, normals: Tensor) -> Tensor:
        """Return `contrast` with sensor noise, and with `shake` as a fraction of its detail."""
        energies, rest = contrast.tensor_split([len(ENERGIES)], dim=1)
        floor = self._floor[scene]
        detail = (energies - floor).clamp(min=0)
        sample_count = rest[:, -1:] * self._independent + 1
        variance = NOISE_FACTOR**2 * floor * (floor + 2 * detail) / sample_count
        variance = variance + (shake[:, None] * self._shake_factors * detail) ** 2
        deviation = (variance.sqrt() / energies.clamp(min=1e-12)).clamp(max=1)
        return torch.cat([energies * (deviation * normals).exp(), rest], dim=1)

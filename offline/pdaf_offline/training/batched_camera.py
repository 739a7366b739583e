"""A batch of cameras that read their observations from a dataset, each with its own defects.

All sampling uses torch's generator on the dataset's device, and nothing reads a value back, so a
whole training iteration can be captured as one CUDA graph.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdaf_models.observation import BANDS, FEATURES, INDEX, MOVE_FEATURES, SIZE_FEATURES
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.lens_timing import HISTORY_FRAMES, LensTimings, tabulate_timings

MAX_STRETCH = 1.25
_SIZE_SLICE = slice(len(MOVE_FEATURES), len(MOVE_FEATURES) + len(SIZE_FEATURES))
_CONTRAST_SLICE = slice(INDEX["band0_log_contrast"], INDEX["band0_log_contrast"] + BANDS)


class DeviceDataset:
    """An `ObservationDataset` and the timing tables, as tensors on `device`."""

    def __init__(self, dataset: ObservationDataset, device: torch.device):
        self.device, self.draw_count = device, dataset.draw_count
        self.defocus, self.values, self.contrasts, self.focus = (
            torch.from_numpy(array).to(device) for array in vars(dataset).values()
        )
        self.timings = tabulate_timings().to(device)


@dataclass(frozen=True)
class Sampler:
    """Samples `count` values, each repeated for the `group_size` rollouts of its episode."""

    count: int
    group_size: int
    device: torch.device

    def repeat(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self.group_size, *values.shape[1:]).flatten(0, 1)

    def sample_uniform(self, low: float | Tensor = 0.0, high: float | Tensor = 1.0) -> Tensor:
        return low + (high - low) * self.repeat(torch.rand(self.count, device=self.device))

    def sample_normal(self, *shape: int) -> Tensor:
        return self.repeat(torch.randn(self.count, *shape, device=self.device))

    def sample_index(self, size: int) -> Tensor:
        return self.repeat(torch.randint(size, (self.count,), device=self.device))

    def sample_flag(self, probability: float) -> Tensor:
        return self.sample_uniform() < probability

    def sample_sign(self, negative_probability: float = 0.5) -> Tensor:
        return 1 - 2 * self.sample_flag(negative_probability).float()


class BatchedLens:
    """Lenses that rest at `position`, with `backlash` units that the engine does not know of."""

    def __init__(self, timings: LensTimings, position: Tensor, backlash: Tensor):
        self.timings, self.position = timings, position
        self._backlash, self._rest_position = backlash, position
        self._steps = position.new_zeros(len(position), HISTORY_FRAMES)

    def move(self, target: Tensor) -> Tensor:
        """Command `target` after this frame, and return the travel."""
        travel, self.position = target - self.position, target
        self._rest_position = self._rest_position.clamp(
            target - self._backlash / 2, target + self._backlash / 2
        )
        self._steps = torch.cat([travel[:, None], self._steps[:, :-1]], dim=1)
        return travel

    def compute_estimated_position(self) -> Tensor:
        return self.position - (self._steps * (1 - self.timings.estimated)).sum(dim=1)

    def compute_motion(self, is_signal_weak: Tensor) -> Tensor:
        bounds = (self._steps.abs()[..., None] * self.timings.motion).sum(dim=1)
        return torch.where(is_signal_weak, bounds[:, 1], bounds[:, 0])

    def compute_mixture(self) -> tuple[Tensor, Tensor]:
        """Return two positions as [lens, 2], and the second one's weight.

        They have the mean of the true positions during the exposure, and the variance that its
        largest move causes.
        """
        mean = self._rest_position - (self._steps * (1 - self.timings.mean)).sum(dim=1)
        variance, index = (self._steps**2 * self.timings.variance).max(dim=1, keepdim=True)
        exposed = self.timings.mean.gather(1, index)
        weight = torch.where(exposed > 0.93, 0.5, exposed.clamp(min=0.03))
        separation = (variance / (weight * (1 - weight))).sqrt() * self._steps.gather(
            1, index
        ).sign()
        return mean[:, None] + separation * torch.cat([-weight, 1 - weight], dim=1), weight


class BatchedSensor:
    """Reads a scene's features at any defocus, with a DCC of `dcc_gain` times the true one."""

    def __init__(
        self, dataset: DeviceDataset, sampler: Sampler, dcc_gain: Tensor, is_calibrated: Tensor
    ):
        self._dataset = dataset
        self.scene = sampler.sample_index(len(dataset.focus))
        self.is_recorded = ~dataset.focus[self.scene].isnan()
        self._defocus = dataset.defocus[self.scene]
        # A mirrored scene is as plausible as the scene, and so is one that blurs a little faster.
        stretch = sampler.sample_sign() * MAX_STRETCH ** sampler.sample_uniform(-1, 1)
        self._stretch = torch.where(self.is_recorded, 1, stretch)[:, None]
        self._gain = stretch.new_ones(len(stretch), len(FEATURES))
        self._gain[:, : len(MOVE_FEATURES)] = dcc_gain[:, None] / self._stretch
        self._gain[:, _SIZE_SLICE] = self._gain[:, :1].abs()
        self._gain[:, INDEX["dcc_measured"]] = is_calibrated.float()
        self._bias = torch.zeros_like(self._gain)
        self.offset = sampler.sample_normal() * torch.where(is_calibrated, 2.5, 7.0)
        """The error of the profile's phase offset, in units."""
        self._bias[:, : 1 + BANDS] = self.offset[:, None]
        # Brightness is relative to a white level and a gain that differ between sensors.
        self._bias[:, INDEX["log_brightness"]] = 0.7 * sampler.sample_normal()
        self._bias[:, _CONTRAST_SLICE] = 0.25 * sampler.sample_normal(1)

    def read(self, defocus: Tensor, weight: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and noiseless contrast of a mixture from `BatchedLens`."""
        defocus = defocus * self._stretch
        above = torch.searchsorted(self._defocus, defocus).clamp(1, self._defocus.shape[1] - 1)
        below, scene = above - 1, self.scene[:, None]
        low, high = self._defocus.gather(1, below), self._defocus.gather(1, above)
        fraction = ((defocus - low) / (high - low)).clamp(0, 1)[..., None]
        values, contrasts = self._dataset.values, self._dataset.contrasts
        draws = draw[:, None]
        features = values[scene, below, draws].lerp(values[scene, above, draws], fraction)
        # The sharper part of a mixed exposure dominates its phase.
        coherence = features[..., INDEX["band1_coherence"]] + 0.02
        amplitude = features[..., INDEX["band1_log_contrast"]].exp() * coherence.sqrt()
        second = weight * amplitude[:, 1:]
        phase_weight = second / (second + (1 - weight) * amplitude[:, :1])
        features = features[:, 0].lerp(features[:, 1], phase_weight) * self._gain + self._bias
        roots = torch.lerp(contrasts[scene, below], contrasts[scene, above], fraction).sqrt()
        return features, roots[:, 0].lerp(roots[:, 1], weight) ** 2

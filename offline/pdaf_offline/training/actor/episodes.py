"""A batch of triggered focus cycles on still scenes."""

import torch
from torch import Tensor

from pdaf_models.observation import INDEX, SCALES, TILES, TRAVEL_UNITS
from pdaf_models.policies.actor import MAX_OUTSIDE_UNITS
from pdaf_models.tuning import LockTuning
from pdaf_offline.training.batched_camera import BatchedLens, BatchedSensor, DeviceDataset, Sampler
from pdaf_offline.training.data.contrast_noise import ContrastNoise

DCC_ERROR = 0.25
MISCALIBRATED_PROBABILITY = 0.06
"""Calibrated on a poor target, so that the DCC is wrong by up to a factor of two."""
UNCALIBRATED_PROBABILITY = 0.2
UNCALIBRATED_DCC_FACTOR = 3.0
REVERSED_PROBABILITY = 0.2
"""That an uncalibrated module's DCC has the wrong sign."""
REPLAY_PROBABILITY = 0.15
"""Of an episode as from a recorded sweep: few positions, one frame of each, and no delay."""
SHAKE_PROBABILITY, MAX_SHAKE = 0.3, 0.02
"""In a hand-held camera, contrast varies by up to this fraction between frames."""
WEAK_PHASE_UNITS = 30.0
FIRST_CONTRAST_FRAME_PROBABILITIES = (0.1, 0.58, 0.14, 0.04, 0.04, 0.02, 0.02)
"""By frame. The remainder never measure contrast."""


class ActorEpisodes:
    """The episodes of `sampler`. Those of one group differ only in the actions taken."""

    def __init__(
        self, dataset: DeviceDataset, noise: ContrastNoise, sampler: Sampler, tuning: LockTuning
    ):
        self._noise, self._sampler, self._tuning = noise, sampler, tuning
        self._draw_count = dataset.draw_count
        is_calibrated = ~sampler.sample_flag(UNCALIBRATED_PROBABILITY)
        dcc_gain = _sample_dcc_gain(sampler, is_calibrated)
        self._sensor = BatchedSensor(dataset, sampler, dcc_gain, is_calibrated)
        margin = torch.where(sampler.sample_flag(0.12), 1.3 * MAX_OUTSIDE_UNITS, -10.0)
        focus = sampler.sample_uniform(-margin, TRAVEL_UNITS + margin)
        # A recorded sweep is shifted, so that its focus position cannot be memorised.
        shifted = (dataset.focus[self._sensor.scene] + focus) / 2
        self.focus = torch.where(self._sensor.is_recorded, shifted, focus)
        self._min_position, self._max_position = (
            end + side * MAX_OUTSIDE_UNITS * sampler.sample_flag(0.5)
            for end, side in ((0, -1), (TRAVEL_UNITS, 1))
        )

        self._is_replay = is_replay = sampler.sample_flag(REPLAY_PROBABILITY)
        self._position_step = torch.where(is_replay, sampler.sample_uniform(4, 16), 1e-3)[:, None]
        self._draw = sampler.sample_index(dataset.draw_count)
        self._shake = sampler.sample_flag(SHAKE_PROBABILITY) * sampler.sample_uniform(0, MAX_SHAKE)
        # Random contrast levels, overall and by tile, prevent memorising scenes by them.
        tile_levels = 0.15 * sampler.sample_normal(TILES).repeat(1, 2)
        levels = torch.nn.functional.pad(tile_levels, (len(SCALES), 0))
        levels = levels + 0.3 * sampler.sample_normal(1)
        self._contrast_gain = torch.nn.functional.pad(levels, (0, 2)).exp()
        quantile, total = sampler.sample_uniform(), 0.0
        self.frames_until_contrast = 99 * (quantile > sum(FIRST_CONTRAST_FRAME_PROBABILITIES))
        for probability in FIRST_CONTRAST_FRAME_PROBABILITIES:
            self.frames_until_contrast += quantile > (total := total + probability)
        self._last_defocus = torch.full_like(focus, torch.inf)
        self._normals = sampler.repeat(noise.sample_normals(sampler.count))

        margin = MAX_OUTSIDE_UNITS * sampler.sample_flag(0.1)
        start = sampler.sample_uniform(-margin, TRAVEL_UNITS + margin)
        nearby = (self.focus + 30 * sampler.sample_normal()).clamp(0, TRAVEL_UNITS)
        timings = dataset.timings.select(sampler.sample_index(len(dataset.timings.mean)))
        backlash = sampler.sample_uniform(0, torch.where(is_calibrated, 3.0, 9.0)) * ~is_replay
        self.lens = BatchedLens(
            timings.make_instant(is_replay),
            torch.where(sampler.sample_flag(0.15), nearby, start),
            backlash,
        )

    def observe(self) -> Tensor:
        """Return the next frame as `policies.actor.INPUTS`, and set `is_at_rest`."""
        positions, weight = self.lens.compute_mixture()
        defocus = (positions / self._position_step).round() * self._position_step
        defocus = defocus - self.focus[:, None]
        self._draw = (self._draw + ~self._is_replay) % self._draw_count
        features, contrast = self._sensor.read(defocus, weight, self._draw)
        # A recorded sweep repeats a frame with its noise.
        is_repeat = self._is_replay & (defocus[:, 0] == self._last_defocus)
        normals = self._sampler.repeat(self._noise.sample_normals(self._sampler.count))
        self._normals = torch.where(is_repeat[:, None], self._normals, normals)
        contrast = self._noise.apply(contrast, self._sensor.scene, self._shake, self._normals)
        contrast = contrast * self._contrast_gain * (self.frames_until_contrast <= 0)[:, None]
        self._last_defocus = defocus[:, 0]
        self.frames_until_contrast = self.frames_until_contrast - 1
        estimated = self.lens.compute_estimated_position()
        is_pending = (estimated - self.lens.position).abs() > 1
        motion = self.lens.compute_motion(features[:, INDEX["error"]] > WEAK_PHASE_UNITS)
        self.is_at_rest = motion <= self._tuning.max_motion_units
        lens_inputs = torch.stack([estimated, self.lens.position, is_pending.float()], dim=1)
        return torch.cat([features, lens_inputs, contrast], dim=1)

    def clip(self, position: Tensor) -> Tensor:
        return position.clamp(self._min_position, self._max_position)

    def move(self, target: Tensor) -> Tensor:
        """Command `target` through the limits and the deadband, and return the travel."""
        target, position = self.clip(target), self.lens.position
        is_moving = (target - position).abs() > self._tuning.deadband_units
        return self.lens.move(torch.where(is_moving, target, position))


def _sample_dcc_gain(sampler: Sampler, is_calibrated: Tensor) -> Tensor:
    triangular = sampler.sample_uniform() - sampler.sample_uniform()
    nominal = UNCALIBRATED_DCC_FACTOR**triangular * sampler.sample_sign(REVERSED_PROBABILITY)
    measured = torch.where(
        sampler.sample_flag(MISCALIBRATED_PROBABILITY),
        2 ** sampler.sample_uniform(-1, 1),
        sampler.sample_uniform(1 - DCC_ERROR, 1 + DCC_ERROR),
    )
    return torch.where(is_calibrated, measured, nominal)

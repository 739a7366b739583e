"""A batch of subjects that move in depth, made by offsetting rendered sweeps over time."""

import math

import torch
from torch import Tensor

from pdaf_models.observation import BANDS, INDEX
from pdaf_offline.training.batched_camera import BatchedLens, BatchedSensor, DeviceDataset, Sampler
from pdaf_offline.training.data.contrast_noise import ContrastNoise

STILL_PROBABILITY = 0.3
MIN_DISTANCE_M, MAX_DISTANCE_M = 0.09, 4.0
DCC_LOG_DEVIATION = 0.18
DRIFT_CORRELATION = 0.9
"""Between frames, of the phase error that changes as the image shifts."""
OUTLIER_PROBABILITY = 0.005
CONTRAST_PROBABILITY = 0.8
SHAKE_PROBABILITY, MAX_BLUR_DEVIATION = 0.6, 0.25
"""Motion blur varies the detail by up to this log ratio, with `BLUR_CORRELATION` between frames."""
BLUR_CORRELATION = 0.75
MAGNIFICATION_DEVIATION = 0.6
"""Of the exponent with which detail follows the magnification."""


class SubjectPaths:
    """Each subject is still, or moves for a time at constant speed, on a ramp or a sinusoid."""

    def __init__(self, sampler: Sampler, duration_s: Tensor):
        self._units_per_dioptre = sampler.sample_uniform(25, 65)
        self._start_s = sampler.sample_uniform(-0.4, 0.7) * duration_s
        is_moving = ~sampler.sample_flag(STILL_PROBABILITY)
        self._duration_s = is_moving * sampler.sample_uniform(0.2, 1.6) * duration_s
        kind = sampler.sample_uniform()
        self._is_walking, self._is_ramp = kind < 0.4, kind > 0.85
        # A walk has its near end at `near_m`; a sinusoid swings from there.
        self._near_m = MIN_DISTANCE_M * 6 ** sampler.sample_uniform()
        self._is_approaching = sampler.sample_flag(0.6)
        self._speed = self._near_m**2 * 26 * sampler.sample_uniform(0.05, 1)
        self._amplitude_m = self._near_m * sampler.sample_uniform(0.05, 1.2)
        self._omega = 2 * math.pi * 0.12 * 8 ** sampler.sample_uniform()
        self._phase = math.pi * torch.where(
            sampler.sample_flag(0.6), sampler.sample_index(2), sampler.sample_uniform(0, 2)
        )
        self._ramp_speed = sampler.sample_sign() * 8 * 50 ** sampler.sample_uniform()

    def compute_focus(self, time_s: Tensor) -> Tensor:
        """Return the focus position in units at `time_s`, which is [frame, subject]."""
        elapsed_s = torch.minimum((time_s - self._start_s).clamp(min=0), self._duration_s)
        from_near_s = torch.where(self._is_approaching, self._duration_s - elapsed_s, elapsed_s)
        walk_m = (self._speed * from_near_s).clamp(max=MAX_DISTANCE_M)
        swing_m = self._amplitude_m * (1 + torch.cos(self._omega * elapsed_s + self._phase))
        distance_m = self._near_m + torch.where(self._is_walking, walk_m, swing_m)
        ramp = self._ramp_speed * elapsed_s
        return torch.where(self._is_ramp, ramp, self._units_per_dioptre / distance_m)


class TrackerEpisodes:
    """`focus`, `previous_focus` and `future_focus` are the truth as [frame, episode], in units."""

    def __init__(
        self, dataset: DeviceDataset, noise: ContrastNoise, sampler: Sampler, frame_count: int
    ):
        self._noise = noise
        self._sampler, self._draw_count = sampler, dataset.draw_count
        timings = dataset.timings.select(sampler.sample_index(len(dataset.timings.mean)))
        self.interval_s, self.horizon_s = timings.interval_s, timings.horizon_s
        times_s = torch.arange(frame_count, device=sampler.device)[:, None] * self.interval_s
        paths = SubjectPaths(sampler, frame_count * self.interval_s)
        self.focus, self.previous_focus, self.future_focus = (
            paths.compute_focus(times_s + offset_s)
            for offset_s in (0, -self.interval_s, self.horizon_s)
        )
        dcc_gain = (DCC_LOG_DEVIATION * sampler.sample_normal()).exp()
        self._sensor = BatchedSensor(dataset, sampler, dcc_gain, sampler.sample_flag(0.7))
        self.phase_offset = self._sensor.offset
        self._drift_scale = sampler.sample_flag(0.6) * sampler.sample_uniform(0, 1)
        self._drift = sampler.sample_normal()
        self._has_contrast = sampler.sample_flag(CONTRAST_PROBABILITY)
        self._blur = sampler.sample_normal()
        self._blur_scale = sampler.sample_flag(SHAKE_PROBABILITY) * sampler.sample_uniform() ** 2
        self._blur_scale *= MAX_BLUR_DEVIATION
        log_magnification = ((self.focus - self.focus.amin(dim=0)) / 60).log1p()
        self._log_detail = log_magnification * MAGNIFICATION_DEVIATION * sampler.sample_normal()
        self._log_detail -= self._log_detail.mean(dim=0)
        start_offset = sampler.sample_normal() * torch.where(sampler.sample_flag(0.5), 200.0, 15.0)
        backlash = sampler.sample_uniform(0, 4)
        self.lens = BatchedLens(timings, self.focus[0] + start_offset, backlash)

    def observe(self, frame: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, `CONTRAST_INPUTS`, and the lens position that the engine reports."""
        sampler = self._sampler
        positions, weight = self.lens.compute_mixture()
        draw = sampler.sample_index(self._draw_count)
        features, contrast = self._sensor.read(positions - self.focus[frame, :, None], weight, draw)
        innovation = math.sqrt(1 - DRIFT_CORRELATION**2) * sampler.sample_normal()
        self._drift = DRIFT_CORRELATION * self._drift + innovation
        error = features[:, INDEX["error"]].clamp(max=60)
        noise = self._drift * self._drift_scale * (1.5 + 0.25 * error)
        noise += sampler.sample_flag(OUTLIER_PROBABILITY) * 20 * sampler.sample_normal()
        features[:, : 1 + BANDS] += noise[:, None]
        return (
            features,
            self._observe_contrast(frame, contrast),
            self.lens.compute_estimated_position(),
        )

    def _observe_contrast(self, frame: int, contrast: Tensor) -> Tensor:
        sampler, noise, scene = self._sampler, self._noise, self._sensor.scene
        innovation = math.sqrt(1 - BLUR_CORRELATION**2) * sampler.sample_normal()
        self._blur = BLUR_CORRELATION * self._blur + innovation
        factor = (self._log_detail[frame] + self._blur * self._blur_scale).exp()
        contrast = noise.scale_detail(contrast, scene, factor)
        contrast = noise.apply(
            contrast, scene, self._blur_scale / 4, noise.sample_normals(len(scene))
        )
        is_measured = (self._has_contrast & (frame > 0))[:, None]
        return (
            torch.cat(
                [contrast[:, :2].clamp(min=1e-9).log(), torch.ones_like(contrast[:, :1])], dim=1
            )
            * is_measured
        )

"""Random camera timings, tabulated so that a batch of episodes can share one lens model."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pdaf_calibration.lens_history import Exposure, LensCommandHistory
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame
from pdaf_hw.module import load_module
from pdaf_hw.sim.physics.voice_coil import compute_mean_step_response
from pdaf_hw.window import DEFAULT_WINDOW

HISTORY_FRAMES = 8
TIMING_COUNT = 2048
FPS_CHOICES = (15, 30, 30, 30, 30, 60)
DELAY_CHOICES = (0,) * 14 + (1,) * 4 + (2, 3)
"""Whole frames of latency between a command and the lens."""
DELAY_ERROR_CHOICES = (0.0,) * 16 + (-1.0, 1.0, 0.25, -0.25)
"""The true less the estimated delay, where the signal was too weak to correct it."""
LONG_EXPOSURE_PROBABILITY = 0.35
PROCESSING_S = 0.003
PLAUSIBLE_EXTRA_DELAYS = (0.25, 1.0)
"""As the engine has them after a move with a strong phase signal, and with a weak one."""


@dataclass(frozen=True)
class LensTimings:
    """The responses to a unit step, as [timing, frames since the step - 1]."""

    mean: Tensor
    variance: Tensor
    """Of the true lens position over the window's exposure."""
    estimated: Tensor
    """The position that the engine reports."""
    motion: Tensor
    """The engine's bound on motion, with a last axis for `PLAUSIBLE_EXTRA_DELAYS`."""
    interval_s: Tensor
    horizon_s: Tensor
    """These two are by timing alone."""

    def select(self, indices: Tensor) -> Self:
        return type(self)(*(table[indices] for table in vars(self).values()))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(table.to(device) for table in vars(self).values()))

    def make_instant(self, is_instant: Tensor) -> Self:
        """Return timings where each move shows whole in the next frame, as in a recorded sweep."""
        mask = is_instant[:, None]
        return replace(
            self,
            mean=torch.where(mask, 1, self.mean),
            variance=torch.where(mask, 0, self.variance),
            estimated=torch.where(mask, 1, self.estimated),
            motion=torch.where(mask[..., None], 0, self.motion),
        )


@cache
def tabulate_timings() -> LensTimings:
    profile, rng = Profile.nominal(load_module("chan2019")), np.random.default_rng(0)
    rows = [_sample_timing(profile, rng) for _ in range(TIMING_COUNT)]
    return LensTimings(
        *(torch.tensor(np.array(table, np.float32)) for table in zip(*rows, strict=True))
    )


def _sample_timing(profile: Profile, rng: np.random.Generator) -> tuple[object, ...]:
    interval_s = 1 / rng.choice(FPS_CHOICES)
    is_long = rng.uniform() < LONG_EXPOSURE_PROBABILITY
    exposure_s = min(0.03 if is_long else 0.002 * 16 ** rng.uniform(), interval_s)
    readout_s = min(rng.uniform(0.015, 0.03) * max(30 * interval_s, 1), interval_s)
    delay = float(rng.choice(DELAY_CHOICES))
    estimated_delay = max(delay - rng.choice(DELAY_ERROR_CHOICES), 0)
    settle_ms = rng.uniform(15, 65)
    known_settle_s = (settle_ms if rng.uniform() < 0.7 else profile.settle_ms) / 1000

    rows = DEFAULT_WINDOW.y + DEFAULT_WINDOW.height * np.linspace(0.06, 0.94, 8)
    starts_s = np.add.outer(rows * readout_s, np.linspace(-exposure_s, 0, 12, endpoint=False))
    starts_s = starts_s.ravel() - readout_s - PROCESSING_S - rng.uniform(0, 0.002)
    starts_s = np.add.outer((np.arange(HISTORY_FRAMES) + 1 - delay) * interval_s, starts_s)
    true_response = compute_mean_step_response(
        starts_s, starts_s + exposure_s / 12, rng.uniform(65, 130), settle_ms
    )

    history = LensCommandHistory(profile.model_copy(update={"settle_ms": 1000.0}), 0.0)
    frame = Frame()
    frame.exposure_ns, frame.readout_ns = round(exposure_s * 1e9), round(readout_s * 1e9)
    exposures: list[Exposure] = []
    for sequence in range(HISTORY_FRAMES + 1):
        frame.sequence, frame.timestamp_ns = sequence, round(sequence * interval_s * 1e9)
        exposures.append(history.get_exposure(frame))
        if sequence == 0:
            history.record(1.0)
    return (
        true_response.mean(axis=1),
        true_response.var(axis=1),
        [exposure.compute_position(estimated_delay) for exposure in exposures[1:]],
        [
            [
                exposure.compute_motion(estimated_delay + extra, known_settle_s)
                for extra in PLAUSIBLE_EXTRA_DELAYS
            ]
            for exposure in exposures[1:]
        ],
        interval_s,
        exposures[-1].compute_horizon_s(estimated_delay),
    )

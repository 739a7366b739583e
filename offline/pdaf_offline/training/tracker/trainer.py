"""Trains the tracker in closed loop, against the subject's true position and velocity."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pdaf_models.observation import MISS_UNITS, SHARP_UNITS
from pdaf_offline.training.batched_camera import DeviceDataset, Sampler
from pdaf_offline.training.checkpoint import get_training_device
from pdaf_offline.training.data.contrast_noise import ContrastNoise
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.optimisation import Stage, compute_student_loss, optimise_network
from pdaf_offline.training.tracker.episodes import TrackerEpisodes
from pdaf_offline.training.tracker.network import TrackerNetwork

MIN_MOVING_SPEED = 25.0
"""In units a second."""
SCAN_PROBABILITY, SCAN_UNITS = 0.2, 60.0
"""The tracker also runs during a cycle, whose moves are not its own."""
HOLD_PROBABILITY, HOLD_UNITS = 0.6, 10.0


@dataclass(frozen=True)
class TrackerSettings:
    seed: int = 0
    hidden: int = 64
    frames: int = 44
    batch: int = 192
    iterations: int = 4000
    learning_rate: float = 5e-3
    weight_decay: float = 0.05


def compute_losses(
    network: TrackerNetwork, episodes: TrackerEpisodes, sampler: Sampler
) -> dict[str, Tensor]:
    """Roll out `episodes` as `LstmTracker` runs, and return the `loss` and metrics."""
    horizon_frames = episodes.horizon_s / episodes.interval_s
    scan_frames = sampler.sample_flag(SCAN_PROBABILITY) * sampler.sample_uniform(2, 16)
    deadband = sampler.sample_flag(HOLD_PROBABILITY) * HOLD_UNITS
    state = horizon_frames.new_zeros(len(horizon_frames), network.state_size)
    position, travel, rows = episodes.lens.position, torch.zeros_like(horizon_frames), []
    last_lens = position
    for frame in range(len(episodes.focus)):
        features, contrast, lens = episodes.observe(frame)
        lens_travel, last_lens = (lens - last_lens) * (frame > 0), lens
        predicted = position + travel if frame else lens + features[:, 0]
        is_first = torch.full_like(lens, frame == 0)
        extra = lens - predicted, lens_travel, travel, episodes.interval_s, horizon_frames, is_first
        inputs = torch.cat([features, torch.stack(extra, dim=1), contrast], dim=1)
        action, state = network(inputs, state)
        correction, travel, lead, log_error, moving_logit = action.unbind(dim=1)
        position = predicted + correction
        target = position + lead * horizon_frames
        rows.append((position, travel, target, log_error, moving_logit))
        command = target.detach() + (frame < scan_frames) * SCAN_UNITS * sampler.sample_normal()
        is_holding = ((command - episodes.lens.position).abs() < deadband) & (moving_logit < 0)
        episodes.lens.move(torch.where(is_holding, episodes.lens.position, command))
    position, travel, target, log_error, moving_logit = map(torch.stack, zip(*rows, strict=True))
    true_travel = episodes.focus - episodes.previous_focus
    is_moving = true_travel.abs() > MIN_MOVING_SPEED * episodes.interval_s
    target_error = target - episodes.future_focus
    # The profile's offset error is unobservable, so the error estimate leaves it out.
    position_error = position - episodes.focus - episodes.phase_offset
    losses = {
        "position_loss": compute_student_loss(position_error, log_error).mean(),
        "target_loss": torch.log1p(((target_error - episodes.phase_offset) / 9) ** 2).mean(),
        "velocity_loss": torch.log1p(((travel - true_travel) / 3) ** 2).mean(),
        "moving_loss": binary_cross_entropy_with_logits(moving_logit, is_moving.float()),
    }
    weights = 0.5, 2.0, 0.3, 0.7
    loss = sum(weight * value for weight, value in zip(weights, losses.values(), strict=True))
    return losses | {
        "loss": torch.as_tensor(loss),
        "unsharp": (target_error.abs() > SHARP_UNITS).float().mean(),
        "missed": (target_error.abs() > MISS_UNITS).float().mean(),
    }


def train_tracker(
    dataset: ObservationDataset, settings: TrackerSettings, checkpoint_path: Path
) -> TrackerNetwork:
    device = get_training_device()
    torch.manual_seed(settings.seed)
    network = TrackerNetwork(settings.hidden).to(device)
    tensors, sampler = DeviceDataset(dataset, device), Sampler(settings.batch, 1, device)
    noise = ContrastNoise(tensors.contrasts)

    def compute_batch_losses() -> dict[str, Tensor]:
        return compute_losses(
            network, TrackerEpisodes(tensors, noise, sampler, settings.frames), sampler
        )

    stage = Stage("Tracker", settings.iterations, settings.learning_rate, [compute_batch_losses])
    matrices: list[Tensor] = [
        layer.weight for layer in (network.encoder, network.gates, network.decoder)
    ]
    optimise_network(network, matrices, [stage], asdict(settings), checkpoint_path)
    return network.cpu()

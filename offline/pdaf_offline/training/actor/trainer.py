"""Trains the actor: first on known defocus, then by reinforcement.

Both stages roll out the network's own moves, and fit its estimate, error and risk to the truth.
The second also rewards its lens targets: it repeats each episode with different exploration
offsets, and follows the policy gradient of the returns within each group.
"""

import math
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pdaf_models.observation import MISS_UNITS, SHARP_UNITS
from pdaf_models.tuning import LockTuning
from pdaf_offline.training.actor.episodes import ActorEpisodes
from pdaf_offline.training.actor.network import ActorNetwork, compute_exploration_scale
from pdaf_offline.training.batched_camera import DeviceDataset, Sampler
from pdaf_offline.training.checkpoint import get_training_device
from pdaf_offline.training.data.contrast_noise import ContrastNoise
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.optimisation import Stage, compute_student_loss, optimise_network
from pdaf_offline.training.reward import compute_tolerant_reward

EXTENT_QUANTILE = 0.95
PRETRAIN_EXPLORATION = (0.1, 0.5, 0.8, 1.3)
RISK_MARGIN_UNITS = 6.0
"""The lens may rest this far from the estimate, so the risk is of a smaller miss."""
TUNING = LockTuning(tolerance_units=5, max_motion_units=10)
"""Training uses a stricter lock than the defaults."""


@dataclass(frozen=True)
class ActorSettings:
    seed: int = 0
    hidden: int = 96
    frames: int = 11
    batch: int = 256
    pretrain_iterations: int = 4000
    pretrain_learning_rate: float = 4e-3
    reinforce_iterations: int = 6500
    reinforce_learning_rate: float = 2e-3
    weight_decay: float = 0.1
    group_size: int = 4
    exploration: float = 0.5
    """In units of `compute_exploration_scale`."""
    gamma: float = 0.9
    reversal_penalty: float = 0.4
    waiting_penalty: float = 0.2
    """For each frame without a lock."""
    blur_penalty: float = 0.3
    """For a lock that is not sharp."""
    search_frames: float = 6.0
    """The discounted cost of the contrast search that follows an episode without a lock."""
    policy_weight: float = 2.0


@dataclass(frozen=True)
class Rollout:
    """Each field is [frame, episode]. The first seven are the network's outputs."""

    target: Tensor
    estimate: Tensor
    log_error: Tensor
    logit_below: Tensor
    logit_above: Tensor
    log_extent_below: Tensor
    log_extent_above: Tensor
    exploration: Tensor
    is_confident: Tensor
    is_locked: Tensor
    position: Tensor
    travel: Tensor


def roll_out(
    network: ActorNetwork,
    episodes: ActorEpisodes,
    frame_count: int,
    exploration: float,
    follows_policy: bool,
) -> Rollout:
    """Move as `ActorPolicy` does or, without `follows_policy`, to the estimate; add noise."""
    state = tuple(episodes.focus.new_zeros(len(episodes.focus), size) for size in network.sizes)
    rows = []
    for _ in range(frame_count):
        action, state = network.step(episodes.observe(), state)
        target, estimate, log_error, below, above, _, _ = action.detach().unbind(dim=1)
        error, best, position = log_error.exp(), episodes.clip(estimate), episodes.lens.position
        is_confident = TUNING.is_confident(below.sigmoid() + above.sigmoid(), error)
        is_holding = is_confident & TUNING.is_on_target(best - position, error)
        noise = torch.randn_like(target) * exploration
        offset = noise * compute_exploration_scale(log_error)
        if follows_policy:
            command = torch.where(
                is_confident, torch.where(is_holding, position, best), target + offset
            )
        else:
            command = estimate + offset
        is_locked, travel = is_holding & episodes.is_at_rest, episodes.move(command)
        rows.append(
            (*action.unbind(dim=1), noise, is_confident, is_locked, episodes.lens.position, travel)
        )
    return Rollout(*(torch.stack(column) for column in zip(*rows, strict=True)))


def compute_estimation_loss(rollout: Rollout, focus: Tensor) -> Tensor:
    error = rollout.estimate - focus
    distances = torch.stack([error, -error]).detach()
    is_miss = (distances > MISS_UNITS - RISK_MARGIN_UNITS).float()
    logits = torch.stack([rollout.logit_below, rollout.logit_above])
    log_extents = torch.stack([rollout.log_extent_below, rollout.log_extent_above])
    excess = distances.clamp(min=1).log() - log_extents
    quantile_loss = is_miss * torch.maximum(
        EXTENT_QUANTILE * excess, (EXTENT_QUANTILE - 1) * excess
    )
    return (
        compute_student_loss(error, rollout.log_error).mean()
        + 8 * binary_cross_entropy_with_logits(logits, is_miss)
        + 8 * quantile_loss.mean()
    )


def find_reversals(travel: Tensor) -> Tensor:
    """Return the size of each visible move that opposes the previous visible one, or 0."""
    direction, reversals = torch.zeros_like(travel[0]), []
    for step in travel * (travel.abs() > SHARP_UNITS):
        reversals.append((step * direction < 0) * step.abs())
        direction = torch.where(step != 0, step, direction)
    return torch.stack(reversals)


def compute_rewards(rollout: Rollout, focus: Tensor, settings: ActorSettings) -> Tensor:
    error = rollout.position - focus
    rewards = compute_tolerant_reward(error, error - rollout.travel)
    reversals = find_reversals(rollout.travel)
    reversal_cost = (reversals > 0) * 0.7 + 0.3 * reversals.clamp(max=3 * MISS_UNITS) / MISS_UNITS
    waiting = 1 + 0.5 * (rollout.log_error - math.log(SHARP_UNITS / 2)).clamp(0, 2)
    waiting[-1] += settings.search_frames
    rewards -= settings.reversal_penalty * reversal_cost + settings.waiting_penalty * waiting
    lock_count = rollout.is_locked.cumsum(dim=0)
    blur = (error.abs() / SHARP_UNITS - 0.5).clamp(0, 4) * rollout.is_locked * (lock_count == 1)
    return torch.where(lock_count > 0, -settings.blur_penalty * blur, rewards)


def compute_policy_loss(rollout: Rollout, focus: Tensor, settings: ActorSettings) -> Tensor:
    with torch.no_grad():
        returns = compute_rewards(rollout, focus, settings)
        for frame in range(len(returns) - 2, -1, -1):
            returns[frame] += settings.gamma * returns[frame + 1]
        grouped = returns.view(len(returns), -1, settings.group_size)
        advantage = (grouped - grouped.mean(dim=2, keepdim=True)).view_as(returns)
        advantage = advantage / (advantage.std() + 1e-6) * ~rollout.is_confident
    offset = (rollout.target - rollout.estimate) / compute_exploration_scale(rollout.log_error)
    # The gradient of a Gaussian's log density at the sampled offset.
    score = offset * rollout.exploration / settings.exploration**2
    return -(advantage * score).mean() + 0.005 * offset.square().mean()


def summarise_locks(rollout: Rollout, focus: Tensor) -> dict[str, Tensor]:
    """Return the fractions of episodes with each outcome, and the mean reversals before a lock."""
    lock_count = rollout.is_locked.cumsum(dim=0)
    error = (rollout.is_locked * (lock_count == 1) * (rollout.position - focus).abs()).sum(dim=0)
    is_reversal = (find_reversals(rollout.travel) > 0) & (lock_count == 0)
    return {
        "locked": (lock_count[-1] > 0).float().mean(),
        "locked_in_4_frames": (lock_count[:4] > 0).any(dim=0).float().mean(),
        "false_locks": (error > MISS_UNITS).float().mean(),
        "unsharp_locks": (error > SHARP_UNITS).float().mean(),
        "reversals": is_reversal.sum(dim=0).float().mean(),
    }


def train_actor(
    dataset: ObservationDataset,
    settings: ActorSettings,
    checkpoint_path: Path,
    initial: ActorNetwork | None = None,
) -> ActorNetwork:
    """Return the network, trained from `initial` or from random weights."""
    device = get_training_device()
    torch.manual_seed(settings.seed)
    network = (initial or ActorNetwork(settings.hidden)).to(device)
    tensors = DeviceDataset(dataset, device)
    noise = ContrastNoise(tensors.contrasts)

    def compute_losses(exploration: float, follows_policy: bool) -> dict[str, Tensor]:
        is_reinforcing = follows_policy and exploration > 0
        group_size = settings.group_size if is_reinforcing else 1
        sampler = Sampler(settings.batch // group_size, group_size, device)
        episodes = ActorEpisodes(tensors, noise, sampler, TUNING)
        rollout = roll_out(network, episodes, settings.frames, exploration, follows_policy)
        loss = compute_estimation_loss(rollout, episodes.focus)
        if is_reinforcing:
            policy_loss = compute_policy_loss(rollout, episodes.focus, settings)
            total = loss / 2 + settings.policy_weight * policy_loss
            return {"loss": total, "estimation_loss": loss, "policy_loss": policy_loss}
        outcomes = summarise_locks(rollout, episodes.focus) if follows_policy else {}
        return {"loss": loss, "estimation_loss": loss} | outcomes

    stages = [
        Stage(
            "Pre-training",
            settings.pretrain_iterations,
            settings.pretrain_learning_rate,
            [partial(compute_losses, scale, False) for scale in PRETRAIN_EXPLORATION],
        ),
        Stage(
            "Reinforcement",
            settings.reinforce_iterations,
            settings.reinforce_learning_rate,
            # Every other batch has no noise, so that the risk is true of the shipped policy.
            [partial(compute_losses, scale, True) for scale in (settings.exploration, 0.0)],
        ),
    ]
    layers = network.encoder, network.mixer, network.gates, network.decoder
    matrices: list[Tensor] = [layer.weight for layer in layers]
    optimise_network(network, matrices, stages, asdict(settings), checkpoint_path)
    return network.cpu()

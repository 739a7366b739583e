"""The paper's agent, trained by recurrent deterministic policy gradient (Heess et al. 2015)."""

from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from torch import Tensor, nn

from pdaf_models.observation import TRAVEL_UNITS
from pdaf_models.policies.step_and_settle import PaperPolicy
from pdaf_offline.training.baselines.env import PaperEnv
from pdaf_offline.training.checkpoint import Checkpoint, get_training_device
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_service.cli.runner import get_stderr_console

MOVES = PaperPolicy.max_moves
MOVE_SCALE_UNITS = 100.0
"""The networks count moves in hundreds."""


@dataclass(frozen=True)
class RdpgSettings:
    seed: int = 0
    reward: str = "tolerant"
    iterations: int = 15_000
    hidden: tuple[int, int] = (400, 300)
    gamma: float = 0.6
    actor_learning_rate: float = 1e-4
    critic_learning_rate: float = 1e-3
    batch: int = 128
    # The paper does not give the rest.
    round_iterations: int = 250
    """Each round collects new episodes, and freezes the networks' values as its targets."""
    round_episodes: int = 1024
    replay_rounds: int = 6
    first_noise_units: float = 120.0
    last_noise_units: float = 25.0
    average_rate: float = 0.002
    """The exported actor is a running average of the weights, which steadies it."""


class Lstm(nn.Module):
    """Unlike torch's, it skips the product with a first state of zeros: a fifth of the work."""

    def __init__(self, inputs: int, size: int):
        super().__init__()
        self.input_projection = nn.Linear(inputs, 4 * size)
        self.hidden_projection = nn.Linear(size, 4 * size, bias=False)

    def forward(self, inputs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden, cell = (None, 0.0) if state is None else state.chunk(2, dim=1)
        outputs = []
        for gates in self.input_projection(inputs).unbind():
            gates = gates if hidden is None else gates + self.hidden_projection(hidden)
            input_gate, forget_gate, output_gate, candidate = gates.chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            outputs.append(hidden := output_gate.sigmoid() * cell.tanh())
        return torch.stack(outputs), torch.cat([outputs[-1], cell], dim=1)  # type: ignore[list-item]


class HistoryEncoder(nn.Module):
    """Two LSTM layers over the observations so far."""

    scale: Tensor

    def __init__(self, hidden: tuple[int, int]):
        super().__init__()
        self.first, self.second = Lstm(2, hidden[0]), Lstm(*hidden)
        self.sizes = [2 * size for size in hidden]
        self.register_buffer("scale", torch.tensor([3.0, 1 / MOVE_SCALE_UNITS]))

    def forward(self, observations: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From [time, episode, 2], and the state of both layers."""
        first, second = (None, None) if state is None else torch.split(state, self.sizes, dim=1)
        middle, first = self.first(observations * self.scale, first)
        features, second = self.second(middle, second)
        return features, torch.cat([first, second], dim=1)


class PaperActor(nn.Module):
    def __init__(self, hidden: tuple[int, int]):
        super().__init__()
        self.history, self.head = HistoryEncoder(hidden), nn.Linear(hidden[1], 1)
        self.state_size = sum(self.history.sizes)

    def compute_moves(
        self, observations: Tensor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        features, next_state = self.history(observations, state)
        return TRAVEL_UNITS * torch.tanh(self.head(features)), next_state

    def forward(self, observation: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step, as it is exported."""
        moves, next_state = self.compute_moves(observation[None], state)
        return moves[0], next_state


class Critic(nn.Module):
    def __init__(self, hidden: tuple[int, int]):
        super().__init__()
        self.history = HistoryEncoder(hidden)
        self.history_projection, self.move_projection = nn.Linear(hidden[1], 64), nn.Linear(1, 64)
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))

    def encode_context(self, observations: Tensor) -> Tensor:
        context: Tensor = self.history_projection(self.history(observations)[0])
        return context

    def forward(self, context: Tensor, moves: Tensor) -> Tensor:
        value: Tensor = self.head(context + self.move_projection(moves / MOVE_SCALE_UNITS))
        return value


class ReplayBuffer(nn.Module):
    """Whole episodes, as [time, episode, value]. A module, so that checkpoints hold it."""

    observations: Tensor
    moves: Tensor
    rewards: Tensor
    targets: Tensor

    def __init__(self, capacity: int):
        super().__init__()
        self.register_buffer("observations", torch.zeros(MOVES + 1, capacity, 2))
        for name in ("moves", "rewards", "targets"):
            self.register_buffer(name, torch.zeros(MOVES, capacity, 1))


@torch.no_grad()
def _collect_episodes(
    envs: list[PaperEnv], actor: PaperActor, noise_units: float, rng: np.random.Generator,
    replay: ReplayBuffer, slots: np.ndarray,
) -> None:  # fmt: skip
    """One noisy episode in each environment, stored at `slots`."""

    def store_values(into: Tensor, time: int, values: object) -> None:
        into[time, slots] = torch.tensor(np.array(values, np.float32)).view(len(envs), -1).to(into)

    store_values(
        replay.observations, 0, [env.reset(seed=int(rng.integers(2**31)))[0] for env in envs]
    )
    state = None
    for time in range(MOVES):
        chosen, state = actor.compute_moves(replay.observations[time, slots][None], state)
        moves = chosen[0].cpu().numpy() + rng.normal(0, noise_units, (len(envs), 1))
        results = [env.step(move) for env, move in zip(envs, moves, strict=True)]
        store_values(replay.moves, time, moves)
        store_values(replay.observations, time + 1, [result[0] for result in results])
        store_values(replay.rewards, time, [result[1] for result in results])


@torch.no_grad()
def _set_targets(
    replay: ReplayBuffer, stored: int, actor: PaperActor, critic: Critic, gamma: float
) -> None:
    for episodes in torch.split(torch.arange(stored), 512):
        observations = replay.observations[:, episodes]
        values = critic(critic.encode_context(observations), actor.compute_moves(observations)[0])
        # The fifth move is a time limit, not an end, so its value is bootstrapped too.
        replay.targets[:, episodes] = replay.rewards[:, episodes] + gamma * values[1:]


@torch.no_grad()
def update_moving_average(target: nn.Module, source: nn.Module, rate: float) -> None:
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, rate)


def train_paper(
    dataset: ObservationDataset, settings: RdpgSettings, checkpoint_path: Path
) -> PaperActor:
    device = get_training_device()
    torch.manual_seed(settings.seed)
    actor, critic = PaperActor(settings.hidden).to(device), Critic(settings.hidden).to(device)
    average = deepcopy(actor)
    actor_optimiser = torch.optim.Adam(actor.parameters(), settings.actor_learning_rate, fused=True)
    critic_optimiser = torch.optim.Adam(
        critic.parameters(), settings.critic_learning_rate, fused=True
    )
    capacity = settings.replay_rounds * settings.round_episodes
    replay = ReplayBuffer(capacity).to(device)
    networks = nn.ModuleList([actor, critic, average, replay])
    parts = {"networks": networks, "actor_adam": actor_optimiser, "critic_adam": critic_optimiser}
    checkpoint = Checkpoint(checkpoint_path, asdict(settings), parts)
    envs = [PaperEnv(dataset, settings.reward) for _ in range(settings.round_episodes)]

    iterations = range(checkpoint.resume(), settings.iterations)
    for iteration in track(iterations, "RDPG", console=get_stderr_console()):
        # Seeded by iteration, so that a resumed run is the same as an unbroken one.
        rng = np.random.default_rng([settings.seed, iteration])
        rounds, into_round = divmod(iteration, settings.round_iterations)
        stored = min((rounds + 1) * len(envs), capacity)
        if into_round == 0:
            ends = settings.first_noise_units, settings.last_noise_units
            noise_units = float(np.interp(iteration / settings.iterations, (0, 0.6), ends))
            slots = (rounds * len(envs) + np.arange(len(envs))) % capacity
            _collect_episodes(envs, actor, noise_units, rng, replay, slots)
            _set_targets(replay, stored, actor, critic, settings.gamma)

        batch = torch.from_numpy(rng.integers(stored, size=settings.batch))
        observations = replay.observations[:-1, batch]
        moves, targets = replay.moves[:, batch], replay.targets[:, batch]
        context = critic.encode_context(observations)
        critic_loss = nn.functional.mse_loss(critic(context, moves), targets)
        critic_optimiser.zero_grad()
        critic_loss.backward()  # type: ignore[no-untyped-call]
        critic_optimiser.step()

        actor_loss = -critic(context.detach(), actor.compute_moves(observations)[0]).mean()
        actor_optimiser.zero_grad()
        actor_loss.backward()
        actor_optimiser.step()

        update_moving_average(average, actor, max(settings.average_rate, 1 / (iteration + 1)))
        checkpoint.save_if_due(iteration + 1, settings.iterations)
    return average.cpu()

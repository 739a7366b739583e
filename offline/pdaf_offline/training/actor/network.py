"""The actor's network: an LSTM that weighs its last estimate against each new frame.

Positions do not pass through the LSTM's gates, where they would lose precision. The last estimate
is carried in the state, and every input is relative to it. The network outputs weights for a few
candidate positions, and a small correction.
"""

import copy
import itertools

import torch
from torch import Tensor, nn

from pdaf_models.observation import (
    BANDS,
    CONTRAST_FEATURES,
    PLAIN_FEATURES,
    SIZE_FEATURES,
    TRAVEL_UNITS,
)
from pdaf_models.policies.actor import PHASE_INPUTS
from pdaf_offline.training.actor.contrast_encoder import (
    POSITIONS,
    ConditionalContrastEncoder,
    ContrastEncoder,
)
from pdaf_offline.training.layers import Terms, apply_lstm_gates, compress, make_fixed_layer

MOVES = ("move", *(f"band{band}_move" for band in range(BANDS)))
CONTRASTS = tuple(f"band{band}_log_contrast" for band in range(BANDS))
COHERENCES = tuple(f"band{band}_coherence" for band in range(BANDS))
CARRIED = ("estimate", "started", *(f"last_{name}" for name in PHASE_INPUTS))
NAMES = (*PHASE_INPUTS, *POSITIONS, *CARRIED)
MIN_EXPLORATION_UNITS = 15.0
"""Contrast changes too little over a shorter distance, however small the error."""
State = tuple[Tensor, ...]


def _list_views() -> list[Terms]:
    """Return the linear combinations of `NAMES` that the encoder receives."""

    def make_difference(first: str, second: str, scale: float) -> Terms:
        return {first: scale, second: -scale}

    views = [{name: 1 / 20} for name in (*MOVES, "depth_skew", "diagonal_move", *SIZE_FEATURES)]
    views += [{name: 0.1, "lens_seen": 0.1, "estimate": -0.1} for name in MOVES]
    views += [make_difference(name, "move", 0.1) for name in MOVES[1:]]
    views += [{name: 2.0} for name in PLAIN_FEATURES if name not in CONTRASTS] + [{"error": 0.5}]
    views += [{name: 1.0, "one": 3.0} for name in CONTRASTS]
    views += [make_difference(high, low, 3) for low, high in itertools.pairwise(CONTRASTS)]
    views += [{name: -30.0, "one": 30.0} for name in COHERENCES]
    views += [make_difference(name, f"last_{name}", 30) for name in CONTRASTS + COHERENCES]
    views += [make_difference(name, f"last_{name}", 0.3) for name in ("move", "lens_seen")]
    views += [
        make_difference("lens_seen", "estimate", 0.1),
        make_difference("lens_commanded", "lens_seen", 0.1),
    ]
    views += [make_difference(name, "estimate", 0.1) for name in (*POSITIONS, "lens_commanded")]
    views += [{name: 4 / TRAVEL_UNITS, "one": -2} for name in ("lens_seen", "estimate")]
    return [*views, {"pending": 1.0}, {"started": 1.0}]


def _list_candidates() -> list[Terms]:
    measured = [{name: 1.0, "lens_seen": 1.0} for name in MOVES]
    # The last two let it rescale a move, or reverse it, where the DCC is wrong.
    rescaled = [{"move": gain, "lens_seen": 1.0} for gain in (3.0, -3.0)]
    inputs = [{name: 1.0} for name in ("estimate", "lens_seen", *POSITIONS)]
    return [*inputs, {"one": TRAVEL_UNITS / 2}, *measured, *rescaled]


def compute_exploration_scale(log_error: Tensor) -> Tensor:
    """Return the scale of an exploration offset from the estimate, in units."""
    return log_error.detach().exp() + MIN_EXPLORATION_UNITS


class ActorNetwork(nn.Module):
    def __init__(self, hidden: int):
        super().__init__()
        self.views, self.candidates = (
            make_fixed_layer(NAMES, _list_views()),
            make_fixed_layer(NAMES, _list_candidates()),
        )
        self.memory = ContrastEncoder()
        width = hidden * 4 // 3
        self.encoder = nn.Linear(self.views.out_features + self.memory.view_size, width)
        self.mixer = nn.Linear(width, width)
        self.gates = nn.Linear(width + hidden, 4 * hidden)
        self.decoder = nn.Linear(width + hidden, width)
        self.head = nn.Linear(width, self.candidates.out_features + 7)
        self.sizes = [len(CARRIED), self.memory.state_size, hidden, hidden]
        self.state_size = sum(self.sizes)
        with torch.no_grad():
            self.gates.bias[hidden : 2 * hidden] += 1  # the forget gate starts open
            self.head.weight *= 0.1
            self.head.bias[:] = 0
            self.head.bias[-9:-7] = -3  # rescaling is the exception
            self.head.bias[[-6, -3, -2]] = torch.tensor([3.0, 5.0, 5.0])  # a large initial error

    def forward(self, observation: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return `policies.actor.OUTPUTS`, and the next state."""
        action, parts = self.step(observation, torch.split(state, self.sizes, dim=1))
        return action, torch.cat(parts, dim=1)

    def prepare_for_export(self) -> "ActorNetwork":
        network = copy.deepcopy(self)
        network.memory = ConditionalContrastEncoder(network.memory)  # type: ignore[assignment]
        return network

    def step(self, observation: Tensor, state: State) -> tuple[Tensor, State]:
        """`forward` with the state in parts, so that training does not differentiate them all."""
        carried, contrast_state, hidden, cell = state
        phase, contrast = torch.split(
            observation, [len(PHASE_INPUTS), len(CONTRAST_FEATURES)], dim=1
        )
        lens = phase[:, PHASE_INPUTS.index("lens_seen"), None]
        compared, positions, contrast_state = self.memory(lens, contrast, contrast_state)
        inputs = torch.cat([phase, positions, carried], dim=1)
        encoded = self.encoder(torch.cat([compress(self.views(inputs)), compared], dim=1)).relu()
        encoded = encoded + self.mixer(encoded).relu()
        gates = self.gates(torch.cat([encoded, hidden], dim=1))
        hidden, cell = apply_lstm_gates(gates, cell, self.sizes[-1])
        head = self.head(self.decoder(torch.cat([encoded, hidden], dim=1)).relu())
        weights, correction, log_error, risk_outputs, exploration = head.split(
            [self.candidates.out_features, 1, 1, 4, 1], dim=1
        )
        blend = (weights.softmax(dim=1) * self.candidates(inputs)).sum(dim=1, keepdim=True)
        estimate = blend + correction * log_error.detach().exp()
        # A sample beside the estimate can be more informative than one at it.
        target = estimate + exploration * compute_exploration_scale(log_error)
        started = observation.new_ones(observation.shape[0], 1)
        action = torch.cat([target, estimate, log_error, risk_outputs], dim=1)
        return action, (torch.cat([estimate, started, phase], dim=1), contrast_state, hidden, cell)

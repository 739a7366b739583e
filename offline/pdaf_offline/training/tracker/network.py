"""The tracker's network: an LSTM that sets the gains of a position and velocity filter."""

import torch
from torch import Tensor, nn

from pdaf_models.observation import BANDS, PLAIN_FEATURES, SIZE_FEATURES
from pdaf_models.tracking.lstm_tracker import CONTRAST_INPUTS, INPUTS
from pdaf_offline.training.layers import Terms, apply_lstm_gates, make_fixed_layer

MOVES = ("move", *(f"band{band}_move" for band in range(BANDS)))
CORRECTION_UNITS = 6.0
SCALE_COUNT = len(CONTRAST_INPUTS) - 1
PEAK_DECAY = 0.04
"""How fast the running maximum of contrast approaches the current value, for each frame."""
RELATIVE_TRAVEL_INDEX = -3
"""Of `_list_views`."""
BASE_GAINS = ((0.5, 0.0), (0.15, 0.9), (0.15, 0.9))
"""Of the innovation and of the last velocity, for the position, velocity and lead outputs."""


def _make_innovation(name: str, scale: float) -> Terms:
    return {name: scale, "lens_offset": scale}


def _list_views() -> list[Terms]:
    views = [_make_innovation(name, 0.1) for name in MOVES]
    views += [{name: 0.05} for name in ("move", "depth_skew", "diagonal_move", *SIZE_FEATURES)]
    views += [{name: 1.0, "one": 3.0} if "log_" in name else {name: 2.0} for name in PLAIN_FEATURES]
    views += [{"error": 0.3}, {"frame_travel": 0.3}, {"lens_offset": 0.1}, {"is_first": 2.0}]
    views += [{"has_contrast": 1.0}, {"log_coarse": 1.0, "log_fine": -1.0, "has_contrast": 1.0}]
    views += [{"log_fine": 0.5, "has_contrast": 1.5}, {"lens_travel": 0.1, "frame_travel": -0.1}]
    return [*views, {"interval_s": 30, "one": -1}, {"horizon_frames": 1, "one": -1}]


def _list_candidates() -> list[Terms]:
    differences = [{name: 0.3, "move": -0.3} for name in MOVES[1:]]
    rest = [{"move": 0.5}, {"one": CORRECTION_UNITS}]
    return [_make_innovation("move", 1.0), {"frame_travel": 1.0}, *differences, *rest]


class TrackerNetwork(nn.Module):
    base_gains: Tensor

    def __init__(self, hidden: int):
        super().__init__()
        self.hidden_size, self.sizes = hidden, [hidden, hidden, SCALE_COUNT, SCALE_COUNT, 1]
        self.state_size = sum(self.sizes)
        self.views = make_fixed_layer(INPUTS, _list_views())
        self.candidates = make_fixed_layer(INPUTS, _list_candidates())
        self.encoder = nn.Linear(self.views.out_features + 3 * SCALE_COUNT, hidden)
        self.gates = nn.Linear(2 * hidden, 4 * hidden)
        self.decoder = nn.Linear(2 * hidden, hidden)
        self.gain_head = nn.Linear(hidden, len(BASE_GAINS) * self.candidates.out_features)
        self.risk_head = nn.Linear(hidden, 2)
        padding = 0, self.candidates.out_features - len(BASE_GAINS[0])
        self.register_buffer("base_gains", nn.functional.pad(torch.tensor(BASE_GAINS), padding))
        with torch.no_grad():
            self.gates.bias[hidden : 2 * hidden] += 1  # the forget gate starts open
            self.gain_head.weight *= 0.05
            self.gain_head.bias[:] = 0
            self.risk_head.bias[0] = 2

    def forward(self, observation: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return `tracking.lstm_tracker.OUTPUTS`, and the next state."""
        hidden, cell, last_logs, peaks, had_contrast = torch.split(state, self.sizes, dim=1)
        logs, has_contrast = observation[:, -len(CONTRAST_INPUTS) : -1], observation[:, -1:]
        is_comparable = has_contrast * had_contrast
        change = (logs - last_logs) * (15 * is_comparable)
        drop = (peaks - logs).relu() * ((1 - PEAK_DECAY) * is_comparable)
        views = self.views(observation)
        # Contrast that rises with the lens's travel against the subject gives the side of focus.
        slope = change * views[:, RELATIVE_TRAVEL_INDEX, None].tanh()
        views = torch.cat([views, change, 10 * drop, slope], dim=1)
        encoded = self.encoder(views * (views * views + 1) ** -0.4).relu()
        gates = self.gates(torch.cat([encoded, hidden], dim=1))
        hidden, cell = apply_lstm_gates(gates, cell, self.hidden_size)
        decoded = self.decoder(torch.cat([encoded, hidden], dim=1)).relu()
        gains = self.gain_head(decoded).tanh().view(-1, *self.base_gains.shape) + self.base_gains
        motion = (gains @ self.candidates(observation)[:, :, None]).flatten(1)
        next_state = torch.cat([hidden, cell, logs, logs + drop, has_contrast], dim=1)
        return torch.cat([motion, self.risk_head(decoded)], dim=1), next_state

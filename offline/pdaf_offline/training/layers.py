"""Building blocks that the actor's and the tracker's networks share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Terms = dict[str, float]
"""A linear combination, by input name. The name `one` is its constant."""


def compress(values: Tensor) -> Tensor:
    """Return a function that is linear near zero and logarithmic far from it."""
    return values.sign() * (values.abs() + 1).log()


def make_fixed_layer(names: Sequence[str], rows: list[Terms]) -> nn.Linear:
    """Return an untrained layer that computes `rows` from the inputs `names`."""
    layer = nn.Linear(len(names), len(rows)).requires_grad_(False)
    layer.weight[:] = torch.tensor([[terms.get(name, 0.0) for name in names] for terms in rows])
    layer.bias[:] = torch.tensor([terms.get("one", 0.0) for terms in rows])
    return layer


def apply_lstm_gates(gates: Tensor, cell: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return an LSTM's hidden state and cell, from its four pre-activations of `size` each."""
    sigmoid_gates, candidate = torch.split(gates, [3 * size, size], dim=1)
    input_gate, forget_gate, output_gate = torch.split(sigmoid_gates.sigmoid(), [size] * 3, dim=1)
    cell = forget_gate * cell + input_gate * candidate.tanh()
    return output_gate * cell.tanh(), cell

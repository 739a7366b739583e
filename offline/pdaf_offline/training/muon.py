"""The Muon optimiser (Jordan et al., 2024): momentum, with each step made nearly orthogonal.

Torch has one, but it works in bfloat16, which on a CPU can cost more than the whole batch.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
ADAM_STEP_SIZE = 0.2
"""The root mean square of a typical Adam step, so that both can share a learning rate."""


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return `matrix` with every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    first, third, fifth = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = first * matrix + (third * gram + fifth * gram @ gram) @ matrix
    return matrix


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float):
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in group["params"]:
                average = self.state[weights].setdefault("average", torch.zeros_like(weights))
                average.lerp_(weights.grad, 1 - MOMENTUM)
                direction = orthogonalise(weights.grad.lerp(average, MOMENTUM))
                size = ADAM_STEP_SIZE * max(weights.shape) ** 0.5
                weights -= group["lr"] * (size * direction + group["weight_decay"] * weights)

"""The paper's rewards. Errors and distances are in units."""

import torch

NO_TOLERANCE_SCALE = 150.0


def compute_tolerance(distance: torch.Tensor) -> torch.Tensor:
    """Equation 7."""
    g = distance.abs()
    return 3e-6 * g**3 - 8e-4 * g**2 + 0.12 * g + 41


def compute_tolerant_reward(error: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
    """Equation 6."""
    return -0.5 * torch.log1p(error**2 / (10 * compute_tolerance(distance) ** 2))


def compute_linear_reward(error: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
    """The paper only plots its baseline reward; this is linear, and independent of `distance`."""
    return -error.abs() / NO_TOLERANCE_SCALE


REWARDS = {"tolerant": compute_tolerant_reward, "no-tolerance": compute_linear_reward}

"""The paper's task as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
import torch

from pdaf_models.observation import TRAVEL_UNITS
from pdaf_models.policies.step_and_settle import PAPER_UNITS_PER_COLUMN, PaperPolicy
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.reward import REWARDS

FOCUS_MARGIN_UNITS = 30.0


class PaperEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """Observes (shift in columns, last move); acts with a move in units; stops after five."""

    def __init__(self, dataset: ObservationDataset, reward: str = "tolerant"):
        self._dataset, self._reward = dataset, REWARDS[reward]
        bounds = np.array([1000, TRAVEL_UNITS], np.float32)
        self.observation_space = gymnasium.spaces.Box(-bounds, bounds)
        self.action_space = gymnasium.spaces.Box(-TRAVEL_UNITS, TRAVEL_UNITS, (1,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._scene = int(self.np_random.integers(len(self._dataset.focus)))
        self._focus = float(self._dataset.focus[self._scene])
        if np.isnan(self._focus):
            self._focus = self.np_random.uniform(
                FOCUS_MARGIN_UNITS, TRAVEL_UNITS - FOCUS_MARGIN_UNITS
            )
        self._lens = self.np_random.uniform(0, TRAVEL_UNITS)
        self._move_count = 0
        return self._observe(0.0), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        move, distance = float(action[0]), self._focus - self._lens
        reward = float(self._reward(torch.tensor(move - distance), torch.tensor(distance)))
        before, self._lens = self._lens, min(max(self._lens + move, 0), TRAVEL_UNITS)
        self._move_count += 1
        is_truncated = self._move_count >= PaperPolicy.max_moves
        error = abs(self._focus - self._lens)
        return self._observe(self._lens - before), reward, False, is_truncated, {"error": error}

    def _observe(self, last_move: float) -> np.ndarray:
        draw = self.np_random.integers(self._dataset.draw_count)
        profile = self._dataset.values[self._scene, :, draw, 0]
        move = np.interp(self._lens - self._focus, self._dataset.defocus[self._scene], profile)
        return np.array([move / PAPER_UNITS_PER_COLUMN, last_move], np.float32)

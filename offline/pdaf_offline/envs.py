"""The actor's task as Gymnasium environments. Importing this module registers them.

An observation is the actor's `INPUTS`, and an action is the lens position to command, in units.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from pdaf_models.observation import SHARP_UNITS, TRAVEL_UNITS
from pdaf_models.policies.actor import INPUTS, MAX_OUTSIDE_UNITS
from pdaf_models.tuning import LockTuning
from pdaf_offline.training.actor.episodes import ActorEpisodes
from pdaf_offline.training.batched_camera import DeviceDataset, Sampler
from pdaf_offline.training.data.cache import render_actor_scene
from pdaf_offline.training.data.contrast_noise import ContrastNoise
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.tracker.episodes import SubjectPaths

STILL_FRAME_COUNT, MOVING_FRAME_COUNT = 12, 48
MAX_OBSERVATION = 1e7
CPU = torch.device("cpu")
Info = dict[str, Any]


@cache
def _render_dataset(scene_count: int) -> ObservationDataset:
    return ObservationDataset.concatenate(list(map(render_actor_scene, range(scene_count))))


class FocusVectorEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """`num_envs` episodes in one batch, on `dataset` or on `scene_count` training scenes.

    The reward is -log(1 + (error / 12.5)²) / 2, for the lens position that was commanded.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        is_moving: bool = False,
        scene_count: int = 32,
        dataset: ObservationDataset | None = None,
    ):
        self.num_envs, self._is_moving = num_envs, is_moving
        self._frame_count = MOVING_FRAME_COUNT if is_moving else STILL_FRAME_COUNT
        self._dataset = DeviceDataset(dataset or _render_dataset(scene_count), CPU)
        self._noise = ContrastNoise(self._dataset.contrasts)
        bounds = -MAX_OUTSIDE_UNITS, TRAVEL_UNITS + MAX_OUTSIDE_UNITS
        self.single_action_space = gymnasium.spaces.Box(*bounds, (1,))
        self.single_observation_space = gymnasium.spaces.Box(
            -MAX_OBSERVATION, MAX_OBSERVATION, (len(INPUTS),)
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    @contextmanager
    def _seed_torch(self) -> Iterator[None]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(self.np_random.integers(2**63)))
            yield

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        with self._seed_torch():
            sampler = Sampler(self.num_envs, 1, CPU)
            self._episodes = ActorEpisodes(self._dataset, self._noise, sampler, LockTuning())
            interval_s = self._episodes.lens.timings.interval_s
            times_s = torch.arange(self._frame_count + 1)[:, None] * interval_s
            self._focus = self._episodes.focus.expand_as(times_s)
            if self._is_moving:
                paths = SubjectPaths(sampler, self._frame_count * interval_s)
                self._focus = paths.compute_focus(times_s).clamp(0, TRAVEL_UNITS)
            self._frame = 0
            return self._observe(), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        never = np.zeros(self.num_envs, bool)
        if self._frame == self._frame_count:
            return self.reset()[0], np.zeros(self.num_envs), never, never.copy(), {}
        self._episodes.move(torch.tensor(actions, dtype=torch.float32).view(self.num_envs))
        self._frame += 1
        with self._seed_torch():
            observations = self._observe()
        errors = (self._episodes.lens.position - self._episodes.focus).abs().double().numpy()
        rewards = -np.log1p((errors / SHARP_UNITS) ** 2) / 2
        is_truncated = np.full(self.num_envs, self._frame == self._frame_count)
        return observations, rewards, never, is_truncated, {"error": errors}

    def _observe(self) -> np.ndarray:
        self._episodes.focus = self._focus[self._frame]
        return self._episodes.observe().clamp(-MAX_OBSERVATION, MAX_OBSERVATION).numpy()


class FocusEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """One episode of `FocusVectorEnv`, which takes the same `options`."""

    def __init__(self, **options: Any):
        self._batch = FocusVectorEnv(1, **options)
        self.action_space = self._batch.single_action_space
        self.observation_space = self._batch.single_observation_space

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        return self._batch.reset(seed=int(self.np_random.integers(2**63)))[0][0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        observations, rewards, _, is_truncated, info = self._batch.step(action)
        first_info = {name: float(values[0]) for name, values in info.items()}
        return observations[0], float(rewards[0]), False, bool(is_truncated[0]), first_info


for _name, _is_moving in ("pdaf/StillFocus-v0", False), ("pdaf/MovingFocus-v0", True):
    gymnasium.register(
        _name,
        f"{__name__}:FocusEnv",
        vector_entry_point=f"{__name__}:FocusVectorEnv",
        kwargs={"is_moving": _is_moving},
    )

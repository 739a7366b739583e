"""Train a focus policy with Stable-Baselines3, and export it as an actor for `pdaf run --model`.

    python examples/train_with_sb3.py --steps 100000 --out sb3.onnx

The policy sees a few phase features, and corrects the position that phase gives.
"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO

from pdaf_models.policies.actor import INPUTS, OUTPUTS
from pdaf_offline.training.export import export_actor

FEATURES = [INPUTS.index(name) for name in ("move", "band0_move", "band1_move", "error", "pending")]
MOVE, ERROR, LENS = (INPUTS.index(name) for name in ("move", "error", "lens_seen"))
MISS_UNITS = 37.5


def encode_observation(observation: torch.Tensor) -> torch.Tensor:
    return torch.asinh(observation[..., FEATURES] / 20)


def decode_action(observation: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    """Return the lens target: the action scales the move by 0.4 to 1.4."""
    gain = 0.9 + 0.5 * action.clamp(-1, 1)
    return observation[..., LENS, None] + gain * observation[..., MOVE, None]


class GainControl(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(-20, 20, (len(FEATURES),))
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self._remember_observation(observation), info

    def step(self, action):
        target = decode_action(self._observation, torch.tensor(action))
        observation, *rest = self.env.step(target.numpy())
        return self._remember_observation(observation), *rest

    def _remember_observation(self, observation: np.ndarray) -> np.ndarray:
        self._observation = torch.tensor(observation)
        return encode_observation(self._observation).numpy()


class DeployedActor(torch.nn.Module):
    """The ONNX contract of docs/training.md. Its error and risks are the estimator's own."""

    def __init__(self, policy):
        super().__init__()
        self.network = torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)

    def forward(self, observation: torch.Tensor, state: torch.Tensor):
        target = decode_action(observation, self.network(encode_observation(observation)))
        error = observation[:, ERROR, None].clamp(min=1) / 2
        logit = -1.7 * MISS_UNITS / error  # the logistic approximation of a Gaussian tail
        log_extent = (4 * error).log()
        action = torch.cat([target, target, error.log(), logit, logit, log_extent, log_extent], 1)
        return action, state.clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--scenes", type=int, default=32)
    parser.add_argument("--out", type=Path, default=Path("sb3.onnx"))
    arguments = parser.parse_args()
    env = gymnasium.make("pdaf_offline.envs:pdaf/StillFocus-v0", scene_count=arguments.scenes)
    model = PPO("MlpPolicy", GainControl(env), n_steps=256, gamma=0.6, seed=0, device="cpu")
    model.learn(arguments.steps)
    recipe = {"algorithm": "PPO", "steps": arguments.steps}
    export_actor(DeployedActor(model.policy), 1, arguments.out, "actor", INPUTS, OUTPUTS, recipe)
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()

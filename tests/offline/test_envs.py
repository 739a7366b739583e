import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY, OnnxActor
from pdaf_models.policies.actor import INPUTS, OUTPUTS

STILL, MOVING = (f"pdaf_offline.envs:pdaf/{name}Focus-v0" for name in ("Still", "Moving"))


@pytest.mark.filterwarnings("ignore:.*normalized space")
@pytest.mark.parametrize("name", [STILL, MOVING])
def test_the_environments_pass_the_checker(name):
    check_env(gymnasium.make(name, scene_count=3).unwrapped, skip_render_check=True)


@pytest.mark.parametrize(("name", "is_moving"), [(STILL, False), (MOVING, True)])
def test_the_vector_form_truncates_resets_and_moves_its_subjects(name, is_moving):
    envs = gymnasium.make_vec(name, 64, scene_count=3)
    observations, _ = envs.reset(seed=0)
    assert envs.observation_space.contains(observations)
    errors, is_truncated = [], [False]
    while not is_truncated[0]:
        *_, is_truncated, info = envs.step(np.full((64, 1), 300.0))
        errors.append(info["error"])
    assert (np.ptp(errors, axis=0).max() > 50) == is_moving
    _, rewards, _, is_truncated, _ = envs.step(np.zeros((64, 1)))
    assert not rewards.any()
    assert not is_truncated.any()


def test_the_shipped_actor_solves_the_still_task():
    actor = OnnxActor(SHIPPED_ACTORS_DIRECTORY / "actor.onnx", "actor", INPUTS, OUTPUTS)
    env, errors = gymnasium.make(STILL, scene_count=3), []
    for seed in range(20):
        (observation, _), state, is_truncated = env.reset(seed=seed), None, False
        while not is_truncated:
            action, state = actor.step(observation, state)
            observation, _, _, is_truncated, info = env.step(np.array(action[:1]))
        errors.append(info["error"])
    assert np.median(errors) < 12.5


def test_the_example_trains_an_actor_that_the_daemon_runs(tmp_path, run_cli):
    example, model = Path(__file__).parents[2] / "examples/train_with_sb3.py", tmp_path / "sb3.onnx"
    arguments = "--steps", "256", "--scenes", "2", "--out", model
    subprocess.run([sys.executable, example, *arguments], check=True)
    socket = tmp_path / "control.sock"
    options = "--sim", "--module", "imx708", "--focus-mode", "auto", "--recordings", tmp_path
    command = [Path(sys.executable).with_name("pdaf"), "run", *options, "--model", model]
    with subprocess.Popen([*command, "--socket", socket]) as daemon:
        try:
            connection = "--socket", socket, "--connect-timeout", "60"
            finished = run_cli("pdaf", "ctl", *connection, "trigger", "--wait", "--json")
        finally:
            daemon.terminate()
    assert json.loads(finished.stdout)["state"] == "focused"

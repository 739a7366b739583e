import json

import numpy as np
import pytest
import torch
from support.sweeps import write_sweep

from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY, OnnxActor
from pdaf_models.policies.actor import INPUTS, OUTPUTS
from pdaf_offline.training.fine_tuning import load_actor_network


@pytest.mark.parametrize("is_released", [False, True])
def test_the_loaded_network_gives_the_actions_of_its_file(request, is_released):
    directory = SHIPPED_ACTORS_DIRECTORY
    if is_released:
        directory = request.getfixturevalue("shared_data") / "released-a8b3040"
    network = load_actor_network(directory / "actor.onnx")
    observation = np.random.default_rng(0).uniform(0.5, 2, len(INPUTS)).astype(np.float32)
    expected, _ = OnnxActor(directory / "actor.onnx", "actor", INPUTS, OUTPUTS).step(
        observation, None
    )
    action, _ = network(torch.tensor(observation)[None], torch.zeros(1, network.state_size))
    assert action[0].tolist() == pytest.approx(expected, abs=0.05)


def test_fine_tuning_reports_on_a_sweep_that_it_held_out(run_cli, tmp_path):
    for seed in range(2):
        write_sweep(tmp_path / "sweeps" / str(seed), seed)
    command = "train --sweep sweeps --init shipped --scenes 0 --iterations 8 --json"
    finished = run_cli("pdaf-offline", *command.split(), cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    assert (report["held_out"], report["recipe"]["sweeps"]) == (["sweeps/1"], 1)
    assert report["before"]["cycles"] == report["after"]["cycles"] == 8
    assert report["after"]["missed_percent"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--module imx708", "--module goes with --init"),
        ("--init shipped --controller paper", "--init goes with the controller actor"),
        ("--out profile.json", "profile.json"),
        ("--init actor.onnx --out actor.onnx --module imx708", "input"),
    ],
)
def test_invalid_arguments_are_refused_before_training(run_cli, tmp_path, arguments, message):
    (tmp_path / "profile.json").write_text("{}")
    (tmp_path / "actor.onnx").write_bytes((SHIPPED_ACTORS_DIRECTORY / "actor.onnx").read_bytes())
    finished = run_cli("pdaf-offline", "train", *arguments.split(), cwd=tmp_path, timeout=60)
    assert finished.returncode == 2
    assert message in finished.stderr
    assert (tmp_path / "profile.json").read_text() == "{}"

"""Adapts a trained actor to one module, and compares it with the original on held-out data."""

from dataclasses import asdict, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.storage.sweep import Sweep
from pdaf_models.onnx_actor import OnnxActor
from pdaf_models.policies.actor import INPUTS, OUTPUTS
from pdaf_offline.datasets.sweeps import find_sweeps
from pdaf_offline.evaluation.environment import (
    EvaluationEnvironment,
    PolicySpec,
    RecordedEnvironment,
    SimulatedEnvironment,
)
from pdaf_offline.evaluation.suite import CaseSpec, make_case_specs
from pdaf_offline.evaluation.trials import run_trial, sample_start_codes
from pdaf_offline.training.actor.network import ActorNetwork
from pdaf_offline.training.actor.trainer import ActorSettings, train_actor
from pdaf_offline.training.data.cache import render_actor_case, render_actor_scene
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.data.rendering import ACTOR_SPEC
from pdaf_offline.training.recipes import (
    TrainingRequest,
    get_checkpoint_path,
    mix_datasets,
    scale_iterations,
    write_actor,
)

SCENE_COUNT = 150
RECORDED_FRACTION = 0.8
HOLD_OUT_INTERVAL = 4
"""Every fourth sweep is held out, starting with the last."""
VALIDATION_SCENE_COUNT = 16
STARTS_PER_SCENE = 8
SETTINGS = ActorSettings(
    pretrain_iterations=700,
    pretrain_learning_rate=1e-3,
    reinforce_iterations=500,
    reinforce_learning_rate=5e-4,
)


def load_actor_network(path: Path) -> ActorNetwork:
    """Return the network of an actor from `pdaf-offline train`. Raises `InputError`."""
    OnnxActor(path, "actor", INPUTS, OUTPUTS)
    arrays = {
        tensor.name.rpartition("tile_layer.")[2]: onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load(path).graph.initializer
    }
    try:
        network = ActorNetwork(len(arrays["gates.bias"]) // 4)
        tile_shape = tuple(network.memory.tile_layer.weight.T.shape)
        # The exporter stores this matrix transposed, under a generated name.
        (tile_weight,) = (array for array in arrays.values() if array.shape == tile_shape)
        arrays["weight"] = tile_weight.T
        for name, parameter in network.named_parameters():
            parameter.data[:] = torch.tensor(arrays[name.rpartition("tile_layer.")[2]])
    except (KeyError, RuntimeError, ValueError):
        hint = "give an unquantised actor from pdaf-offline train"
        raise InputError(f"{path} does not hold the weights of the actor's network", hint) from None
    return network


def _render_module_scene(module: str, seed: int) -> ObservationDataset:
    case = CaseSpec(seed, module).make_case()
    return render_actor_case(case, np.random.default_rng([seed, 6]))


def fine_tune_actor(request: TrainingRequest, initial: Path, module: str | None) -> dict[str, Any]:
    """Write the adapted actor, and return its `recipe`, `held_out` data, `before` and `after`.

    Raises `InputError` if the sweeps are of another module, or too few to hold one out.
    """
    network, cache = load_actor_network(initial), request.cache
    sweeps = find_sweeps(request.sweeps)
    _validate_sources(sweeps, module)
    held_out = sweeps[::-HOLD_OUT_INTERVAL]
    training_sweeps = [sweep for sweep in sweeps if sweep not in held_out]
    recorded = cache.measure_sweeps(training_sweeps, request.profile, ACTOR_SPEC)
    scene_count = SCENE_COUNT if request.scene_count is None else request.scene_count
    if module:
        name = "module-" + sha256(load_module(module).model_dump_json().encode()).hexdigest()[:12]
        simulated = cache.load_scenes(name, partial(_render_module_scene, module), scene_count)
    else:
        simulated = cache.load_scenes("actor", render_actor_scene, scene_count)
    dataset = mix_datasets(simulated, recorded, RECORDED_FRACTION)
    settings = replace(SETTINGS, seed=request.seed, hidden=network.sizes[-1])
    settings = scale_iterations(settings, request.iteration_count)
    recipe = {"scenes": scene_count, "sweeps": len(recorded)} | asdict(settings)
    recipe |= {"init_sha256": sha256(initial.read_bytes()).hexdigest()}

    environments: list[EvaluationEnvironment] = [
        RecordedEnvironment(sweep, request.profile, seed) for seed, sweep in enumerate(held_out)
    ]
    if module and not environments:
        specs = make_case_specs("validation", VALIDATION_SCENE_COUNT, module)
        environments += [SimulatedEnvironment(spec) for spec in specs]
    before = _evaluate_actor(initial, environments)
    checkpoint_path = get_checkpoint_path(cache, "actor", dataset, recipe)
    network = train_actor(dataset, settings, checkpoint_path, network)
    write_actor(network, dataset, request.output_path, recipe)
    return {
        "recipe": recipe,
        "held_out": [str(sweep) for sweep in held_out],
        "before": before,
        "after": _evaluate_actor(request.output_path, environments),
    }


def _validate_sources(sweeps: list[Path], module: str | None) -> None:
    if len(sweeps) == 1 or not (sweeps or module):
        raise InputError(
            f"fine-tuning needs --module, or at least 2 sweeps to hold one out, got {len(sweeps)}"
        )
    if module:
        expected = load_module(module)
        for directory in sweeps:
            found = Sweep(directory).module
            if (found.layout, found.grid) != (expected.layout, expected.grid):
                raise InputError(f"{directory} has another PD layout than module {expected.name}")


def _evaluate_actor(path: Path, environments: list[EvaluationEnvironment]) -> dict[str, float]:
    trials = [
        run_trial(environment, PolicySpec("actor", path), code)
        for environment in environments
        for code in sample_start_codes(environment, STARTS_PER_SCENE)
    ]
    return {
        "cycles": len(trials),
        "missed_percent": 100 * sum(trial.is_miss for trial in trials) / len(trials),
        "sharp_percent": 100 * sum(trial.is_sharp for trial in trials) / len(trials),
        "frames_mean": sum(trial.frame_count for trial in trials) / len(trials),
    }

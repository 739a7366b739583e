"""From a request to a model file, for each controller that learns."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pdaf_hw.errors import InputError
from pdaf_models.policies import actor
from pdaf_models.policies.step_and_settle import PaperPolicy
from pdaf_models.tracking import lstm_tracker
from pdaf_offline.datasets.sweeps import find_sweeps
from pdaf_offline.training.actor.network import ActorNetwork
from pdaf_offline.training.actor.trainer import ActorSettings, train_actor
from pdaf_offline.training.baselines.bayes import fit_bayes
from pdaf_offline.training.baselines.rdpg import RdpgSettings, train_paper
from pdaf_offline.training.data.cache import (
    DatasetCache,
    render_actor_scene,
    render_paper_scene,
    render_soft_scene,
    render_tracker_scene,
)
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.data.rendering import ACTOR_SPEC, PAPER_SPEC, TRACKER_SPEC
from pdaf_offline.training.export import export_actor
from pdaf_offline.training.tracker.trainer import TrackerSettings, train_tracker

SCENE_COUNTS = {"actor": 3000, "tracker": 2000, "paper": 70, "bayes": 70}
SPECS = {"actor": ACTOR_SPEC, "tracker": TRACKER_SPEC, "paper": PAPER_SPEC, "bayes": PAPER_SPEC}
RECORDED_FRACTION = 0.25
"""Sweeps are repeated until they make this fraction of the episodes."""


@dataclass(frozen=True)
class TrainingRequest:
    cache: DatasetCache
    output_path: Path
    sweeps: tuple[Path, ...] = ()
    profile: Path | None = None
    scene_count: int | None = None
    iteration_count: int | None = None
    reward: str = "tolerant"
    seed: int = 0


def train_controller(controller: str, request: TrainingRequest) -> dict[str, Any]:
    """Write the model of `controller`, and return its recipe. Raises `InputError`."""
    cache, path = request.cache, request.output_path
    scene_count = SCENE_COUNTS[controller] if request.scene_count is None else request.scene_count
    recorded = cache.measure_sweeps(find_sweeps(request.sweeps), request.profile, SPECS[controller])
    if controller == "actor":
        simulated = cache.load_scenes("actor", render_actor_scene, scene_count)
        simulated += cache.load_scenes("soft", render_soft_scene, scene_count // 6)
    elif controller == "tracker":
        simulated = cache.load_scenes("tracker", render_tracker_scene, scene_count)
    else:
        simulated = cache.load_scenes("paper", render_paper_scene, scene_count)
    dataset = mix_datasets(simulated, recorded)
    recipe: dict[str, Any] = {"scenes": scene_count, "sweeps": len(recorded)}

    if controller == "bayes":
        fit_bayes(dataset, path)
    elif controller == "paper":
        iteration_count = request.iteration_count or RdpgSettings.iterations
        rdpg = RdpgSettings(request.seed, request.reward, iteration_count)
        recipe |= asdict(rdpg)
        agent = train_paper(dataset, rdpg, get_checkpoint_path(cache, controller, dataset, recipe))
        ports = PaperPolicy.INPUTS, PaperPolicy.OUTPUTS
        export_actor(agent, agent.state_size, path, controller, *ports, recipe)
    elif controller == "tracker":
        iteration_count = request.iteration_count or TrackerSettings.iterations
        tracker_settings = TrackerSettings(request.seed, iterations=iteration_count)
        recipe |= asdict(tracker_settings)
        checkpoint_path = get_checkpoint_path(cache, controller, dataset, recipe)
        tracker = train_tracker(dataset, tracker_settings, checkpoint_path)
        tracker_ports = lstm_tracker.INPUTS, lstm_tracker.OUTPUTS
        export_actor(tracker, tracker.state_size, path, controller, *tracker_ports, recipe)
    else:
        settings = scale_iterations(ActorSettings(request.seed), request.iteration_count)
        recipe |= asdict(settings)
        checkpoint_path = get_checkpoint_path(cache, controller, dataset, recipe)
        write_actor(train_actor(dataset, settings, checkpoint_path), dataset, path, recipe)
    return recipe


def mix_datasets(
    simulated: list[ObservationDataset],
    recorded: list[ObservationDataset],
    recorded_fraction: float = RECORDED_FRACTION,
) -> ObservationDataset:
    """Return both, with `recorded` repeated up to `recorded_fraction`. Raises `InputError`."""
    if not recorded and not simulated:
        raise InputError("there is nothing to train on", "give --sweep, or some --scenes")
    simulated_count = sum(len(dataset.focus) for dataset in simulated)
    recorded_count = simulated_count * recorded_fraction / (1 - recorded_fraction)
    repeat_count = max(round(recorded_count / max(len(recorded), 1)), 1)
    return ObservationDataset.concatenate(simulated + recorded * repeat_count)


def scale_iterations(settings: ActorSettings, total_count: int | None) -> ActorSettings:
    """Return `settings` with `total_count` iterations, divided between the stages as before."""
    if total_count is None:
        return settings
    scale = total_count / (settings.pretrain_iterations + settings.reinforce_iterations)
    pretrain_count = round(settings.pretrain_iterations * scale)
    return replace(
        settings,
        pretrain_iterations=pretrain_count,
        reinforce_iterations=total_count - pretrain_count,
    )


def get_checkpoint_path(
    cache: DatasetCache, name: str, dataset: ObservationDataset, recipe: dict[str, Any]
) -> Path:
    """Return a path that depends on the data and settings, so that a run resumes only itself."""
    digest = hashlib.sha256(dataset.values.tobytes() + json.dumps(recipe).encode()).hexdigest()
    return cache.directory / f"{name}-{digest[:12]}.pt"


def write_actor(
    network: ActorNetwork, dataset: ObservationDataset, path: Path, recipe: dict[str, Any]
) -> None:
    """Export `network`, with an approach to focus in the first scene as its self-test."""
    rows = []
    for index in 2, 8, 13:
        lens = 400 + float(dataset.defocus[0, index])
        rows.append([*dataset.values[0, index, 0], lens, lens, 0, *dataset.contrasts[0, index]])
    ports, samples = (actor.INPUTS, actor.OUTPUTS), torch.tensor(rows, dtype=torch.float32)
    exported = network.prepare_for_export()
    export_actor(network, network.state_size, path, "actor", *ports, recipe, samples, exported)

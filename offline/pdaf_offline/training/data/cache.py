"""The datasets of each training recipe, cached in the work directory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from pdaf_hw.module import load_module
from pdaf_offline.datasets.simulated_cases import (
    FIRST_SEED,
    Case,
    make_module_case,
    make_varied_case,
    reduce_resolution,
)
from pdaf_offline.training.data.observation_dataset import ObservationDataset
from pdaf_offline.training.data.rendering import (
    ACTOR_SPEC,
    PAPER_SPEC,
    TRACKER_SPEC,
    DatasetSpec,
    ImageScale,
    measure_sweep,
    render_case,
)
from pdaf_offline.workers import run_jobs

CACHE_VERSION = 3
PAPER_MODULE = "chan2019"
GRID_MODULES = ("imx708", "imx708", "imx519")
SCENES_PER_FILE = 1000
LEVELS_PER_SCENE = 2
KIND_PROBABILITIES = {None: 0.6, "two_depths": 0.2, "cluttered": 0.16, "point_lights": 0.04}
"""Most false locks are on scenes with several depths, so those are over-represented."""
SOFT_KIND_PROBABILITIES = {None: 0.5, "cluttered": 0.35, "slanted": 0.15}
FIRST_SOFT_SEED = 5_000_000
IMAGE_SCALE_PROBABILITIES: dict[ImageScale, float] = {
    "raw": 0.72,
    "binned": 0.08,
    "magnified": 0.08,
    "none": 0.12,
}
Choice = TypeVar("Choice")


def render_paper_scene(seed: int) -> ObservationDataset:
    return render_case(make_module_case(seed, load_module(PAPER_MODULE)), PAPER_SPEC)


def render_actor_scene(seed: int) -> ObservationDataset:
    rng = np.random.default_rng([seed, 6])
    return render_actor_case(make_varied_case(seed, _sample_choice(rng, KIND_PROBABILITIES)), rng)


def render_soft_scene(seed: int) -> ObservationDataset:
    """Return a scene that is blurred even at best focus, as through a poor lens."""
    rng = np.random.default_rng([seed, 7])
    case = make_varied_case(seed + FIRST_SOFT_SEED, _sample_choice(rng, SOFT_KIND_PROBABILITIES))
    return render_actor_case(reduce_resolution(case, 2 ** rng.uniform(1.3, 3.6)), rng)


def render_tracker_scene(seed: int) -> ObservationDataset:
    """Every fourth scene has a grid sensor, which `make_varied_case` seldom gives."""
    grid_module = GRID_MODULES[seed // 4 % len(GRID_MODULES)]
    case = make_varied_case(seed) if seed % 4 else make_module_case(seed, load_module(grid_module))
    return render_case(case, TRACKER_SPEC, LEVELS_PER_SCENE)


def render_actor_case(case: Case, rng: np.random.Generator) -> ObservationDataset:
    image_scale = _sample_choice(rng, IMAGE_SCALE_PROBABILITIES)
    # The centre alone may have another focus than the whole window.
    if image_scale == "magnified" and case.kind in ("two_depths", "cluttered", "slanted"):
        image_scale = "raw"
    return render_case(case, ACTOR_SPEC, LEVELS_PER_SCENE, image_scale)


def _sample_choice(rng: np.random.Generator, probabilities: dict[Choice, float]) -> Choice:
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


@dataclass(frozen=True)
class DatasetCache:
    directory: Path
    worker_count: int = 1

    def load_scenes(
        self, name: str, render: Callable[[int], ObservationDataset], scene_count: int
    ) -> list[ObservationDataset]:
        """Return `render` of the first `scene_count` training seeds, cached under `name`."""
        datasets = []
        for offset in range(0, scene_count, SCENES_PER_FILE):
            first = FIRST_SEED["training"] + offset
            seeds = range(first, first + min(SCENES_PER_FILE, scene_count - offset))
            path = self.directory / f"{name}-v{CACHE_VERSION}-{seeds.start}-{seeds.stop}.npz"
            if not path.exists():
                label = f"Rendering scenes, {offset} of {scene_count} done"
                rendered = run_jobs(render, seeds, label, self.worker_count)
                ObservationDataset.concatenate(rendered).save(path)
            datasets.append(ObservationDataset.load(path))
        return datasets

    def measure_sweeps(
        self, directories: Sequence[Path], profile: Path | None, spec: DatasetSpec
    ) -> list[ObservationDataset]:
        measure = partial(measure_sweep, profile=profile, spec=spec)
        if not directories:
            return []
        return run_jobs(measure, directories, "Measuring sweeps", self.worker_count)

"""The options that choose what the simulated camera sees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pdaf_hw.errors import InputError
from pdaf_hw.sim import SCENARIO_NAMES
from pdaf_service.cli.options.types import FILE

if TYPE_CHECKING:
    from pdaf_hw.module import Module
    from pdaf_hw.sim.moving_scene import MovingScene
    from pdaf_hw.sim.scene import Scene

DEFAULT_ELECTRONS = 600.0
MIN_ELECTRONS, MAX_ELECTRONS = 0.01, 5000.0

_OPTIONS = (
    click.option("--scene", "photograph", type=FILE, help="Simulate this photograph."),
    click.option(
        "--depth", type=FILE, help="Its depth: disparity as PFM, or distance as any image."
    ),
    click.option(
        "--scenario",
        type=click.Choice(SCENARIO_NAMES, case_sensitive=False),
        help="Simulate this moving scene.",
    ),
    click.option(
        "--electrons",
        type=float,
        help="The simulated signal per pixel: 1200 in daylight, 20 in dim light. [default: 600]",
    ),
)


@dataclass(frozen=True)
class SceneOptions:
    """The values of the options. Raises `InputError` if they conflict."""

    photograph: Path | None = None
    depth: Path | None = None
    scenario: str | None = None
    electrons: float | None = None

    def __post_init__(self) -> None:
        if self.depth and not self.photograph:
            raise InputError("--depth goes with --scene")
        if self.depth and self.scenario:
            raise InputError("--depth cannot be used with --scenario, which sets the depth")
        if self.electrons is not None and not MIN_ELECTRONS <= self.electrons <= MAX_ELECTRONS:
            raise InputError(
                f"--electrons must be from {MIN_ELECTRONS:g} to {MAX_ELECTRONS:g}, "
                f"got {self.electrons:g}"
            )

    @property
    def is_given(self) -> bool:
        """Whether the user set any option."""
        return self != SceneOptions()

    def make_scene(self, module: Module, seed: int, is_looped: bool = False) -> Scene | MovingScene:
        """Return the chosen scene, by default a procedural one. `is_looped` repeats a scenario."""
        from dataclasses import replace

        import numpy as np

        from pdaf_hw.sim.procedural import procedural_scene
        from pdaf_hw.sim.scenarios import make_scenario
        from pdaf_hw.sim.scene import load_photograph_scene

        electrons, scene = self.electrons or DEFAULT_ELECTRONS, None
        if self.photograph:
            depth = np.random.default_rng(seed).uniform(0.2, 0.8)
            scene = load_photograph_scene(self.photograph, self.depth, depth, electrons)
        if self.scenario:
            scenario = make_scenario(self.scenario, module, seed, scene, is_looped)
            return replace(scenario, electrons=electrons)
        return scene or procedural_scene(seed, "objects", electrons)


def add_scene_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to `command`, which receives them as `scene_options: SceneOptions`."""

    @wraps(command)
    def run_command(*args: Any, **options: Any) -> Any:
        values = [options.pop(name) for name in ("photograph", "depth", "scenario", "electrons")]
        return command(*args, scene_options=SceneOptions(*values), **options)

    decorated: Callable[..., Any] = run_command
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated

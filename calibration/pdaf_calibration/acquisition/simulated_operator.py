"""The simulated operator, who presents each target, and the defects that can be injected."""

from dataclasses import replace

import numpy as np

from pdaf_calibration.analysis.chart_checks import GRID_CHART_SLOPE, STANDARD_BAR_COUNT
from pdaf_calibration.procedure import Operator, Target
from pdaf_hw.module import Module
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.procedural import IMAGE_SIZE, make_blank_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scene import Layer, Scene

DARK_ELECTRONS = 2.0
DECENTRE = (0.08, -0.05)
DEAD_PIXEL_FRACTION = 0.02
BACKLASH_FRACTION = 0.07
"""Of the travel."""
FAINT_CONTRAST_FACTOR = 0.06
TILT_FRACTION = 0.3
"""The depth range of a tilted chart, as a fraction of the travel."""


def inject_defect(instance: ModuleInstance, defect: str | None) -> ModuleInstance:
    """Return `instance` with `defect`. A defect of the chart leaves it unchanged."""
    travel = abs(instance.macro_code - instance.infinity_code)
    match defect:
        case "stuck":
            return replace(instance, stuck=True)
        case "swapped":
            return replace(instance, swapped=True)
        case "decentred":
            return replace(instance, decentre=DECENTRE)
        case "dead-pixels":
            return replace(instance, hot_pixel_fraction=DEAD_PIXEL_FRACTION)
        case "backlash":
            return replace(instance, hysteresis_codes=BACKLASH_FRACTION * travel)
        case "ringing":
            return replace(instance, resonance_hz=25.0, settle_ms=500.0)
    return instance


def make_simulated_operator(rig: SimRig, defect: str | None = None, seed: int = 0) -> Operator:
    """Return an operator that sets `rig`'s scene to each target, with a chart's `defect`."""

    def present_target(target: Target) -> None:
        if target.dioptres is None or defect == "blank":
            rig.set_scene(make_blank_scene())
        else:
            depth = target.dioptres / rig.module.macro_dioptres
            rig.set_scene(make_calibration_chart(rig.module, depth, seed, defect))

    return present_target


def make_calibration_chart(
    module: Module, normalised_dioptres: float, seed: int, defect: str | None = None
) -> Scene:
    """Return the standard chart for `module`, whose position and bar widths `seed` varies."""
    rng, (width, height) = np.random.default_rng(seed), IMAGE_SIZE
    edge_count = 2 * STANDARD_BAR_COUNT
    edges = np.arange(edge_count) - rng.uniform(0, 2) + rng.uniform(-0.15, 0.15, edge_count)
    x = np.arange(width) + np.arange(height)[:, None] * (GRID_CHART_SLOPE if module.grid else 0)
    is_white = np.searchsorted(edges * width / STANDARD_BAR_COUNT, x) % 2
    radiance = np.where(is_white, 1.7, 0.3).astype(np.float32)
    chart = Scene((Layer(radiance, normalised_dioptres),))
    match defect:
        case "dark":
            return replace(chart, electrons=DARK_ELECTRONS)
        case "faint":
            faint = 1 + (radiance - 1) * np.float32(FAINT_CONTRAST_FACTOR)
            return Scene((Layer(faint, normalised_dioptres),))
        case "tilted":
            tilt = np.linspace(-0.5, 0.5, IMAGE_SIZE[0], dtype=np.float32)[None] * TILT_FRACTION
            return Scene((Layer(radiance, (normalised_dioptres + tilt).clip(0, 1)),))
    return chart

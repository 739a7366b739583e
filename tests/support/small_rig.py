"""Small simulated modules, which keep whole calibrations quick."""

from dataclasses import replace

import numpy as np
import tomli_w

from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import get_image_lattice
from pdaf_hw.sim import textures
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.on_chip_pdaf import get_counts_per_px
from pdaf_hw.sim.physics.optics import compute_crosstalk, get_blur_px_per_travel
from pdaf_hw.sim.procedural import make_blank_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scene import Layer, Scene
from pdaf_hw.sim.timing import DEFAULT_TIMING
from pdaf_hw.window import DEFAULT_WINDOW

OPTICS = {"infinity_code": 60, "macro_code": 540, "lens_range": [0, 600]}
DUAL = {
    "name": "small <dual>",
    "sensor": [640, 240],
    "dcc": -90,
    "layout": {
        "sensor": [640, 240],
        "tile": [2, 1],
        "left": [[0, 0]],
        "right": [[1, 0]],
        "shared_microlens": True,
    },
    **OPTICS,
}
SPARSE = {
    "name": "my-sensor",
    "sensor": [1920, 1080],
    "lens_range": [0, 1023],
    "infinity_code": 200,
    "macro_code": 700,
    "dcc": -300,
    "layout": {
        "sensor": [1920, 1080],
        "tile": [16, 16],
        "left": [[0, 0], [8, 8]],
        "right": [[0, 2], [8, 10]],
    },
}
GRID = {"name": "small grid", "sensor": [1280, 768], "grid": [16, 12], "dcc": -0.5, **OPTICS}
PLAIN = {"name": "small plain", "sensor": [960, 640], **OPTICS}


def make_small_rig(table=DUAL, seed=0, scene=None, timing=DEFAULT_TIMING, **truth):
    module = Module.model_validate(table)
    instance = replace(ModuleInstance.make_random(module, seed), **truth)
    return SimRig(module, scene or make_blank_scene(), instance, seed=seed, timing=timing)


def make_grain_scene(normalised_dioptres, electrons=1200.0):
    radiance = (
        textures.make_fractal_noise(np.random.default_rng(0), (320, 240), 0.0).clip(-2, 2) / 3 + 1
    )
    return Scene((Layer(radiance, normalised_dioptres),), electrons)


def write_module(directory, table=DUAL):
    path = directory / "small module é.toml"
    path.write_text(tomli_w.dumps(table))
    return path


def get_failure_messages(checks):
    return [check.hint.partition(":")[0] for check in checks if check.hint]


def compute_geometric_dcc(rig):
    """Return the DCC of the simulated optics in the default window, for equal PD gains."""
    module, instance = rig.module, rig.instance
    crosstalk = compute_crosstalk(module, instance, get_image_lattice(module, DEFAULT_WINDOW))
    shift = get_blur_px_per_travel(module, instance) * instance.separation
    layout = module.layout
    shift *= layout.pairs / layout.tile[0] if layout else get_counts_per_px(module)
    return (instance.infinity_code - instance.macro_code) / shift / (1 - 2 * crosstalk.mean())

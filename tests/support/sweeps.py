"""Small simulated sweeps on disk."""

from dataclasses import replace

from pdaf_hw.layout import Layout
from pdaf_hw.module import load_module
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.timing import FOCAL_STACK_TIMING
from pdaf_hw.storage.sweep import SweepManifest, SweepWriter


def make_small_module():
    """Return the paper's layout and optics, on a quarter of its sensor."""
    module = load_module("chan2019")
    layout = Layout(**module.layout.model_dump() | {"sensor": (1640, 1232)})
    return module.model_copy(update={"sensor": layout.sensor, "layout": layout})


def write_sweep(directory, seed=0, step=20, **defects):
    """Return the true in-focus code."""
    module = make_small_module()
    instance = replace(
        ModuleInstance.make_typical(module),
        frame_delay=0,
        settle_ms=0.1,
        hysteresis_codes=0,
        **defects,
    )
    with SimRig(
        module, procedural_scene(seed, "objects", 800), instance, timing=FOCAL_STACK_TIMING
    ) as rig:
        writer = SweepWriter(directory, SweepManifest.from_module(module, rig.in_focus_code()))
        for code in range(0, 601, step):
            rig.lens.move(code)
            writer.add_frame(code, rig.camera.capture())
        writer.write_manifest()
        return rig.in_focus_code()

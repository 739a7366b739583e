"""Fine-tune the shipped actor for a simulated module far outside its training range.

The module's PD pixels focus 12% of the range away from its imaging pixels, ten times the deviation
in training, and its profile does not say so.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from pdaf_hw.module import load_module
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.timing import FOCAL_STACK_TIMING
from pdaf_hw.storage.sweep import SweepManifest, SweepWriter
from pdaf_offline.datasets.simulated_cases import AROUND_WINDOW, FIRST_SEED

MODULE = "chan2019"


def write_sweep(directory, seed):
    module = load_module(MODULE)
    instance = replace(
        ModuleInstance.make_typical(module),
        pd_focus_error=0.12,
        frame_delay=0,
        settle_ms=0.1,
        hysteresis_codes=0,
    )
    scene = procedural_scene(seed, "objects", 600, AROUND_WINDOW)
    with SimRig(module, scene, instance, seed=seed, timing=FOCAL_STACK_TIMING) as rig:
        writer = SweepWriter(directory, SweepManifest.from_module(module, rig.in_focus_code()))
        for code in range(0, 601, 20):
            rig.lens.move(code)
            writer.add_frame(code, rig.camera.capture())
        writer.write_manifest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=16)
    sweep_count = parser.parse_args().sweeps
    with tempfile.TemporaryDirectory() as directory:
        for index in range(sweep_count):
            write_sweep(Path(directory, "sweeps", f"{index:02}"), FIRST_SEED["validation"] + index)
        options = "--module", MODULE, "--sweep", "sweeps", "--init", "shipped", "--json"
        start_s = time.monotonic()
        output = subprocess.check_output(
            [Path(sys.executable).with_name("pdaf-offline"), "train", *options], cwd=directory
        )
    report = json.loads(output)
    summary = {name: report[name] for name in ("before", "after")}
    print(json.dumps(summary | {"seconds": round(time.monotonic() - start_s)}))


if __name__ == "__main__":
    main()

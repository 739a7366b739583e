"""Calibrate simulated modules with hidden parameters, and compare the profiles with the truth.

    python benchmarks/calibration.py [--units 200] [--module NAME]... [--workers N] [--quick]

Exits 1 unless at least 99% of the good modules pass, every injected defect is named, and no passed
profile's DCC is more than 5% off. The true DCC comes from the simulator's parameters, not from any
estimator.
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice

import numpy as np

from pdaf_calibration.acquisition.simulated_operator import inject_defect, make_simulated_operator
from pdaf_calibration.procedure import calibrate_module
from pdaf_calibration.profile import compute_window_mean
from pdaf_hw.module import Module, list_built_in_modules, load_module
from pdaf_hw.sensor.raw_buffer import get_image_lattice
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.on_chip_pdaf import get_counts_per_px
from pdaf_hw.sim.physics.optics import compute_crosstalk, get_blur_px_per_travel
from pdaf_hw.sim.procedural import make_blank_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.window import DEFAULT_WINDOW

MY_SENSOR = {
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
"""The example of docs/hardware.md."""
HINT_OF_DEFECT = {
    "stuck": "lens did not move",
    "swapped": "left and right are swapped",
    "decentred": "decentred sensor",
    "dead-pixels": "too many dead PD pixels",
    "backlash": "lens sticks or has backlash",
    "ringing": "lens rings or creeps",
    "blank": "no texture",
    "dark": "too dark",
    "faint": "chart is too faint",
    "tilted": "target is not planar",
}
MIN_PASS_FRACTION, MAX_DCC_ERROR = 0.99, 0.05


def get_module(name):
    return Module.model_validate(MY_SENSOR) if name == "my-sensor" else load_module(name)


def is_applicable(defect, module):
    if defect == "dead-pixels":
        return module.layout is not None
    return defect not in ("swapped", "faint", "tilted") or bool(module.layout or module.grid)


def compute_true_dcc(rig):
    """Return the codes per unit of the sensor's output, for a centroid shift in the window."""
    module, instance = rig.module, rig.instance
    lattice = get_image_lattice(module, DEFAULT_WINDOW)
    crosstalk = compute_crosstalk(module, instance, lattice).mean()
    shift = get_blur_px_per_travel(module, instance) * instance.separation * (1 - 2 * crosstalk)
    if module.layout:
        shift *= module.layout.pairs / module.layout.tile[0]
    else:
        # The simulated chip divides by the mean of the two sides' gradients, so its output scales
        # with their gain imbalance. A correct DCC includes that factor.
        flat = np.ones((lattice.rows, lattice.columns), np.float32)
        left, right = (
            rig.camera.sensor.digitise(lattice, side, flat, 1000, 0 * flat) - module.black_level
            for side in ("left", "right")
        )
        shift *= get_counts_per_px(module) * 2 * left.mean() / (left.mean() + right.mean())
    travel = instance.macro_code - instance.infinity_code
    return float(travel / shift * (1 if instance.swapped else -1))


def calibrate_instance(case):
    name, seed, defect = case
    module, started_s = get_module(name), time.process_time()
    instance = inject_defect(ModuleInstance.make_random(module, seed), defect)
    with SimRig(module, make_blank_scene(), instance, seed=seed) as rig:
        result = calibrate_module(rig.camera, rig.lens, make_simulated_operator(rig, defect, seed))
    hints = [
        f"{check.name} · {check.summary} · {check.hint}" for check in result.checks if check.hint
    ]
    row = {"module": name, "seed": seed, "defect": defect, "passed": result.is_passed}
    row |= {"hints": hints, "cpu_s": time.process_time() - started_s}
    if not result.is_passed:
        return row
    profile, travel = result.profile, abs(instance.macro_code - instance.infinity_code)
    if module.layout or module.grid:
        dcc = compute_window_mean(profile.dcc, DEFAULT_WINDOW)
        offset_codes = -dcc * compute_window_mean(profile.phase_offset, DEFAULT_WINDOW)
        row["dcc_error"] = dcc / compute_true_dcc(rig) - 1
        row["offset_error"] = offset_codes / travel - instance.pd_focus_error
    return row | {
        "infinity_error": (profile.infinity_code - instance.infinity_code) / travel,
        "macro_error": (profile.macro_code - instance.macro_code) / travel,
        "hysteresis_error": (profile.hysteresis_codes - instance.hysteresis_codes) / travel,
        "latency_error_ms": profile.lens_latency_ms - rig.coil.latency_ns / 1e6,
    }


def summarise_rows(rows):
    good = [row for row in rows if not row["defect"]]
    summary = {
        "good": len(good),
        "passed": sum(row["passed"] for row in good),
        "false_alarms": sum(bool(row["hints"]) for row in good),
    }
    errors = ("dcc", "offset", "infinity", "macro", "hysteresis")
    for key in (*(f"{name}_error" for name in errors), "latency_error_ms", "cpu_s"):
        if sizes := [abs(row[key]) for row in rows if key in row]:
            summary[key] = {"median": round(np.median(sizes), 4), "worst": round(max(sizes), 4)}
    for defect, hint in HINT_OF_DEFECT.items():
        if injected := [row for row in rows if row["defect"] == defect]:
            summary[defect] = {
                "injected": len(injected),
                "named": sum(is_defect_named(row, hint) for row in injected),
                "rejected": sum(not row["passed"] for row in injected),
            }
    return summary


def is_defect_named(row, hint):
    return any(hint in text for text in row["hints"])


def is_unexpected(row):
    if abs(row.get("dcc_error", 0)) > MAX_DCC_ERROR:
        return True
    return (
        not is_defect_named(row, HINT_OF_DEFECT[row["defect"]])
        if row["defect"]
        else bool(row["hints"])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--module", action="append", help="repeats; default: all, in turn")
    parser.add_argument("--units", type=int, default=200, help="good modules")
    parser.add_argument("--defective", type=int, default=9, help="modules with each defect")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--quick", action="store_true", help="9 good modules, 1 with each defect")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    good_count, defective_count = (9, 1) if options.quick else (options.units, options.defective)
    names = options.module or ["my-sensor", *list_built_in_modules()]
    pairs = [(name, None) for name in islice(cycle(names), good_count)]
    for index, defect in enumerate(HINT_OF_DEFECT):
        eligible = [name for name in names if is_applicable(defect, get_module(name))]
        pairs += [
            (name, defect) for name in islice(cycle(eligible), index, index + defective_count)
        ]
    cases = [(name, options.first_seed + n, defect) for n, (name, defect) in enumerate(pairs)]
    with ProcessPoolExecutor(options.workers) as executor:
        rows = list(executor.map(calibrate_instance, cases))

    summary = summarise_rows(rows)
    unexpected = list(filter(is_unexpected, rows))
    is_met = summary["passed"] >= MIN_PASS_FRACTION * good_count and not any(
        row["defect"] or abs(row.get("dcc_error", 0)) > MAX_DCC_ERROR for row in unexpected
    )
    if options.json:
        print(json.dumps(summary | {"met": is_met, "rows": rows}))
    else:
        for key, value in summary.items():
            print(f"{key:<18} {json.dumps(value)}")
        for row in unexpected:
            print("unexpected:", json.dumps(row, ensure_ascii=False))
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()

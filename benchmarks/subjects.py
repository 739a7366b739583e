"""Subject selection and window tracking through the engine, on simulated scenes.

Selection: a wall, a card at the centre and a nearer card at the side, triggered from several lens
positions. Tracking: the `crossing` scenario in continuous mode, with and without the tracker.
"""

import argparse
import os
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from pdaf import AutofocusEngine
from pdaf_hw.module import load_module
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scenarios import make_scenario
from pdaf_hw.sim.scene import Layer, Scene
from pdaf_hw.window import WeightedWindow, Window
from pdaf_models.observation import MISS_UNITS
from pdaf_offline.datasets.simulated_cases import FIRST_SEED
from pdaf_offline.workers import run_jobs
from pdaf_service.cli.runner import print_json
from pdaf_service.subjects.selection import Priority

MODULES = ("chan2019", "imx708")
WINDOW = Window(0.125, 0.25, 0.75, 0.5)
EXPECTED_LAYER = {Priority.LARGEST: 0, Priority.CENTRE: 1, Priority.NEAREST: 2, None: None}
START_COUNT = 4
DIM_ELECTRONS = 75
SUBJECT_SIZE = (0.24, 0.3)
"""Smaller than the scenario's subject, so that it leaves a fixed window."""


def make_three_subject_scene(seed):
    rng = np.random.default_rng(seed)
    depths = np.sort(rng.uniform(0, 0.6, 3)) + np.array([0, 0.2, 0.4])
    centre = Window.from_centre(0.5, 0.5, rng.uniform(0.22, 0.28), rng.uniform(0.3, 0.38))
    side = Window.from_centre(rng.choice([0.21, 0.79]), rng.uniform(0.4, 0.6), 0.17, 0.25)
    layers = []
    for index, (card, depth) in enumerate(zip((None, centre, side), depths, strict=True)):
        kind = rng.choice(["objects", "grain", "print"], p=[0.6, 0.25, 0.15])
        source = procedural_scene(3 * seed + index, kind, covers=Window(0, 0, 0.5, 0.5))
        radiance, opacity = source.layers[0].radiance, None
        if card:
            opacity = np.zeros_like(radiance)
            opacity[card.get_cell_slices(*radiance.shape[::-1])] = 1
        layers.append(Layer(radiance, float(depth), opacity))
    return Scene(tuple(layers), source.electrons)


def step_engine(engine, rig):
    with rig.camera.capture() as frame:
        result = engine.process(frame)
    if result.lens_code != rig.lens.position:
        rig.lens.move(result.lens_code)
        engine.record_move(result.lens_code, rig.camera.get_time_ns())
    return result


def run_selection(job):
    """Return `(group, metrics)` for each trigger on one scene."""
    module_name, seed, controller = job
    module, scene, samples = load_module(module_name), make_three_subject_scene(seed), []
    signal_level = "dim" if scene.electrons < DIM_ELECTRONS else "lit"
    with SimRig(module, scene, seed=seed) as rig:
        codes = np.array(
            [rig.instance.get_code_at(item.normalised_dioptres) for item in scene.layers]
        )
        for priority, expected in EXPECTED_LAYER.items():
            outcomes = []
            for start in np.linspace(
                rig.instance.infinity_code, rig.instance.macro_code, START_COUNT
            ):
                rig.lens.move(round(start))
                for _ in range(4):
                    rig.camera.capture().close()
                engine = AutofocusEngine(module, lens_code=round(start), controller=controller)
                engine.set_windows([WeightedWindow(WINDOW)])
                engine.set_priority(priority)
                engine.trigger()
                frame_count = 1
                while (result := step_engine(engine, rig)).state == "scanning":
                    frame_count += 1
                errors = (
                    np.abs(codes - result.lens_code) * engine.pipeline.lens_scale.units_per_code
                )
                outcomes.append((int(errors.argmin()), errors.min(), result.state, frame_count))
            ((usual, _),) = Counter(outcome[0] for outcome in outcomes).most_common(1)
            for layer, error, state, frame_count in outcomes:
                metrics = {
                    "same_choice": layer == usual,
                    "focused": state == "focused",
                    "focused_on_no_subject": state == "focused" and error > MISS_UNITS,
                    "frames": frame_count,
                }
                if priority:
                    metrics["expected_subject"] = layer == expected and error <= MISS_UNITS
                samples.append((f"{module_name} {signal_level} priority={priority}", metrics))
    return samples


def run_tracking(job):
    """Return `(group, metrics)` for each frame after the subject starts to move."""
    module_name, seed, controller = job
    module, samples = load_module(module_name), []
    scene = make_scenario("crossing", module, seed)
    subject = replace(scene.layers[-1], size=SUBJECT_SIZE)
    scene = replace(scene, layers=(scene.layers[0], subject))
    left, top, right, bottom = scene.get_layer_bounds(subject, 0.0)
    size = 0.8 * (right - left), 0.8 * (bottom - top)
    window = Window.from_centre((left + right) / 2, (top + bottom) / 2, *size)
    for is_tracked in (True, False):
        with SimRig(module, scene, seed=seed) as rig:
            engine = AutofocusEngine(module, lens_code=rig.lens.position, controller=controller)
            engine.set_windows([WeightedWindow(window)])
            engine.set_controls({"AfMode": 2, "AfTrackWindow": is_tracked})
            time_s = 0.0
            while time_s < scene.motion_interval_s[1]:
                result = step_engine(engine, rig)
                time_s = rig.camera.last_exposure.centre_time_s
                if time_s < scene.motion_interval_s[0]:
                    continue
                left, top, right, bottom = scene.get_layer_bounds(subject, time_s)
                x, y = result.selection.window.centre
                true_code = rig.instance.get_code_at(float(subject.normalised_dioptres(time_s)))
                error = engine.pipeline.lens_scale.to_units(true_code) - result.observation.lens
                metrics = {
                    "window_on_subject": left < x < right and top < y < bottom,
                    "reported_lost": result.selection.tracking_state == "lost",
                    "within_tolerance": abs(error) <= MISS_UNITS,
                }
                samples.append((f"{module_name} crossing tracked={is_tracked}", metrics))
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=20, help="for each module and part")
    parser.add_argument("--quick", dest="scenes", action="store_const", const=4)
    parser.add_argument("--split", choices=FIRST_SEED, default="test")
    parser.add_argument("--part", choices=["selection", "tracking"], help="default: both")
    parser.add_argument("--controller", default="actor")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds = range(FIRST_SEED[options.split], FIRST_SEED[options.split] + options.scenes)
    jobs = [(module, seed, options.controller) for module in MODULES for seed in seeds]
    for part, function in (("selection", run_selection), ("tracking", run_tracking)):
        if options.part not in (None, part):
            continue
        groups = defaultdict(list)
        for samples in run_jobs(function, jobs, part, options.workers):
            for group, metrics in samples:
                groups[group].append(metrics)
        for group, rows in sorted(groups.items()):
            means = {key: round(float(np.mean([row[key] for row in rows])), 3) for key in rows[0]}
            print_json({"group": group, "samples": len(rows), **means})


if __name__ == "__main__":
    main()

"""Time and peak memory of each command and API call, on usual and on tenfold inputs.

The daemon's commands are timed by daemon.py, and the light field's by lightfield.py.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import click
import numpy as np
from measuring import run_measured
from PIL import Image

import pdaf
from pdaf_calibration.profile import Profile
from pdaf_hw.module import load_module
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_models import measure_phase, measure_phase_grid
from pdaf_service.autofocus import Autofocus
from pdaf_service.controller import make_controller
from pdaf_service.recording.recorder import Recorder

LARGE_MODULE = """name = "80mp"
sensor = [10368, 7776]
[layout]
sensor = [10368, 7776]
tile = [16, 16]
left = [[0, 0], [8, 8]]
right = [[0, 2], [8, 10]]
"""
PAIR_SIZES = {"usual": (768, 512), "tenfold": (2432, 1616), "24mp": (6000, 4000)}
SWEEP = "pdaf sweep --sim --sim-chart --image window"
# In order: a later command may read what an earlier one wrote.
COMMANDS = {
    "help": "pdaf --help",
    "ctl help": "pdaf ctl --help",
    "offline help": "pdaf-offline --help",
    "demo": "pdaf demo",
    "demo, grid sensor": "pdaf demo --module imx708",
    "doctor": "pdaf doctor --sim",
    "phase, 0.4 MP pair": "pdaf phase usual-l.tif usual-r.tif",
    "phase, 4 MP pair": "pdaf phase tenfold-l.tif tenfold-r.tif",
    "phase, 24 MP pair": "pdaf phase 24mp-l.tif 24mp-r.tif",
    "phase, 24 MP pair, 96x64 grid": "pdaf phase 24mp-l.tif 24mp-r.tif --grid 96x64",
    "phase, 8 MP raw": "pdaf phase --raw usual.raw --layout chan2019",
    "phase, 80 MP raw": "pdaf phase --raw tenfold.raw --layout tenfold.toml",
    "phase, 80 MP raw, 96x64 grid": "pdaf phase --raw tenfold.raw --layout tenfold.toml "
    "--grid 96x64",
    "sweep, 61 positions": f"{SWEEP} --step 10 --out usual",
    "calibrate, 61 positions": "pdaf calibrate --sweep usual --out usual.json",
    "focus, 61 positions": "pdaf focus --sweep usual --start 0 --start 600",
    "sweep, 601 positions": f"{SWEEP} --step 1 --out long",
    "calibrate, 601 positions": "pdaf calibrate --sweep long --out long.json",
    "focus, 601 positions": "pdaf focus --sweep long --start 0 --start 600",
    "calibrate, live": "pdaf calibrate --sim --out live.json",
    "layout": "pdaf layout --sim --out layout.toml",
    "fieldtest, 20 trials": "pdaf fieldtest --sim --trials 20 --out field-usual",
    "fieldtest, 200 trials": "pdaf fieldtest --sim --trials 200 --out field-long",
    "replay, 300 frames": "pdaf replay usual.mcap",
    "replay, 3000 frames": "pdaf replay long.mcap",
    "replay, 3000 frames, export": "pdaf replay long.mcap --html long.html --csv long.csv",
}
SLOW_COMMANDS = ("601", "200 trials", "live", "layout")


def make_pair(width, height):
    coarse = np.random.default_rng(0).uniform(100, 900, (height // 8, width // 8))
    image = Image.fromarray(coarse.astype(np.float32)).resize((width, height))
    left = np.asarray(image).clip(0, 1023).astype(np.uint16)
    return left, np.roll(left, 2, axis=1)


def make_raw_buffer(module):
    width, height = module.sensor
    return np.random.default_rng(0).integers(256, size=width * height * 5 // 4, dtype=np.uint8)


def write_inputs(directory, command_lines):
    """Write the input files that `command_lines` name."""
    text = " ".join(command_lines)
    for name, size in PAIR_SIZES.items():
        if f"{name}-l.tif" in text:
            for side, pixels in zip("lr", make_pair(*size), strict=True):
                Image.fromarray(pixels).save(directory / f"{name}-{side}.tif")
    (directory / "tenfold.toml").write_text(LARGE_MODULE)
    for name, module in ("usual", "chan2019"), ("tenfold", directory / "tenfold.toml"):
        if f"{name}.raw" in text:
            make_raw_buffer(load_module(module)).tofile(directory / f"{name}.raw")
    for name, frame_count in ("usual", 300), ("long", 3000):
        if f"{name}.mcap" in text:
            write_recording(directory / f"{name}.mcap", frame_count)


def write_recording(path, frame_count):
    """Record continuous mode on a grid sensor whose subject moves back and forth."""
    engine = pdaf.AutofocusEngine("imx708")
    engine.set_controls({"AfMode": 2})
    confidence = np.full(engine.module.grid[::-1], 300)
    with Recorder(
        path.parent, quota_bytes=1 << 30, ring_step_count=frame_count, continuous=False
    ) as recorder:
        recorder.attach(engine, "actor", None)
        for sequence in range(frame_count):
            defocus = 700 + 100 * np.sin(sequence / 30) - engine.controller.target
            phase = np.full(confidence.shape, defocus / engine.module.dcc)
            engine.process_frame(sequence, sequence * 33_333_333, grid=(phase, confidence))
        file_name = recorder.save().result()
    (path.parent / file_name).rename(path)


def make_frame_call(engine, **pixels):
    """Return a function that gives `engine` the first frame of a cycle."""
    sequences = iter(range(sys.maxsize))

    def process_frame():
        sequence = next(sequences)
        engine.set_controls({"AfTrigger": 0})
        engine.process_frame(sequence, sequence * 33_333_333, **pixels)

    return process_frame


def list_api_calls(directory):
    """Yield (label, function)."""
    yield "load_module", lambda: load_module("chan2019")
    yield "AutofocusEngine", lambda: pdaf.AutofocusEngine("chan2019")
    for scale, name in ("usual", "chan2019"), ("tenfold", directory / "tenfold.toml"):
        module = load_module(name)
        left, right = pair = make_pair(*module.layout.assembled_size)
        image = make_pair(module.sensor[0] // 4, module.sensor[1] // 4)[0]
        yield f"measure_phase, {scale}", lambda pair=pair: measure_phase(*pair)
        yield f"measure_phase_grid, {scale}", lambda pair=pair: measure_phase_grid(*pair, 8, 6)
        engine = pdaf.AutofocusEngine(module)
        call = make_frame_call(engine, left=left, right=right)
        yield f"process_frame, arrays, {scale}", call
        engine = pdaf.AutofocusEngine(module, controller="contrast")
        yield f"process_frame, image, {scale}", make_frame_call(engine, image=image)
        engine = pdaf.AutofocusEngine(module)
        call = make_frame_call(engine, raw=make_raw_buffer(module), format="SRGGB10_CSI2P")
        yield f"process_frame, raw, {scale}", call
    engine = pdaf.AutofocusEngine("chan2019")
    for count in 1, 10:
        windows = [(300 * index, 900, 280, 400) for index in range(count)]
        controls = {"AfMetering": 1, "AfWindows": windows}
        yield f"set_controls, {count} windows", lambda c=controls: engine.set_controls(c)
    yield "procedural_scene", lambda: procedural_scene(0, "objects", 600)
    module = load_module("chan2019")
    with SimRig(module) as rig:
        controller = make_controller("actor", Profile.nominal(module), rig.lens.position)
        autofocus = Autofocus(module, controller, rig.lens)
        yield "Autofocus.cycle, simulated", lambda: list(autofocus.cycle(rig.camera))


@click.command()
@click.option("--only", default="", help="Run the labels that contain this, or 'api'.")
@click.option("--quick", is_flag=True, help="Skip the commands that take tens of seconds.")
@click.option("--json", "as_json", is_flag=True)
def main(only, quick, as_json):
    commands = {
        label: line
        for label, line in COMMANDS.items()
        if only in label and not (quick and any(word in label for word in SLOW_COMMANDS))
    }
    results = {}

    def report_result(label, text, **values):
        results[label] = values
        click.echo(f"{label:40}{text}", err=as_json)

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_inputs(directory, commands.values())
        for label, line in commands.items():
            program, *arguments = shlex.split(line)
            command = [Path(sys.executable).with_name(program), *arguments]
            _, seconds, cpu_s, peak_mb = run_measured(command, cwd=name, stderr=subprocess.DEVNULL)
            text = f"{seconds:9.2f} s{cpu_s:8.2f} s CPU{peak_mb:7.0f} MB"
            report_result(label, text, seconds=seconds, cpu_seconds=cpu_s, peak_mb=peak_mb)
        for label, function in list_api_calls(directory) if only in ("", "api") else ():
            seconds = float(
                np.median(timeit.repeat(function, timer=time.process_time, number=1, repeat=9))
            )
            report_result(label, f"{seconds * 1000:9.2f} ms CPU", cpu_seconds=seconds)
    if as_json:
        click.echo(json.dumps(results))


if __name__ == "__main__":
    main()

"""Every file that the last release wrote opens whole."""

import json
import shutil
import tomllib

import numpy as np
import pytest
from mcap.reader import make_reader
from PIL import Image

from pdaf import AutofocusEngine
from pdaf_calibration.profile import Profile
from pdaf_hw.module import load_module
from pdaf_hw.storage.sweep import Sweep, assemble_planes
from pdaf_hw.window import FULL_FRAME
from pdaf_service.daemon.config import load_config
from pdaf_service.recording.mcap_io import RecordingReader
from pdaf_service.recording.reading import read_messages
from pdaf_service.recording.replay import replay_recording
from pdaf_service.recording.table import export_csv
from pdaf_service.recording.timeline import render_timeline

PROFILES = {"profile.json": "chan2019", "profile-imx708.json": "imx708"}
RECORDINGS = {"recording.mcap": None, "recording-own-actor.mcap": "actor.onnx"}


@pytest.fixture(scope="module")
def released(shared_data):
    return shared_data / "released-a8b3040"


def assert_contains(loaded, stored):
    """Assert that every value of the JSON or TOML table `stored` is in `loaded`."""
    for key, value in stored.items():
        if isinstance(value, dict):
            assert_contains(loaded[key], value)
        else:
            assert loaded[key] == value, key


def test_every_released_file_is_covered(released):
    others = {"actor.onnx", "config.toml", "lightfield", "module.toml", "sweep"}
    assert {path.name for path in released.iterdir()} == {*PROFILES, *RECORDINGS, *others}


def test_the_module_opens(released):
    path = released / "module.toml"
    assert_contains(load_module(str(path)).model_dump(mode="json"), tomllib.loads(path.read_text()))


@pytest.mark.parametrize(("name", "module_name"), PROFILES.items())
def test_a_profile_opens(released, name, module_name):
    profile = Profile.load(released / name, load_module(module_name))
    assert_contains(profile.model_dump(mode="json"), json.loads((released / name).read_text()))


def test_the_configuration_opens_with_its_profile_and_actor(released):
    config = load_config(released / "config.toml", {})
    stored = tomllib.loads((released / "config.toml").read_text())
    for key in ("profile", "model"):
        stored["focus"][key] = str(released / stored["focus"][key])
    assert_contains(config.model_dump(mode="json", by_alias=True), stored)
    engine = AutofocusEngine(config.camera.module, config.focus.profile, model=config.focus.model)
    assert engine.profile.dcc_measured


def test_the_sweep_opens_with_every_pixel(released):
    sweep = Sweep(released / "sweep")
    assert sweep.codes == list(range(0, 601, 40))
    for code in sweep.codes:
        sides = [released / "sweep" / side / f"{code:04}.png" for side in ("left", "right")]
        planes = sweep.get_frame(code).read_planes(FULL_FRAME)
        np.testing.assert_array_equal(assemble_planes(planes), [Image.open(path) for path in sides])


def test_the_actor_focuses_on_the_sweep(released, run_cli):
    arguments = "--sweep", "sweep", "--model", "actor.onnx", "--profile", "profile.json"
    process = run_cli("pdaf", "focus", *arguments, "--start", 0, 600, "--json", cwd=released)
    first, second = map(json.loads, process.stdout.splitlines())
    assert first["state"] == second["state"] == "focused"
    assert abs(first["final"] - second["final"]) <= 40


def test_the_light_field_opens(released, tmp_path):
    from pdaf_offline.lightfield import load_light_field

    field = load_light_field(shutil.copytree(released / "lightfield", tmp_path / "field"))
    assert (len(field.views), field.geometry.focal_px, field.geometry.baseline_m) == (9, 420, 0.004)


@pytest.mark.parametrize(("name", "model_name"), RECORDINGS.items())
def test_a_recording_opens_replays_and_exports(released, tmp_path, name, model_name):
    path = released / name
    with path.open("rb") as file:
        stored = [json.loads(message.data) for _, _, message in make_reader(file).iter_messages()]
    stored_steps = [content for content in stored if "decision" in content]
    entries = list(read_messages(RecordingReader(path)))
    steps = [entry.content for entry in entries if entry.topic == "step"]
    assert len(entries) == len(stored)
    for step, stored_step in zip(steps, stored_steps, strict=True):
        assert_contains(step.model_dump(mode="json", by_alias=True), stored_step)

    replayed = []
    report = replay_recording(
        path,
        model=model_name and released / model_name,
        on_step=lambda _, decision: replayed.append(decision),
    )
    assert (report.format, report.frame_count, report.cycle_count) == (1, len(steps), 1)
    assert report.differing_count == sum(
        (step.decision.target, step.decision.state) != (decision.target, decision.state)
        for step, decision in zip(steps, replayed, strict=True)
    )
    assert replayed[-1].target == pytest.approx(steps[-1].decision.target, abs=25)
    assert export_csv(path, tmp_path / "run.csv") == render_timeline(path)[1] == len(steps)

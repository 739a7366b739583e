import json
from contextlib import contextmanager

import click
import numpy as np
import pytest
from PIL import Image
from support.cli_runner import invoke_command
from support.reference_sweeps import ReferenceOptics, write_sweep
from support.small_rig import make_grain_scene, make_small_rig, write_module

from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.storage.sweep import Sweep
from pdaf_service.cli.options.hardware import Hardware


def test_a_sweep_calibrates_and_its_profile_focuses_another(run_cli, tmp_path):
    optics = {"columns_over_range": -6, "offset_columns": 0.4}
    chart = write_sweep(tmp_path / "chart é", ReferenceOptics(**optics, focus=140, target="bars"))
    other = write_sweep(tmp_path / "other", ReferenceOptics(**optics, focus=420, seed=1))
    profile = tmp_path / "profile.json"
    result = run_cli("pdaf", "calibrate", "--sweep", chart, "--out", profile, "--json")
    assert (result.returncode, json.loads(result.stdout)["passed"]) == (0, True)
    options = "--profile", profile, "--start", 60, "--json"
    focused = json.loads(run_cli("pdaf", "focus", "--sweep", other, *options).stdout)
    assert focused["state"] == "focused"
    assert focused["lens"][-1] == pytest.approx(420, abs=13)


def test_a_failed_run_exits_1_and_never_replaces_a_good_profile(run_cli, tmp_path):
    blank = write_sweep(tmp_path / "<b>&", ReferenceOptics(target="blank", step=60))
    profile, report = tmp_path / "profile.json", tmp_path / "report.html"
    Profile.nominal(Sweep(blank).module).save(profile)
    before = profile.read_text()
    result = run_cli(
        "pdaf", "calibrate", "--sweep", blank, "--out", profile, "--report", report, "--json"
    )
    record = json.loads(result.stdout)
    assert (result.returncode, record["passed"], profile.read_text()) == (1, False, before)
    assert record["checks"][-1]["cause"].startswith("no texture")
    assert "&lt;b&gt;&amp;" in report.read_text(encoding="utf-8")


def test_steps_run_alone_add_up_and_another_layout_is_refused(tmp_path):
    module, out = write_module(tmp_path), tmp_path / "profile.json"
    for step in ("flat", "DCC"):
        result = invoke_command(
            "calibrate", "--sim", "--module", module, "--step", step, "--out", out
        )
        assert result.return_value == 0
    profile = Profile.load(out, load_module(module))
    assert profile.left_gain and profile.dcc_measured
    with pytest.raises(InputError, match="another PD layout"):
        invoke_command("calibrate", "--sim", "--step", "flat", "--out", out)


def test_on_hardware_it_asks_for_each_target_unless_unattended(tmp_path, monkeypatch):
    rig = make_small_rig(scene=make_grain_scene(0.8))
    monkeypatch.setattr(Hardware, "open", contextmanager(lambda _: iter([(rig.camera, rig.lens)])))
    live = "calibrate", "--module", write_module(tmp_path), "--out", tmp_path / "profile.json"
    prompted = invoke_command(*live, "--step", "macro", "--near-m", 0.125, input="\n")
    assert prompted.return_value == 0 and "12 cm away" in prompted.output
    unattended = invoke_command(*live, "--step", "motion", "--unattended")
    assert unattended.return_value == 0 and "Enter" not in unattended.output
    with pytest.raises(InputError, match="cannot change the target"):
        invoke_command(*live, "--unattended")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("calibrate --sim --out nowhere/p.json", "nowhere does not exist"),
        ("calibrate --sim --out .", "is a directory"),
        ("calibrate --sim --out p --report p", "two different outputs"),
        ("calibrate --sim --out p --step gain", "no step 'gain'"),
        ("calibrate --sim --out p --far-m 0.15", "twice as far"),
        ("calibrate --sim --out p --near-m nan", "not a finite number"),
        ("calibrate --sim --sweep . --out p", "--sweep takes no"),
        ("calibrate --sweep . --out p", "not a sweep"),
        ("calibrate --sim --out p --serial " + "x" * 65, "printable characters"),
        (
            "fieldtest --sim --controller actor --controller actor --model a --model b",
            "actor=a.onnx",
        ),
        ("fieldtest --sim --controller actor=", "no model file"),
        ("fieldtest --scenario walk-in", "need --sim"),
        ("fieldtest --sim --min-sharp 90", "need --test track"),
        ("sweep --sim --out s --last 601", "last <= 600"),
        ("layout flat.raw --out m.toml", "need --format"),
        ("fieldtest --sim --controller best", "no controller 'best'"),
        ("fieldtest --sim --controller linear --model m.onnx", "--model goes once"),
        ("fieldtest --sim --max-p95-ms nan", "finite"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((InputError, click.UsageError), match=message):
        invoke_command(*arguments.split())
    assert not any(tmp_path.iterdir())


@pytest.fixture
def run_calibrate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = write_module(tmp_path)
    return lambda arguments: invoke_command(
        "calibrate", "--sim", "--module", module, *arguments.split()
    )


def test_a_partial_run_is_not_reported_as_passed(run_calibrate, tmp_path):
    arguments = "--sim-defect stuck --step flat --out p.json --report r.html"
    last_line = run_calibrate(arguments).stdout.splitlines()[-1]
    assert last_line.startswith("Partial. Only flat ran; not measured: infinity, macro, motion")
    report = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert ">Partial<" in report and ">Passed<" not in report
    assert json.loads(run_calibrate(arguments + " --json").stdout)["complete"] is False


def test_the_identity_is_stored_and_another_modules_profile_is_not_replaced(
    run_calibrate, tmp_path
):
    run_calibrate("--step flat --serial <A1> --station é2 --out p.json --report r.html")
    before = (tmp_path / "p.json").read_text(encoding="utf-8")
    profile = Profile.model_validate_json(before)
    assert (profile.serial_number, profile.station, profile.simulated) == ("<A1>", "é2", True)
    report = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert f"serial number &lt;A1&gt; · station é2 · {profile.date[:10]}" in report
    for arguments in ("--step flat --serial A2", ""):
        with pytest.raises(InputError, match="profile of serial number '<A1>'"):
            run_calibrate(f"{arguments} --out p.json")
    assert (tmp_path / "p.json").read_text(encoding="utf-8") == before


def test_a_simulated_run_does_not_replace_a_real_profile(run_calibrate, tmp_path):
    nominal = Profile.nominal(load_module(write_module(tmp_path)))
    nominal.model_copy(update={"simulated": False}).save(tmp_path / "p.json")
    with pytest.raises(InputError, match="measured on a real module"):
        run_calibrate("--out p.json")


def test_the_seed_varies_the_module_and_the_limits_file_gates_it(run_calibrate, tmp_path):
    def run_macro_step(seed, options=""):
        result = run_calibrate(f"--step macro --seed {seed} --out {seed}.json --json {options}")
        return result.return_value, json.loads(result.stdout)["checks"][-1]

    codes = [run_macro_step(seed)[1]["value"] for seed in (1, 2)]
    assert abs(codes[0] - codes[1]) > 5
    (tmp_path / "limits.toml").write_text(f"[calibration]\nMacro = {{ max = {codes[0] - 3} }}")
    status, check = run_macro_step(1, "--limits limits.toml")
    assert (status, check["status"], check["max"]) == (1, "failed", pytest.approx(codes[0] - 3))
    (tmp_path / "limits.toml").write_text("[calibration]\nmarco = { max = 1 }")
    with pytest.raises(InputError, match="unknown key 'marco'; use macro"):
        run_macro_step(1, "--limits limits.toml")


@pytest.mark.parametrize("text", ["", "format = 1\n[calibration]\n# dcc = { min = -1 }"])
def test_a_limits_file_without_limits_is_refused(run_calibrate, tmp_path, text):
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(InputError, match="sets no limit"):
        run_calibrate("--out p.json --limits limits.toml")


def test_a_sweep_keeps_the_measurements_that_it_cannot_make(tmp_path):
    sweep = write_sweep(tmp_path / "sweep", ReferenceOptics(step=40, target="bars"))
    path, other_path = tmp_path / "p.json", tmp_path / "other.json"
    nominal = Profile.nominal(Sweep(sweep).module)
    measured = {"infinity_code": 41, "macro_code": 555, "hysteresis_codes": 4, "settle_ms": 33}
    nominal.model_copy(update=measured | {"module": "mine"}).save(path)
    assert invoke_command("calibrate", "--sweep", sweep, "--out", path).return_value == 0
    profile = Profile.load(path, Sweep(sweep).module)
    assert profile.dcc_measured and profile.model_dump(include=set(measured)) == measured
    nominal.save(other_path)
    with pytest.raises(InputError, match="holds a measured"):
        invoke_command("calibrate", "--sweep", sweep, "--profile", other_path, "--out", path)
    for outputs, message in (
        (("--out", sweep / "sweep.toml"), "is not a profile"),
        (("--out", sweep / "left" / "0001.png"), "among a sweep's images"),
        (("--out", tmp_path / "new.json", "--report", path), "is not a calibration report"),
        (("--out", tmp_path / "new.json", "--log", path), "is not a calibration log"),
    ):
        with pytest.raises(InputError, match=message):
            invoke_command("calibrate", "--sweep", sweep, *outputs)
    assert Profile.load(path, Sweep(sweep).module) == profile


def test_a_sweep_with_linear_8_bit_images_focuses(tmp_path):
    sweep = write_sweep(tmp_path, ReferenceOptics(level=120, focus=320))
    for path in (sweep / "image").iterdir():
        Image.fromarray(((np.asarray(Image.open(path)) - 64.0) / 4).clip(0).astype("u1")).save(path)
    for controller in ("actor", "contrast"):
        options = "--controller", controller, "--start", 100, "--json"
        result = json.loads(invoke_command("focus", "--sweep", sweep, *options).stdout)
        assert (result["state"], result["lens"][-1]) == ("focused", pytest.approx(320, abs=30))

import csv
import hashlib
import json
import shutil
import signal
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

import pytest
from support.cli_runner import invoke_command
from support.small_rig import write_module

import pdaf_models


@pytest.fixture
def run_fieldtest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = write_module(tmp_path)
    return lambda options: invoke_command(
        "fieldtest", "--sim", "--module", module, *options.split()
    )


def test_the_files_are_written_and_a_broken_limit_exits_1(run_fieldtest, tmp_path):
    (tmp_path / "limits.toml").write_text("[fieldtest]\nmax_median_ms = 10\nmax_moves = 0")
    result = run_fieldtest("--trials 3 --limits limits.toml --max-moves 99 --serial S7 --json")
    printed = json.loads(result.stdout)
    directory = tmp_path / printed.pop("folder")
    assert (result.return_value, printed["passed"], printed["finished"]) == (1, False, True)
    assert [check["name"] for check in printed["checks"] if not check["passed"]] == ["actor median"]
    assert printed == json.loads((directory / "results.json").read_text())
    rows = list(csv.DictReader((directory / "trials.csv").read_text().splitlines()))
    assert [float(row["error"]) for row in rows] == [trial["error"] for trial in printed["trials"]]
    report = (directory / "report.html").read_text(encoding="utf-8")
    assert "serial number S7" in report and "http" not in report and "<script" not in report


def test_two_models_are_both_tested_and_named(run_fieldtest):
    shipped = Path(pdaf_models.__file__).with_name("actors") / "actor.onnx"
    for name in ("a.onnx", "b.onnx"):
        shutil.copy(shipped, name)
    result = run_fieldtest("--controller actor=a.onnx --controller Actor=b.onnx --trials 1 --json")
    digest = hashlib.sha256(shipped.read_bytes()).hexdigest()
    assert [
        (row["controller"], row["model"], row["model_sha256"], row["trials"])
        for row in json.loads(result.stdout)["controllers"]
    ] == [("actor=a", "a.onnx", digest, 1), ("actor=b", "b.onnx", digest, 1)]


def test_a_simulated_scenario_is_tracked_and_gated(run_fieldtest, tmp_path):
    options = "--scenario walk-in --electrons 900 --controller linear --trials 1 --min-sharp 100"
    result = run_fieldtest(f"{options} --out r --json")
    printed = json.loads(result.stdout)
    assert (printed["test"], printed["motion"], result.return_value) == ("track", "walk-in", 1)
    assert 10 < printed["controllers"][0]["sharp_percent"] < 100
    assert "sharp_percent" in (tmp_path / "r" / "trials.csv").read_text()


def test_an_interrupted_run_keeps_its_finished_trials(tmp_path):
    directory = tmp_path / "out"
    command = [Path(sys.executable).with_name("pdaf"), "fieldtest", "--sim", "--trials", "10000"]
    command += ["--module", write_module(tmp_path), "--controller", "linear", "--out", directory]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        table = directory / "trials.csv"
        while process.poll() is None and not (table.exists() and table.read_text().count("\n") > 2):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    results = json.loads((directory / "results.json").read_text())
    assert (process.returncode, results["passed"], results["finished"]) == (130, False, False)
    assert len(results["trials"]) >= 2 and (directory / "report.html").exists()


def test_each_miss_is_recorded_and_replays_to_the_same_moves(run_fieldtest, tmp_path):
    options = "--controller actor --controller contrast --trials 1 --tolerance 1e-6 --out r"
    assert "pdaf replay --trace r/misses/actor-0001.mcap" in run_fieldtest(options).stdout
    for trial in json.loads((tmp_path / "r/results.json").read_text())["trials"]:
        path = tmp_path / f"r/misses/{trial['controller']}-0001.mcap"
        replayed = json.loads(invoke_command("replay", path, "--trace", "--json").stdout)
        assert replayed["same"] and replayed["cycles"] == 1
        codes = [trial["start"], *(row["replayed_lens"] for row in replayed["trace"])]
        assert [code for code, _ in groupby(codes)] == [code for _, code in trial["path"]]

import csv
import json

import numpy as np
import pytest
from support.batch_logs import append_run
from support.cli_runner import invoke_command
from support.small_rig import write_module

from pdaf_hw.errors import InputError


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "line.jsonl"


def run_batch(*arguments):
    return json.loads(invoke_command("batch", *arguments, "--json").stdout)


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def test_yield_cpk_and_outliers(log_path, tmp_path):
    values = [*np.linspace(-224, -216, 38), -195.0, -180.0]
    for index, value in enumerate(values):
        append_run(log_path, f"=A{index}<b>", value)
    outputs = {
        "--report": tmp_path / "b.html",
        "--csv": tmp_path / "m",
        "--statistics": tmp_path / "s",
    }
    for _ in range(2):  # the second run replaces its own outputs
        (batch,) = run_batch(log_path, *(part for pair in outputs.items() for part in pair))[
            "batches"
        ]
    assert (batch["count"], batch["failed"], batch["yield_percent"]) == (40, 1, 97.5)
    (dcc,) = batch["metrics"]
    expected_cpk = (-190 - np.mean(values)) / (3 * np.std(values, ddof=1))
    assert dcc["cpk"] == pytest.approx(expected_cpk, rel=1e-3)
    assert dcc["outliers"] == ["=A38<b>", "=A39<b>"]
    row = read_csv(outputs["--csv"])[38]
    cells = row["serial_number"], row["result"], row["outliers"], row["dcc"]
    assert cells == ("'=A38<b>", "passed", "dcc", "-195.0")
    assert float(read_csv(outputs["--statistics"])[-1]["cpk"]) == dcc["cpk"]
    assert "=A38&lt;b&gt;" in outputs["--report"].read_text(encoding="utf-8")
    assert "=A38<b> is an outlier in dcc" in invoke_command("batch", log_path).stdout


def test_retests_and_partial_runs_are_combined_by_serial_number(log_path):
    append_run(log_path, "retested", minute=9)
    append_run(log_path, "retested", -100.0)
    append_run(log_path, "two stations", steps=["flat", "infinity", "macro"])
    append_run(log_path, "two stations", steps=["motion", "dcc", "verify"])
    append_run(log_path, "partial", steps=["flat"])
    append_run(log_path, "not retested", -100.0)
    append_run(log_path, "not retested", steps=["flat"])
    (batch,) = run_batch(log_path, log_path)["batches"]
    assert [batch[key] for key in ("passed", "partial", "failed")] == [2, 1, 1]
    assert (batch["yield_percent"], batch["first_pass_yield_percent"]) == (75, 50)


def test_a_truncated_record_is_reported_and_the_log_continues(log_path):
    append_run(log_path, "A")
    log_path.write_bytes(b"\xef\xbb\xbf" + log_path.read_bytes().replace(b"\n", b"\r\n") * 2)
    log_path.write_bytes(log_path.read_bytes().replace(b"\n\xef\xbb\xbf", b"\n")[:-50])
    append_run(log_path, "B")
    summary = run_batch(log_path)
    assert (summary["batches"][0]["count"], summary["truncated"]) == (2, [f"{log_path}:2"])


@pytest.mark.parametrize("content", ["", "a,b", '{"format": 1, "module": "chan2019"}'])
def test_another_kind_of_file_is_refused(log_path, content):
    log_path.write_text(content)
    with pytest.raises(InputError, match="calibration record"):
        run_batch(log_path)


def test_calibrate_logs_passes_and_failures(log_path, tmp_path):
    common = "calibrate", "--sim", "--module", write_module(tmp_path), "--log", log_path
    for name in ("decentred", "dead-pixels"):
        options = "--sim-defect", name, "--serial", name, "--out", tmp_path / name
        invoke_command(*common, "--step", "flat", *options)
    (batch,) = run_batch(log_path)["batches"]
    assert (batch["module"], batch["partial"]) == ("small <dual> (simulated)", 1)
    assert batch["failures"] == [
        {"name": "dead pixels", "cause": "too many dead PD pixels", "count": 1}
    ]

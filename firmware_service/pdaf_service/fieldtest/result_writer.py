"""A field test's directory. The CSV grows with each trial, so a power failure loses one at most."""

import json
from dataclasses import astuple
from pathlib import Path
from typing import Any

from pdaf_calibration.reporting.checks import Checklist
from pdaf_calibration.reporting.html import Outcome
from pdaf_hw.storage.atomic_write import append_durably, make_empty_directory, write_atomically
from pdaf_hw.storage.csv_format import encode_csv_rows
from pdaf_service.fieldtest.metrics import compute_metrics
from pdaf_service.fieldtest.report import render_field_test_report
from pdaf_service.fieldtest.runner import FieldTest
from pdaf_service.fieldtest.trials import FieldTrial
from pdaf_service.recording.capture import MemoryRecording

FORMAT = 1
COLUMNS = (
    *("number", "controller", "start", "final", "error", "state", "success", "time_ms"),
    *("frames", "moves", "reversals"),
)
TRACKING_COLUMNS = ("sharp_percent", "in_tolerance_percent", "false_focus_percent")


class ResultWriter:
    """Creates `directory` for `test`. Raises `InputError` if it is not empty."""

    def __init__(self, directory: Path, test: FieldTest):
        make_empty_directory(directory)
        self.directory, self._test = directory, test
        self.miss_paths: list[Path] = []
        self._columns = COLUMNS + (TRACKING_COLUMNS if test.plan.kind == "track" else ())
        self._append_row(["format", *self._columns])

    def add_trial(self, trial: FieldTrial, recording: MemoryRecording) -> None:
        """Append the trial's row. A miss, or false focus while tracking, is also recorded."""
        values = trial.to_json()
        self._append_row([FORMAT, *(values[column] for column in self._columns)])
        if not trial.is_success or values.get("false_focus_percent"):
            path = self.directory / "misses" / f"{trial.controller}-{trial.number:04}.mcap"
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, recording.encode())
            self.miss_paths.append(path)

    def write_summary(self, checks: Checklist, outcome: Outcome) -> dict[str, Any]:
        """Write `results.json` and `report.html`, and return the former's content."""
        test, plan = self._test, self._test.plan
        results = {
            "format": FORMAT,
            "passed": checks.is_passed,
            "outcome": outcome.label.lower(),
            "finished": test.is_finished,
            "test": plan.kind,
            "motion": plan.motion if plan.kind == "track" else None,
            "module": test.module_name,
            "serial_number": test.serial_number,
            "station": test.station,
            "date": test.date,
            "simulated": test.is_simulated,
            "window": astuple(plan.window),
            "true_focus": None if test.true_code is None else round(test.true_code, 1),
            "tolerance_codes": round(plan.tolerance_codes, 1),
            "checks": [check.to_json() for check in checks],
            "controllers": [metrics.to_json() for metrics in compute_metrics(test)],
            "trials": [trial.to_json() for trial in test.trials],
        }
        text = json.dumps(results, allow_nan=False)
        write_atomically(self.directory / "results.json", text.encode() + b"\n")
        report = render_field_test_report(test, checks, outcome)
        write_atomically(self.directory / "report.html", report)
        return results

    def _append_row(self, row: list[object]) -> None:
        append_durably(self.directory / "trials.csv", encode_csv_rows([row]))

"""Calibration logs: one JSON record per line, as `pdaf calibrate --log` and `--json` write it."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict

from pdaf_calibration.reporting.checks import CheckStatus
from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import append_durably
from pdaf_hw.storage.schema import validate_document

MAX_LOG_BYTES = 256 << 20
RECORD_PREFIX = '{"format": 1, "passed"'


class CheckRecord(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    status: CheckStatus
    value: float | None
    cause: str | None
    min: float | None
    max: float | None


class RunRecord(BaseModel):
    """The keys of `Calibration.to_json` that a batch summary uses."""

    format: Literal[1]
    passed: bool
    module: str
    serial_number: str | None
    station: str | None
    date: AwareDatetime
    simulated: bool | None
    steps: list[str]
    omitted_steps: list[str]
    checks: list[CheckRecord]


@dataclass(frozen=True)
class ModuleRecord:
    """All runs of one module instance, oldest first."""

    runs: list[RunRecord]

    @property
    def label(self) -> str:
        return self.runs[-1].serial_number or f"unnumbered {self.runs[-1].date:%Y-%m-%d %H:%M:%S}"

    @cached_property
    def current_runs(self) -> list[RunRecord]:
        """The runs that are not superseded: a later run that repeats all its steps replaces one."""
        current, repeated_steps = list[RunRecord](), set[str]()
        for run in reversed(self.runs):
            if not repeated_steps.issuperset(run.steps):
                current.insert(0, run)
            repeated_steps.update(run.steps)
        return current

    @property
    def result(self) -> Literal["passed", "partial", "failed"]:
        if not all(run.passed for run in self.current_runs):
            return "failed"
        steps = {step for run in self.current_runs for step in run.steps}
        return "passed" if steps.issuperset(self.runs[-1].omitted_steps) else "partial"

    @cached_property
    def checks(self) -> dict[str, CheckRecord]:
        """The latest result of each check, by name."""
        return {check.name: check for run in self.current_runs for check in run.checks}

    @property
    def failure(self) -> CheckRecord | None:
        checks = (check for run in self.current_runs for check in run.checks)
        return next((check for check in checks if check.status == "failed"), None)


def append_record(path: Path, record: dict[str, Any]) -> None:
    """Add `record` to the log at `path`, on a new line even if the last write was cut short."""
    separator = b""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            separator = b"" if file.read() == b"\n" else b"\n"
    append_durably(path, separator + json.dumps(record, allow_nan=False).encode() + b"\n")


def load_module_records(paths: Iterable[Path]) -> tuple[list[ModuleRecord], list[str]]:
    """Return the modules in the logs at `paths`, and the `path:line` of each truncated record.

    Runs with the same module name and serial number are of one module. Raises `InputError`.
    """
    truncated_lines: list[str] = []
    unique_paths = {path.resolve(): path for path in paths}.values()
    runs = [run for path in unique_paths for run in _read_runs(path, truncated_lines)]
    runs_by_module: dict[tuple[str, str | int], list[RunRecord]] = {}
    for index, run in enumerate(sorted(runs, key=lambda run: run.date)):
        runs_by_module.setdefault((run.module, run.serial_number or index), []).append(run)
    return list(map(ModuleRecord, runs_by_module.values())), truncated_lines


def _read_runs(path: Path, truncated_lines: list[str]) -> Iterator[RunRecord]:
    with path.open("rb") as file:
        content = file.read(MAX_LOG_BYTES + 1)
    if len(content) > MAX_LOG_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_LOG_BYTES >> 20} MiB")
    for number, raw_line in enumerate(content.splitlines(), 1):
        if not (line := raw_line.decode("utf-8-sig", "replace").strip()):
            continue
        source = f"{path}:{number}"
        try:
            table = json.loads(line)
        except (ValueError, RecursionError):
            if RECORD_PREFIX.startswith(line[: len(RECORD_PREFIX)]) and line != "{":
                truncated_lines.append(source)
                continue
            table = None
        if not (isinstance(table, dict) and "omitted_steps" in table):
            hint = "give files written by `pdaf calibrate --log` or `--json`"
            raise InputError(f"{source} is not a calibration record", hint)
        yield validate_document(RunRecord, table, source)

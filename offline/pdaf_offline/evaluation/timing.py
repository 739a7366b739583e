"""Triggered cycles over a grid of exposure times, frame rates and errors in the lens delay."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from pdaf_hw.sim.timing import SensorTiming
from pdaf_offline.evaluation.environment import PolicySpec, SimulatedEnvironment
from pdaf_offline.evaluation.metrics import Table, make_table
from pdaf_offline.evaluation.suite import CaseSpec
from pdaf_offline.evaluation.trials import (
    LIVE_METRICS,
    EvaluationTrial,
    run_trial,
    sample_start_codes,
)


@dataclass(frozen=True)
class TimingCell:
    timing: SensorTiming
    delay_error: int
    """Frames by which the lens is slower than its profile."""

    @property
    def label(self) -> str:
        timing = self.timing
        times = "with" if timing.has_exposure_times else "without"
        return (
            f"{times} times, delay {self.delay_error:+}, {timing.fps} fps, {timing.exposure_ms} ms"
        )


CELLS = [
    TimingCell(SensorTiming(fps, exposure_ms, has_exposure_times=has_times), delay_error)
    for has_times, delay_error, fps, exposure_ms in product(
        (True, False), (0, -1, 1), (15, 30, 60), (3, 10, 20, 32)
    )
    if exposure_ms * fps <= 1000
]
CellTrial = tuple[TimingCell, EvaluationTrial]


def run_timing_cells(
    policies: Sequence[PolicySpec], start_count: int, spec: CaseSpec
) -> list[CellTrial]:
    """Run every cell on one case. Each cell has start codes of its own."""
    base = SimulatedEnvironment(spec)
    codes = iter(sample_start_codes(base, start_count * len(CELLS)))
    trials = []
    for cell in CELLS:
        environment = base.replace_timing(cell.timing, cell.delay_error)
        for code, policy in product([next(codes) for _ in range(start_count)], policies):
            trials.append((cell, run_trial(environment, policy, code)))
    return trials


def make_timing_tables(trials: Sequence[CellTrial]) -> dict[str, Table]:
    """Return a summary, and a table with a row for each cell for each of three metrics."""
    groups: dict[str, list[EvaluationTrial]] = {cell.label: [] for cell in CELLS}
    for cell, trial in trials:
        groups[cell.label].append(trial)
    summary_metrics = ("missed_percent", "false_lock_percent", "unconfirmed_lock_percent")
    summary = make_table(
        (trial for _, trial in trials), {name: LIVE_METRICS[name] for name in summary_metrics}
    )
    tables = {"timing": summary}
    for name in ("missed_percent", "false_lock_percent", "frames_to_report_median"):
        table: Table = {controller: {} for controller in summary}
        for label, group in groups.items():
            _add_rows(table, make_table(group, {label: LIVE_METRICS[name]}))
        tables[f"timing cells: {name}"] = table
    for controller, cells in tables["timing cells: missed_percent"].items():
        worst = max(filter(None, cells.values()), key=lambda estimate: estimate.value)
        summary[controller]["worst_cell_missed_percent"] = worst
    for has_times, delay_error in product((True, False), (0, -1, 1)):
        group = [
            trial
            for cell, trial in trials
            if (cell.timing.has_exposure_times, cell.delay_error) == (has_times, delay_error)
        ]
        name = f"frames_median_{'with' if has_times else 'without'}_times_delay_{delay_error:+}"
        _add_rows(summary, make_table(group, {name: LIVE_METRICS["frames_to_report_median"]}))
    return tables


def _add_rows(table: Table, rows: Table) -> None:
    for controller, estimates in rows.items():
        table[controller] |= estimates

"""A batch summary as an HTML page and as CSV tables."""

from collections.abc import Iterator, Sequence

from pdaf_calibration.batch.records import ModuleRecord
from pdaf_calibration.batch.statistics import METRIC_UNITS, BatchSummary, Distribution
from pdaf_calibration.reporting.checks import CheckStatus
from pdaf_calibration.reporting.html import (
    Html,
    make_element,
    render_alert,
    render_figure,
    render_figure_grid,
    render_page,
    render_status,
    render_table,
    render_tiles,
)
from pdaf_calibration.reporting.svg_plots import render_histogram
from pdaf_hw.storage.csv_format import encode_csv_rows

TITLE = "Calibration batch"
MODULE_COLUMNS = (
    "module",
    "serial_number",
    "station",
    "date",
    "result",
    "runs",
    "cause",
    "outliers",
)
STATISTICS_COLUMNS = (
    *("module", "name", "unit", "count", "mean", "std", "lowest", "median", "highest"),
    *("min", "max", "cpk"),
)
STATISTICS_HEADINGS = ("Metric", "Count", "Mean", "Std. dev.", "Lowest", "Highest", "Limits", "Cpk")
MIN_CAPABLE_CPK = 1.33
MIN_CPK_SAMPLE_COUNT = 30
STATUS_OF_RESULT: dict[str, CheckStatus] = {
    "passed": "passed",
    "partial": "warning",
    "failed": "failed",
}


def encode_module_csv(batches: Sequence[BatchSummary]) -> bytes:
    """Return a table with one row for each module."""
    rows: list[Sequence[object]] = [
        [*MODULE_COLUMNS, *(name.replace(" ", "_") for name in METRIC_UNITS)]
    ]
    for batch in batches:
        for module in batch.modules:
            run, checks = module.runs[-1], module.checks
            identity = batch.name, run.serial_number, run.station, run.date.isoformat()
            result = module.result, len(module.runs), module.failure and module.failure.cause
            outliers = ", ".join(batch.outlier_metrics.get(module.label, ()))
            values = (checks[name].value if name in checks else None for name in METRIC_UNITS)
            rows.append([*identity, *result, outliers, *values])
    return encode_csv_rows(rows)


def encode_statistics_csv(batches: Sequence[BatchSummary]) -> bytes:
    """Return a table with one row for each metric of each module type, and for its yields."""
    tables = []
    for batch in batches:
        yields = {"yield": batch.yield_percent, "first pass yield": batch.first_pass_yield_percent}
        common = {"module": batch.name, "count": len(batch.modules), "unit": "percent"}
        tables += [common | {"name": name, "mean": value} for name, value in yields.items()]
        tables += [common | distribution.to_json() for distribution in batch.distributions]
    rows = ([table.get(column) for column in STATISTICS_COLUMNS] for table in tables)
    return encode_csv_rows([STATISTICS_COLUMNS, *rows])


def format_statistics(distribution: Distribution) -> list[str]:
    """Return the cells under `STATISTICS_HEADINGS`."""
    values, low, high = distribution.values, distribution.low, distribution.high
    numbers = values.mean(), distribution.std, values.min(), values.max()
    limits = [
        f"{sign}{bound:.4g}" for sign, bound in (("≥", low), ("≤", high)) if bound is not None
    ]
    return [
        distribution.name,
        str(len(values)),
        *("–" if number is None else f"{number:.4g}" for number in numbers),
        ", ".join(limits) or "–",
        "–" if distribution.cpk is None else f"{distribution.cpk:.2f}",
    ]


def render_batch_report(batches: Sequence[BatchSummary], truncated_lines: Sequence[str]) -> bytes:
    """Return the page. `truncated_lines` are the records that could not be read."""
    runs = [run for batch in batches for module in batch.modules for run in module.runs]
    dates = sorted(run.date for run in runs)
    subtitle = f"{len(runs)} runs · {dates[0]:%Y-%m-%d %H:%M} to {dates[-1]:%Y-%m-%d %H:%M}"
    if stations := sorted({run.station for run in runs if run.station}):
        subtitle += f" · station {', '.join(stations)}"
    body = [part for batch in batches for part in _render_batch(batch)]
    if truncated_lines:
        body.insert(0, render_alert("Truncated records", ", ".join(truncated_lines), "warning"))
    return render_page(TITLE, subtitle, None, (), *body)


def _render_batch(batch: BatchSummary) -> Iterator[Html]:
    count, results = len(batch.modules), batch.result_counts
    yield make_element("h2", batch.name)
    yield render_tiles(
        {
            "Modules": (str(count), ", ".join(f"{n} {name}" for name, n in results.most_common())),
            "Yield": (f"{batch.yield_percent:.4g}%", "with no failed check, after retests"),
            "First-pass yield": (f"{batch.first_pass_yield_percent:.4g}%", "with no failed run"),
            "Outliers": (str(len(batch.outlier_metrics)), "modules unlike the batch"),
        }
    )
    if results["partial"]:
        text = f"{results['partial']} of {count} modules have not been through every step"
        yield render_alert("Partial", text, "warning")
    for (name, cause), failure_count in batch.failure_counts.most_common():
        yield render_alert(
            f"Failed: {name}", f"{failure_count} of {count} modules", "failed", cause
        )
    for distribution in batch.distributions:
        if outliers := distribution.outliers:
            text = ", ".join(f"{label} ({value:.4g})" for label, value in outliers)
            median = f"The batch's median is {distribution.to_json()['median']:.4g}."
            yield render_alert(f"Outliers: {distribution.name}", text, "warning", median)
    yield render_figure_grid(map(_render_distribution, batch.distributions))
    yield make_element("h2", "Statistics")
    yield render_table(STATISTICS_HEADINGS, map(_make_statistics_row, batch.distributions), True)
    note = f"Cpk needs a limit, and is marked under {MIN_CAPABLE_CPK}."
    if count < MIN_CPK_SAMPLE_COUNT:
        note += f" With under {MIN_CPK_SAMPLE_COUNT} modules it is only a rough estimate."
    yield make_element("p", make_element("small", note))
    table = render_table(("Serial number", "Result", "Notes"), _list_module_rows(batch))
    yield make_element("details", make_element("summary", f"All {count} modules"), table)


def _render_distribution(distribution: Distribution) -> Html:
    limits = [bound for bound in (distribution.low, distribution.high) if bound is not None]
    plot = render_histogram(distribution.values, METRIC_UNITS[distribution.name], limits)
    caption = "Red lines are limits" if limits else "No limit is set"
    return render_figure(distribution.name, caption, plot)


def _make_statistics_row(distribution: Distribution) -> list[str]:
    cells = format_statistics(distribution)
    if distribution.cpk is not None and distribution.cpk < MIN_CAPABLE_CPK:
        cells[-1] = render_status(cells[-1], "warning")
    return cells


def _list_module_rows(batch: BatchSummary) -> Iterator[Sequence[str]]:
    for module in batch.modules:
        status = render_status(module.result, STATUS_OF_RESULT[module.result])
        yield module.label, status, _describe_module(module, batch)


def _describe_module(module: ModuleRecord, batch: BatchSummary) -> str:
    notes = [check.cause.partition(":")[0] for check in module.checks.values() if check.cause]
    notes += [f"outlier in {name}" for name in batch.outlier_metrics.get(module.label, ())]
    return "; ".join(notes + ([f"{len(module.runs)} runs"] if len(module.runs) > 1 else []))

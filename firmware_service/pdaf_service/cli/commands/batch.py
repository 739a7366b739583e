"""`pdaf batch`."""

from pathlib import Path

import click

from pdaf_hw.errors import InputError
from pdaf_service.cli.check_output import print_table
from pdaf_service.cli.options.types import FILE, PATH
from pdaf_service.cli.output_validation import make_csv_kind, make_html_kind, validate_outputs
from pdaf_service.cli.runner import json_option, print_json


@click.command()
@click.argument("logs", nargs=-1, required=True, type=FILE)
@click.option("--report", "report_path", type=PATH, help="Write the summary as HTML.")
@click.option("--csv", "modules_path", type=PATH, help="Write one CSV row for each module.")
@click.option("--statistics", "statistics_path", type=PATH, help="Write the statistics as CSV.")
@json_option
def command(
    logs: tuple[Path, ...],
    report_path: Path | None,
    modules_path: Path | None,
    statistics_path: Path | None,
    as_json: bool,
) -> None:
    """Summarise the modules in LOGS: yield, distributions, outliers and Cpk.

    LOGS are written by `pdaf calibrate --log`, or hold its --json output.
    """
    from pdaf_calibration.batch import report
    from pdaf_calibration.batch.records import load_module_records
    from pdaf_calibration.batch.statistics import summarise_batches
    from pdaf_hw.storage.atomic_write import write_atomically

    validate_outputs(
        (report_path, make_html_kind("a batch report", report.TITLE)),
        (modules_path, make_csv_kind("a batch's table of modules", *report.MODULE_COLUMNS)),
        (statistics_path, make_csv_kind("a batch's statistics", *report.STATISTICS_COLUMNS)),
        inputs=logs,
    )
    modules, truncated_lines = load_module_records(logs)
    if not modules:
        raise InputError(f"{logs[0]} holds no complete calibration record")
    batches = summarise_batches(modules)
    if report_path:
        write_atomically(report_path, report.render_batch_report(batches, truncated_lines))
    if modules_path:
        write_atomically(modules_path, report.encode_module_csv(batches))
    if statistics_path:
        write_atomically(statistics_path, report.encode_statistics_csv(batches))
    if as_json:
        summaries = [batch.to_json() for batch in batches]
        print_json({"format": 1, "batches": summaries, "truncated": truncated_lines})
        return
    for line in truncated_lines:
        click.echo(f"warning: {line} is truncated, and was skipped", err=True)
    for batch in batches:
        counts = ", ".join(f"{count} {name}" for name, count in batch.result_counts.most_common())
        click.secho(f"{batch.name}: {counts}", bold=True)
        click.echo(
            f"Yield {batch.yield_percent:.4g}%, at first pass {batch.first_pass_yield_percent:.4g}%"
        )
        for (name, cause), count in batch.failure_counts.most_common():
            click.echo(f"  {count} failed {name}: {cause}")
        for label, metrics in batch.outlier_metrics.items():
            click.echo(f"  {label} is an outlier in {', '.join(metrics)}")
        print_table(report.STATISTICS_HEADINGS, map(report.format_statistics, batch.distributions))

"""`pdaf replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.output_validation import make_csv_kind, make_html_kind, validate_outputs
from pdaf_service.cli.runner import json_option, make_progress_bar, print_json

if TYPE_CHECKING:
    from pdaf_service.controller import Decision
    from pdaf_service.recording.messages import StepMessage
    from pdaf_service.recording.replay import ReplayReport

MAX_PRINTED_ROWS = 20
TRACE_HEADINGS = "frame shift confidence contrast lens recorded lens replayed reason"
TRACE_FORMAT = "{:>7} {:>8} {:>10} {:>9} {:>6} {:9}{:>6} {:9} {}"


@click.command()
@click.argument("recording", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--controller", metavar="NAME", help="[default: the one that was recorded]")
@click.option("--model", type=PATH, help="An ONNX actor to try.")
@click.option("--trace", is_flag=True, help="List each frame's measurements and decisions.")
@click.option("--csv", "csv_path", type=PATH, help="Export a row for each frame, without replay.")
@click.option("--html", "html_path", type=PATH, help="Export a timeline, without replay.")
@json_option
@click.pass_context
def command(
    context: click.Context,
    recording: Path,
    controller: str | None,
    model: Path | None,
    trace: bool,
    csv_path: Path | None,
    html_path: Path | None,
    as_json: bool,
) -> None:
    """Run a recording through a controller again, or export it. Exits 1 if a decision differs."""
    from pdaf_service.recording.replay import replay_recording

    if csv_path or html_path:
        if controller or model or trace:
            raise click.UsageError(
                "--csv and --html export the recorded decisions; "
                "omit --controller, --model and --trace"
            )
        _export_recording(recording, csv_path, html_path, as_json)
        return
    rows = []

    def add_trace_row(step: "StepMessage", replayed: "Decision") -> None:
        if trace:
            rows.append(_make_trace_row(step, replayed))

    with make_progress_bar() as bar:
        task = bar.add_task("Replaying", total=1)
        report = replay_recording(
            recording,
            controller,
            model,
            lambda fraction: bar.update(task, completed=fraction),
            add_trace_row,
        )
    if as_json:
        print_json(report.to_json() | ({"trace": rows} if trace else {}))
    else:
        if trace:
            click.echo(TRACE_FORMAT.format(*TRACE_HEADINGS.split()))
        for row in rows:
            click.echo(
                TRACE_FORMAT.format(*("-" if cell is None else cell for cell in row.values()))
            )
        _print_report(report)
    context.exit(int(not report.is_same))


def _export_recording(
    recording: Path, csv_path: Path | None, html_path: Path | None, as_json: bool
) -> None:
    from pdaf_hw.storage.atomic_write import write_atomically
    from pdaf_service.recording.table import StepRow, export_csv
    from pdaf_service.recording.timeline import TITLE, render_timeline

    validate_outputs(
        (csv_path, make_csv_kind("a recording's table", *StepRow._fields[:4])),
        (html_path, make_html_kind("a timeline", TITLE)),
        inputs=[recording],
    )
    frame_count = 0
    with make_progress_bar() as bar:
        bar.add_task("Exporting", total=None)
        if csv_path:
            frame_count = export_csv(recording, csv_path)
        if html_path:
            page, frame_count = render_timeline(recording)
            write_atomically(html_path, page)
    files = [str(path) for path in (csv_path, html_path) if path]
    if as_json:
        print_json({"frames": frame_count, "files": files})
    else:
        click.echo(f"Wrote {frame_count} frames to {' and '.join(files)}.")


def _make_trace_row(step: "StepMessage", replayed: "Decision") -> dict[str, Any]:
    observation = step.observation.to_observation()
    has_shift = observation.features or observation.paper_defocus is not None
    return {
        "frame": step.frame,
        "shift": round(observation.shift, 3) if has_shift else None,
        "confidence": round(observation.confidence, 2) if observation.features else None,
        "contrast": float(f"{observation.contrast.fine:.3g}") if observation.contrast else None,
        "recorded_lens": step.decision.target,
        "recorded_state": step.decision.state,
        "replayed_lens": replayed.target,
        "replayed_state": replayed.state,
        "recorded_reason": step.decision.reason,
    }


def _print_report(report: "ReplayReport") -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, soft_wrap=True)
    differing_count, cycle_count = report.differing_count, report.cycle_count
    outcome = f"{differing_count} decisions differ" if differing_count else "the same decisions"
    console.print(
        f"{report.frame_count} frames and {cycle_count} cycle{'s' * (cycle_count != 1)}, "
        f"recorded with {report.recorded_controller} and replayed with {report.controller}: "
        f"{outcome}."
    )
    if report.differences:
        table = Table("frame", "recorded", "replayed", title="First difference in each cycle")
        for difference in report.differences[:MAX_PRINTED_ROWS]:
            table.add_row(
                str(difference.frame),
                f"{difference.recorded_state} at {difference.recorded_lens}",
                f"{difference.replayed_state} at {difference.replayed_lens}",
            )
        console.print(table)
    if len(report.differences) > MAX_PRINTED_ROWS:
        console.print(f"--json lists all {len(report.differences)}.")
    for fault in report.faults[-MAX_PRINTED_ROWS:]:
        console.print(f"Fault, {fault}")
    if report.unmeasured_count:
        console.print(f"{report.unmeasured_count} frames lack a measurement that it asked for.")
    if report.skipped_count:
        console.print(f"{report.skipped_count} frames were skipped: they follow a gap.")
    if not report.is_finished:
        console.print("The file is truncated; everything up to that point was replayed.")
    if report.format == 1:
        console.print(
            "This is a format 1 recording. It was made by earlier control logic and has no "
            "exposure times, so today's may decide differently."
        )

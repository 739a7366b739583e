"""`lightfield to-sweep`."""

from pathlib import Path

import click

from pdaf_offline.commands.lightfield.options import (
    InputOptions,
    add_input_options,
    make_progress_tracker,
    range_option,
)
from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.runner import json_option, print_json


@click.command("to-sweep")
@add_input_options
@click.option("--out", required=True, type=PATH, help="A new directory.")
@click.option(
    "--positions", type=click.IntRange(2, 601), default=61, show_default=True, help="Lens codes."
)
@range_option
@json_option
def command(
    source: InputOptions,
    out: Path,
    positions: int,
    disparity_range: tuple[float, float] | None,
    as_json: bool,
) -> None:
    """Write a dual-pixel focus sweep, from the left and right halves of the aperture."""
    from pdaf_offline.lightfield import write_sweep

    field = source.load_field()
    sweep = write_sweep(field, out, positions, disparity_range, make_progress_tracker("Refocusing"))
    if as_json:
        report = sweep.model_dump(include={"in_focus", "dcc", "lens_range"})
        print_json(report | {"out": str(out), "positions": positions, "notes": field.notes})
        return
    focus = "nothing to focus on" if sweep.in_focus is None else f"in focus at {sweep.in_focus:g}"
    click.echo(f"{out}: {positions} lens codes, {focus}, {sweep.dcc:g} codes a column of shift")

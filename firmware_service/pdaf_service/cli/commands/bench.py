"""`pdaf bench`"""

import os
from dataclasses import asdict

import click

from pdaf_service.cli.runner import json_option, print_json


@click.command("bench")
@click.option(
    "--frames",
    "frame_count",
    type=click.IntRange(10, 1_000_000),
    default=2000,
    show_default=True,
    help="Timed frames in each row.",
)
@click.option("--row", "names", multiple=True, metavar="NAME", help="Time only this row. Repeats.")
@json_option
def command(frame_count: int, names: tuple[str, ...], as_json: bool) -> None:
    """Time the per-frame work on one thread, side by side with OpenCV and the paper's agent."""
    # BLAS reads these when numpy is first imported.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", VECLIB_MAXIMUM_THREADS="1")
    from pdaf_service.analysis.benchmark.rows import compare_rows

    results = compare_rows(names, frame_count)
    if as_json:
        print_json({result.name: asdict(result) | {"ratio": result.ratio} for result in results})
        return
    click.echo(f"{'microseconds':24}{'median':>8}{'p99':>8}{'peer':>8}{'p99':>8}{'ratio':>8}")
    for result in results:
        times = (result.median_us, result.p99_us, result.peer_median_us, result.peer_p99_us)
        click.echo(
            f"{result.name:24}{''.join(f'{time:8.0f}' for time in times)}{result.ratio:7.1f}x"
        )

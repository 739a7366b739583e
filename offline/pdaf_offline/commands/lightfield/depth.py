"""`lightfield depth`."""

import time
from dataclasses import replace
from pathlib import Path

import click

from pdaf_hw.errors import InputError
from pdaf_offline.commands.lightfield.options import InputOptions, add_input_options, range_option
from pdaf_service.cli.options.types import FILE
from pdaf_service.cli.output_validation import IMAGE, PFM, validate_outputs
from pdaf_service.cli.runner import json_option, print_json


@click.command("depth")
@add_input_options
@click.option("--out", required=True, type=FILE, help="Disparity in pixels per view, as .pfm.")
@click.option("--metres", type=FILE, help="Also write distances, as .pfm.")
@click.option("--confidence", type=FILE, help="Also write each pixel's confidence, as .pfm.")
@click.option(
    "--picture", "figure_path", type=FILE, help="Also draw a coloured map, as .png or .jpg."
)
@range_option
@json_option
def command(
    source: InputOptions,
    out: Path,
    metres: Path | None,
    confidence: Path | None,
    figure_path: Path | None,
    disparity_range: tuple[float, float] | None,
    as_json: bool,
) -> None:
    """Find the disparity of every pixel of the centre view. Larger is nearer."""
    figure_kind = replace(IMAGE, suffixes=(".png", ".jpg"))
    maps = [(path, PFM) for path in (out, metres, confidence)]
    validate_outputs(*maps, (figure_path, figure_kind), inputs=source.paths)
    import numpy as np

    from pdaf_offline.lightfield import estimate_depth
    from pdaf_offline.lightfield.storage.writer import write_image

    field = source.load_field()
    if metres and not field.geometry:
        raise InputError("--metres needs the geometry", "give --baseline-mm and --focal-px")
    start_s = time.perf_counter()
    depth = estimate_depth(field, disparity_range)
    seconds = time.perf_counter() - start_s
    write_image(out, depth.disparity)
    if metres and field.geometry:
        write_image(metres, field.geometry.metres(depth.disparity))
    if confidence:
        write_image(confidence, depth.confidence)
    if figure_path:
        from pdaf_offline.lightfield.visualisation import draw_depth

        draw_depth(depth, field.geometry, figure_path)
    far, near = np.percentile(depth.disparity, (1, 99)).tolist()
    if as_json:
        report = {"seconds": seconds, "range": [far, near], "searched": depth.searched}
        print_json(report | {"out": str(out), "notes": field.notes})
        return
    span = f"disparity {far:+.2f} to {near:+.2f} px"
    if field.geometry:
        span += f" ({field.geometry.metres(far):.2f} to {field.geometry.metres(near):.2f} m)"
    click.echo(f"{out}: {span}, in {seconds:.2f} s")

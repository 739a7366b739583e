"""`pdaf phase`"""

from pathlib import Path

import click

from pdaf_hw.window import Window
from pdaf_service.cli.options.focus import profile_option, window_option
from pdaf_service.cli.options.types import FILE, GRID
from pdaf_service.cli.output_validation import IMAGE, validate_outputs
from pdaf_service.cli.runner import json_option, print_json


@click.command("phase")
@click.argument("images", nargs=-1, type=FILE, metavar="[LEFT RIGHT]")
@click.option("--raw", type=FILE, help="One raw frame, instead of LEFT and RIGHT.")
@click.option(
    "--layout", metavar="NAME|FILE", help="The module. [default: dense dual-pixel images]"
)
@click.option(
    "--format",
    "raw_format",
    default="SRGGB10_CSI2P",
    show_default=True,
    help="The pixel format of --raw.",
)
@click.option(
    "--stride", type=click.IntRange(1), help="Bytes in a row of --raw. [default: no padding]"
)
@click.option(
    "--black", type=click.IntRange(0), help="The black level. [default: the module's, or 0]"
)
@click.option(
    "--white",
    type=click.IntRange(1),
    help="With --layout, the white level. [default: the module's]",
)
@click.option("--grid", type=GRID, help="[default: up to 8x6]")
@window_option
@profile_option
@click.option(
    "--map", "map_path", type=FILE, help="Draw the grid over the image, and save it here."
)
@json_option
def command(
    images: tuple[Path, ...],
    raw: Path | None,
    layout: str | None,
    raw_format: str,
    stride: int | None,
    black: int | None,
    white: int | None,
    grid: tuple[int, int] | None,
    window: Window,
    profile: Path | None,
    map_path: Path | None,
    as_json: bool,
) -> None:
    """Measure the shift between left and right pixels, in a window and over a grid.

    The shift is in columns, and positive when a feature lies further right in the right image.
    """
    from pdaf_service.analysis.phase_measurement import measure_dense_files, measure_sparse_files

    if len(images) != (0 if raw else 2):
        raise click.UsageError("give either LEFT and RIGHT, or --raw FILE")
    validate_outputs((map_path, IMAGE), inputs=[*images, raw, layout, profile])
    if layout:
        result = measure_sparse_files(
            raw or images, layout, raw_format, stride, black, white, profile, window, grid
        )
    elif raw or profile:
        raise click.UsageError("--raw and --profile need --layout")
    else:
        result = measure_dense_files(images[0], images[1], black or 0, window, grid)
    if map_path:
        from pdaf_service.analysis.visualisation import render_phase_map

        render_phase_map(
            result.preview, result.aspect_ratio, result.cells.shift, result.cells.confidence
        ).save(map_path)
    cells = [
        [{"shift": shift, "confidence": confidence} for shift, confidence in zip(*row, strict=True)]
        for row in zip(result.cells.shift.tolist(), result.cells.confidence.tolist(), strict=True)
    ]
    if as_json:
        print_json({"shift": result.shift, "confidence": result.confidence, "grid": cells})
        return
    click.echo(f"Shift {result.shift:+.3f} columns, confidence {result.confidence:.2f}.")
    click.echo("\nOver the image (? where the confidence is under 0.5):")
    for row in cells:
        click.echo(
            "".join(
                f"{cell['shift']:+7.2f}{'?' if cell['confidence'] < 0.5 else ' '}" for cell in row
            )
        )

"""`lightfield views`."""

from pathlib import Path

import click

from pdaf_hw.errors import InputError
from pdaf_offline.commands.lightfield.options import InputOptions, add_input_options
from pdaf_service.cli.options.types import FILE, PATH
from pdaf_service.cli.output_validation import make_signature_kind, validate_outputs
from pdaf_service.cli.runner import json_option, print_json

CALIBRATION = make_signature_kind(
    "a lenslet calibration", rb"PK.{28}pdaf_lenslet_calibration", [".npz"], is_generic=False
)


@click.command("views")
@add_input_options
@click.option("--out", type=PATH, help="A new directory for the views.")
@click.option("--save-calibration", type=FILE, help="Store the lenslet calibration, as .npz.")
@json_option
def command(
    source: InputOptions, out: Path | None, save_calibration: Path | None, as_json: bool
) -> None:
    """Describe a light field; with --out, write its views calibrated and in order."""
    from pdaf_hw.storage.atomic_write import make_empty_directory, require_empty_directory

    validate_outputs((save_calibration, CALIBRATION), inputs=source.paths)
    if out:
        require_empty_directory(out)
    from pdaf_offline.lightfield.storage.writer import write_views

    field = source.load_field()
    calibration = field.lenslet_calibration
    if save_calibration and not calibration:
        raise InputError(f"--save-calibration needs a raw lenslet image, and {source.path} is not")
    if out:
        make_empty_directory(out)
        write_views(field, out)
    lenslets: dict[str, object] = (
        {"lenslet_pitch_px": field.lenslet_pitch_px} if field.lenslet_pitch_px else {}
    )
    if calibration:
        lenslets["lenslet_layout"] = "hexagonal" if calibration.grid.is_hexagonal else "square"
        lenslets["lenslet_rotation_degrees"] = calibration.grid.rotation_degrees
        lenslets["bayer"] = calibration.bayer
        if save_calibration:
            calibration.save(save_calibration)
    columns, rows = (field.offsets.max(axis=0) - field.offsets.min(axis=0) + 1).tolist()
    views, channels, height, width = field.views.shape
    geometry = field.geometry
    if as_json:
        print_json(
            {
                "views": views,
                "grid": [columns, rows],
                "size": [width, height],
                "channels": channels,
                "geometry": geometry.model_dump() if geometry else None,
                "notes": field.notes,
            }
            | lenslets
        )
        return
    colour_mode = "colour" if channels == 3 else "grey"
    click.echo(f"{views} {colour_mode} views of {width}x{height}, on a {columns}x{rows} grid")
    if calibration:
        click.echo(
            f"{lenslets['lenslet_layout']} lenslet grid, pitch {calibration.grid.pitch_px:.3f} px, "
            f"rotation {calibration.grid.rotation_degrees:+.3f} degrees"
        )
    if geometry:
        baseline_mm = 1000 * geometry.baseline_m
        click.echo(f"baseline {baseline_mm:g} mm, focal length {geometry.focal_px:.1f} px")
    else:
        click.echo("no geometry: for metres, give --baseline-mm and --focal-px")

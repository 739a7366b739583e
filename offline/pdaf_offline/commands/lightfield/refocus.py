"""`lightfield refocus`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pdaf_hw.errors import InputError
from pdaf_offline.commands.lightfield.options import (
    InputOptions,
    add_input_options,
    make_progress_tracker,
    parse_finite,
    parse_positive,
    range_option,
)
from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.output_validation import IMAGE, NPY, make_signature_kind, validate_outputs
from pdaf_service.cli.runner import json_option, print_json

if TYPE_CHECKING:
    from pdaf_offline.lightfield.light_field import Floats, LightField

STILL_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
DEFAULT_LAYERS = 21
ANIMATION = make_signature_kind("a GIF animation", rb"GIF8", [".gif"])


@click.command("refocus")
@add_input_options
@click.option(
    "--out",
    required=True,
    type=PATH,
    help="One image (.png, .jpg, .tif), an animation (.gif), a stack (.npy), or a new directory.",
)
@click.option(
    "--disparity", "disparities", multiple=True, type=parse_finite, metavar="PX", help="Focus here."
)
@click.option("--distance-m", "distances_m", multiple=True, type=parse_positive, help="Focus here.")
@click.option(
    "--layers",
    type=click.IntRange(2, 500),
    help=f"Layers over the range. [default: {DEFAULT_LAYERS}]",
)
@range_option
@json_option
def command(
    source: InputOptions,
    out: Path,
    disparities: tuple[float, ...],
    distances_m: tuple[float, ...],
    layers: int | None,
    disparity_range: tuple[float, float] | None,
    as_json: bool,
) -> None:
    """Refocus through the whole scene, or at each --disparity and --distance-m given."""
    suffix, focus_count = out.suffix.lower(), len(disparities) + len(distances_m)
    if focus_count and (layers or disparity_range):
        raise InputError("give --disparity or --distance-m, or else --layers and --range")
    if suffix in STILL_SUFFIXES and focus_count != 1:
        raise InputError(f"{out} is one image", "give one --disparity or --distance-m")
    if suffix in (*STILL_SUFFIXES, ".gif", ".npy"):
        kind = {".gif": ANIMATION, ".npy": NPY}.get(suffix, IMAGE)
        validate_outputs((out, kind), inputs=source.paths)
    import numpy as np

    from pdaf_offline.lightfield import find_disparity_range, focal_stack, visualisation
    from pdaf_offline.lightfield.refocus.focal_stack import iterate_focal_slices
    from pdaf_offline.lightfield.storage import writer

    field = source.load_field()
    if distances_m:
        if not field.geometry:
            raise InputError("--distance-m needs the geometry", "give --baseline-mm and --focal-px")
        disparities += tuple(map(field.geometry.to_disparity, distances_m))
    if not disparities:
        low, high = disparity_range or find_disparity_range(field)
        disparities = tuple(np.linspace(low, high, layers or DEFAULT_LAYERS).tolist())
    images = iterate_focal_slices(field, np.array(disparities, np.float32))
    tracked_images = (
        image
        for _, image in zip(make_progress_tracker("Refocusing")(disparities), images, strict=True)
    )
    if suffix == ".npy":
        writer.write_stack(out, focal_stack(field, disparities))
    elif suffix == ".gif":
        visualisation.write_animation(map(visualisation.make_animation_frame, tracked_images), out)
    elif suffix in STILL_SUFFIXES:
        (image,) = tracked_images
        writer.write_image(out, writer.convert_to_uint8(image))
    else:
        _write_directory(out, tracked_images, field)
    if as_json:
        print_json({"disparities": disparities, "out": str(out), "notes": field.notes})
    elif len(disparities) == 1:
        click.echo(f"{out}: focused at disparity {disparities[0]:+.2f} px")
    else:
        span = f"{disparities[0]:+.2f} to {disparities[-1]:+.2f} px"
        click.echo(f"{out}: {len(disparities)} layers, from disparity {span}")


def _write_directory(out: Path, images: Iterable[Floats], field: LightField) -> None:
    from pdaf_hw.storage.atomic_write import make_empty_directory
    from pdaf_offline.lightfield import visualisation
    from pdaf_offline.lightfield.storage import writer

    make_empty_directory(out)
    frames = []
    for index, image in enumerate(images):
        writer.write_image(out / f"layer_{index:03d}.png", writer.convert_to_uint8(image))
        frames.append(visualisation.make_animation_frame(image))
    writer.write_image(out / "all_in_focus.png", writer.convert_to_uint8(field.view()))
    visualisation.write_animation(frames, out / "refocus.gif")

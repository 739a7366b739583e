"""`lightfield locate`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pdaf_offline.commands.lightfield.options import InputOptions, add_input_options, range_option
from pdaf_service.cli.options.types import DIRECTORY, FILE, Numbers
from pdaf_service.cli.output_validation import IMAGE, validate_outputs
from pdaf_service.cli.runner import get_stderr_console, json_option, print_json

if TYPE_CHECKING:
    from pdaf_offline.lightfield.objects.localisation import LocatedObject

FIGURE_NAMES = ("objects.png", "responses.png", "object_depths.png")
REPORTED_KEYS = ("label", "score", "box", "disparity", "distance_m", "method", "found_on", "note")


@click.command("locate")
@add_input_options
@click.option(
    "--box",
    "boxes",
    multiple=True,
    type=Numbers("X,Y,W,H", int),
    help="Measure this box, in place of the default detector. Repeats.",
)
@click.option(
    "--detector",
    "detector_path",
    type=FILE,
    help="A YOLO-format ONNX file. [default: DETR, downloaded on first use]",
)
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    help="Ignore detections with a lower score. [default: 0.85 for DETR, 0.4 for YOLO]",
)
@click.option("--no-stack", is_flag=True, help="Do not search the stack for hidden objects.")
@click.option("--no-stereo", is_flag=True, help="Stop at the defocus depth.")
@click.option(
    "--pictures",
    "figure_directory",
    type=DIRECTORY,
    help="A directory for objects.png, responses.png and object_depths.png.",
)
@range_option
@json_option
def command(
    source: InputOptions,
    boxes: tuple[tuple[int, int, int, int], ...],
    detector_path: Path | None,
    min_score: float | None,
    no_stack: bool,
    no_stereo: bool,
    figure_directory: Path | None,
    disparity_range: tuple[float, float] | None,
    as_json: bool,
) -> None:
    """Detect objects, and find each one's disparity and, given the geometry, its distance."""
    from pdaf_offline import lightfield

    field = source.load_field()
    if figure_directory:
        figure_directory.mkdir(parents=True, exist_ok=True)
        figures = [(figure_directory / name, IMAGE) for name in FIGURE_NAMES]
        validate_outputs(*figures, inputs=[*source.paths, detector_path])
    if not (boxes or detector_path):
        detector_path = _fetch_detector()
    detector = lightfield.OnnxDetector(detector_path, min_score) if detector_path else None
    locate_objects = lightfield.locate_objects
    start_s = time.perf_counter()
    with get_stderr_console().status("Locating"):
        objects = locate_objects(
            field,
            detector,
            [lightfield.Box(*box) for box in boxes],
            stereo=not no_stereo,
            search_stack=not no_stack,
            disparity_range=disparity_range,
        )
    seconds = time.perf_counter() - start_s
    if figure_directory:
        from pdaf_offline.lightfield import visualisation

        visualisation.draw_objects(field, objects, figure_directory / "objects.png")
        visualisation.draw_responses(objects, figure_directory / "responses.png")
        if not no_stereo:
            visualisation.draw_object_depths(field, objects, figure_directory / "object_depths.png")
    if as_json:
        described = [_describe_object(located) for located in objects]
        print_json({"objects": described, "seconds": seconds, "notes": field.notes})
    else:
        _print_table(objects)


def _fetch_detector() -> Path:
    from pdaf_offline.lightfield.objects import detr

    if not detr.get_detector_cache_path().is_file():
        click.echo(f"Fetching {detr.REPOSITORY} (167 MB), this once.", err=True)
    return detr.fetch_default_detector()


def _describe_object(located: LocatedObject) -> dict[str, Any]:
    report = {key: getattr(located, key) for key in REPORTED_KEYS}
    return report | {"defocus_disparity": located.defocus.disparity}


def _print_table(objects: list[LocatedObject]) -> None:
    from rich.console import Console
    from rich.table import Table

    if not objects:
        click.echo("No objects found. Lower --min-score, or give a --box.")
        return
    table = Table("Object", "Score", "Box", "Disparity", "Distance", "By", "Found on", box=None)
    for located in objects:
        table.add_row(
            located.label,
            "" if located.score is None else f"{located.score:.2f}",
            ",".join(map(str, located.box)),
            "" if located.disparity is None else f"{located.disparity:+.3f}",
            "" if located.distance_m is None else f"{located.distance_m:.3f} m",
            located.method,
            located.found_on,
        )
    Console(markup=False, emoji=False).print(table)
    for located in objects:
        if located.note:
            click.echo(f"{located.label}: {located.note}")

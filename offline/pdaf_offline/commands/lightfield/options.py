"""The options that the light-field commands share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pdaf_hw.errors import InputError
from pdaf_service.cli.options.types import FILE, GRID, PATH
from pdaf_service.cli.runner import get_stderr_console

if TYPE_CHECKING:
    from pdaf_offline.lightfield import LightField

Item = TypeVar("Item")


def parse_finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def parse_positive(text: str) -> float:
    if (number := parse_finite(text)) <= 0:
        raise ValueError(f"{text} is not above 0")
    return number


def _validate_range(
    _: click.Context, __: click.Parameter, value: tuple[float, float] | None
) -> Any:
    if value and value[0] >= value[1]:
        raise click.BadParameter("LOW must be below HIGH")
    return value


range_option = click.option(
    "--range",
    "disparity_range",
    nargs=2,
    type=parse_finite,
    callback=_validate_range,
    metavar="LOW HIGH",
    help="Disparities to cover, in pixels per view. [default: found from the views]",
)

_INPUT_OPTIONS = (
    click.argument("path", type=PATH),
    click.option(
        "--grid", type=GRID, help="Columns and rows of views, if the source does not give them."
    ),
    click.option("--reverse", is_flag=True, help="Reverse both axes: swaps near and far."),
    click.option(
        "--baseline-mm", type=parse_positive, help="Between neighbouring views, for metres."
    ),
    click.option(
        "--focal-px", type=parse_positive, help="Focal length in the views' pixels, for metres."
    ),
    click.option(
        "--focus-m",
        type=parse_positive,
        help="Distance at which disparity is 0. [default: infinity]",
    ),
    click.option("--white-image", type=FILE, help="A raw lenslet image's flat field."),
    click.option("--dark-image", type=FILE, help="A raw lenslet image's dark frame."),
    click.option(
        "--bayer",
        type=click.Choice(["RGGB", "GRBG", "GBRG", "BGGR"], case_sensitive=False),
        help="A raw lenslet image's colour filter pattern. [default: detected]",
    ),
    click.option("--calibration", type=FILE, help="A file from `views --save-calibration`."),
    click.option("--chart", type=PATH, help="Chessboard image(s), to correct lens distortion."),
    click.option("--no-align", is_flag=True, help="Do not correct the views' mounting errors."),
    click.option("--cuda", is_flag=True, help="Compute on the GPU."),
)


@dataclass(frozen=True)
class InputOptions:
    """The light field that the user named, and how to read it."""

    path: Path
    grid: tuple[int, int] | None
    reverse: bool
    baseline_mm: float | None
    focal_px: float | None
    focus_m: float | None
    white_image: Path | None
    dark_image: Path | None
    bayer: str | None
    calibration: Path | None
    chart: Path | None
    no_align: bool
    cuda: bool

    @property
    def paths(self) -> list[Path | None]:
        """Every input, for the output guard."""
        return [self.path, self.white_image, self.dark_image, self.calibration, self.chart]

    def load_field(self) -> LightField:
        """Read the light field, and print its notes. Raises `InputError` for bad input."""
        import torch

        from pdaf_hw.storage.schema import validate_document
        from pdaf_offline.lightfield import Geometry, load_light_field

        geometry = None
        if self.baseline_mm and self.focal_px:
            table = {"focal_px": self.focal_px, "baseline_m": self.baseline_mm / 1000}
            table["focus_dioptres"] = 1 / (self.focus_m or math.inf)
            geometry = validate_document(Geometry, table, "geometry options")
        elif self.baseline_mm or self.focal_px or self.focus_m:
            raise InputError("metres need both --baseline-mm and --focal-px")
        if self.cuda and not torch.cuda.is_available():
            raise InputError("--cuda needs a GPU and a CUDA build of torch")
        field = load_light_field(
            self.path,
            grid=self.grid,
            reverse=self.reverse,
            geometry=geometry,
            align=not self.no_align,
            chart=self.chart,
            white_image=self.white_image,
            dark_image=self.dark_image,
            bayer=self.bayer,
            calibration=self.calibration,
        )
        for note in field.notes:
            click.echo(f"note: {note}", err=True)
        return field.to("cuda") if self.cuda else field


def add_input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add PATH and its options to a command, which receives them as its `source` argument."""

    @wraps(command)
    def run_with_source(**options: Any) -> Any:
        source = InputOptions(*(options.pop(name) for name in InputOptions.__dataclass_fields__))
        return command(source=source, **options)

    decorated: Callable[..., Any] = run_with_source
    for option in reversed(_INPUT_OPTIONS):
        decorated = option(decorated)
    return decorated


def make_progress_tracker(label: str) -> Callable[[Sequence[Item]], Iterable[Item]]:
    from rich.progress import track

    return lambda items: track(
        items, label, console=get_stderr_console(), disable=not get_stderr_console().is_terminal
    )

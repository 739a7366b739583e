"""The options that select the window, controller, model and profile."""

import click

from pdaf_hw.window import DEFAULT_WINDOW, Window
from pdaf_service.cli.options.types import FILE, Numbers

window_option = click.option(
    "--window",
    type=Numbers("X,Y,W,H", float, "0.25,0.33,0.5,0.33"),
    callback=lambda _context, _option, sides: Window(*sides) if sides else DEFAULT_WINDOW,
    help="In fractions of the image. [default: the middle half by the middle third]",
)
controller_option = click.option(
    "--controller",
    default="actor",
    show_default=True,
    help="actor, paper, bayes, kalman, linear, libcamera, libcamera-normal or contrast.",
)
model_option = click.option("--model", type=FILE, help="An ONNX file instead of the shipped one.")
profile_option = click.option(
    "--profile", type=FILE, help="From pdaf calibrate. [default: the module's nominal values]"
)

"""`pdaf-offline lightfield`: capture, refocus and measure light fields."""

import click

from pdaf_service.cli.runner import LazyGroup

SUMMARIES = {
    "capture": "Capture a grid of views with a GRBL stage, and rectify them.",
    "views": "Describe a light field, or write its views to a directory, calibrated.",
    "refocus": "Write refocused images, a focal stack or an animation.",
    "depth": "Find the disparity of every pixel.",
    "locate": "Detect objects, and measure each one's distance.",
    "to-sweep": "Turn a light field into a PDAF focus sweep.",
}


@click.group(
    "lightfield", cls=LazyGroup, package="pdaf_offline.commands.lightfield", summaries=SUMMARIES
)
def command() -> None:
    """Capture, refocus and measure light fields.

    PATH is a directory of views, a raw or interleaved lenslet image, a Lytro .lfp or .lfr file,
    an .npy array or an LFToolbox .mat file.
    """

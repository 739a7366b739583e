"""The `pdaf-offline` command."""

import click

from pdaf_service.cli.runner import LazyGroup, run_cli

SUMMARIES = {
    "train": "Train an actor and export it to ONNX.",
    "evaluate": "Compare controllers on the same episodes.",
    "lightfield": "Capture, refocus and measure light fields.",
}


@click.group(cls=LazyGroup, package="pdaf_offline.commands", summaries=SUMMARIES)
@click.version_option(package_name="pdaf")
def pdaf_offline() -> None:
    """Train and evaluate autofocus actors, and analyse light fields."""


def main() -> None:
    run_cli(pdaf_offline, {"train": "offline", "evaluate": "offline", "lightfield": "lightfield"})

"""The `pdaf` command."""

import click

from pdaf_service.cli.runner import LazyGroup, run_cli

SUMMARIES = {
    "demo": "Focus the simulated camera once.",
    "phase": "Measure the shift between left and right pixels.",
    "focus": "Run a controller on a recorded sweep.",
    "run": "Run the autofocus daemon.",
    "ctl": "Command a running daemon.",
    "monitor": "Serve a live view of a running daemon.",
    "doctor": "List the hardware and check its set-up.",
    "layout": "Find a sensor's PD sites in flat-field raw frames.",
    "calibrate": "Measure a module and write its profile.",
    "batch": "Summarise the calibrations of a production batch.",
    "sweep": "Record a focus sweep.",
    "fieldtest": "Measure the speed and accuracy of autofocus.",
    "replay": "Run a recording through a controller again.",
    "bench": "Time the per-frame work beside OpenCV.",
}


@click.group(cls=LazyGroup, package="pdaf_service.cli.commands", summaries=SUMMARIES)
@click.version_option(package_name="pdaf")
def pdaf() -> None:
    """Phase-detection autofocus for Raspberry Pi-class camera boards."""


def main() -> None:
    run_cli(pdaf, {"bench": "bench"})

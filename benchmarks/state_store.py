"""Kill a process at random moments while it stores settings, presets and uploads.

Exits 1 unless, after every kill, the state is the last acknowledged one or its successor, with
every upload intact. A kill does not discard the page cache, so this does not test the disk.
"""

import sys
import tempfile
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.state_writer import run_kill_test

from pdaf_service.cli.runner import json_option, print_json


@click.command(help=__doc__)
@click.option("--kills", "kill_count", default=200, show_default=True)
@json_option
def main(kill_count, as_json):
    with tempfile.TemporaryDirectory() as directory:
        result = run_kill_test(directory, kill_count)
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(f"{name:<28}{value}" for name, value in result.items()))
    sys.exit(bool(result["errors"]))


if __name__ == "__main__":
    main()

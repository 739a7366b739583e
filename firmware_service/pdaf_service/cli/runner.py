"""What every command shares: lazy loading, one-line errors, progress and `--json`.

A `PdafError`, `ModelInputError` or `OSError` becomes one line and exit status 2. Any other
exception is a bug, and keeps its traceback. No large package is imported, so `--help` starts fast.
"""

import importlib
import json
import shlex
import sys
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import click

from pdaf_hw.errors import PdafError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress


json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")


def print_json(value: object) -> None:
    """Print one JSON value on one line."""
    click.echo(json.dumps(value, allow_nan=False))


@cache
def get_stderr_console() -> "Console":
    from rich.console import Console

    return Console(stderr=True)


def make_progress_bar() -> "Progress":
    """Return a transient progress bar on standard error, disabled without a terminal."""
    from rich.progress import Progress

    return Progress(
        console=get_stderr_console(), transient=True, disable=not get_stderr_console().is_terminal
    )


class LazyGroup(click.Group):
    """Commands that are imported only when run, from `<package>.<name>.command`."""

    def __init__(self, *args: Any, package: str, summaries: Mapping[str, str], **kwargs: Any):
        super().__init__(*args, **kwargs)
        self._package = package
        self._summaries = summaries

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._summaries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._summaries:
            return None
        module = importlib.import_module(f"{self._package}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self._summaries.items()))


def run_cli(group: click.Group, extra_of_command: Mapping[str, str]) -> None:
    """Run a program's command line, and exit with its status.

    `extra_of_command` names the extra that holds all of a command's optional packages.
    """
    try:
        status = group.main(sys.argv[1:] or ["--help"], standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        message = error.format_message()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = extra_of_command.get("".join(sys.argv[1:2]))
        if not extra or package.startswith("pdaf_"):
            raise
        # pip adds the extra to the pdaf that it finds installed, wherever that came from.
        pip = f"{shlex.quote(sys.executable)} -m pip"
        message = f"this needs {package}; run {pip} install 'pdaf[{extra}]'"
    except PdafError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ValueError as error:
        from pdaf_models.errors import ModelInputError  # importing the package loads numpy

        if not isinstance(error, ModelInputError):
            raise
        message = str(error)
    else:
        sys.exit(status if isinstance(status, int) else 0)
    click.echo("error: " + " ".join(message.split()), err=True)
    sys.exit(2)

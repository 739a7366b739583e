"""Check results and tables on the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from pdaf_calibration.reporting.checks import Check

STATUS_COLOURS = {"passed": "green", "corrected": "yellow", "warning": "yellow", "failed": "red"}


def print_checks(
    checks: Sequence[Check], status_labels: Mapping[str, str] | None = None, hint_prefix: str = ""
) -> None:
    """Print one line for each check, and one for its hint. `status_labels` renames statuses."""
    width = max((len(check.name) for check in checks), default=0)
    for check in checks:
        label = (status_labels or {}).get(check.status, check.status)
        status = click.style(f"{label:<9}", fg=STATUS_COLOURS.get(check.status))
        click.echo(f"{status} {check.name:<{width}} {check.summary}")
        if check.hint:
            click.echo(f"{'':<{width + 10}} {hint_prefix}{check.hint}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table and a blank line. All columns but the first are right-aligned."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 1))
    for heading in headings:
        table.add_column(heading, justify="right" if table.columns else "left")
    for row in rows:
        table.add_row(*row)
    Console(width=160, markup=False, emoji=False).print(table, "")

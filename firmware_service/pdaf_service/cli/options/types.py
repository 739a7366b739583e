"""Parameter types for the options of both programs."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    ParamType = click.ParamType[Any, Any]
else:
    ParamType = click.ParamType  # not generic in click 8.1

PATH = click.Path(path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
MAX_LABEL_LENGTH = 64


class Numbers(ParamType):
    """A fixed count of numbers in one argument, such as 9x9 or 10,20,64,64.

    `name` gives the count, as in "COLSxROWS". `parse_number` may raise `ValueError`.
    """

    def __init__(self, name: str, parse_number: Callable[[str], float], example: str = ""):
        self.name, self._parse_number = name, parse_number
        self._hint = f", such as {example}" if example else ""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        words = re.split(r"\s*[xX×,]\s*|\s+", value.strip("[]() "))
        try:
            numbers = tuple(map(self._parse_number, words))
        except ValueError:
            numbers = ()
        if len(numbers) != len(re.split("[x,]", self.name)):
            self.fail(f"'{value}' is not {self.name}{self._hint}", param, ctx)
        return numbers

    def get_metavar(self, *_: Any, **__: Any) -> str:
        return self.name


class FiniteRange(click.FloatRange):
    """A `FloatRange` that also refuses NaN and infinity."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


class _Label(ParamType):
    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        label = str(value).strip()  # a barcode reader may append a line ending
        if not (0 < len(label) <= MAX_LABEL_LENGTH and label.isprintable()):
            message = f"{label!a:.80} is not 1 to {MAX_LABEL_LENGTH} printable characters"
            self.fail(message, param, ctx)
        return label


def _parse_grid_side(text: str) -> int:
    if not 0 < int(text) < 1000:
        raise ValueError(f"a grid's side must be from 1 to 999, got {text}")
    return int(text)


GRID = Numbers("COLSxROWS", _parse_grid_side, "12x8, each from 1 to 999")
LABEL = _Label()

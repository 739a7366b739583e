"""CSV rows that a spreadsheet opens as data."""

import csv
import io
from collections.abc import Iterable

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def encode_csv_rows(rows: Iterable[Iterable[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV. A string that would start a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell

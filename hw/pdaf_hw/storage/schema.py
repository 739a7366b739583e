"""Validated reading and writing of TOML and JSON documents."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import write_atomically

MAX_DOCUMENT_BYTES = 8 << 20

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
"""Annotates a `Literal` of lower-case strings, so that it accepts any letter case."""


class Document(BaseModel):
    """An immutable table. Keys are case-insensitive, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        normalised = {str(key).lower(): value for key, value in table.items()}
        if len(normalised) < len(table):
            [(key, _)] = Counter(str(key).lower() for key in table).most_common(1)
            raise ValueError(f"the key '{key}' is given twice, in different letter case")
        for key in normalised:
            if key not in cls.model_fields:
                choices = get_close_matches(key, cls.model_fields, 1) or cls.model_fields
                raise ValueError(f"unknown key '{key}'; use {', '.join(choices)}")
        return normalised


DocumentT = TypeVar("DocumentT", bound=BaseModel)


def validate_document(model: type[DocumentT], table: Any, source: object) -> DocumentT:
    """Return `table` as a `model`. Raises `InputError` naming `source` and the first bad key."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"])
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            message = "this is missing"
        elif message.startswith("Input should") and isinstance(first["input"], str | int | float):
            message = f"{message.removeprefix('Input ')}; found {first['input']!a:.60}"
        raise InputError(f"{source}: {key + ': ' if key else ''}{message}") from None


def load_toml(path: Path, model: type[DocumentT]) -> DocumentT:
    """Return the TOML file at `path` as a `model`. Raises `InputError` or `OSError`."""
    return validate_document(model, read_toml_table(path), path)


def load_json(path: Path, model: type[DocumentT]) -> DocumentT:
    """Return the JSON file at `path` as a `model`. Raises `InputError` or `OSError`."""
    return validate_document(model, read_json_value(path), path)


def read_toml_table(path: Path) -> dict[str, Any]:
    """Return the TOML file at `path`, unvalidated. Raises `InputError` or `OSError`."""
    table: dict[str, Any] = _parse_file(path, tomllib.loads)
    return table


def read_json_value(path: Path) -> Any:
    """Return the JSON file at `path`, unvalidated. Raises `InputError` or `OSError`."""
    return _parse_file(path, json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys).decode)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The `json` module keeps the last of two equal keys, which hides an edit of the first."""
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise InputError(f"the key '{key}' is given twice")
    return dict(pairs)


def _parse_file(path: Path, parser: Callable[[str], Any]) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    try:
        text = content.decode("utf-8-sig")
        return parser(text)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}{_format_excerpt(text, str(error))}") from None


def _format_excerpt(text: str, message: str) -> str:
    """Quote `text` at the position in a parser's `message`, with non-ASCII characters escaped."""
    if not (position := re.search(r"line (\d+),? column (\d+)", message)):
        return ""
    line, column = text.split("\n")[int(position[1]) - 1], int(position[2])
    return f", near {line[max(column - 20, 0) : column + 20]!a}" if line.strip() else ""


def save_toml(path: Path, table: dict[str, Any]) -> None:
    """Write `table` atomically, with each array on one line."""
    text = re.sub(r"(?<=\[)\n +|,\n *(?=\])", "", tomli_w.dumps(table))
    write_atomically(path, re.sub(r",\n +", ", ", text).encode())

"""The result of a check, for calibration, the field test and `pdaf doctor`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import model_validator

from pdaf_hw.errors import PdafError
from pdaf_hw.storage.schema import Document

CheckStatus = Literal["passed", "skipped", "corrected", "warning", "failed"]
"""`corrected` is a defect that the profile compensates for. Only `failed` fails a checklist."""
OUT_OF_SPECIFICATION = "outside the limits file's specification: reject the module"


class Limit(Document):
    """Inclusive bounds on a check's value."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min must not exceed max, got min={self.min:g}, max={self.max:g}")
        return self

    def is_met_by(self, value: float) -> bool:
        is_above_min = self.min is None or value >= self.min
        return math.isfinite(value) and is_above_min and (self.max is None or value <= self.max)

    def format_bounds(self, number_format: str) -> str:
        """Return text such as " (at most 5%)", or an empty string if there is no bound."""
        bounds = ("at least", self.min), ("at most", self.max)
        parts = [f"{text} {bound:{number_format}}" for text, bound in bounds if bound is not None]
        return f" ({', '.join(parts)})" if parts else ""


@dataclass(frozen=True)
class Check:
    name: str
    status: CheckStatus
    summary: str
    """The measurement and its limit, as text."""
    hint: str | None = None
    """The probable defect and its correction. None for a check that passed."""
    value: float | None = None
    limit: Limit | None = None

    @classmethod
    def from_error(
        cls, name: str, error: Exception, default_hint: str, status: CheckStatus = "failed"
    ) -> Self:
        """Return the check that `error` ended, with `default_hint` if `error` has no hint."""
        if isinstance(error, PdafError):
            return cls(name, status, error.message, error.hint or default_hint)
        if isinstance(error, OSError) and error.filename:
            return cls(name, status, f"{error.filename}: {error.strerror}", default_hint)
        return cls(name, status, str(error), default_hint)

    def to_json(self) -> dict[str, Any]:
        """Return the check with the keys that `--json` documents."""
        is_finite = self.value is not None and math.isfinite(self.value)
        return {
            "name": self.name,
            "passed": self.status != "failed",
            "status": self.status,
            "figure": self.summary,
            "value": float(f"{self.value:.5g}") if is_finite else None,
            "cause": self.hint,
            **(self.limit or Limit()).model_dump(),
        }


class _RequiredCheckError(Exception):
    """Ends a `stop_on_failure` block."""


class Checklist(list[Check]):
    """`limits` override the default bounds. Their keys are check names, with `_` for a space."""

    def __init__(self, checks: Iterable[Check] = (), limits: Mapping[str, Limit] | None = None):
        super().__init__(checks)
        self._limits = limits or {}

    @property
    def is_passed(self) -> bool:
        return all(check.status != "failed" for check in self)

    def add_measurement(
        self, name: str, summary: str, value: float | None, correction: str | None = None
    ) -> None:
        """Append a check that cannot fail. It is `corrected` if `correction` is given."""
        self.append(
            Check(name, "corrected" if correction else "passed", summary, correction, value)
        )

    def evaluate_check(
        self, name: str, is_ok: bool, summary: str, value: float | None, hint: str
    ) -> None:
        """Append a check that passed if `is_ok`, and otherwise failed with `hint`."""
        status: CheckStatus = "passed" if is_ok else "failed"
        self.append(Check(name, status, summary, None if is_ok else hint, value))

    def require_check(
        self, name: str, is_ok: bool, summary: str, value: float | None, hint: str
    ) -> None:
        """As `evaluate_check`, but a failure ends the enclosing `stop_on_failure` block."""
        self.evaluate_check(name, is_ok, summary, value, hint)
        if not is_ok:
            raise _RequiredCheckError

    def evaluate_limit(
        self,
        name: str,
        value: float,
        text: str,
        hint: str = OUT_OF_SPECIFICATION,
        *,
        low: float | None = None,
        high: float | None = None,
        number_format: str = ".4g",
    ) -> bool:
        """Append a check that `value`, described by `text`, is within bounds; return whether it is.

        `low` and `high` are the default bounds, which `number_format` formats.
        """
        override = self._limits.get(name.replace(" ", "_"), Limit()).model_dump(exclude_none=True)
        limit = Limit(min=low, max=high).model_copy(update=override)
        is_ok = limit.is_met_by(value)
        summary = text + limit.format_bounds(number_format)
        status: CheckStatus = "passed" if is_ok else "failed"
        self.append(Check(name, status, summary, None if is_ok else hint, float(value), limit))
        return is_ok

    def require_limit(self, name: str, value: float, *texts: str, **bounds: Any) -> None:
        """As `evaluate_limit`, but a failure ends the enclosing `stop_on_failure` block."""
        if not self.evaluate_limit(name, value, *texts, **bounds):
            raise _RequiredCheckError

    @contextmanager
    def stop_on_failure(self) -> Iterator[None]:
        with suppress(_RequiredCheckError):
            yield

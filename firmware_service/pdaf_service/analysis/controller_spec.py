"""A controller as it is written on the command line: NAME or NAME=MODEL.onnx."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pdaf_hw.errors import InputError
from pdaf_models.errors import ModelInputError
from pdaf_models.policies.registry import make_policy


@dataclass(frozen=True)
class ControllerSpec:
    name: str
    model: Path | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the spec that `text` gives. Raises `InputError` if it cannot be loaded."""
        name, separator, model = text.partition("=")
        if separator and not model:
            raise InputError(f"the controller '{text}' names no model file after '='")
        spec = cls(name.strip().lower(), Path(model).expanduser() if model else None)
        try:
            make_policy(spec.name, 1.0, spec.model)
        except ModelInputError as error:
            raise InputError(str(error)) from error
        return spec

    @classmethod
    def parse_all(cls, texts: tuple[str, ...] | list[str]) -> list[Self]:
        """Return the distinct specs. Raises `InputError` if two would have the same `label`."""
        specs = list(dict.fromkeys(map(cls.parse, texts)))
        labels = [spec.label for spec in specs]
        if duplicate := next((label for label in labels if labels.count(label) > 1), None):
            raise InputError(f"two models would be reported as {duplicate}", "rename one file")
        return specs

    @property
    def label(self) -> str:
        return f"{self.name}={self.model.stem}" if self.model else self.name

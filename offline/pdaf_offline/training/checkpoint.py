"""A training run's state on disk, so that an interrupted run can resume."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import write_atomically

FORMAT = 1
INTERVAL_ITERATIONS = 500


def get_training_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Checkpoint:
    """`parts` have `state_dict` and `load_state_dict`. Only the same `recipe` may resume."""

    def __init__(self, path: Path, recipe: Mapping[str, Any], parts: Mapping[str, Any]):
        self._path, self._recipe, self._parts = path, dict(recipe), parts

    def resume(self) -> int:
        """Load the parts, and return the number of completed iterations."""
        if not self._path.exists():
            return 0
        try:
            saved = torch.load(self._path, "cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError):
            raise InputError(f"{self._path} is damaged", "remove it to start again") from None
        if (saved.get("format"), saved.get("recipe")) != (FORMAT, self._recipe):
            raise InputError(
                f"{self._path} is from a run with other settings", "choose another --work"
            )
        for name, part in self._parts.items():
            part.load_state_dict(saved[name])
        return int(saved["done"])

    def save_if_due(self, done: int, total: int) -> None:
        if done % INTERVAL_ITERATIONS and done < total:
            return
        state = {name: part.state_dict() for name, part in self._parts.items()}
        content = io.BytesIO()
        torch.save(state | {"format": FORMAT, "recipe": self._recipe, "done": done}, content)
        write_atomically(self._path, content.getvalue())

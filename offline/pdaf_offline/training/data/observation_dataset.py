"""Observations of many scenes at many distances from focus, measured once for all episodes."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import open_atomically


@dataclass(frozen=True)
class ObservationDataset:
    defocus: np.ndarray
    """The lens position less true focus, in units, as [scene, distance], ascending."""
    values: np.ndarray
    """[scene, distance, noise draw, value]: `FEATURES`, or the paper's one move."""
    contrasts: np.ndarray
    """[scene, distance, value]: `CONTRAST_FEATURES`, or no values."""
    focus: np.ndarray
    """True focus in units for a recorded sweep; NaN where an episode may choose it."""

    @property
    def draw_count(self) -> int:
        return int(self.values.shape[2])

    @classmethod
    def concatenate(cls, datasets: list[Self]) -> Self:
        names = (field.name for field in fields(cls))
        return cls(*(np.concatenate([getattr(part, name) for part in datasets]) for name in names))

    def save(self, path: Path) -> None:
        with open_atomically(path) as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Raises `InputError` if the file has other fields."""
        with np.load(path) as arrays:
            if set(arrays) != {field.name for field in fields(cls)}:
                raise InputError(f"{path} is from another version", "empty its directory")
            return cls(**arrays)

"""One triggered focus cycle and its metrics, for the field test and the offline evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdaf_models.observation import MISS_UNITS, SHARP_UNITS


def count_reversals(positions_units: ArrayLike) -> int:
    """Return the number of visible changes of direction in a lens trajectory.

    A reversal counts once the lens is more than `SHARP_UNITS` back from its last extremum, in any
    number of moves, after it has travelled that far the other way.
    """
    positions = np.asarray(positions_units, float).tolist()
    low = high = positions[0]
    direction = reversal_count = 0
    for position in positions:
        low, high = min(low, position), max(high, position)
        is_rising = direction <= 0 and position - low > SHARP_UNITS
        if is_rising or (direction >= 0 and high - position > SHARP_UNITS):
            reversal_count += direction != 0
            direction, low, high = 1 if is_rising else -1, position, position
    return reversal_count


@dataclass(frozen=True, kw_only=True)
class FocusTrial:
    """Errors are lens positions minus true focus, in normalised lens units."""

    controller: str
    state: str
    """The controller's state at the end of the cycle."""
    start_error_units: float
    errors_units: Sequence[float]
    """The error of the commanded position after each frame."""
    tolerance_units: float = MISS_UNITS

    @property
    def final_error_units(self) -> float:
        """Signed."""
        return self.errors_units[-1]

    @property
    def is_miss(self) -> bool:
        return abs(self.final_error_units) > self.tolerance_units

    @property
    def is_sharp(self) -> bool:
        return abs(self.final_error_units) <= SHARP_UNITS

    @property
    def is_success(self) -> bool:
        return self.state == "focused" and not self.is_miss

    @property
    def is_false_lock(self) -> bool:
        return self.state == "focused" and self.is_miss

    @property
    def moves_units(self) -> NDArray[np.float64]:
        """The signed length of each lens move."""
        steps = np.diff([self.start_error_units, *self.errors_units])
        return np.asarray(steps[np.abs(steps) > 1e-6])

    @property
    def reversal_count(self) -> int:
        return count_reversals([self.start_error_units, *self.errors_units])

"""The interface between a detector and localisation."""

from collections.abc import Callable
from dataclasses import dataclass

from pdaf_offline.lightfield.light_field import Box, Floats


@dataclass(frozen=True)
class Detection:
    label: str
    score: float | None
    """None for a box that the user gave."""
    box: Box
    visible_range: tuple[float, float] | None = None
    """The disparities at which it is detected, if it was found on the focal stack."""


Detector = Callable[[Floats], list[Detection]]
"""Takes an image as [y, x, channel], from 0 to 1."""

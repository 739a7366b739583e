"""What a field test is to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pdaf_calibration.observation_pipeline import LensScale
from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.window import DEFAULT_WINDOW, Window
from pdaf_models.observation import MISS_UNITS
from pdaf_service.analysis.controller_spec import ControllerSpec

TestKind = Literal["lock", "step", "track"]
DEFOCUS_UNITS = (-125, 125, -250, 250, -375, 375)
"""Ho and Chen's starts: 10, 20 and 30 of their 48 steps, on either side of focus."""


@dataclass(frozen=True)
class FieldTestPlan:
    profile: Profile
    controllers: Sequence[ControllerSpec]
    trial_count: int
    """For each controller."""
    kind: TestKind = "lock"
    defocus_codes: Sequence[float] = ()
    requested_tolerance_codes: float | None = None
    window: Window = DEFAULT_WINDOW
    motion: str = "walk-in"
    """For a tracking test: the name of the emulated motion, or of the simulated scenario."""

    @property
    def units_per_code(self) -> float:
        return LensScale(self.profile).units_per_code

    @property
    def tolerance_codes(self) -> float:
        return self.requested_tolerance_codes or MISS_UNITS / self.units_per_code

    def list_start_codes(self, true_code: float) -> list[int]:
        """Return the starts that the lens can reach. Raises `InputError` if there are none."""
        defaults = [units / self.units_per_code for units in DEFOCUS_UNITS]
        low, high = self.profile.lens_range if self.defocus_codes else self.profile.focus_range
        max_defocus = self.profile.travel_codes if self.kind == "step" else high - low
        defocuses = [codes for codes in self.defocus_codes or defaults if abs(codes) <= max_defocus]
        codes = [round(true_code + defocus) for defocus in defocuses]
        if reachable := [code for code in codes if low <= code <= high]:
            return reachable
        raise InputError(
            f"focus is at code {true_code:.0f}, so every start is outside {low} to {high}",
            "give a smaller --defocus",
        )

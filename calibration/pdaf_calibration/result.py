"""The outcome of one calibration run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pdaf_calibration.analysis.focus_curve import FocusCurve, FocusScan
from pdaf_calibration.profile import Profile, ProfileFields, compute_window_mean
from pdaf_calibration.reporting.checks import Checklist
from pdaf_calibration.steps.dcc import ChartFit, ChartSurvey, evaluate_chart, fit_chart
from pdaf_calibration.steps.flat_field import Shading
from pdaf_calibration.steps.lens_dynamics import StepResponse
from pdaf_hw.module import Module
from pdaf_hw.window import DEFAULT_WINDOW


@dataclass
class Calibration:
    """The profile, the checks and the data behind them. Keep the profile only if `is_passed`."""

    module: Module
    profile: Profile
    checks: Checklist
    steps: list[str]
    """The steps that this run was to perform."""
    omitted_steps: list[str]
    """The other steps of a complete calibration."""
    measured_fields: set[str] = field(default_factory=set)
    curves: dict[str, FocusCurve] = field(default_factory=dict)
    shading: Shading | None = None
    chart: ChartFit | None = None
    response: StepResponse | None = None

    @property
    def is_passed(self) -> bool:
        """No check failed. The run may still be partial."""
        return self.checks.is_passed

    def update_profile(self, fields: ProfileFields) -> None:
        self.profile = Profile.model_validate(dict(self.profile) | fields)
        self.measured_fields |= set(fields)

    def fit_dcc(self, survey: ChartSurvey, scan: FocusScan) -> float:
        """Set the DCC and offset maps, and return the chart's best focus."""
        travel = self.profile.travel_codes
        self.chart = fit_chart(survey, scan.curve.best_code, travel)
        fields, focus_code = evaluate_chart(self.chart, scan, self.module, travel, self.checks)
        self.update_profile(fields)
        return focus_code

    def compute_move_codes(self, shift: float) -> float:
        """Return the move that the profile gives for `shift` in the default window; 0 for NaN."""
        offset = compute_window_mean(self.profile.phase_offset, DEFAULT_WINDOW)
        dcc = compute_window_mean(self.profile.dcc, DEFAULT_WINDOW)
        return dcc * float(np.nan_to_num(shift - offset))

    def require_single_move(self, error_codes: float, max_fraction: float, method: str) -> None:
        """Check that one move ends within `max_fraction` of the travel from focus."""
        fraction = error_codes / self.profile.travel_codes
        self.checks.require_limit(
            "verify",
            fraction,
            f"one move ends {fraction:.1%} of the travel from focus {method}",
            "one move misses focus: measure the DCC again, on a stationary chart",
            high=max_fraction,
            number_format=".1%",
        )

    def describe_omitted_steps(self) -> str:
        """Return the sentence that qualifies a partial run."""
        return f"Only {', '.join(self.steps)} ran; not measured: {', '.join(self.omitted_steps)}."

    def to_json(self) -> dict[str, Any]:
        """Return the run's record, which `pdaf batch` reads."""
        identity = self.profile.model_dump(
            include={"serial_number", "station", "date", "simulated"}
        )
        return {
            "format": 1,
            "passed": self.is_passed,
            "complete": self.is_passed and not self.omitted_steps,
            "module": self.module.name,
            **identity,
            "steps": self.steps,
            "omitted_steps": self.omitted_steps,
            "checks": [check.to_json() for check in self.checks],
        }

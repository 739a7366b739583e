"""A field test as a whole: the ground truth, the trials in turn, and the scene's checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.analysis.focus_curve import FocusCurve, scan_for_focus
from pdaf_calibration.reporting.checks import Checklist
from pdaf_hw.devices import Camera, Lens
from pdaf_service.analysis.controller_spec import ControllerSpec
from pdaf_service.fieldtest.motion import (
    EmulatedSubject,
    MovingSubject,
    make_motion_curve,
    make_step_curve,
)
from pdaf_service.fieldtest.plan import FieldTestPlan
from pdaf_service.fieldtest.trials import FieldTrial, run_lock_trial, run_motion_trial
from pdaf_service.recording.capture import MemoryRecording

MIN_SCENE_LEVEL = 0.002
"""Far below what calibration needs, because dim scenes are worth testing."""
MIN_MARGIN_TOLERANCES = 1.5
"""From true focus to each end of the lens range, which would clamp an emulated error."""

TrialResult = tuple[FieldTrial, MemoryRecording]


@dataclass
class FieldTest:
    """Accumulates results while it runs, so that an interruption keeps the finished trials."""

    plan: FieldTestPlan
    module_name: str
    is_simulated: bool = False
    serial_number: str | None = None
    station: str | None = None
    date: str = field(default_factory=lambda: datetime.now().astimezone().isoformat("T", "seconds"))
    checks: Checklist = field(default_factory=Checklist)
    curve: FocusCurve | None = None
    true_code: float | None = None
    trials: list[FieldTrial] = field(default_factory=list)
    is_finished: bool = False

    @property
    def planned_trial_count(self) -> int:
        return self.plan.trial_count * len(self.plan.controllers)

    def run_on_still_scene(self, camera: Camera, lens: Lens) -> Iterator[TrialResult]:
        """Find true focus by contrast, yield each trial, and check that the scene did not move."""
        plan = self.plan
        # It waits for the longest delay, so that a wrong profile cannot bias the ground truth.
        positioner = LensPositioner(camera, lens)
        positioner.hysteresis_codes = plan.profile.hysteresis_codes
        with self.checks.stop_on_failure():
            scan = scan_for_focus(positioner, plan.window)
            self.curve = scan.curve
            scan.require_peak(self.checks, "scene", MIN_SCENE_LEVEL)
            scan.require_in_range(self.checks, "scene")
            self.true_code = true_code = scan.curve.best_code
            if plan.kind != "lock":
                self._require_margin(true_code)
            start_codes = plan.list_start_codes(true_code)

            def run_trial(spec: ControllerSpec, number: int) -> TrialResult:
                start_code = start_codes[(number - 1) % len(start_codes)]
                if plan.kind == "lock":
                    return run_lock_trial(positioner, plan, spec, number, start_code, true_code)
                if plan.kind == "track":
                    curve = make_motion_curve(plan.profile, plan.motion)
                else:
                    curve = make_step_curve(plan.profile, start_code - true_code)
                subject = EmulatedSubject(positioner, plan.profile, true_code, curve)
                trial, recording = run_motion_trial(camera, subject, plan, spec, number)
                if plan.kind == "step":
                    step_units = (start_code - true_code) * plan.units_per_code
                    trial = replace(trial, start_error_units=step_units)
                return trial, recording

            yield from self._run_trials(run_trial)
            self._check_scene_drift(scan_for_focus(positioner, plan.window).curve, true_code)
            self.is_finished = True

    def run_on_moving_scene(self, camera: Camera, subject: MovingSubject) -> Iterator[TrialResult]:
        """Yield each trial on a `subject` that has its own ground truth."""
        yield from self._run_trials(
            lambda spec, number: run_motion_trial(camera, subject, self.plan, spec, number)
        )
        self.is_finished = True

    def _run_trials(
        self, run_trial: Callable[[ControllerSpec, int], TrialResult]
    ) -> Iterator[TrialResult]:
        # Controllers alternate, so that a change of illumination affects them equally.
        for number in range(1, self.plan.trial_count + 1):
            for spec in self.plan.controllers:
                trial, recording = run_trial(spec, number)
                self.trials.append(trial)
                yield trial, recording

    def _require_margin(self, true_code: float) -> None:
        low, high = self.plan.profile.lens_range
        margin = min(true_code - low, high - true_code)
        self.checks.require_limit(
            "scene margin",
            margin,
            f"focus is {margin:.0f} codes from the end of the lens range",
            "no room to emulate motion: put the subject near the middle of the focus range",
            low=round(MIN_MARGIN_TOLERANCES * self.plan.tolerance_codes),
        )

    def _check_scene_drift(self, curve: FocusCurve, true_code: float) -> None:
        drift, max_drift = abs(curve.best_code - true_code), self.plan.tolerance_codes / 2
        self.checks.evaluate_check(
            "scene steady",
            curve.has_clear_peak and drift <= max_drift,
            f"true focus moved by {drift:.1f} codes during the test (at most {max_drift:.0f})",
            drift,
            "scene or camera moved, so the results are invalid: fix both in position",
        )

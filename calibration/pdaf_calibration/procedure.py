"""The factory calibration of a live module, step by step."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.analysis.chart_checks import is_sparse, require_suitable_chart
from pdaf_calibration.analysis.focus_curve import FocusScan, scan_for_focus
from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile
from pdaf_calibration.reporting.checks import Checklist, Limit
from pdaf_calibration.result import Calibration
from pdaf_calibration.steps.dcc import ChartSurvey, measure_shift, require_linear_blocks
from pdaf_calibration.steps.flat_field import measure_flat_field
from pdaf_calibration.steps.lens_dynamics import measure_lens_dynamics
from pdaf_hw.devices import Camera, Lens
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME

TARGET_OF_STEP = {
    "flat": "flat field",
    "infinity": "far chart",
    "macro": "near chart",
    "motion": "chart",
    "dcc": "chart",
    "verify": "chart",
}
"""In running order. Infinity and macro come early, because the travel scales the later moves."""
FIELDS_OF_STEP = {
    "flat": ("left_gain", "right_gain", "dead_left", "dead_right"),
    "infinity": ("infinity_code",),
    "macro": ("macro_code", "macro_dioptres"),
    "motion": ("frame_delay", "lens_latency_ms", "settle_ms", "hysteresis_codes"),
    "dcc": ("dcc", "dcc_measured", "phase_offset"),
    "verify": (),
}

EXPOSURE_FRAME_COUNT = 40
"""For automatic exposure to converge on a new target."""
DCC_OFFSETS = (0.025, 0.05, 0.075, 0.1, 0.14, 0.18, 0.22, 0.26, 0.33, 0.41, 0.49)
VERIFY_OFFSETS = (-0.25, -0.12, 0.12, 0.25)
"""From focus, as fractions of the travel."""
MAX_DENSE_MOVE_ERROR, MAX_SPARSE_MOVE_ERROR = 0.05, 0.1
MIN_TRAVEL_FRACTION = 0.05
"""Of the lens range."""


@dataclass(frozen=True)
class Target:
    name: str
    dioptres: float | None = None
    """None for the flat field."""


Operator = Callable[[Target], None]
"""Returns once the target is in front of the camera."""


def get_supported_steps(module: Module, requested: Collection[str] = ()) -> list[str]:
    """Return `requested` in running order, by default all of `module`'s. Raises `InputError`."""
    has_phase = module.layout or module.grid
    supported = [step for step in TARGET_OF_STEP if has_phase or step not in ("dcc", "verify")]
    if unknown := sorted(set(requested) - set(supported)):
        raise InputError(f"{module.name} has no step '{unknown[0]}'", f"use {', '.join(supported)}")
    return [step for step in supported if step in requested or not requested]


def calibrate_module(
    camera: Camera,
    lens: Lens,
    operator: Operator,
    base_profile: Profile | None = None,
    steps: Collection[str] = (),
    far_dioptres: float = 0.0,
    near_dioptres: float | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    limits: Mapping[str, Limit] | None = None,
) -> Calibration:
    """Run `steps` up to the first failure. What they do not measure is kept from `base_profile`.

    `limits` are as `Checklist` takes them. Raises `InputError` or `DeviceError`.
    """
    module = camera.module
    profile = base_profile or Profile.nominal(module)
    near_dioptres = near_dioptres or profile.macro_dioptres
    if far_dioptres > near_dioptres / 2:
        raise InputError(
            "the far chart must be at least twice as far away as the near chart, "
            f"got {1 / far_dioptres:.3g} m and {1 / near_dioptres:.3g} m"
        )
    dioptres = {
        "chart": profile.macro_dioptres / 2,
        "far chart": far_dioptres,
        "near chart": near_dioptres,
    }
    steps, all_steps = get_supported_steps(module, steps), get_supported_steps(module)
    omitted_steps = [step for step in all_steps if step not in steps]
    result = Calibration(module, profile, Checklist(limits=limits), steps, omitted_steps)
    run = _LiveRun(LensPositioner(camera, lens), result)
    with result.checks.stop_on_failure():
        for step in steps:
            target = Target(TARGET_OF_STEP[step], dioptres.get(TARGET_OF_STEP[step]))
            if target != run.target:
                operator(target)
            on_step(step)
            run.run_step(step, target)
        run.check_lens_map()
        held_steps = [step for step in all_steps if step in (*profile.steps, *steps)]
        result.update_profile({"steps": held_steps, "sensor": module.sensor, "crop": module.crop})
    return result


class _LiveRun:
    def __init__(self, positioner: LensPositioner, result: Calibration):
        self.target = Target("")
        self._positioner, self._result, self._checks = positioner, result, result.checks
        self._scan: FocusScan | None = None
        profile = result.profile
        positioner.hysteresis_codes = profile.hysteresis_codes
        self._far = profile.infinity_code, 0.0
        self._near = profile.macro_code, profile.macro_dioptres

    def run_step(self, step: str, target: Target) -> None:
        if target != self.target:
            self.target, self._scan = target, None
            self._positioner.skip_frames(EXPOSURE_FRAME_COUNT)
        {
            "flat": self._measure_flat_field,
            "infinity": self._measure_infinity,
            "macro": self._measure_macro,
            "motion": self._measure_motion,
            "dcc": self._measure_dcc,
            "verify": self._verify_dcc,
        }[step]()

    def check_lens_map(self) -> None:
        """Check the infinity and macro codes last, since the hysteresis shifts them."""
        profile, steps = self._result.profile, self._result.steps
        if "infinity" in steps:
            text = f"code {profile.infinity_code:g}"
            self._checks.require_limit("infinity", profile.infinity_code, text)
        if "macro" in steps:
            text = f"code {profile.macro_code:g}, {profile.codes_per_dioptre:.1f} codes per dioptre"
            self._checks.require_limit("macro", profile.macro_code, text)

    def _get_scan(self) -> FocusScan:
        if self._scan is None:
            name = self.target.name
            self._scan = scan_for_focus(self._positioner)
            is_checked = name in self._result.curves
            self._result.curves[name] = self._scan.curve
            if not is_checked:
                self._check_target(self._scan)
        return self._scan

    def _check_target(self, scan: FocusScan) -> None:
        curve, positioner = scan.require_peak(self._checks, self.target.name), self._positioner
        if self.target.name == "chart":
            positioner.move_and_wait(curve.best_code)
            first, second = (positioner.capture_snapshot(DEFAULT_WINDOW) for _ in range(2))
            require_suitable_chart(
                first,
                second,
                positioner.module,
                self._checks,
                is_standard_required="dcc" in self._result.steps,
            )

    def _measure_flat_field(self) -> None:
        fields, self._result.shading = measure_flat_field(self._positioner, self._checks)
        self._result.update_profile(fields)

    def _measure_motion(self) -> None:
        result, profile = self._result, self._result.profile
        fields, result.response = measure_lens_dynamics(
            self._positioner, self._get_scan().curve, profile, self._checks
        )
        # Infinity and macro were approached from below, which adds half of any new hysteresis.
        bias = (fields["hysteresis_codes"] - profile.hysteresis_codes) / 2
        for name in result.measured_fields & {"infinity_code", "macro_code"}:
            fields[name] = round(getattr(profile, name) - bias, 1)
        result.update_profile(fields)
        self._scan = None  # its codes were taken before the hysteresis was known

    def _measure_dcc(self) -> None:
        positioner, result, scan = self._positioner, self._result, self._get_scan()
        module, focus_code = result.module, scan.curve.best_code
        survey = ChartSurvey(module, result.profile)
        offsets = np.array([0, *DCC_OFFSETS, *np.negative(DCC_OFFSETS)])
        for position in positioner.scan_positions(
            focus_code + offsets * result.profile.travel_codes
        ):
            frame = positioner.capture_snapshot(None if module.layout else FULL_FRAME)
            survey.add_frame(position, frame)
        result.fit_dcc(survey, scan)
        assert result.chart
        require_linear_blocks(result.chart, module, self._checks)

    def _verify_dcc(self) -> None:
        positioner, result = self._positioner, self._result
        focus_code = self._get_scan().curve.best_code
        pipeline, errors = ObservationPipeline(result.module, result.profile), []
        for offset in VERIFY_OFFSETS:
            positioner.move_and_wait(focus_code + offset * result.profile.travel_codes)
            shift = measure_shift(pipeline, positioner.capture_snapshot(None))
            positioner.move_and_wait(positioner.position + result.compute_move_codes(shift))
            errors.append(abs(positioner.position - focus_code))
        is_dense = not (result.module.grid or is_sparse(result.module.layout))
        max_error = MAX_DENSE_MOVE_ERROR if is_dense else MAX_SPARSE_MOVE_ERROR
        result.require_single_move(max(errors), max_error, f"at worst, from {len(errors)} starts")

    def _measure_infinity(self) -> None:
        self._far = self._measure_chart_code(), self.target.dioptres or 0.0
        if "macro" not in self._result.steps:
            self._update_lens_map()

    def _measure_macro(self) -> None:
        self._near = self._measure_chart_code(), self.target.dioptres or 0.0
        self._update_lens_map()

    def _measure_chart_code(self) -> float:
        curve, name = self._get_scan().curve, self.target.name
        self._get_scan().require_in_range(self._checks, name)
        curve.require_precise_peak(self._checks, name, self._result.profile.travel_codes)
        return curve.best_code

    def _update_lens_map(self) -> None:
        (far_code, far_dioptres), (near_code, near_dioptres) = self._far, self._near
        travel = abs(near_code - far_code) if near_dioptres > far_dioptres else 0.0
        min_travel = round(MIN_TRAVEL_FRACTION * np.ptp(self._positioner.lens.code_range))
        hint = "far and near focus are at nearly one code: put each chart at its distance"
        if travel >= min_travel:
            hint = "travel is outside its specification: check the charts' distances, and the lens"
        text = f"{travel:.0f} codes from far to near"
        self._checks.require_limit("travel", travel, text, hint, low=min_travel)
        codes_per_dioptre = (near_code - far_code) / (near_dioptres - far_dioptres)
        fields = {}
        if "infinity" in self._result.steps:
            fields["infinity_code"] = round(far_code - far_dioptres * codes_per_dioptre, 1)
        if "macro" in self._result.steps:
            fields |= {"macro_code": round(near_code, 1), "macro_dioptres": near_dioptres}
        self._result.update_profile(fields)

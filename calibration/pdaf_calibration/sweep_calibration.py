"""The part of a calibration that one recorded sweep of a planar target allows."""

from collections.abc import Callable, Mapping

import numpy as np

from pdaf_calibration.analysis.chart_checks import (
    MIN_CHART_CONTRAST,
    MIN_SWEEP_CONTRAST,
    require_suitable_chart,
)
from pdaf_calibration.analysis.focus_curve import FocusScan
from pdaf_calibration.analysis.robust_fit import MIN_POINT_COUNT
from pdaf_calibration.procedure import get_supported_steps
from pdaf_calibration.profile import Profile
from pdaf_calibration.reporting.checks import Checklist, Limit
from pdaf_calibration.result import Calibration
from pdaf_calibration.steps.dcc import ChartSurvey
from pdaf_calibration.steps.flat_field import measure_sweep_shading
from pdaf_hw.devices import Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.storage.sweep import Sweep
from pdaf_hw.window import FULL_FRAME

SWEEP_STEPS = ("dcc", "verify")
MAX_FRAME_COUNT = 121
"""A finer sweep is decimated to this."""
VERIFY_OFFSET = 0.12
MAX_MOVE_ERROR = 0.2
"""Fractions of the travel. The limit is wide because the target need not be a bar chart."""


def make_nominal_profile(sweep: Sweep) -> Profile:
    """Return the nominal profile of the camera that recorded `sweep`, which has a frame delay."""
    frame_delay = Module.model_fields["frame_delay"].default
    return Profile.nominal(sweep.module).model_copy(update={"frame_delay": frame_delay})


def calibrate_sweep(
    sweep: Sweep,
    base_profile: Profile | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    limits: Mapping[str, Limit] | None = None,
) -> Calibration:
    """Measure the DCC and offset maps; also the gain balance, unless `base_profile` has gain maps.

    Everything else is kept from `base_profile`. Raises `InputError` for an unusable sweep.
    """
    module = sweep.module
    if not (module.layout or module.grid):
        raise InputError(f"{sweep.directory} holds no PD data, so it has nothing to calibrate")
    if len(sweep.codes) < MIN_POINT_COUNT:
        raise InputError(
            f"{sweep.directory} needs at least {MIN_POINT_COUNT} lens positions, "
            f"got {len(sweep.codes)}"
        )
    profile = base_profile or make_nominal_profile(sweep)
    omitted_steps = [step for step in get_supported_steps(module) if step not in SWEEP_STEPS]
    result = Calibration(module, profile, Checklist(limits=limits), [*SWEEP_STEPS], omitted_steps)
    codes = _decimate_codes(sweep.codes, MAX_FRAME_COUNT)

    def read_full_planes(selected_codes: list[int]) -> list[Pixels]:
        frames = (sweep.get_frame(code).read_planes(FULL_FRAME) for code in selected_codes)
        return [planes for planes in frames if planes is not None]

    with result.checks.stop_on_failure():
        on_step("focus")
        scan = FocusScan(module)
        for code in codes:
            scan.add_frame(code, sweep.get_frame(code))
        result.curves["chart"] = scan.curve
        best_code = scan.require_peak(result.checks, "chart").best_code
        focused_codes = sorted(codes, key=lambda code: abs(code - best_code))[:3]
        first, second = map(sweep.get_frame, focused_codes[:2])
        min_contrast = MIN_SWEEP_CONTRAST if module.layout else MIN_CHART_CONTRAST
        require_suitable_chart(first, second, module, result.checks, min_contrast)
        if module.layout and profile.left_gain is None:
            planes = read_full_planes(focused_codes), read_full_planes(_decimate_codes(codes, 7))
            result.update_profile(measure_sweep_shading(module, *planes, result.checks))

        on_step("dcc")
        survey = ChartSurvey(module, result.profile)
        for code in codes:
            survey.add_frame(code, sweep.get_frame(code))
        focus_code = result.fit_dcc(survey, scan)

        distances = np.abs(np.array(codes) - focus_code) / profile.travel_codes
        errors = [
            abs(codes[index] + result.compute_move_codes(survey.shifts[index]) - focus_code)
            for index in np.argsort(np.abs(distances - VERIFY_OFFSET))[:MIN_POINT_COUNT]
        ]
        result.require_single_move(float(np.median(errors)), MAX_MOVE_ERROR, "as a median")
    return result


def _decimate_codes(codes: list[int], max_count: int) -> list[int]:
    indices = np.linspace(0, len(codes) - 1, max_count).round().astype(int)
    return [codes[index] for index in np.unique(indices)]

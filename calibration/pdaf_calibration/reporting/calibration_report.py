"""A calibration as one HTML page."""

from collections.abc import Iterator

import numpy as np

from pdaf_calibration.profile import compute_window_mean
from pdaf_calibration.reporting.html import (
    FAILED,
    PASSED,
    Html,
    Outcome,
    format_identity,
    render_alert,
    render_checks_table,
    render_figure,
    render_figure_grid,
    render_page,
    render_tiles,
)
from pdaf_calibration.reporting.svg_plots import (
    COLOURS,
    MUTED,
    Series,
    render_heat_map,
    render_xy_plot,
)
from pdaf_calibration.result import Calibration
from pdaf_calibration.steps.dcc import MIN_BORDER_R_SQUARED, get_shift_unit
from pdaf_hw.window import DEFAULT_WINDOW

TITLE = "Module calibration"
PARTIAL = Outcome("Partial", "warning")


def get_outcome(result: Calibration) -> Outcome:
    """Return "Passed" only if every step ran and no check failed."""
    if not result.is_passed:
        return FAILED
    return PARTIAL if result.omitted_steps else PASSED


def render_calibration_report(result: Calibration, source: str) -> bytes:
    """Return the page. `source` names what was measured, such as "simulated"."""
    profile, outcome = result.profile, get_outcome(result)
    identity = format_identity(
        result.module.name, profile.serial_number, profile.station, profile.date
    )
    notice = render_alert("Not a complete calibration", result.describe_omitted_steps(), "warning")
    return render_page(
        TITLE,
        f"{identity} · {source}",
        outcome,
        result.checks,
        notice if outcome == PARTIAL else Html(),
        render_tiles(_list_headline_metrics(result) if result.is_passed else {}),
        render_figure_grid([*_render_curves(result), *_render_maps(result)]),
        render_checks_table(result.checks),
    )


def _list_headline_metrics(result: Calibration) -> dict[str, tuple[str, str]]:
    profile, unit = result.profile, get_shift_unit(result.module)
    dcc = compute_window_mean(profile.dcc, DEFAULT_WINDOW)
    offset = compute_window_mean(profile.phase_offset, DEFAULT_WINDOW)
    macro_cm = 100 / profile.macro_dioptres
    metrics = {
        "dcc": ("DCC", f"{dcc:.4g}", f"codes per {unit}"),
        "phase_offset": ("Phase offset", f"{offset:+.3f}", f"{unit}s at best focus"),
        "infinity_code": ("Infinity", f"{profile.infinity_code:.0f}", "lens code"),
        "macro_code": ("Macro", f"{profile.macro_code:.0f}", f"lens code at {macro_cm:.3g} cm"),
        "frame_delay": ("Frame delay", str(profile.frame_delay), "frames"),
        "hysteresis_codes": ("Hysteresis", f"{profile.hysteresis_codes:.1f}", "codes"),
    }
    return {
        label: (value, caption)
        for field, (label, value, caption) in metrics.items()
        if field in result.measured_fields
    }


def _render_curves(result: Calibration) -> Iterator[Html]:
    if result.curves:
        series = [
            Series(curve.codes, curve.percent_of_peak, colour, label=name)
            for (name, curve), colour in zip(result.curves.items(), COLOURS, strict=False)
        ]
        plot = render_xy_plot(series, "lens code", "contrast, % of its peak")
        yield render_figure("Focus curves", "Best focus is midway between the slopes", plot)
    if chart := result.chart:
        series = [Series(chart.codes, chart.shifts, COLOURS[0], "dots", "measured")]
        if line := chart.line:
            ends = chart.codes[np.abs(chart.codes - line.centre) <= line.span][[0, -1]]
            shifts = list(map(line.predict_shift, ends))
            series.append(Series(ends, shifts, COLOURS[1], "line", "fit"))
        plot = render_xy_plot(series, "lens code", f"shift, {get_shift_unit(result.module)}s")
        yield render_figure("Shift against lens position", "In the default window", plot)
    if response := result.response:
        series = [
            Series([0, response.times_ms.max()], [100, 100], MUTED, "line"),
            Series(response.times_ms.ravel(), 100 * response.progress.ravel(), style="dots"),
        ]
        plot = render_xy_plot(series, "ms after the command", "% of the move")
        yield render_figure("Step response", f"{len(response.progress)} moves, overlaid", plot)


def _render_maps(result: Calibration) -> Iterator[Html]:
    def render_map(
        title: str, caption: str, values: np.ndarray, number_format: str, *min_range: float
    ) -> Html:
        return render_figure(
            title, caption, render_heat_map(values, number_format, title, min_range)
        )

    profile, chart = result.profile, result.chart
    range_codes = -profile.travel_codes / 30, profile.travel_codes / 30
    if chart and "dcc" in result.measured_fields:
        dcc = np.array(profile.dcc)
        number_format = ".0f" if np.abs(dcc).min() >= 20 else ".2f"
        yield render_map("DCC map", "Lens codes per unit of shift", dcc, number_format)
        errors = np.array(profile.phase_offset) * dcc
        caption = "As the focus error that it would cause, in codes"
        yield render_map("Phase offset map", caption, errors, "z.0f", *range_codes)
        r_squared, caption = chart.blocks.r_squared, "R² of each block's regression"
        yield render_map("Linearity", caption, r_squared, ".3f", MIN_BORDER_R_SQUARED, 1)
    if chart:
        caption = "Each block's focus from the median, in codes"
        depths = chart.blocks.compute_depth_codes()
        yield render_map("Flatness", caption, depths, "z.0f", *range_codes)
    if shading := result.shading:
        plot = render_heat_map(shading.brightness, ".0%", "Shading", marker=shading.axis)
        yield render_figure("Shading", "Flat-field brightness, with the optical axis marked", plot)
    if "left_gain" in result.measured_fields:
        ratio = np.array(profile.right_gain) / np.array(profile.left_gain)
        caption = "Sensitivity, before the gain maps"
        yield render_map("Left over right", caption, ratio, ".2f", 0.95, 1.05)

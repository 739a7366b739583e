"""A field test as one HTML page."""

from collections.abc import Iterator, Sequence

import numpy as np

from pdaf_calibration.reporting.checks import Checklist
from pdaf_calibration.reporting.html import (
    Html,
    Outcome,
    format_identity,
    make_element,
    render_alert,
    render_checks_table,
    render_figure,
    render_figure_grid,
    render_page,
    render_status,
    render_table,
    render_tiles,
)
from pdaf_calibration.reporting.svg_plots import (
    COLOURS,
    MUTED,
    TEXT_COLOUR,
    Series,
    make_step_series,
    render_xy_plot,
)
from pdaf_service.fieldtest.metrics import (
    MEASURED,
    ControllerMetrics,
    compute_metrics,
    get_headings,
)
from pdaf_service.fieldtest.runner import FieldTest
from pdaf_service.fieldtest.trials import FieldTrial

TITLES = {
    "lock": "Autofocus field test",
    "step": "Autofocus step-change test",
    "track": "Autofocus tracking test",
}
START_EVENTS = {"lock": "the trigger", "step": "the step", "track": "the subject stops"}
TRIAL_HEADINGS = (
    *("Controller", "Trial", "Start", "Error", "State", "Result", "ms", "Moves", "Reversals"),
)
NOT_GATED = "No limit gates the success rate; give --min-success or --limits."
MAX_PLOTTED_TRIALS = 12


def render_field_test_report(test: FieldTest, checks: Checklist, outcome: Outcome) -> bytes:
    """Return the page."""
    plan, all_metrics = test.plan, compute_metrics(test)
    subtitle = [
        format_identity(test.module_name, test.serial_number, test.station, test.date),
        "simulated" if test.is_simulated else "measured live",
        "calibrated" if plan.profile.dcc_measured else "nominal DCC",
    ]
    if plan.kind == "track":
        subtitle.append(f"{plan.motion}, emulated" if test.curve else plan.motion)
    body = [render_figure_grid(_render_plots(test, all_metrics)), render_checks_table(checks)]
    if all_metrics:
        rows = (metrics.format_cells() for metrics in all_metrics)
        trials = render_table(TRIAL_HEADINGS, map(_format_trial, test.trials), is_numeric=True)
        body = [
            render_alert("Not a pass", NOT_GATED, "skipped") if outcome == MEASURED else Html(),
            render_tiles(
                {metrics.spec.label: _format_headline(metrics) for metrics in all_metrics}
            ),
            make_element("h2", "Results"),
            render_table(get_headings(test), rows, is_numeric=True),
            make_element("p", make_element("small", _describe_metrics(test))),
            *body,
            make_element(
                "details", make_element("summary", f"All {len(test.trials)} trials"), trials
            ),
        ]
    return render_page(TITLES[plan.kind], " · ".join(subtitle), outcome, checks, *body)


def _describe_metrics(test: FieldTest) -> str:
    plan = test.plan
    sentences = [
        f"A success reports focus within {plan.tolerance_codes:.3g} codes of true focus.",
        f"Times are of the successes, from {'when ' * (plan.kind == 'track')}"
        f"{START_EVENTS[plan.kind]} until a frame shows the lock.",
        "Percentages of frames are counted while the subject moves."
        if plan.kind == "track"
        else "Moves and reversals are means; the error is the median, in codes.",
        *(f"{spec.label} runs {spec.model}." for spec in plan.controllers if spec.model),
    ]
    if not all(trial.is_success for trial in test.trials):
        sentences.append("Each miss is recorded in the directory misses, for pdaf replay --trace.")
    return " ".join(sentences)


def _format_headline(metrics: ControllerMetrics) -> tuple[str, str]:
    values = metrics.compute_values()
    if "sharp_percent" in values:
        caption = f"of frames sharp · {values['false_focus_percent']:.1f}% false focus"
        return f"{values['sharp_percent']:.1f}%", caption
    time = "no lock" if values["median_ms"] is None else f"{values['median_ms']:.0f} ms"
    return time, f"median to lock · {values['success_percent']:.4g}% success"


def _format_trial(trial: FieldTrial) -> list[str]:
    return [
        trial.controller,
        *map(str, (trial.number, trial.path[0][1])),
        f"{trial.error_codes:+.1f}",
        trial.state,
        render_status("success", "passed") if trial.is_success else render_status("miss", "failed"),
        f"{trial.time_ms:.0f}",
        *map(str, (trial.move_count, trial.reversal_count)),
    ]


def _render_plots(test: FieldTest, all_metrics: Sequence[ControllerMetrics]) -> Iterator[Html]:
    groups = [(metrics, COLOURS[index % len(COLOURS)]) for index, metrics in enumerate(all_metrics)]
    if groups and test.plan.kind != "track":
        yield _render_lock_times(test, groups)
        yield _render_accuracy(test, groups)
    if curve := test.curve:
        series = Series(curve.codes, curve.percent_of_peak, COLOURS[-1])
        plot = render_xy_plot([series], "lens code", "contrast, % of its peak")
        yield render_figure("True focus", "A slow contrast sweep of the window", plot)
    for metrics, colour in groups:
        render = _render_tracking_errors if test.plan.kind == "track" else _render_commands
        yield render(test, metrics.trials[:MAX_PLOTTED_TRIALS], colour)


def _render_lock_times(test: FieldTest, groups: Sequence[tuple[ControllerMetrics, str]]) -> Html:
    end_ms, series = max(trial.time_ms for trial in test.trials), []
    for metrics, colour in groups:
        times_ms = [0, *metrics.lock_times_ms]
        percentages = 100 * np.arange(len(times_ms)) / len(metrics.trials)
        series.append(make_step_series(times_ms, percentages, end_ms, colour, metrics.spec.label))
    plot = render_xy_plot(series, f"ms after {START_EVENTS[test.plan.kind]}", "% of trials locked")
    return render_figure("Time to lock", "Further left is faster; 100% is no miss", plot)


def _render_accuracy(test: FieldTest, groups: Sequence[tuple[ControllerMetrics, str]]) -> Html:
    def get_start_errors(trials: Sequence[FieldTrial]) -> list[float]:
        return [trial.start_error_units / trial.units_per_code for trial in trials]

    series = _make_tolerance_lines(test, get_start_errors(test.trials))
    for metrics, colour in groups:
        errors = [trial.error_codes for trial in metrics.trials]
        series.append(
            Series(get_start_errors(metrics.trials), errors, colour, "dots", metrics.spec.label)
        )
    plot = render_xy_plot(series, "start, codes from focus", "final error, codes")
    return render_figure("Accuracy", "The grey lines are the tolerance", plot)


def _render_commands(test: FieldTest, trials: Sequence[FieldTrial], colour: str) -> Html:
    series = []
    for trial in trials:
        times_ms, codes = np.transpose(trial.path)
        errors = codes - (trial.final_code - trial.error_codes)
        series.append(make_step_series(times_ms, errors, max(trial.time_ms, times_ms[-1]), colour))
    end_times_ms, final_errors = np.transpose([(t.time_ms, t.error_codes) for t in trials])
    series.append(Series(end_times_ms, final_errors, TEXT_COLOUR, "dots"))
    plot = render_xy_plot(series, f"ms after {START_EVENTS[test.plan.kind]}", "codes from focus")
    caption = f"The first {len(trials)} trials; a dot is the result"
    return render_figure(f"Lens commands: {trials[0].controller}", caption, plot)


def _render_tracking_errors(test: FieldTest, trials: Sequence[FieldTrial], colour: str) -> Html:
    series = _make_tolerance_lines(test, [sample.time_ms for sample in trials[0].motion_samples])
    for trial in trials:
        times_ms = [sample.time_ms for sample in trial.motion_samples]
        errors = [sample.error_units / trial.units_per_code for sample in trial.motion_samples]
        series.append(Series(times_ms, errors, colour, "line"))
    plot = render_xy_plot(series, "ms after the motion starts", "codes from focus")
    caption = f"The first {len(trials)} trials; the grey lines are the tolerance"
    return render_figure(f"Tracking error: {trials[0].controller}", caption, plot)


def _make_tolerance_lines(test: FieldTest, x: Sequence[float]) -> list[Series]:
    bounds = -test.plan.tolerance_codes, test.plan.tolerance_codes
    return [Series([min(x), max(x)], [bound] * 2, MUTED, "line") for bound in bounds]

"""Each controller's metrics, and the limits that make them a gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdaf_calibration.limits import FieldTestLimits
from pdaf_calibration.reporting.checks import Checklist
from pdaf_calibration.reporting.html import FAILED, PASSED, Outcome
from pdaf_service.analysis.controller_spec import ControllerSpec
from pdaf_service.fieldtest.runner import FieldTest
from pdaf_service.fieldtest.trials import FieldTrial
from pdaf_service.recording.capture import compute_model_digest

MEASURED = Outcome("Measured", "skipped")
"""No check failed, but no limit gates the success rate."""
LOCK_HEADINGS = (
    *("Controller", "Trials", "Success", "False locks", "Median ms", "p95 ms"),
    *("Moves", "Reversals", "Error"),
)
TRACKING_HEADINGS = (
    *("Controller", "Trials", "Sharp", "In tolerance", "False focus", "Success", "Median ms"),
    "Reversals",
)


@dataclass(frozen=True)
class ControllerMetrics:
    spec: ControllerSpec
    trials: Sequence[FieldTrial]

    @property
    def lock_times_ms(self) -> list[float]:
        """Of the successes only, so that failing early cannot appear fast."""
        return sorted(trial.time_ms for trial in self.trials if trial.is_success)

    def compute_values(self) -> dict[str, Any]:
        """Return the metrics under their documented keys."""
        trials, times_ms = self.trials, self.lock_times_ms
        p95_ms = float(np.percentile(times_ms, 95, method="inverted_cdf")) if times_ms else None
        tracking = [trial.tracking_percentages for trial in trials]
        return {
            "trials": len(trials),
            "success_percent": 100 * len(times_ms) / len(trials),
            "false_locks": sum(trial.is_false_lock for trial in trials),
            "median_ms": round(float(np.median(times_ms)), 1) if times_ms else None,
            "p95_ms": p95_ms,
            "mean_moves": float(np.mean([trial.move_count for trial in trials])),
            "mean_reversals": float(np.mean([trial.reversal_count for trial in trials])),
            "median_error_codes": round(float(np.median([abs(t.error_codes) for t in trials])), 1),
            **{key: float(np.mean([values[key] for values in tracking])) for key in tracking[0]},
        }

    def to_json(self) -> dict[str, Any]:
        model = self.spec.model
        identity = {"model": model and str(model), "model_sha256": compute_model_digest(model)}
        return {"controller": self.spec.label, **identity, **self.compute_values()}

    def format_cells(self) -> list[str]:
        """Return the cells under `get_headings`."""
        values = self.compute_values()
        median, p95 = (
            "–" if values[k] is None else f"{values[k]:.0f}" for k in ("median_ms", "p95_ms")
        )
        success, reversals = f"{values['success_percent']:.4g}%", f"{values['mean_reversals']:.1f}"
        cells = [self.spec.label, str(values["trials"])]
        if tracking_keys := self.trials[0].tracking_percentages:
            return [
                *cells,
                *(f"{values[key]:.1f}%" for key in tracking_keys),
                success,
                median,
                reversals,
            ]
        cells += [success, str(values["false_locks"]), median, p95, f"{values['mean_moves']:.1f}"]
        return [*cells, reversals, f"{values['median_error_codes']:.1f}"]


def get_headings(test: FieldTest) -> Sequence[str]:
    return TRACKING_HEADINGS if test.plan.kind == "track" else LOCK_HEADINGS


def compute_metrics(test: FieldTest) -> list[ControllerMetrics]:
    """Return the metrics of each controller that has finished a trial."""
    return [
        ControllerMetrics(spec, trials)
        for spec in test.plan.controllers
        if (trials := [trial for trial in test.trials if trial.controller == spec.label])
    ]


def evaluate_limits(test: FieldTest, limits: FieldTestLimits) -> tuple[Checklist, Outcome]:
    """Return the scene's checks and each limit's, and the outcome.

    An unfinished test fails, and so does a controller that never succeeds. "Passed" requires a
    limit, and either `min_success` or no miss.
    """
    checks = Checklist(test.checks)
    if checks.is_passed and not test.is_finished:
        summary = f"{len(test.trials)} of {test.planned_trial_count} trials ran"
        checks.evaluate_check(
            "finished", False, summary, len(test.trials), "stopped early: rerun it"
        )
    check_count = len(checks)
    for metrics in compute_metrics(test):
        _evaluate_controller(metrics, limits, test.plan.profile.dcc_measured, checks)
    if not checks.is_passed:
        return checks, FAILED
    is_success_gated = bool(limits.min_success) or all(trial.is_success for trial in test.trials)
    return checks, PASSED if len(checks) > check_count and is_success_gated else MEASURED


def _evaluate_controller(
    metrics: ControllerMetrics, limits: FieldTestLimits, is_calibrated: bool, checks: Checklist
) -> None:
    values, label = metrics.compute_values(), metrics.spec.label
    action = "check the profile with `pdaf doctor`" if is_calibrated else "calibrate the module"
    miss_count = len(metrics.trials) - len(metrics.lock_times_ms)
    symptom = "locks out of focus" if 2 * values["false_locks"] > miss_count else "does not lock"
    miss_hint = f"{symptom}: replay a miss, and {action}"
    if not metrics.lock_times_ms and not limits.min_success:
        summary = f"0 of {len(metrics.trials)} trials succeeded (at least 1)"
        checks.evaluate_check(f"{label} success", False, summary, 0, miss_hint)
    slow, hunting = f"slow to lock: raise the frame rate, or {action}", f"hunts: {action}"
    for name, key, unit, low, high, hint in (
        ("success", "success_percent", "%", limits.min_success, None, miss_hint),
        ("median", "median_ms", " ms", None, limits.max_median_ms, slow),
        ("p95", "p95_ms", " ms", None, limits.max_p95_ms, slow),
        ("moves", "mean_moves", "", None, limits.max_moves, hunting),
        ("reversals", "mean_reversals", "", None, limits.max_reversals, hunting),
        ("sharp", "sharp_percent", "%", limits.min_sharp, None, f"lags the subject: {action}"),
        (
            "false focus",
            "false_focus_percent",
            "%",
            None,
            limits.max_false_focus,
            f"reports focus while blurred: {action}",
        ),
    ):
        if key in values and values[key] is not None and (low, high) != (None, None):
            text = f"{values[key]:.4g}{unit}"
            checks.evaluate_limit(
                f"{label} {name}", values[key], text, hint, low=low, high=high, number_format="g"
            )

"""Yield, distributions, process capability and outliers of a batch of one module type."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdaf_calibration.analysis.robust_fit import MAD_TO_SIGMA
from pdaf_calibration.batch.records import ModuleRecord

METRIC_UNITS = {
    "dcc": "codes per unit of shift",
    "phase offset": "units of shift",
    "infinity": "lens code",
    "macro": "lens code",
    "travel": "codes",
    "hysteresis": "codes",
    "lens latency": "ms",
    "settle time": "ms",
    "dead pixels": "pixels",
    "gain maps": "fraction",
    "centring": "fraction of the image",
    "flatness": "fraction of the travel",
    "verify": "fraction of the travel",
}
"""The checks whose values describe the module, and not the fixture."""
MIN_OUTLIER_SAMPLE_COUNT = 10
OUTLIER_SIGMAS = 4.5
"""In robust standard deviations from the median."""


@dataclass(frozen=True)
class Distribution:
    """One check's values over the batch, including those of modules that failed."""

    name: str
    labels: list[str]
    values: np.ndarray
    low: float | None
    high: float | None
    """The limits; the medians of the modules' own, where those scale with the travel."""

    @property
    def std(self) -> float | None:
        return float(self.values.std(ddof=1)) if len(self.values) > 1 else None

    @property
    def cpk(self) -> float | None:
        """The distance from the mean to the nearest limit, over three standard deviations."""
        mean = float(self.values.mean())
        margins = [] if self.low is None else [mean - self.low]
        margins += [] if self.high is None else [self.high - mean]
        has_variation = self.std and np.ptp(self.values) > 0
        return min(margins) / (3 * self.std) if margins and self.std and has_variation else None

    @property
    def outliers(self) -> list[tuple[str, float]]:
        """The label and the value of each module that is far from the rest of the batch."""
        if len(self.values) < MIN_OUTLIER_SAMPLE_COUNT:
            return []
        deviations = np.abs(self.values - np.median(self.values))
        # The median deviation is zero if most values are equal, so the mean one is a floor.
        sigma = max(MAD_TO_SIGMA * float(np.median(deviations)), 1.25 * float(deviations.mean()))
        indices = np.flatnonzero(deviations > OUTLIER_SIGMAS * sigma)
        return [(self.labels[index], float(self.values[index])) for index in indices]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "unit": METRIC_UNITS[self.name],
            "count": len(self.values),
            "mean": float(self.values.mean()),
            "std": self.std,
            "lowest": float(self.values.min()),
            "median": float(np.median(self.values)),
            "highest": float(self.values.max()),
            "min": self.low,
            "max": self.high,
            "cpk": self.cpk,
            "outliers": [label for label, _ in self.outliers],
        }


class BatchSummary:
    """`modules` are all of the type `name`."""

    def __init__(self, name: str, modules: Sequence[ModuleRecord]):
        self.name, self.modules = name, modules
        self.result_counts = Counter(module.result for module in modules)
        self.yield_percent = 100 * (1 - self.result_counts["failed"] / len(modules))
        """Modules with no failed check in their latest runs."""
        first_passes = [all(run.passed for run in module.runs) for module in modules]
        self.first_pass_yield_percent = 100 * sum(first_passes) / len(modules)
        failures = (module.failure for module in modules)
        self.failure_counts = Counter(
            (check.name, (check.cause or "").partition(":")[0]) for check in failures if check
        )
        distributions = (self._collect_distribution(metric) for metric in METRIC_UNITS)
        self.distributions = [item for item in distributions if len(item.values)]
        self.outlier_metrics: dict[str, list[str]] = {}
        """For each module's label, the metrics in which it is an outlier."""
        for distribution in self.distributions:
            for label, _ in distribution.outliers:
                self.outlier_metrics.setdefault(label, []).append(distribution.name)

    def to_json(self) -> dict[str, Any]:
        return {
            "module": self.name,
            "count": len(self.modules),
            **{result: self.result_counts[result] for result in ("passed", "partial", "failed")},
            "yield_percent": self.yield_percent,
            "first_pass_yield_percent": self.first_pass_yield_percent,
            "failures": [
                {"name": name, "cause": cause, "count": count}
                for (name, cause), count in self.failure_counts.most_common()
            ],
            "metrics": [distribution.to_json() for distribution in self.distributions],
        }

    def _collect_distribution(self, name: str) -> Distribution:
        measured = [
            (module.label, check)
            for module in self.modules
            if (check := module.checks.get(name)) and check.value is not None
        ]
        lows = [check.min for _, check in measured if check.min is not None]
        highs = [check.max for _, check in measured if check.max is not None]
        low, high = (float(np.median(bounds)) if bounds else None for bounds in (lows, highs))
        values = np.array([check.value for _, check in measured], float)
        return Distribution(name, [label for label, _ in measured], values, low, high)


def summarise_batches(modules: Sequence[ModuleRecord]) -> list[BatchSummary]:
    """Return a summary for each module type. Simulated modules are never mixed with real ones."""
    modules_by_type: dict[str, list[ModuleRecord]] = {}
    for module in modules:
        run = module.runs[-1]
        name = f"{run.module} (simulated)" if run.simulated else run.module
        modules_by_type.setdefault(name, []).append(module)
    return [BatchSummary(name, members) for name, members in modules_by_type.items()]

"""Metrics with 95% confidence intervals. Scenes are resampled, as runs on one are correlated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

RESAMPLE_COUNT = 1000


class Episode(Protocol):
    @property
    def controller(self) -> str: ...
    @property
    def seed(self) -> int: ...


EpisodeT = TypeVar("EpisodeT", bound=Episode)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


Table = dict[str, dict[str, Estimate | None]]
"""[controller][metric]. None means that no episode had a value."""
Metric = tuple[Callable[[EpisodeT], float | None], Callable[[np.ndarray], float]]
"""An episode's value, or None to leave it out, and the statistic of those values."""


def compute_percent(values: np.ndarray) -> float:
    return 100 * float(values.mean())


def compute_p95(values: np.ndarray) -> float:
    return float(np.percentile(values, 95))


def restrict_metric(metric: Metric[EpisodeT], attribute: str, value: object) -> Metric[EpisodeT]:
    """Return `metric` over only the episodes whose `attribute` equals `value`."""
    get_value, statistic = metric
    return (lambda run: get_value(run) if getattr(run, attribute) == value else None), statistic


def estimate_metric(episodes: Sequence[EpisodeT], metric: Metric[EpisodeT]) -> Estimate | None:
    """Return the metric with its bootstrap interval, or None if no episode has a value."""
    get_value, statistic = metric
    values_by_seed = defaultdict(list)
    for episode in episodes:
        if (value := get_value(episode)) is not None:
            values_by_seed[episode.seed].append(float(value))
    if not values_by_seed:
        return None
    scenes = list(values_by_seed.values())
    padded = np.full((len(scenes), max(map(len, scenes))), np.nan)
    for row, values in zip(padded, scenes, strict=True):
        row[: len(values)] = values

    def compute_statistic(rows: np.ndarray) -> float:
        return float(statistic(rows[~np.isnan(rows)]))

    value = low = high = compute_statistic(padded)
    if np.nanmin(padded) < np.nanmax(padded):
        samples = np.random.default_rng(0).integers(len(scenes), size=(RESAMPLE_COUNT, len(scenes)))
        low, high = np.percentile(
            [compute_statistic(padded[rows]) for rows in samples], [2.5, 97.5]
        )
    elif statistic is compute_percent:
        # The bootstrap gives no interval for 0% or 100%; the rule of three does.
        margin = 300 / len(scenes)
        low, high = max(value - margin, 0), min(value + margin, 100)
    return Estimate(value, float(low), float(high))


def group_by_controller(episodes: Iterable[EpisodeT]) -> dict[str, list[EpisodeT]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.controller].append(episode)
    return groups


def make_table(episodes: Iterable[EpisodeT], metrics: dict[str, Metric[EpisodeT]]) -> Table:
    """Return each of `metrics` for each controller."""
    return {
        controller: {name: estimate_metric(group, metric) for name, metric in metrics.items()}
        for controller, group in group_by_controller(episodes).items()
    }

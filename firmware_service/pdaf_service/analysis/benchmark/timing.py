"""Times two implementations of the same per-frame work in alternation."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

BATCH_FRAMES = 50
"""The two sides alternate after this many frames, so that both meet the same machine load."""


@dataclass(frozen=True)
class Workload:
    """Both functions take the frame index. Only `process` is timed."""

    process: Callable[[int], object]
    prepare: Callable[[int], object] = lambda index: None


@dataclass(frozen=True)
class LatencyComparison:
    name: str
    median_us: float
    p99_us: float
    peer_median_us: float
    peer_p99_us: float

    @property
    def ratio(self) -> float:
        return self.peer_median_us / self.median_us


def compare_latency(
    name: str, ours: Workload, peer: Workload, frame_count: int
) -> LatencyComparison:
    """Time `frame_count` frames of each side, after one batch of warm-up."""
    total_count = BATCH_FRAMES + frame_count
    times_ns = np.empty((2, total_count))
    for first in range(0, total_count, BATCH_FRAMES):
        for side, workload in enumerate((ours, peer)):
            for index in range(first, min(first + BATCH_FRAMES, total_count)):
                workload.prepare(index)
                start_ns = time.perf_counter_ns()
                workload.process(index)
                times_ns[side, index] = time.perf_counter_ns() - start_ns
    percentiles_us = np.percentile(times_ns[:, BATCH_FRAMES:], [50, 99], axis=1) / 1000
    return LatencyComparison(name, *percentiles_us.T.ravel().tolist())

"""Runs independent jobs on several processes, with a progress bar."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypeVar

from rich.progress import track

from pdaf_service.cli.runner import get_stderr_console

Job = TypeVar("Job")
Result = TypeVar("Result")

MIN_PARALLEL_JOB_COUNT = 4


def run_jobs(
    function: Callable[[Job], Result], jobs: Sequence[Job], label: str, worker_count: int
) -> list[Result]:
    """Return `function(job)` for each job, in order. Both must be picklable."""
    console = get_stderr_console()
    if worker_count == 1 or len(jobs) < MIN_PARALLEL_JOB_COUNT:
        return [function(job) for job in track(jobs, label, console=console)]
    # Each worker has one core, so more BLAS threads would only contend.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as pool:
        return list(track(pool.map(function, jobs), label, len(jobs), console=console))

"""Measures the time and the peak memory of a command."""

import subprocess
import sys
from typing import NamedTuple

# A child inherits its parent's peak memory, so a small process starts the command.
LAUNCHER = """import resource, subprocess, sys, time
start_s = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"""


class CommandResult(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    peak_mb: float


def run_measured(command, **options):
    """Run `command` with the `subprocess` `options`. Raises `CalledProcessError` if it fails."""
    text = subprocess.check_output(
        [sys.executable, "-c", LAUNCHER, *map(str, command)], text=True, **options
    )
    output, _, last_line = text.rstrip().rpartition("\n")
    seconds, cpu_seconds, peak_kib = map(float, last_line.split())
    return CommandResult(output, seconds, cpu_seconds, peak_kib * 1024 / 1e6)

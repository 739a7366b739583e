import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run in parallel processes, so each is limited to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public captures are not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def run_cli():
    """Runs an installed command: `run_cli("pdaf", "demo", "--json")`."""

    def run_program(program, *arguments, **options):
        command = [Path(sys.executable).with_name(program), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run_program

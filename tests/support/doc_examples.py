"""Extracts the code blocks of the manual, and runs them."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]}


def extract_blocks(markdown, language):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.M | re.S)


def run_script(script, directory):
    """Run `script` in `directory`, assert that it succeeds, and end any process that it leaves."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": search_path, "XDG_STATE_HOME": str(directory)}
    log_path = directory.with_suffix(".log")
    with log_path.open("w") as log:
        shell = subprocess.Popen(
            ["bash", "-euxc", script],
            cwd=directory,
            env=environment,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            assert shell.wait() == 0, log_path.read_text()[-3000:]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

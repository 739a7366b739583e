"""The examples in the manual of the last release still work. They are read from git's history."""

import os
import re
import shlex
import subprocess
import tomllib
from functools import cache

import click
import pytest
from support.doc_examples import PAGES, ROOT, extract_blocks, run_script

from pdaf_hw.storage.sweep import SweepManifest
from pdaf_offline import cli as offline_cli
from pdaf_service.cli import main as service_cli
from pdaf_service.daemon.config import load_config

RELEASE = "a8b3040"
PAGES_WITH_SCRIPTS = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in [
            "autofocus",
            "calibration",
            "field-testing",
            "hardware",
            "lightfields",
            "recording",
            "service",
            "training",
        ]
    ),
]
PYTHON_PROLOGUES = {
    "autofocus": "import numpy\nleft = right = numpy.random.default_rng(0).random((64, 128))\n",
}
SHELL_PROLOGUES = {
    "lightfields": "pdaf-offline lightfield capture --sim --grid 5x5 --out room\n",
    "service": (
        "export PDAF_SOCKET=control.sock\npdaf run --sim &\npdaf ctl --connect-timeout 60 status\n"
    ),
}


@cache
def read_released_page(path):
    command = ["git", "-C", ROOT, "show", f"{RELEASE}:{path}"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if process.returncode:
        pytest.skip(f"git cannot show {RELEASE}: {process.stderr.strip()}")
    return process.stdout


def get_group(cli_module):
    (group,) = (value for value in vars(cli_module).values() if isinstance(value, click.Group))
    return group


def parse_command_line(command, arguments):
    """Raise `click.UsageError` unless every subcommand and option in `arguments` exists."""
    context = click.Context(command)
    _, remaining, _ = command.make_parser(context).parse_args(arguments)
    if isinstance(command, click.Group):
        _, subcommand, remaining = command.resolve_command(context, remaining)
        parse_command_line(subcommand, remaining)


@pytest.mark.parametrize("path", PAGES_WITH_SCRIPTS)
def test_the_commands_of_a_released_page_run(path, tmp_path):
    current_blocks = {
        block for page in PAGES.values() for block in extract_blocks(page.read_text("utf-8"), "sh")
    }
    blocks = extract_blocks(read_released_page(path), "sh")
    # A block may need the files of earlier ones, so only the end of a page can be left out.
    while blocks and blocks[-1] in current_blocks:
        blocks.pop()
    if not blocks:
        pytest.skip("test_docs.py runs the same blocks")
    run_script("".join(blocks), tmp_path)


@pytest.mark.parametrize("name", ["autofocus", "lightfields", "service", "simulator"])
def test_the_python_example_of_a_released_page_runs(name, tmp_path):
    (source,) = extract_blocks(read_released_page(f"docs/{name}.md"), "python")
    if not os.environ.get("PDAF_TEST_DETECTOR"):
        source = source.partition("\ndetector = ")[0]  # the rest downloads 167 MB
    (tmp_path / "example.py").write_text(PYTHON_PROLOGUES.get(name, "") + source)
    run_script(SHELL_PROLOGUES.get(name, "") + "python example.py", tmp_path)


@pytest.mark.parametrize("path", [*PAGES_WITH_SCRIPTS, "docs/monitor.md"])
def test_the_commands_that_need_hardware_or_minutes_still_exist(path):
    groups = {"pdaf": get_group(service_cli), "pdaf-offline": get_group(offline_cli)}
    script = "".join(extract_blocks(read_released_page(path), "bash")).replace("\\\n", " ")
    make_targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in script.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program in groups:
            parse_command_line(groups[program], arguments)
        elif program == "make":
            assert arguments[0] in make_targets
        for word in (program, *arguments):
            if re.fullmatch(r"(benchmarks|deploy|tests)/[\w./-]+", word):
                assert (ROOT / word).exists()


def test_the_released_toml_examples_load(tmp_path):
    (sweep,) = extract_blocks(read_released_page("docs/autofocus.md"), "toml")
    assert SweepManifest.model_validate(tomllib.loads(sweep)).in_focus == 312
    (host,) = extract_blocks(read_released_page("docs/visca.md"), "toml")
    (tmp_path / "pdaf.toml").write_text(f"format = 1\n{host}")
    assert tuple(load_config(tmp_path / "pdaf.toml", {}).host.visca_positions) == (0x1000, 0xC000)

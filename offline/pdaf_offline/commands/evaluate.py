"""`pdaf-offline evaluate`"""

import json
import os
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pdaf_hw.sim import SCENARIO_NAMES
from pdaf_offline.evaluation import FAULT_NAMES, PROTOCOL_NAMES
from pdaf_service.cli.options.types import DIRECTORY, FILE
from pdaf_service.cli.output_validation import IMAGE, make_json_kind, validate_outputs
from pdaf_service.cli.runner import json_option, print_json

if TYPE_CHECKING:
    from pdaf_offline.evaluation.metrics import Table

SUITE_SCENE_COUNT = 500


@click.command("evaluate")
@click.option(
    "--controller",
    "controllers",
    multiple=True,
    metavar="NAME[=MODEL.onnx]",
    help="Repeat to compare several. [default: all]",
)
@click.option(
    "--protocol",
    "protocols",
    multiple=True,
    default=["live"],
    show_default=True,
    type=click.Choice(PROTOCOL_NAMES, case_sensitive=False),
    help="May be repeated.",
)
@click.option(
    "--split",
    default="test",
    show_default=True,
    type=click.Choice(["training", "validation", "test"], case_sensitive=False),
)
@click.option(
    "--scenario",
    "scenarios",
    multiple=True,
    type=click.Choice(SCENARIO_NAMES, case_sensitive=False),
    help="For the protocol motion. May be repeated. [default: all]",
)
@click.option(
    "--fault",
    "faults",
    multiple=True,
    type=click.Choice(FAULT_NAMES, case_sensitive=False),
    help="For the protocol faults. May be repeated. [default: all]",
)
@click.option(
    "--scenes",
    type=click.IntRange(0, 100_000),
    help="[default: 500, or 40 to 200 for the slower protocols]",
)
@click.option(
    "--starts", type=click.IntRange(1, 1000), default=2, show_default=True, help="For each scene."
)
@click.option(
    "--module", default="chan2019", show_default=True, help="A built-in name or a TOML file."
)
@click.option("--uncalibrated", is_flag=True, help="Give the controllers only the nominal profile.")
@click.option(
    "--photographs", type=DIRECTORY, help="Add Middlebury-style scenes from this directory."
)
@click.option(
    "--sweep",
    "sweeps",
    multiple=True,
    type=DIRECTORY,
    help="Use the sweeps in this directory instead.",
)
@click.option("--profile", type=FILE, help="The sweeps' module profile.")
@click.option("--out", type=DIRECTORY, help="Write JSON and plots here.")
@click.option("--workers", type=click.IntRange(1), default=os.cpu_count() or 1)
@json_option
def command(
    controllers: tuple[str, ...],
    protocols: tuple[str, ...],
    split: str,
    scenarios: tuple[str, ...],
    faults: tuple[str, ...],
    scenes: int | None,
    starts: int,
    module: str,
    uncalibrated: bool,
    photographs: Path | None,
    sweeps: tuple[Path, ...],
    profile: Path | None,
    out: Path | None,
    workers: int,
    as_json: bool,
) -> None:
    """Run controllers on the same seeded episodes, and compare them."""
    from pdaf_hw.storage.atomic_write import write_atomically
    from pdaf_models.policies.registry import CONTROLLERS
    from pdaf_offline.datasets.sweeps import find_sweeps
    from pdaf_offline.evaluation import protocols as evaluation
    from pdaf_offline.evaluation.environment import PolicySpec
    from pdaf_offline.evaluation.suite import make_case_specs

    if profile and not sweeps:
        raise click.UsageError("--profile goes with --sweep")
    for option, values, name in ("--scenario", scenarios, "motion"), ("--fault", faults, "faults"):
        if values and name not in protocols:
            raise click.UsageError(f"{option} goes with --protocol {name}")
    for name in protocols:
        if sweeps and name not in evaluation.RECORDED_PROTOCOLS:
            raise click.UsageError(f"the protocol '{name}' needs the simulator; leave out --sweep")
    policies = PolicySpec.parse_all(controllers or CONTROLLERS)
    sources = [
        evaluation.SweepSpec(directory, profile, seed)
        for seed, directory in enumerate(find_sweeps(sweeps))
    ] or make_case_specs(
        split,
        SUITE_SCENE_COUNT if scenes is None else scenes,
        module,
        photographs,
        not uncalibrated,
    )
    if not sources:
        raise click.UsageError("there are no scenes to run")
    if out:
        import_module("pdaf_offline.evaluation.plots")  # a missing extra must fail before the run
        out.mkdir(parents=True, exist_ok=True)
        plots = [plot for name in set(protocols) for plot in evaluation.PLOT_NAMES.get(name, ())]
        validate_outputs(
            (out / "results.json", make_json_kind("evaluation results", "tables", "scenes")),
            *((out / plot, IMAGE) for plot in plots),
            inputs=[profile, photographs, module, *sweeps],
        )

    plan = evaluation.EvaluationPlan(
        policies,
        sources,
        starts,
        workers,
        out,
        tuple(dict.fromkeys(scenarios or SCENARIO_NAMES)),
        tuple(dict.fromkeys(faults or FAULT_NAMES)),
    )
    tables: dict[str, Table] = {}
    scene_counts = {}
    for name in dict.fromkeys(protocols):
        selected = sources[: evaluation.DEFAULT_SCENE_COUNTS.get(name) if scenes is None else None]
        tables |= evaluation.PROTOCOLS[name](replace(plan, sources=selected))
        scene_counts[name] = len(selected)
    report = {
        "format": 1,
        "source": "recorded sweeps" if sweeps else f"simulated {module}, {split} set",
        "scenes": max(scene_counts.values()),
        "scenes_by_protocol": scene_counts,
        "tables": {
            title: {
                controller: {name: value and asdict(value) for name, value in estimates.items()}
                for controller, estimates in table.items()
            }
            for title, table in tables.items()
        },
    }
    if out:
        write_atomically(out / "results.json", json.dumps(report, indent=1).encode() + b"\n")
    if as_json:
        print_json(report)
        return
    counts = ", ".join(f"{count} scenes for {name}" for name, count in scene_counts.items())
    click.echo(f"{report['source']}: {counts}. Brackets hold 95% intervals.")
    for title, table in tables.items():
        _print_table(title, table)


def _print_table(title: str, table: "Table") -> None:
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    rich_table = RichTable("", *(Text(name).markup for name in table), title=_format_name(title))
    for metric in next(iter(table.values()), {}):
        estimates = (column[metric] for column in table.values())
        cells = (f"{e.value:.1f} ({e.low:.1f}-{e.high:.1f})" if e else "-" for e in estimates)
        rich_table.add_row(_format_name(metric), *cells)
    console = Console()
    console.width = console.width if console.is_terminal else 220
    console.print(rich_table)


def _format_name(name: str) -> str:
    return name.replace("_percent", " %").replace("_", " ")

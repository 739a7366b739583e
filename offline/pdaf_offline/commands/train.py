"""`pdaf-offline train`"""

import os
from pathlib import Path

import click

from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY
from pdaf_service.cli.options.types import DIRECTORY, FILE
from pdaf_service.cli.output_validation import make_json_kind, make_signature_kind, validate_outputs
from pdaf_service.cli.runner import json_option, print_json

ONNX_MODEL = make_signature_kind("an ONNX model", rb"\x08", is_generic=False)
BAYES_TABLE = make_json_kind("a Bayes table", "distance", "mean", "spread")
COMPARISON_LINE = (
    "{missed_percent:.1f}% missed, {sharp_percent:.1f}% sharp, {frames_mean:.1f} frames"
)


@click.command("train")
@click.option(
    "--controller",
    default="actor",
    show_default=True,
    type=click.Choice(["actor", "tracker", "paper", "bayes"], case_sensitive=False),
)
@click.option("--out", "output_path", type=FILE, help="[default: CONTROLLER.onnx]")
@click.option(
    "--work",
    "cache_directory",
    type=DIRECTORY,
    default="runs/work",
    show_default=True,
    help="Holds rendered scenes, checkpoints and loss logs. The same command resumes from them.",
)
@click.option(
    "--scenes", type=click.IntRange(0, 100_000), help="Simulated scenes. [default: the recipe's]"
)
@click.option(
    "--sweep",
    "sweeps",
    multiple=True,
    type=DIRECTORY,
    help="Also train on the sweeps in this directory. May be repeated.",
)
@click.option("--profile", type=FILE, help="The sweeps' module profile.")
@click.option("--init", "initial", metavar="FILE|shipped", help="Fine-tune this actor.")
@click.option("--module", metavar="NAME|FILE", help="With --init: simulate this module alone.")
@click.option("--iterations", type=click.IntRange(4), help="[default: the recipe's]")
@click.option(
    "--reward",
    default="tolerant",
    show_default=True,
    help="For the paper's agent.",
    type=click.Choice(["tolerant", "no-tolerance"], case_sensitive=False),
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option(
    "--workers", type=click.IntRange(1), default=os.cpu_count() or 1, help="For rendering."
)
@json_option
def command(
    controller: str,
    output_path: Path | None,
    cache_directory: Path,
    scenes: int | None,
    sweeps: tuple[Path, ...],
    profile: Path | None,
    initial: str | None,
    module: str | None,
    iterations: int | None,
    reward: str,
    seed: int,
    workers: int,
    as_json: bool,
) -> None:
    """Train a controller's model. With no options, this makes the shipped actor again."""
    if profile and not sweeps:
        raise click.UsageError("--profile goes with --sweep")
    if module and not initial:
        raise click.UsageError("--module goes with --init")
    if initial and controller != "actor":
        raise click.UsageError("--init goes with the controller actor")
    initial_path = Path(initial) if initial else None
    if initial == "shipped":
        initial_path = SHIPPED_ACTORS_DIRECTORY / "actor.onnx"
    is_table = controller == "bayes"
    output_path = output_path or Path(controller).with_suffix(".json" if is_table else ".onnx")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    validate_outputs(
        (output_path, BAYES_TABLE if is_table else ONNX_MODEL),
        inputs=[profile, initial_path, module, *sweeps],
    )
    cache_directory.mkdir(parents=True, exist_ok=True)

    from pdaf_offline.training.data.cache import DatasetCache
    from pdaf_offline.training.fine_tuning import fine_tune_actor
    from pdaf_offline.training.recipes import TrainingRequest, train_controller

    cache = DatasetCache(cache_directory, workers)
    request = TrainingRequest(cache, output_path, sweeps, profile, scenes, iterations, reward, seed)
    if initial_path:
        report = fine_tune_actor(request, initial_path, module)
    else:
        report = {"recipe": train_controller(controller, request)}
    if as_json:
        print_json({"model": str(output_path)} | report)
        return
    if initial_path:
        click.echo(f"Held out: {', '.join(report['held_out']) or 'simulated validation scenes'}")
        for name in "before", "after":
            click.echo(f"{name.capitalize() + ':':8}" + COMPARISON_LINE.format(**report[name]))
    click.echo(f"Wrote {output_path}")

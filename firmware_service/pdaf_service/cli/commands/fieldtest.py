"""`pdaf fieldtest`."""

from __future__ import annotations

import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pdaf_hw.errors import InputError
from pdaf_hw.window import Window
from pdaf_service.cli.check_output import print_checks, print_table
from pdaf_service.cli.options.focus import profile_option, window_option
from pdaf_service.cli.options.hardware import Hardware, add_hardware_options
from pdaf_service.cli.options.production import limits_option, serial_option, station_option
from pdaf_service.cli.options.scene import SceneOptions, add_scene_options
from pdaf_service.cli.options.types import FILE, PATH, FiniteRange
from pdaf_service.cli.runner import json_option, make_progress_bar, print_json

if TYPE_CHECKING:
    from pdaf_service.analysis.controller_spec import ControllerSpec
    from pdaf_service.fieldtest.plan import TestKind
    from pdaf_service.fieldtest.runner import FieldTest, TrialResult

MAX_TRIAL_COUNT = 10_000
DEFAULT_TRIAL_COUNTS = {"lock": 20, "step": 12, "track": 3}
MOTIONS = ("walk-in", "walk-out", "hand-held")
NON_NEGATIVE, PERCENTAGE = FiniteRange(0), FiniteRange(0, 100)


@click.command()
@add_hardware_options
@add_scene_options
@profile_option
@click.option(
    "--test",
    "kind",
    type=click.Choice(list(DEFAULT_TRIAL_COUNTS), case_sensitive=False),
    help="Triggered cycles, step changes or tracking. [default: lock, or track with a motion]",
)
@click.option(
    "--motion",
    type=click.Choice(MOTIONS, case_sensitive=False),
    help="Emulate this motion with the lens, on a still scene. [default: walk-in]",
)
@click.option(
    "--controller",
    "controllers",
    multiple=True,
    metavar="NAME[=MODEL.onnx]",
    help="Repeats. [default: actor]",
)
@click.option(
    "--model", "models", type=FILE, multiple=True, help="The one actor's or paper's model."
)
@click.option(
    "--trials",
    "trial_count",
    type=click.IntRange(1, MAX_TRIAL_COUNT),
    help="For each controller. [default: 20, 12 for step, 3 for track]",
)
@click.option(
    "--defocus",
    type=int,
    multiple=True,
    metavar="CODES",
    help="Start or step this far from focus, signed. Repeats. [default: six over the range]",
)
@click.option(
    "--tolerance",
    type=FiniteRange(0, min_open=True),
    metavar="CODES",
    help="A success is this near to focus. [default: a 16th of the focus range]",
)
@window_option
@serial_option
@station_option
@limits_option
@click.option("--min-success", type=PERCENTAGE, help="Limit, in percent of trials.")
@click.option("--max-median-ms", type=NON_NEGATIVE, help="Limit on the median time to lock.")
@click.option("--max-p95-ms", type=NON_NEGATIVE, help="Limit on the 95th percentile.")
@click.option("--max-moves", type=NON_NEGATIVE, help="Limit on the mean number of moves.")
@click.option("--max-reversals", type=NON_NEGATIVE, help="Limit on the mean reversals.")
@click.option("--min-sharp", type=PERCENTAGE, help="Limit, in percent of frames while tracking.")
@click.option("--max-false-focus", type=PERCENTAGE, help="Limit on focused but blurred frames.")
@click.option(
    "--out", "output_directory", type=PATH, help="A new directory. [default: fieldtest-DATE-TIME]"
)
@json_option
def command(
    hardware: Hardware,
    scene_options: SceneOptions,
    profile: Path | None,
    kind: TestKind | None,
    motion: str | None,
    controllers: tuple[str, ...],
    models: tuple[Path, ...],
    trial_count: int | None,
    defocus: tuple[int, ...],
    tolerance: float | None,
    window: Window,
    serial_number: str | None,
    station: str | None,
    limits_path: Path | None,
    output_directory: Path | None,
    as_json: bool,
    **limit_options: float | None,
) -> int:
    """Measure the speed and accuracy of autofocus, on a still or a moving subject.

    It writes trials.csv, results.json, report.html and a recording of each miss, even if it is
    interrupted. Exits 1 if a limit is broken, if a controller never succeeds, or if the scene has
    no best focus or moves.
    """
    from pdaf_calibration.limits import load_limits
    from pdaf_calibration.profile import Profile
    from pdaf_service.fieldtest.metrics import (
        MEASURED,
        compute_metrics,
        evaluate_limits,
        get_headings,
    )
    from pdaf_service.fieldtest.plan import FieldTestPlan
    from pdaf_service.fieldtest.report import NOT_GATED
    from pdaf_service.fieldtest.result_writer import ResultWriter
    from pdaf_service.fieldtest.runner import FieldTest

    overrides = {name: value for name, value in limit_options.items() if value is not None}
    limits = load_limits(limits_path).fieldtest.model_copy(update=overrides)
    if scene_options.is_given and not hardware.sim:
        raise InputError("--scene, --depth, --scenario and --electrons need --sim")
    if motion and scene_options.scenario:
        raise InputError("--motion emulates motion on a still scene", "leave out --scenario")
    motion = motion or scene_options.scenario
    kind = kind or ("track" if motion else "lock")
    if kind != "track" and (motion or overrides.keys() & {"min_sharp", "max_false_focus"}):
        raise InputError(
            "--motion, --scenario, --min-sharp and --max-false-focus need --test track"
        )
    if kind == "track" and defocus:
        raise InputError("--defocus needs --test lock or --test step")
    specs, module = _parse_controllers(controllers, models), hardware.resolve_module()
    plan = FieldTestPlan(
        Profile.load(profile, module),
        specs,
        trial_count or DEFAULT_TRIAL_COUNTS[kind],
        kind,
        defocus,
        tolerance,
        window,
        motion or MOTIONS[0],
    )
    if serial_number and plan.profile.serial_number not in (None, serial_number):
        raise InputError(
            f"{profile} is for serial number '{plan.profile.serial_number}', not '{serial_number}'"
        )
    serial_number = serial_number or plan.profile.serial_number
    test, is_interrupted = FieldTest(plan, module.name, hardware.sim, serial_number, station), False

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        trials = _open_trials(test, hardware, scene_options, stack)
        directory = output_directory or Path(time.strftime("fieldtest-%Y%m%d-%H%M%S"))
        writer = ResultWriter(directory, test)
        bar = stack.enter_context(make_progress_bar())
        task = bar.add_task("Focusing", total=test.planned_trial_count)
        try:
            for trial, recording in trials:
                writer.add_trial(trial, recording)
                bar.advance(task)
        except KeyboardInterrupt:
            is_interrupted = True
        finally:
            checks, outcome = evaluate_limits(test, limits)
            results = writer.write_summary(checks, outcome)

    if as_json:
        print_json(results | {"folder": str(directory)})
    else:
        if test.trials:
            print_table(get_headings(test), (item.format_cells() for item in compute_metrics(test)))
        print_checks(checks)
        note = f" {NOT_GATED}" if outcome == MEASURED else ""
        click.echo(f"{outcome.label}.{note} Results are in {directory}")
        if writer.miss_paths:
            path = shlex.quote(str(writer.miss_paths[0]))
            click.echo(f"To see the first miss: pdaf replay --trace {path}")
    return 130 if is_interrupted else 0 if checks.is_passed else 1


def _parse_controllers(texts: tuple[str, ...], models: tuple[Path, ...]) -> list[ControllerSpec]:
    from pdaf_models.policies.registry import MODEL_CONTROLLERS
    from pdaf_service.analysis.controller_spec import ControllerSpec

    names = list(texts) or ["actor"]
    if models:
        indices = [index for index, name in enumerate(names) if name.lower() in MODEL_CONTROLLERS]
        if len(indices) != 1 or len(models) > 1:
            raise InputError(
                "--model goes once, with exactly one of the controllers actor and paper",
                "to compare models, give --controller actor=a.onnx --controller actor=b.onnx",
            )
        names[indices[0]] += f"={models[0]}"
    return ControllerSpec.parse_all(names)


def _open_trials(
    test: FieldTest, hardware: Hardware, scene_options: SceneOptions, stack: ExitStack
) -> Iterator[TrialResult]:
    """Open the devices on `stack`, and return the trials, which run as they are iterated."""
    from pdaf_hw.sim.moving_scene import MovingScene
    from pdaf_service.fieldtest.motion import SimulatedSubject

    if not hardware.sim:
        return test.run_on_still_scene(*stack.enter_context(hardware.open()))
    scene = scene_options.make_scene(hardware.resolve_module(), hardware.seed)
    rig = stack.enter_context(hardware.open_sim_rig(scene=scene))
    if isinstance(scene, MovingScene):
        subject = SimulatedSubject(rig, scene, test.plan.profile, test.plan.window)
        return test.run_on_moving_scene(rig.camera, subject)
    return test.run_on_still_scene(rig.camera, rig.lens)

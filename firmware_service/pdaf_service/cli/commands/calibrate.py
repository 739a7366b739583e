"""`pdaf calibrate`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pdaf_hw.errors import InputError
from pdaf_service.cli.check_output import print_checks
from pdaf_service.cli.options.hardware import Hardware, add_hardware_options
from pdaf_service.cli.options.production import limits_option, serial_option, station_option
from pdaf_service.cli.options.types import PATH, FiniteRange
from pdaf_service.cli.output_validation import (
    PROFILE,
    make_html_kind,
    make_signature_kind,
    validate_outputs,
)
from pdaf_service.cli.runner import json_option, make_progress_bar, print_json

if TYPE_CHECKING:
    from pdaf_calibration.procedure import Target
    from pdaf_calibration.profile import Profile
    from pdaf_calibration.reporting.checks import Limit
    from pdaf_calibration.result import Calibration
    from pdaf_hw.devices import Camera, Lens

MODULE_DEFECTS = ("stuck", "swapped", "decentred", "dead-pixels", "backlash", "ringing")
CHART_DEFECTS = ("blank", "dark", "faint", "tilted")
MIN_DISTANCE_M = 0.005


@click.command()
@add_hardware_options
@click.option(
    "--out", "output_path", type=PATH, required=True, help="The profile, written only on a pass."
)
@click.option(
    "--sweep", "sweep_directory", type=PATH, help="Use this sweep of a flat chart, and no camera."
)
@click.option(
    "--step",
    "steps",
    multiple=True,
    metavar="NAME",
    help="Run only this step, and keep the rest of --out: flat, infinity, macro, motion, dcc "
    "or verify. Repeats.",
)
@click.option("--profile", "base_path", type=PATH, help="Keep what is not measured from this one.")
@click.option(
    "--far-m",
    type=click.FloatRange(MIN_DISTANCE_M),
    default=math.inf,
    help="The far chart's distance. [default: infinity]",
)
@click.option(
    "--near-m", type=FiniteRange(MIN_DISTANCE_M), help="The near chart's distance. [default: macro]"
)
@click.option("--unattended", is_flag=True, help="Do not prompt: the target is in position.")
@serial_option
@station_option
@limits_option
@click.option("--report", "report_path", type=PATH, help="Write an HTML report, pass or fail.")
@click.option("--log", "log_path", type=PATH, help="Append the result here, for pdaf batch.")
@click.option(
    "--sim-defect",
    type=click.Choice(MODULE_DEFECTS + CHART_DEFECTS, case_sensitive=False),
    help="Inject this defect, with --sim.",
)
@json_option
def command(
    hardware: Hardware,
    output_path: Path,
    sweep_directory: Path | None,
    steps: tuple[str, ...],
    base_path: Path | None,
    far_m: float,
    near_m: float | None,
    unattended: bool,
    serial_number: str | None,
    station: str | None,
    limits_path: Path | None,
    report_path: Path | None,
    log_path: Path | None,
    sim_defect: str | None,
    as_json: bool,
) -> int:
    """Measure a module and write its profile. Exits 1, and writes none, if a check fails."""
    from pdaf_calibration.batch.records import RECORD_PREFIX, append_record
    from pdaf_calibration.limits import load_limits
    from pdaf_calibration.procedure import get_supported_steps
    from pdaf_calibration.profile import Profile
    from pdaf_calibration.profile_update import load_base_profile
    from pdaf_calibration.reporting.calibration_report import TITLE, render_calibration_report
    from pdaf_calibration.sweep_calibration import (
        SWEEP_STEPS,
        calibrate_sweep,
        make_nominal_profile,
    )
    from pdaf_hw.storage.atomic_write import write_atomically
    from pdaf_hw.storage.sweep import Sweep

    is_in_place = base_path and base_path.resolve() == output_path.resolve()
    log_pattern = re.escape(RECORD_PREFIX.encode()) + b'.*"omitted_steps"'
    validate_outputs(
        (output_path, PROFILE),
        (report_path, make_html_kind("a calibration report", TITLE)),
        (log_path, make_signature_kind("a calibration log", log_pattern, is_generic=False)),
        inputs=[hardware.camera.module, limits_path, None if is_in_place else base_path],
    )
    limits = load_limits(limits_path).calibration.to_mapping()
    if sim_defect and not hardware.sim:
        raise InputError("--sim-defect needs --sim")
    if math.isnan(far_m):
        raise InputError("--far-m must be a distance in metres, got nan")
    sweep, is_simulated = None, None
    if sweep_directory:
        has_device = (
            hardware.sim or hardware.camera.model_fields_set or hardware.lens.model_fields_set
        )
        if has_device or steps or far_m < math.inf or near_m:
            raise InputError("--sweep takes no camera, lens, step or distance options")
        sweep = Sweep(sweep_directory)
        module, nominal, steps = sweep.module, make_nominal_profile(sweep), SWEEP_STEPS
        source = f"from the sweep {sweep_directory.resolve().name}"
    else:
        module, is_simulated = hardware.resolve_module(), hardware.sim
        nominal = Profile.nominal(module)
        steps = tuple(get_supported_steps(module, [step.lower() for step in steps]))
        source = "simulated" if hardware.sim else "measured live"
    base = load_base_profile(
        module,
        nominal,
        steps,
        output_path,
        base_path,
        serial_number=serial_number,
        station=station,
        is_simulated=is_simulated,
    )
    if sweep:
        with make_progress_bar() as bar:
            task = bar.add_task("", total=None)
            result = calibrate_sweep(
                sweep, base, lambda step: bar.update(task, description=step), limits
            )
    else:
        dioptres = 1 / far_m, 1 / near_m if near_m else None
        result = _calibrate_live(hardware, steps, base, dioptres, unattended, sim_defect, limits)

    record = result.to_json() | {"profile": str(output_path) if result.is_passed else None}
    if result.is_passed:
        result.profile.save(output_path)
    if log_path:
        append_record(log_path, record)
    if report_path:
        write_atomically(report_path, render_calibration_report(result, source))
    if as_json:
        print_json(record)
    else:
        _print_result(result, output_path)
    return 0 if result.is_passed else 1


def _print_result(result: Calibration, output_path: Path) -> None:
    print_checks(result.checks)
    if not result.is_passed:
        click.echo("Failed. No profile was written.")
    elif result.omitted_steps:
        click.echo(f"Partial. {result.describe_omitted_steps()} Wrote {output_path}")
    else:
        click.echo(f"Passed. Wrote {output_path}")


def _calibrate_live(
    hardware: Hardware,
    steps: tuple[str, ...],
    base: Profile,
    dioptres: tuple[float, float | None],
    unattended: bool,
    defect: str | None,
    limits: Mapping[str, Limit],
) -> Calibration:
    from pdaf_calibration.procedure import TARGET_OF_STEP, Operator, calibrate_module

    if unattended and not hardware.sim and len({TARGET_OF_STEP[step] for step in steps}) > 1:
        raise InputError("--unattended cannot change the target", "choose --step for one target")
    bar = make_progress_bar()
    task = bar.add_task("", total=None)

    def prompt_for_target(target: Target) -> None:
        if not unattended:
            bar.stop()
            click.prompt(
                _format_prompt(target, base), "", show_default=False, prompt_suffix=" ", err=True
            )
            bar.start()

    with ExitStack() as stack:
        operator: Operator = prompt_for_target
        if hardware.sim:
            from pdaf_calibration.acquisition.simulated_operator import (
                inject_defect,
                make_simulated_operator,
            )
            from pdaf_hw.sim.procedural import make_blank_scene

            instance = inject_defect(hardware.make_instance(), defect)
            rig = hardware.open_sim_rig(instance=instance, scene=make_blank_scene())
            stack.enter_context(rig)
            operator = make_simulated_operator(rig, defect, hardware.seed)
            devices: tuple[Camera, Lens] = rig.camera, rig.lens
        else:
            devices = stack.enter_context(hardware.open())
        stack.enter_context(bar)
        return calibrate_module(
            *devices,
            operator,
            base,
            steps,
            *dioptres,
            lambda step: bar.update(task, description=step),
            limits,
        )


def _format_prompt(target: Target, profile: Profile) -> str:
    from pdaf_calibration.analysis.chart_checks import STANDARD_BAR_COUNT

    if target.dioptres is None:
        return "Cover the lens with an evenly lit diffuser, and press Enter."
    if target.dioptres == 0:
        return "Aim at a chart in a collimator, or at detail over 20 m away, and press Enter."
    distance = f"{100 / target.dioptres:.0f} cm"
    if target.name == "chart":
        distance = f"about {distance}"
    bars = "bars, 11 degrees from vertical" if profile.grid else "vertical bars"
    return f"Fill the image with {STANDARD_BAR_COUNT} {bars}, {distance} away, and press Enter."

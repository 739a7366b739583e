"""`pdaf sweep`."""

from contextlib import ExitStack
from pathlib import Path

import click

from pdaf_hw.errors import InputError
from pdaf_service.cli.options.hardware import Hardware, add_hardware_options
from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.runner import json_option, make_progress_bar, print_json


@click.command()
@add_hardware_options
@click.option(
    "--out", "output_directory", type=PATH, required=True, help="A new or empty directory."
)
@click.option("--first", type=int, help="The lowest lens code. [default: the lens's]")
@click.option("--last", type=int, help="The highest lens code. [default: the lens's]")
@click.option("--step", type=click.IntRange(1), help="Codes between frames. [default: a 60th]")
@click.option(
    "--image",
    type=click.Choice(["whole", "window", "none"], case_sensitive=False),
    default="whole",
    show_default=True,
    help="Which imaging pixels to store, besides the PD data.",
)
@click.option("--profile", type=PATH, help="Use its delay and hysteresis, which is faster.")
@click.option("--sim-chart", is_flag=True, help="With --sim, record the calibration chart.")
@json_option
def command(
    hardware: Hardware,
    output_directory: Path,
    first: int | None,
    last: int | None,
    step: int | None,
    image: str,
    profile: Path | None,
    sim_chart: bool,
    as_json: bool,
) -> None:
    """Record a focus sweep, for calibration, training and evaluation. Keep the scene still."""
    from pdaf_calibration.acquisition.lens_positioner import LensPositioner
    from pdaf_calibration.acquisition.sweep_capture import make_sweep_codes, record_sweep
    from pdaf_calibration.profile import Profile
    from pdaf_calibration.reporting.checks import Checklist
    from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME

    if sim_chart and not hardware.sim:
        raise InputError("--sim-chart needs --sim")
    module = hardware.resolve_module()
    codes = make_sweep_codes(module, first, last, step)
    timing = Profile.load(profile, module) if profile else None
    area = {"whole": FULL_FRAME, "window": DEFAULT_WINDOW, "none": None}[image]
    with ExitStack() as stack:
        if sim_chart:
            from pdaf_calibration.acquisition.simulated_operator import make_calibration_chart

            chart = make_calibration_chart(module, 0.5, hardware.seed)
            rig = stack.enter_context(hardware.open_sim_rig(scene=chart))
            positioner = LensPositioner(rig.camera, rig.lens, timing)
        else:
            positioner = LensPositioner(*stack.enter_context(hardware.open()), timing)
        bar = stack.enter_context(make_progress_bar())
        task = bar.add_task("Recording", total=len(codes))
        scan = record_sweep(positioner, output_directory, codes, area, lambda: bar.advance(task))

    checks, sharpest = Checklist(), None
    with checks.stop_on_failure():
        sharpest = round(scan.require_peak(checks, "scene").best_code, 1)
    warning = checks[-1].hint
    if as_json:
        print_json(
            {
                "folder": str(output_directory),
                "codes": codes,
                "sharpest": sharpest,
                "warning": warning,
            }
        )
    else:
        extent = f"{codes[0]} to {codes[-1]}"
        click.echo(f"Recorded {len(codes)} lens positions, {extent}, in {output_directory}")
        click.echo(
            f"It has no best focus; {warning}" if warning else f"Sharpest at code {sharpest}"
        )

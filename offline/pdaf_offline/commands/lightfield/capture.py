"""`lightfield capture`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pdaf_hw.errors import InputError
from pdaf_offline.commands.lightfield.options import (
    make_progress_tracker,
    parse_finite,
    parse_positive,
)
from pdaf_service.cli.options.hardware import Hardware, add_hardware_options
from pdaf_service.cli.options.types import DIRECTORY, GRID, Numbers
from pdaf_service.cli.runner import json_option, print_json

if TYPE_CHECKING:
    from pdaf_offline.lightfield.acquisition.capture import CaptureJournal
    from pdaf_offline.lightfield.light_field import Array


@click.command("capture")
@click.option(
    "--out",
    required=True,
    type=DIRECTORY,
    help="A new directory, or an interrupted capture to resume.",
)
@click.option(
    "--grid", type=GRID, default="9x9", show_default=True, help="Positions along X and Y."
)
@click.option(
    "--baseline-mm", type=parse_positive, default=4.0, show_default=True, help="Between positions."
)
@click.option("--stage", "stage_port", metavar="PORT", help="The GRBL controller's serial port.")
@click.option("--stage-baud", type=click.IntRange(1), default=115200, show_default=True)
@click.option(
    "--feed", type=click.FloatRange(1, 60000), default=600, show_default=True, help="mm a minute."
)
@click.option(
    "--settle-ms",
    type=click.IntRange(0, 60000),
    default=300,
    show_default=True,
    help="Settling time after the motors stop.",
)
@click.option(
    "--home",
    "centre_mm",
    type=Numbers("X,Y", parse_finite),
    help="Home first, and centre the grid this many mm from there. [default: current position]",
)
@click.option("--focal-mm", type=parse_positive, help="The lens's focal length.")
@click.option("--pixel-um", type=parse_positive, help="The pixel pitch in the sensor mode in use.")
@click.option("--lens-code", type=int, help="Lock the focus here. [default: current code]")
@add_hardware_options
@json_option
def command(
    out: Path,
    stage_port: str | None,
    stage_baud: int,
    feed: float,
    settle_ms: int,
    focal_mm: float | None,
    pixel_um: float | None,
    hardware: Hardware,
    as_json: bool,
    **table: Any,
) -> None:
    """Capture a grid of views, and rectify them. Run it again to resume."""
    if hardware.sim and (stage_port or focal_mm or pixel_um or table["lens_code"] is not None):
        raise InputError("--sim takes no --stage, --focal-mm, --pixel-um or --lens-code")
    if not hardware.sim and not (stage_port and focal_mm and pixel_um):
        raise InputError("give --stage, --focal-mm and --pixel-um; or --sim to simulate them")
    from pdaf_hw.drivers.grbl_stage import GrblStage
    from pdaf_hw.storage.schema import validate_document
    from pdaf_offline.lightfield.acquisition import cameras
    from pdaf_offline.lightfield.acquisition.capture import Capture, CapturePlan, load_journal

    journal = load_journal(out)
    truth: list[dict[str, Any]] = []
    settle_s = settle_ms / 1000
    with ExitStack() as exit_stack:
        if stage_port and focal_mm and pixel_um:
            validate_document(CapturePlan, table | {"focal_px": 1}, "capture options")
            capture_image, board_settings = _open_board(
                exit_stack, hardware, journal, table["lens_code"]
            )
            board_settings["focal_px"] = round(
                1000 * focal_mm / pixel_um * board_settings.pop("scale"), 3
            )
            plan = validate_document(CapturePlan, table | board_settings, "capture options")
        else:
            table |= {"focal_px": cameras.SIM_FOCAL_PX, "sim_seed": hardware.seed}
            plan = validate_document(CapturePlan, table, "capture options")
            rig = exit_stack.enter_context(cameras.SimulatedRig(plan, journal))
            stage_port, capture_image, truth = (
                rig.stage.port,
                rig.camera.capture_image,
                rig.get_ground_truth(),
            )
            settle_s /= cameras.SIM_SPEED
        home = plan.centre_mm is not None
        stage = exit_stack.enter_context(GrblStage(stage_port, stage_baud, feed, home))
        capture = Capture(out, plan, stage, capture_image, settle_s)
        field = capture.run(make_progress_tracker("Capturing"))
    views, resumed_count = len(field.offsets), len(capture.stored_indices)
    if as_json:
        report = {"out": str(out), "views": views, "resumed": resumed_count, "notes": field.notes}
        print_json(report | plan.geometry.model_dump() | ({"truth": truth} if truth else {}))
        return
    click.echo(
        f"{out}: {views} views"
        + (f", {resumed_count} from an earlier run" if resumed_count else "")
    )
    for expected in truth:
        box = ",".join(map(str, expected["box"]))
        click.echo(
            f"simulated {expected['label']}: {expected['distance_m']:.3f} m away, --box {box}"
        )


def _open_board(
    exit_stack: ExitStack, hardware: Hardware, journal: CaptureJournal | None, lens_code: int | None
) -> tuple[Callable[[], Array], dict[str, Any]]:
    """Return the capture function, and the lens code and image-to-sensor scale."""
    from pdaf_offline.lightfield.acquisition.cameras import BoardCamera

    camera, lens = exit_stack.enter_context(hardware.open())
    choices = (lens_code, journal.plan.lens_code if journal else None, lens.position)
    code = next(code for code in choices if code is not None)
    board = BoardCamera(camera, lens, code)
    return board.capture_image, {
        "lens_code": code,
        "scale": board.capture_image().shape[1] / camera.module.sensor[0],
    }

"""`pdaf focus`"""

from itertools import groupby
from pathlib import Path

import click

from pdaf_hw.window import Window
from pdaf_service.cli.options.focus import (
    controller_option,
    model_option,
    profile_option,
    window_option,
)
from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.runner import json_option, print_json


@click.command("focus")
@click.option(
    "--sweep",
    "directory",
    required=True,
    type=PATH,
    help="A sweep, or a plain directory of focal-stack images.",
)
@click.option(
    "--start",
    "start_codes",
    multiple=True,
    type=int,
    help="A lens code. May be repeated. [default: the lowest]",
)
@click.argument("more_start_codes", nargs=-1, type=int, metavar="")
@profile_option
@controller_option
@model_option
@window_option
@json_option
def command(
    directory: Path,
    start_codes: tuple[int, ...],
    more_start_codes: tuple[int, ...],
    profile: Path | None,
    controller: str,
    model: Path | None,
    window: Window,
    as_json: bool,
) -> None:
    """Run one focus cycle on a recorded sweep or a focal stack, from each start."""
    from pdaf_calibration.profile import Profile
    from pdaf_hw.storage.focal_stack import FocalStack, FocalStackCamera
    from pdaf_hw.storage.sweep import MANIFEST, ReplayCamera, Sweep
    from pdaf_service.autofocus import Autofocus
    from pdaf_service.controller import Controller, make_controller

    is_sweep = any(path.name.lower() == MANIFEST for path in directory.iterdir())
    source = Sweep(directory) if is_sweep else FocalStack(directory)
    module = source.module
    replay_profile = Profile.load(profile, module).adapt_for_replay()
    to_code = source.to_code if isinstance(source, FocalStack) else int
    cameras = [
        ReplayCamera(source, code) if isinstance(source, Sweep) else FocalStackCamera(source, code)
        for code in start_codes + more_start_codes or [to_code(module.lens_range[0])]
    ]
    policy = make_controller(controller, replay_profile, module.lens_range[0], model).policy
    for camera in cameras:
        position = camera.lens.position
        autofocus = Autofocus(
            module, Controller(policy, replay_profile, position), camera.lens, window
        )
        results = list(autofocus.cycle(camera))
        positions = [position, *(result.lens_code for result in results)]
        start, *moves = (code for code, _ in groupby(map(to_code, positions)))
        state, final = results[-1].state, to_code(camera.lens.position)
        outcome = {"start": start, "lens": moves, "state": state, "frames": len(results)}
        outcome |= {"final": final, "reason": results[-1].decision.reason}
        text = f"{' -> '.join(map(str, [start, *moves]))}: {state} after {len(results)} frames"
        if isinstance(source, FocalStack):
            outcome["image"] = source.get_path(final).name
            text += f", at {click.format_filename(source.get_path(final).name)}"
        if state == "failed":
            text += f" ({outcome['reason']})"
        if as_json:
            print_json(outcome)
        else:
            click.echo(text)

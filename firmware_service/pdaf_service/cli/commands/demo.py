"""`pdaf demo`"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pdaf_service.cli.options.focus import controller_option, model_option
from pdaf_service.cli.options.scene import SceneOptions, add_scene_options
from pdaf_service.cli.options.types import FILE
from pdaf_service.cli.output_validation import IMAGE, validate_outputs
from pdaf_service.cli.runner import json_option, print_json

if TYPE_CHECKING:
    from pdaf_hw.sim.rig import SimRig
    from pdaf_service.autofocus import Autofocus
    from pdaf_service.autofocus.engine import FrameResult

SCENARIO_ROW_INTERVAL = 5
"""A scenario prints every fifth frame, and each change of state."""


@click.command("demo")
@add_scene_options
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    help="Selects the scene, its distance and the noise.",
)
@click.option(
    "--module", "module_name", default="chan2019", show_default=True, help="A name or a TOML file."
)
@controller_option
@model_option
@click.option(
    "--picture", "image_path", type=FILE, help="Save before, after and the lens trace here."
)
@json_option
def command(
    scene_options: SceneOptions,
    seed: int,
    module_name: str,
    controller: str,
    model: Path | None,
    image_path: Path | None,
    as_json: bool,
) -> None:
    """Focus the simulated camera once, or follow the moving subject of a --scenario."""
    import numpy as np

    from pdaf_calibration.profile import Profile
    from pdaf_hw.module import load_module
    from pdaf_hw.sim.moving_scene import MovingScene
    from pdaf_hw.sim.rig import SimRig
    from pdaf_hw.window import DEFAULT_WINDOW
    from pdaf_service.autofocus import Autofocus
    from pdaf_service.controller import make_controller

    validate_outputs((image_path, IMAGE), inputs=[scene_options.photograph, scene_options.depth])
    module = load_module(module_name)
    # The simulated instance has the nominal DCC, so the controller may rely on it.
    profile = Profile.nominal(module).model_copy(update={"dcc_measured": True})
    scene = scene_options.make_scene(module, seed)
    if isinstance(scene, MovingScene):
        depth = max(scene.get_visible_depths(DEFAULT_WINDOW, 0)[::-1], key=lambda pair: pair[0])[1]
    else:
        depth = float(np.mean(scene.layers[0].normalised_dioptres))
    start_code = round(profile.macro_code if depth < 0.5 else profile.infinity_code)
    focus_controller = make_controller(controller, profile, start_code, model)

    with SimRig(module, scene, seed=seed, start_code=start_code, serial=True) as rig:
        autofocus = Autofocus(module, focus_controller, rig.lens, clock_ns=rig.camera.get_time_ns)
        first_frame = rig.camera.capture()
        if isinstance(scene, MovingScene):
            results = _follow_subject(rig, autofocus, scene.duration_s)
        else:
            results = autofocus.cycle(rig.camera)
        if not as_json:
            click.echo(f"Simulated {module.name}, controller {controller}, lens at {start_code}.\n")
        trace = _record_trace(rig, results, is_printed=not as_json)
        if image_path:
            from pdaf_service.analysis.visualisation import render_focus_comparison

            before, after = (
                frame.read_image(DEFAULT_WINDOW) - float(module.black_level)
                for frame in (first_frame, rig.camera.capture())
            )
            codes = [start_code, *(row["lens"] for row in trace)]
            focus_codes = [row["in_focus"] for row in (trace[0], *trace)]
            image = render_focus_comparison(before, after, codes, focus_codes, module.lens_range)
            image.save(image_path)

    summary = {key: trace[-1][key] for key in ("state", "lens", "in_focus")}
    summary |= {"frames": len(trace), "start": start_code}
    if isinstance(scene, MovingScene):
        from pdaf_models.observation import SHARP_UNITS

        start_s, end_s = scene.motion_interval_s
        tolerance = SHARP_UNITS / autofocus.engine.pipeline.lens_scale.units_per_code
        errors = np.abs([row["error"] for row in trace if start_s <= row["time_s"] <= end_s])
        summary["sharp_percent"] = round(100 * float(np.mean(errors <= tolerance)), 1)
    if as_json:
        print_json(summary | {"trace": trace})
        return
    period_s = rig.camera.period_ns / 1e9
    click.echo(
        f"\n{summary['state'].title()} at {summary['lens']} after {len(trace)} frames "
        f"({len(trace) * period_s:.2f} s at {1 / period_s:.0f} fps). "
        f"True focus is {summary['in_focus']}."
    )
    if "sharp_percent" in summary:
        click.echo(f"Sharp in {summary['sharp_percent']:.0f}% of the frames with motion.")


def _follow_subject(rig: SimRig, autofocus: Autofocus, duration_s: float) -> Iterator[FrameResult]:
    from pdaf_service.controller import FocusMode

    autofocus.engine.set_mode(FocusMode.CONTINUOUS)
    while rig.camera.get_time_ns() - rig.camera.scene_start_ns < duration_s * 1e9:
        with rig.camera.capture() as frame:
            yield autofocus.step(frame)


def _record_trace(
    rig: SimRig, results: Iterator[FrameResult], is_printed: bool
) -> list[dict[str, Any]]:
    """Return a row for each frame. `error` is in codes, from the nearest correct focus."""
    from pdaf_hw.sim.moving_scene import MovingScene
    from pdaf_hw.window import DEFAULT_WINDOW

    is_moving = isinstance(rig.camera.optics.scene, MovingScene)
    if is_printed:
        click.echo(f"frame   shift   move   lens{'   true' if is_moving else ''}  state")
    trace: list[dict[str, Any]] = []
    previous_code, previous_state = rig.lens.position, None
    for index, result in enumerate(results):
        exposure, observation = rig.camera.last_exposure, result.observation
        assert exposure
        codes = rig.camera.optics.find_acceptable_codes(DEFAULT_WINDOW, exposure.centre_time_s)
        row = {
            "time_s": round(exposure.centre_time_s, 4),
            "shift": observation.shift,
            "move": result.lens_code - previous_code,
            "lens": result.lens_code,
            "in_focus": round(rig.in_focus_code()),
            "error": round(
                float(min((exposure.compute_mean_code() - c for c in codes), key=math.fabs)), 1
            ),
            "state": result.state,
        }
        trace.append(row)
        is_skipped = is_moving and index % SCENARIO_ROW_INTERVAL and result.state == previous_state
        if is_printed and not is_skipped:
            has_shift = observation.features or observation.paper_defocus is not None
            shift = f"{observation.shift:+.3f}" if has_shift else "-"
            truth = f" {row['in_focus']:6}" if is_moving else ""
            click.echo(
                f"{index + 1:5} {shift:>7} {row['move']:+6} {row['lens']:6}{truth}  {result.state}"
            )
        previous_code, previous_state = result.lens_code, result.state
    return trace

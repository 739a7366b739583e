"""`pdaf layout`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pdaf_hw.errors import InputError
from pdaf_service.cli.check_output import print_checks
from pdaf_service.cli.options.hardware import Hardware, add_hardware_options
from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.output_validation import MODULE, validate_outputs
from pdaf_service.cli.runner import json_option, make_progress_bar, print_json

if TYPE_CHECKING:
    import numpy as np

    from pdaf_hw.module import Module

LIVE_FRAME_COUNT = 3
MAX_FRAME_COUNT = 64


@click.command()
@click.argument("frames", nargs=-1, type=PATH)
@add_hardware_options
@click.option(
    "--out", "output_path", type=PATH, required=True, help="The module description to write."
)
@click.option("--format", "format_name", metavar="NAME", help="Of raw files: SRGGB10_CSI2P, ...")
@click.option("--stride", type=click.IntRange(1), help="Bytes in a row of a raw file.")
@click.option("--black", type=int, help="The black level. [default: a 16th of full scale]")
@click.option("--white", type=int, help="The white level. [default: from the bit depth]")
@click.option("--lens-range", type=(int, int), metavar="LOW HIGH", help="[default: 0 1023]")
@json_option
def command(
    frames: tuple[Path, ...],
    hardware: Hardware,
    output_path: Path,
    format_name: str | None,
    stride: int | None,
    black: int | None,
    white: int | None,
    lens_range: tuple[int, int] | None,
    as_json: bool,
) -> int:
    """Find a sensor's PD sites in flat-field FRAMES, and write its module description.

    FRAMES are raw buffers, which need --format and --mode, or grey images of the Bayer mosaic.
    With none, they are taken from the camera. All but the layout is kept from --module, if that
    is given. Exits 1, and writes nothing, if no sites are found.
    """
    import numpy as np

    from pdaf_calibration.reporting.checks import Checklist
    from pdaf_calibration.steps.pd_layout import find_layout
    from pdaf_hw.module import Module
    from pdaf_hw.storage.schema import save_toml, validate_document

    validate_outputs((output_path, MODULE), inputs=[*frames, hardware.camera.module])
    if len(frames) > MAX_FRAME_COUNT:
        raise InputError(f"{len(frames)} frames are over the limit of {MAX_FRAME_COUNT}")
    if frames and hardware.sim:
        raise InputError("give FRAMES or --sim, not both")
    if frames and not hardware.camera.module:
        table = _infer_module_table(frames[0], hardware.camera.mode, format_name, white)
        table["name"] = output_path.stem
    else:
        source = hardware.resolve_module()
        # A layout replaces a grid, and holds in one mode. A grid's DCC is in the grid's units.
        replaced = {"layout", "grid", "grid_line", "grid_min_confidence", "other_modes"}
        replaced |= {"dcc"} if source.grid else set()
        table = source.model_dump(exclude=replaced, exclude_defaults=True)
    given = {"black_level": black, "white_level": white, "lens_range": lens_range}
    table |= {key: value for key, value in given.items() if value is not None}
    _require_no_lost_keys(output_path, table)
    module = validate_document(Module, table, "options")

    checks, layout = Checklist(), None
    with make_progress_bar() as bar, checks.stop_on_failure():
        bar.add_task("Searching", total=None)
        total, count = np.zeros(module.sensor[::-1], np.float32), len(frames) or LIVE_FRAME_COUNT
        stored = (_read_frame(path, module, format_name, stride) for path in frames)
        for pixels in stored if frames else _capture_frames(hardware):
            total += pixels
        layout = find_layout(total / count, module, checks).model_dump(exclude_defaults=True)

    if layout:
        save_toml(output_path, {"format": 1, **table, "layout": layout})
    if as_json:
        listed = [check.to_json() for check in checks]
        print_json({"passed": checks.is_passed, "checks": listed, "layout": layout})
    else:
        print_checks(checks)
        if layout:
            click.echo("\n".join(f"{key:<7}{value}" for key, value in layout.items()))
        written = f"Wrote {output_path}; calibrate with it as --module"
        click.echo(written if layout else "Wrote nothing.")
    return 0 if layout else 1


def _require_no_lost_keys(path: Path, table: dict[str, Any]) -> None:
    """Raise `InputError` if the module at `path` has a value that `table` would not keep."""
    from pdaf_hw.module import load_module

    if path.exists() and path.stat().st_size:
        previous = load_module(path.resolve()).model_dump(exclude={"layout"}, exclude_defaults=True)
        if lost := [key for key, value in previous.items() if table.get(key) != value]:
            raise InputError(
                f"{path} has values that would be lost: {', '.join(lost)}",
                "give it as --module, and choose another --out",
            )


def _infer_module_table(
    first: Path, size: tuple[int, int] | None, format_name: str | None, white: int | None
) -> dict[str, Any]:
    """Return a description of the sensor, from the format of its `first` frame."""
    from pdaf_hw.storage.image_io import IMAGE_SUFFIXES, read_grey

    table: dict[str, Any] = {"sensor": size, "lens_range": (0, 1023)}
    if match := re.match(r"S([RGB]{4})(\d\d)", (format_name or "").upper()):
        table["bayer"], white = match[1], white or 2 ** int(match[2]) - 1
    if first.suffix.lower() in IMAGE_SUFFIXES:
        table["sensor"] = read_grey(first).shape[::-1]
        if white is None:
            raise InputError("an image does not say its white level", "give --white or --format")
    elif not (size and format_name):
        raise InputError("raw frames need --format, and their size as --mode WxH")
    white = white or 1023  # an unknown format is refused when it is read
    return table | {"black_level": (white + 1) // 16, "white_level": white}


def _read_frame(
    path: Path, module: Module, format_name: str | None, stride: int | None
) -> np.ndarray:
    import numpy as np

    from pdaf_hw.module import format_size
    from pdaf_hw.sensor.raw_buffer import Lattice, RawFormat, RawFrame
    from pdaf_hw.storage.image_io import IMAGE_SUFFIXES, read_digital_numbers

    if path.suffix.lower() in IMAGE_SUFFIXES:
        pixels = read_digital_numbers(path, module.white_level)
        if pixels.shape[::-1] != module.sensor:
            raise InputError(f"{path} is not {format_size(module.sensor)}")
        return pixels
    if format_name is None:
        raise InputError("raw frames need --format")
    raw_format = RawFormat.parse(format_name, module, stride)
    try:
        frame = RawFrame(np.memmap(path, np.uint8, "r"), raw_format, module)
    except ValueError as error:  # numpy also raises it, for an empty file
        raise InputError(f"{path}: {error}") from None
    return np.asarray(frame.read([Lattice(0, 0, 1, 1, *module.sensor)])[0])


def _capture_frames(hardware: Hardware) -> Iterator[np.ndarray]:
    from pdaf_hw.drivers.registry import open_camera
    from pdaf_hw.sensor.raw_buffer import Lattice, RawFrame

    all_pixels = [Lattice(0, 0, 1, 1, *hardware.resolve_module().sensor)]
    if hardware.sim:
        import numpy as np

        from pdaf_hw.sim.devices.frame import RED_BLUE_SENSITIVITY
        from pdaf_hw.sim.procedural import make_blank_scene

        # Simulated PD pixels have green's response at any site, so the light equalises the colours.
        colour = np.ones((2, 8, 8), np.float32) / np.array(RED_BLUE_SENSITIVITY, "f")[:, None, None]
        scene = replace(make_blank_scene(), colour=colour)
        with hardware.open_sim_rig(scene=scene, serial=False) as rig:
            for _ in range(LIVE_FRAME_COUNT):
                yield rig.camera.capture().read(all_pixels)[0]
        return
    with open_camera(hardware.camera) as camera:
        for _ in range(LIVE_FRAME_COUNT):
            with camera.capture() as frame:
                if not isinstance(frame, RawFrame):
                    raise InputError("this camera gives no raw frames", "use --camera v4l2")
                yield frame.read(all_pixels)[0]

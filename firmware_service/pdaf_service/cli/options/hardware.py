"""The options by which every live command chooses its camera and lens.

Decorate a command with `add_hardware_options`, give it a `hardware: Hardware` argument, and write
`with hardware.open() as (camera, lens)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from pdaf_hw.drivers.backends import CAMERA_BACKENDS
from pdaf_hw.errors import InputError

if TYPE_CHECKING:
    from pdaf_hw.devices import Camera, Lens
    from pdaf_hw.drivers.settings import CameraSettings, LensSettings
    from pdaf_hw.module import Module
    from pdaf_hw.sim.physics.module_instance import ModuleInstance
    from pdaf_hw.sim.rig import SimRig

SIM_MODULE = "chan2019"

_OPTIONS = (
    click.option("--sim", is_flag=True, help="Use the simulated camera and lens."),
    click.option(
        "--seed",
        type=click.IntRange(0),
        default=0,
        help="Selects the simulator's scene, noise and module instance.",
    ),
    click.option(
        "--module",
        "camera_module",
        metavar="NAME|FILE",
        help="Built-in module, or a TOML description. [default: from the sensor's name]",
    ),
    click.option(
        "--camera",
        "camera_backend",
        type=click.Choice(["auto", *CAMERA_BACKENDS], case_sensitive=False),
        help="Camera back end. [default: auto]",
    ),
    click.option(
        "--device",
        "camera_device",
        metavar="NODE|N",
        help="Which camera: a media or video node, or picamera2's number.",
    ),
    click.option("--mode", "camera_mode", metavar="WxH", help="Sensor mode."),
    click.option("--fps", "camera_fps", type=float, help="Frame rate. [default: 30]"),
    click.option(
        "--exposure-ms", "camera_exposure_ms", type=float, help="Fix the exposure at this time."
    ),
    click.option("--gain", "camera_gain", type=float, help="Analogue gain of a fixed exposure."),
    click.option(
        "--lens",
        "lens_path",
        metavar="PORT|NODE",
        help="The bridge's serial port, or a V4L2 sub-device. [default: the camera's own VCM]",
    ),
    click.option("--baud", "lens_baud", type=int, help="The bridge's speed. [default: 115200]"),
)
_CAMERA_KEYS = ("module", "backend", "device", "mode", "fps", "exposure_ms", "gain")


@dataclass(frozen=True)
class Hardware:
    """The values of the options. No device is accessed until `open`."""

    camera: CameraSettings
    lens: LensSettings
    sim: bool = False
    seed: int = 0

    def resolve_module(self) -> Module:
        """Return the chosen module, or that of the attached sensor."""
        from pdaf_hw.drivers.registry import resolve_module

        if self.sim and not self.camera.module:
            return resolve_module(self.camera.model_copy(update={"module": SIM_MODULE}))
        return resolve_module(self.camera)

    def make_instance(self) -> ModuleInstance:
        """Return the simulated module instance: the typical one for seed 0, else a random one."""
        from pdaf_hw.sim.physics.module_instance import ModuleInstance

        module = self.resolve_module()
        if self.seed == 0:
            return ModuleInstance.make_typical(module)
        return ModuleInstance.make_random(module, self.seed)

    def open_sim_rig(self, **rig_options: Any) -> SimRig:
        """Return the rig behind `--sim`. `rig_options` are keyword arguments of `SimRig`."""
        from pdaf_hw.sim.rig import SimRig
        from pdaf_hw.sim.timing import SensorTiming

        camera = self.camera
        timing = SensorTiming(fps=camera.fps if "fps" in camera.model_fields_set else None)
        defaults = {"seed": self.seed, "serial": True, "instance": self.make_instance()}
        rig = SimRig(self.resolve_module(), **{**defaults, "timing": timing, **rig_options})
        with ExitStack() as stack:
            stack.enter_context(rig)
            rig.camera.set_exposure(camera.exposure_ms, camera.gain)
            stack.pop_all()
        return rig

    @contextmanager
    def open(self) -> Iterator[tuple[Camera, Lens]]:
        """Open the camera and the lens for the duration of the `with` block."""
        from pdaf_hw.drivers.registry import open_camera, open_lens

        if self.sim:
            with self.open_sim_rig() as rig:
                yield rig.camera, rig.lens
            return
        with open_camera(self.camera) as camera, open_lens(self.lens, self.camera) as lens:
            yield camera, lens


def add_hardware_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a command, which receives them as its `hardware` argument."""

    @wraps(command)
    def run_command(*args: Any, **options: Any) -> Any:
        hardware = _pop_hardware_options(options)
        return command(*args, hardware=hardware, **options)

    decorated: Callable[..., Any] = run_command
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def _pop_hardware_options(options: dict[str, Any]) -> Hardware:
    from pdaf_hw.drivers.settings import CameraSettings, LensSettings, is_v4l2_node
    from pdaf_hw.storage.schema import validate_document

    camera = {key: options.pop(f"camera_{key}") for key in _CAMERA_KEYS}
    lens = {"baud": options.pop("lens_baud")}
    if path := options.pop("lens_path"):
        lens["device" if is_v4l2_node(path) else "port"] = path
    sim, seed = options.pop("sim"), options.pop("seed")
    if sim and (_drop_unset(lens) or camera["backend"] or camera["device"]):
        raise InputError("--sim cannot be used with --camera, --device, --lens or --baud")
    return Hardware(
        validate_document(CameraSettings, _drop_unset(camera), "camera options"),
        validate_document(LensSettings, _drop_unset(lens), "lens options"),
        sim,
        seed,
    )


def _drop_unset(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}

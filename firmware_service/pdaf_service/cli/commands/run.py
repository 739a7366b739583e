"""`pdaf run`."""

import os
from pathlib import Path
from typing import Any

import click

from pdaf_hw.errors import InputError
from pdaf_service.cli.options.focus import model_option, profile_option
from pdaf_service.cli.options.hardware import Hardware
from pdaf_service.cli.options.scene import SceneOptions, add_scene_options
from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.runner import json_option, print_json
from pdaf_service.daemon.signals import install_stop_handlers
from pdaf_service.protocol.messages import MODES
from pdaf_service.protocol.registry import HOST_PROTOCOLS

PINNING_OPTIONS = {
    "focus_mode": "mode",
    "profile": "profile",
    "model": "actor",
    "host_port": "port",
}
"""The key in `Daemon`'s `pinned_keys` that each option sets."""


@click.command()
@click.option("--config", "config_path", type=PATH, help="A TOML file; options override it.")
@click.option("--sim", is_flag=True, help="Use the simulated camera and lens.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The simulated scene.")
@add_scene_options
@click.option("--module", metavar="NAME|FILE", help="Built-in module, or a TOML description.")
@profile_option
@click.option("--controller", metavar="NAME", help="[default: actor]")
@model_option
@click.option(
    "--focus-mode", type=click.Choice(MODES, case_sensitive=False), help="[default: continuous]"
)
@click.option("--host-port", metavar="TTY", help="The serial port of the host.")
@click.option(
    "--host-protocol",
    type=click.Choice(list(HOST_PROTOCOLS), case_sensitive=False),
    help="[default: native]",
)
@click.option("--host-baud", type=int, help="[default: 115200, or 9600 for VISCA]")
@click.option("--socket", type=PATH, help="Where pdaf ctl reaches the daemon.")
@click.option("--video-out", metavar="FILE|URL", help="H.264 to a file, rtsp:// or udp://.")
@click.option("--captures", type=PATH, help="The directory for stills that a host requests.")
@click.option("--state-directory", type=PATH, help="Holds stored settings, presets and uploads.")
@click.option("--recordings", type=PATH, help="The flight recorder's directory.")
@click.option("--record", is_flag=True, help="Record continuously.")
@json_option
def command(
    config_path: Path | None, sim: bool, as_json: bool, scene_options: SceneOptions, **options: Any
) -> None:
    """Run the autofocus daemon, until SIGTERM or Ctrl-C.

    With --json, it prints one object when it is ready, with its socket and process id.
    """
    should_stop = install_stop_handlers()
    # The matrices are small: a pool of BLAS threads would only add memory and jitter.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from pdaf_service.daemon.config import load_config
    from pdaf_service.daemon.device_factory import DeviceSource, HardwareSource, SimSource
    from pdaf_service.daemon.service import Daemon, run_daemon

    if scene_options.is_given and not sim:
        raise InputError("--scene, --depth, --scenario and --electrons need --sim")
    config = load_config(
        config_path,
        {
            "camera": {"module": options["module"]},
            "focus": {key: options[key] for key in ("profile", "controller", "model")}
            | {"mode": options["focus_mode"]},
            "host": {key: options[f"host_{key}"] for key in ("port", "protocol", "baud")}
            | {"socket": options["socket"]},
            "recorder": {"folder": options["recordings"], "continuous": options["record"] or None},
            "video": {"output": options["video_out"]},
            "capture": {"directory": options["captures"]},
            "state": {"directory": options["state_directory"]},
        },
    )

    def report_ready(daemon: Daemon) -> None:
        if as_json:
            print_json({"ready": True, "socket": str(daemon.socket), "pid": os.getpid()})

    source: DeviceSource
    if sim:
        from pdaf_hw.sim.procedural import make_three_depth_scene

        hardware = Hardware(config.camera, config.lens, sim, options["seed"])
        scene = (
            scene_options.make_scene(hardware.resolve_module(), hardware.seed, is_looped=True)
            if scene_options.is_given
            else make_three_depth_scene(hardware.seed)
        )
        rig = hardware.open_sim_rig(scene=scene, realtime=True, serial=False)
        source = SimSource(rig, config.camera)
    else:
        source = HardwareSource(config.camera, config.lens, config.video.output is not None)
    pinned_keys = [key for option, key in PINNING_OPTIONS.items() if options[option] is not None]
    with source:
        run_daemon(config, source, should_stop, report_ready, pinned_keys)

"""`pdaf doctor`."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pdaf_service.cli.check_output import print_checks
from pdaf_service.cli.options.hardware import Hardware, add_hardware_options
from pdaf_service.cli.options.types import PATH
from pdaf_service.cli.output_validation import make_signature_kind, validate_outputs
from pdaf_service.cli.runner import get_stderr_console, json_option, print_json

if TYPE_CHECKING:
    from pdaf_calibration.reporting.checks import Check
    from pdaf_service.doctor.inventory import Inventory

STATUS_LABELS = {"passed": "ok", "failed": "problem"}
# Embedded data starts with the format code 0x0A, followed by the register address tag 0xAA.
EMBEDDED_DATA = make_signature_kind("embedded data", rb"\x0a\xaa", ())


@click.command()
@add_hardware_options
@click.option(
    "--config",
    "config_path",
    type=PATH,
    help="Check what this daemon configuration names. Other options override it.",
)
@click.option("--profile", "profile_path", type=PATH, help="The profile.")
@click.option("--host-port", metavar="PORT", help="The host's serial port, which is not opened.")
@click.option(
    "--save-embedded",
    "embedded_path",
    type=PATH,
    help="Write one buffer of the sensor's embedded data to this file.",
)
@json_option
def command(
    hardware: Hardware,
    config_path: Path | None,
    profile_path: Path | None,
    host_port: str | None,
    embedded_path: Path | None,
    as_json: bool,
) -> int:
    """List cameras, lenses and serial ports, and check the set-up. Exits 1 on a problem.

    The camera runs for a few seconds, and the lens moves and is restored. No serial port is
    opened unless it is named as the lens.
    """
    from pdaf_calibration.reporting.checks import Checklist
    from pdaf_service.doctor.device_checks import check_devices
    from pdaf_service.doctor.inventory import Inventory, list_devices
    from pdaf_service.doctor.system_checks import check_system

    if config_path:
        from pdaf_service.daemon.config import load_config

        config = load_config(
            config_path,
            {
                "camera": hardware.camera.model_dump(exclude_unset=True),
                "focus": {"profile": profile_path},
                "host": {"port": host_port},
            },
        )
        named_lens = hardware.lens.port or hardware.lens.device
        lens = config.lens.model_copy(update=hardware.lens.model_dump(exclude_unset=True))
        hardware = replace(
            hardware, camera=config.camera, lens=hardware.lens if named_lens else lens
        )
        profile_path, host_port = config.focus.profile, config.host.port
    if hardware.sim or hardware.camera.module:
        hardware.resolve_module()  # An unknown name is bad input, not a failed check.

    validate_outputs((embedded_path, EMBEDDED_DATA), inputs=[config_path, profile_path])

    with get_stderr_console().status("Checking"):
        inventory = Inventory() if hardware.sim else list_devices()
        checks = Checklist([] if hardware.sim else check_system(hardware, host_port))
        checks.extend(check_devices(hardware, profile_path, embedded_path))
    if as_json:
        rows = list(map(_convert_to_json, checks))
        print_json({"passed": checks.is_passed, **asdict(inventory), "checks": rows})
    else:
        if not hardware.sim:
            _print_inventory(inventory)
        print_checks(checks, STATUS_LABELS, hint_prefix="fix: ")
    return 0 if checks.is_passed else 1


def _print_inventory(inventory: Inventory) -> None:
    for kind, rows in asdict(inventory).items():
        click.secho(kind.capitalize(), bold=True)
        for row in rows:
            details = [f"{key} {value}" for key, value in row.items() if value and key != "device"]
            click.echo(f"  {row['device']:<18} {', '.join(details)}".rstrip())
        if not rows:
            click.echo("  none")
    click.echo()


def _convert_to_json(check: Check) -> dict[str, str | None]:
    status = STATUS_LABELS.get(check.status, check.status)
    return {"check": check.name, "status": status, "detail": check.summary, "fix": check.hint}

"""Checks of the operating system's set-up, which open no device."""

import grp
import os
import pwd
import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from pdaf_calibration.reporting.checks import Check
from pdaf_hw.drivers.picamera2.library import import_picamera2
from pdaf_hw.drivers.v4l2.discovery import list_media_paths
from pdaf_hw.errors import InputError
from pdaf_service.cli.options.hardware import Hardware

KERNEL_CONSOLES = Path("/sys/class/tty/console/active")
SYSTEMD_UNITS_DIRECTORY = Path("/run/systemd/units")
CONSOLE_HINT = (
    "run `sudo raspi-config`; under Interface Options, Serial Port, answer No to the login shell "
    "and Yes to the hardware; then reboot"
)


def check_system(hardware: Hardware, host_port: str | None) -> list[Check]:
    """Return the checks of permissions, serial consoles, picamera2 and the host's port."""
    ports = [port for port in (hardware.lens.port, host_port) if port]
    named = [Path(name) for name in (hardware.camera.device, hardware.lens.device, *ports) if name]
    checks = [
        check_permissions(list_media_paths() + named),
        check_console(ports),
        check_picamera2(),
    ]
    if host_port and not Path(host_port).is_char_device():
        hint = "plug it in, or name one of the ports that are listed"
        checks.append(Check("host", "failed", f"there is no serial port {host_port}", hint))
    return checks


def check_permissions(nodes: Iterable[Path]) -> Check:
    """Check that this user may read and write each existing node."""
    present = [node for node in nodes if node.exists()]
    denied = [node for node in present if not os.access(node, os.R_OK | os.W_OK)]
    if not present:
        return Check("groups", "skipped", "there is no camera or named port to open")
    if not denied:
        return Check("groups", "passed", "this user may open every camera and named port")
    summary = f"this user may not open {', '.join(map(str, denied))}"
    groups = [grp.getgrgid(gid) for gid in sorted({node.stat().st_gid for node in denied})]
    user = pwd.getpwuid(os.getuid()).pw_name
    missing = [group.gr_name for group in groups if user not in group.gr_mem]
    if any(group.gr_gid == 0 for group in groups):
        hint = "give it the group video or dialout with a udev rule, as in deploy/70-pdaf.rules"
    elif missing:
        hint = f"run `sudo usermod -aG {','.join(missing)} {user}`, then log in again"
    else:
        hint = "log in again: this login is older than your membership of the group"
    return Check("groups", "failed", summary, hint)


def list_serial_consoles() -> set[str]:
    """Return the names of the serial ports that carry kernel messages or a login prompt."""
    names = set(KERNEL_CONSOLES.read_text().split()) if KERNEL_CONSOLES.exists() else set()
    for unit in SYSTEMD_UNITS_DIRECTORY.glob("invocation:serial-getty@*.service"):
        names.add(Path("/dev", unit.stem.partition("@")[2]).resolve().name)
    return {name for name in names if re.fullmatch(r"tty[A-Za-z]+\d+", name)}


def has_console(port: str) -> bool:
    return Path(port).resolve().name in list_serial_consoles()


def check_console(named_ports: Iterable[str]) -> Check:
    """Check that no login console uses one of `named_ports`, or any other UART."""
    if occupied_ports := [port for port in named_ports if has_console(port)]:
        summary = (
            f"a login console is on {', '.join(occupied_ports)}, and would consume pdaf's bytes"
        )
        return Check("console", "failed", summary, CONSOLE_HINT)
    # A Pi 5's ttyAMA10 is its separate debug connector, not the header's UART.
    if consoles := sorted(list_serial_consoles() - {"ttyAMA10"}):
        summary = f"a login console is on {', '.join(consoles)}, so no host or lens can use that"
        return Check("console", "warning", summary, f"if one must, {CONSOLE_HINT}")
    return Check("console", "passed", "no login console is on a UART")


def check_picamera2() -> Check:
    """Check the import. A warning at most: a camera that needs picamera2 fails separately."""
    if find_spec("picamera2") is None:
        return Check(
            "picamera2",
            "skipped",
            "not installed; only its back end and Picamera2Autofocus need it",
        )
    try:
        import_picamera2()
    except InputError as error:
        return Check.from_error("picamera2", error, "install it again from apt", "warning")
    return Check("picamera2", "passed", f"imports with numpy {np.__version__}")

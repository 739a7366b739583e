"""The daemon's socket and state directory, under systemd or for an unprivileged user."""

import os
import stat
from pathlib import Path

from pdaf_hw.errors import InputError

SOCKET_NAME = "control.sock"
SYSTEM_SOCKET = Path("/run/pdaf") / SOCKET_NAME


def get_user_socket() -> Path:
    if runtime_directory := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime_directory) / "pdaf" / SOCKET_NAME
    return Path(os.environ.get("TMPDIR") or "/tmp") / f"pdaf-{os.getuid()}" / SOCKET_NAME


def is_private(directory: Path) -> bool:
    """Whether only this user can write to `directory`: in /tmp, another may have created it."""
    info = directory.lstat()
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o022


def _get_systemd_directory(variable: str) -> Path | None:
    # The children of any unit inherit these variables, so require the name that our unit sets.
    directory = Path(os.environ.get(variable, ""))
    return directory if directory.name == "pdaf" else None


def prepare_default_socket() -> Path:
    """Return the daemon's default socket path, and create the user's directory for it."""
    if override := os.environ.get("PDAF_SOCKET"):
        return Path(override)
    if runtime_directory := _get_systemd_directory("RUNTIME_DIRECTORY"):
        return runtime_directory / SOCKET_NAME
    path = get_user_socket()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(path.parent):
        raise InputError(
            f"{path.parent} is not private to this user", "remove it, or give --socket"
        )
    return path


def list_socket_candidates() -> list[Path]:
    """Return the sockets that a client tries by default: this user's, then the system's."""
    if override := os.environ.get("PDAF_SOCKET"):
        return [Path(override)]
    user_socket = get_user_socket()
    if os.path.lexists(user_socket) and is_private(user_socket.parent):
        return [user_socket, SYSTEM_SOCKET]
    return [SYSTEM_SOCKET]


def get_state_root() -> Path:
    """Return the parent of the default directories for recordings, stills and stored settings."""
    if state_directory := _get_systemd_directory("STATE_DIRECTORY"):
        return state_directory
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "pdaf"

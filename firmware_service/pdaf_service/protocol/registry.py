"""The host protocols that a serial port can speak. Add a protocol here, and nowhere else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdaf_service.protocol.native import NativeSession
from pdaf_service.protocol.session import Service, Session
from pdaf_service.protocol.visca import ViscaSession

if TYPE_CHECKING:
    from pdaf_service.daemon.config import HostSettings


@dataclass(frozen=True)
class HostProtocol:
    default_baud: int
    create_session: Callable[[Service, HostSettings], Session]


HOST_PROTOCOLS = {
    "native": HostProtocol(115200, lambda service, _: NativeSession(service)),
    "visca": HostProtocol(
        9600,
        lambda service, host: ViscaSession(service, host.visca_positions, host.visca_address),
    ),
}

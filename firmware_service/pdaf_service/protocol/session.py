"""The two sides of every host protocol: the service that it commands, and one host's session."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from pdaf_service.protocol.messages import (
    Command,
    Counters,
    DeferredCommand,
    Identity,
    MediaCounters,
    Settings,
    Status,
    Subject,
    Tracking,
    WindowEntry,
)

if TYPE_CHECKING:
    from concurrent.futures import Future

    from pdaf_calibration.profile import Profile
    from pdaf_service.protocol.upload import UploadBuffer


EVENT_KEYS = ("state", "fault", "cycle", "mode", "moving")
"""The fields of `Status` whose changes cause events and completions."""


@dataclass
class HostCounts:
    request_count: int = 0
    repeat_count: int = 0
    damaged_count: int = 0
    unsent_count: int = 0


class Service(Protocol):
    """No method waits for a device or the disk. A request that cannot be met raises `Refusal`."""

    host_counts: HostCounts
    upload_buffer: UploadBuffer

    def get_status(self) -> Status: ...

    def get_settings(self) -> Settings: ...

    def get_windows(self) -> list[WindowEntry]: ...

    def get_tracking(self) -> Tracking: ...

    def get_subjects(self) -> list[Subject]: ...

    def get_identity(self) -> Identity: ...

    def get_counters(self) -> Counters: ...

    def get_media_counters(self) -> MediaCounters: ...

    def get_profile(self) -> Profile: ...

    def get_code_limits(self) -> tuple[int, int]: ...

    def execute(self, command: Command) -> Status:
        """Apply `command`, and return the resulting status."""

    def submit(self, command: DeferredCommand) -> Future[str]:
        """Start `command`. The future gives the text after OK, or raises `Refusal`.

        Sessions are sent a status when the future is done.
        """


class Session(ABC):
    """Each method returns the bytes to send to the host."""

    @property
    @abstractmethod
    def needs_every_frame(self) -> bool:
        """If false, `handle_status` may miss a frame that changes no `EVENT_KEYS` field."""

    @abstractmethod
    def get_greeting(self) -> bytes:
        """Announce the daemon on a serial port that has just been opened."""

    @abstractmethod
    def receive_bytes(self, data: bytes) -> bytes:
        """Execute the requests that `data` completes."""

    @abstractmethod
    def handle_status(self, status: Status, now_s: float, is_congested: bool) -> bytes:
        """Process a new status. `is_congested` means that earlier bytes are still unsent."""

"""A typed client of the daemon's Unix socket.

    with Client() as camera:
        camera.set_window(Window(0.4, 0.4, 0.2, 0.2))
        print(camera.focus().state)

A request that the daemon refuses raises `Refusal`, and a lost daemon raises `OSError`.
Use one client on one thread at a time. Windows are in fractions of the user's image.
"""

import base64
import contextlib
import json
import socket
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import count
from pathlib import Path
from typing import Self, TypeVar

from pdaf_hw.errors import InputError
from pdaf_hw.framing import (
    MAX_LINE_BYTES,
    UNSOLICITED,
    LineReader,
    encode_line,
    get_next_sequence,
)
from pdaf_hw.window import MAX_WINDOW_COUNT, WeightedWindow, Window
from pdaf_service.media.messages import EncodedImage
from pdaf_service.protocol.messages import (
    MAX_PREVIEW_LINE_BYTES,
    MAX_UPLOAD_CHUNK_BYTES,
    Counters,
    Event,
    Identity,
    MediaCounters,
    Preview,
    Refusal,
    Settings,
    Sharpness,
    Status,
    Subject,
    Tracking,
    WindowEntry,
)
from pdaf_service.runtime_paths import list_socket_candidates

__all__ = [
    "Client",
    "Counters",
    "Event",
    "Identity",
    "Preview",
    "Refusal",
    "Status",
    "WeightedWindow",
    "Window",
]

MAX_UNREAD_EVENTS = 4096
POLL_INTERVAL_S = 0.01
LONG_REQUEST_TIMEOUT_S = 120.0
"""For requests that run focus cycles or develop stills."""

EntryT = TypeVar("EntryT", WindowEntry, Subject)


def _connect_socket(path: Path | None, timeout_s: float) -> socket.socket:
    deadline_s = time.monotonic() + timeout_s
    while True:
        for candidate in [path] if path else list_socket_candidates():
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(1)
            try:
                connection.connect(str(candidate))
                return connection
            except PermissionError:
                connection.close()
                raise PermissionError(
                    f"{candidate} is only for the daemon's group; join it"
                ) from None
            except OSError:
                connection.close()
        if time.monotonic() >= deadline_s:
            raise ConnectionError(f"no daemon is listening on {candidate}; start one with pdaf run")
        time.sleep(POLL_INTERVAL_S)


def _format_decimals(*values: float) -> str:
    return " ".join(f"{value:.7f}" for value in values)


def _format_weighted_window(entry: WeightedWindow) -> str:
    """Return thousandths without leading zeros, so that ten windows fit one line."""
    window = entry.window
    left, top = (min(round(1000 * start), 999) for start in (window.x, window.y))
    width = max(round(1000 * (window.x + window.width)) - left, 1)
    height = max(round(1000 * (window.y + window.height)) - top, 1)
    sides = ("1" if side == 1000 else f".{side:03}" for side in (left, top, width, height))
    return f"{','.join(sides)},{entry.weight:g}"


def _format_switch(is_on: bool) -> str:
    return "on" if is_on else "off"


class Client:
    """`connect_timeout_s` is how long to wait for a daemon that is still starting."""

    def __init__(
        self, path: Path | str | None = None, timeout_s: float = 5, connect_timeout_s: float = 0
    ):
        self._socket = _connect_socket(Path(path) if path else None, connect_timeout_s)
        self._timeout_s = timeout_s
        self._reader = LineReader(MAX_PREVIEW_LINE_BYTES)
        self._sequence = 0
        self._reply: str | None = None
        self._events: deque[Event] = deque(maxlen=MAX_UNREAD_EVENTS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def identify(self) -> Identity:
        return Identity.from_text(self.request("ID"))

    def status(self) -> Status:
        return Status.from_text(self.request("STATUS"))

    def counters(self) -> Counters:
        return Counters.from_text(self.request("COUNTERS"))

    def get_settings(self) -> Settings:
        return Settings.from_text(self.request("SETTINGS"))

    def get_tracking(self) -> Tracking:
        return Tracking.from_text(self.request("TRACKING"))

    def get_media_counters(self) -> MediaCounters:
        return MediaCounters.from_text(self.request("MEDIA"))

    def get_windows(self) -> list[WindowEntry]:
        return list(self._read_entries("WINDOWS", WindowEntry))

    def get_subjects(self) -> list[Subject]:
        """Return the detector's subjects; none if the daemon runs no detector."""
        return list(self._read_entries("SUBJECT", Subject))

    def _read_entries(self, verb: str, entry_type: type[EntryT]) -> Iterator[EntryT]:
        for index in count():
            try:
                yield entry_type.from_text(self.request(f"{verb} {index}"))
            except Refusal as refusal:
                if refusal.code == "RANGE":
                    return
                raise

    def set_mode(self, mode: str) -> None:
        """`manual`, `auto` (one cycle for each trigger) or `continuous`."""
        self.request(f"MODE {mode}")

    def set_sensitivity(self, sensitivity: str) -> None:
        """`normal`, or `low` to make continuous mode slower to refocus."""
        self.request(f"SENSITIVITY {sensitivity}")

    def set_speed(self, speed: str) -> None:
        """`normal` or `fast`."""
        self.request(f"SPEED {speed}")

    def set_range(self, name: str) -> None:
        """`normal`, `macro` or `full`: the distances that autofocus searches."""
        self.request(f"RANGE {name}")

    def set_pause(self, action: str) -> None:
        """Pause continuous mode with `immediate` or `deferred` (after the scan), or `resume`."""
        self.request(f"PAUSE {action}")

    def set_transition_time(self, duration_s: float) -> None:
        """Set how long continuous mode takes to move to another subject."""
        self.request(f"TRANSITION {_format_decimals(duration_s)}")

    def set_hold_time(self, duration_s: float | None) -> None:
        """Set how long continuous mode ignores an occluder; None selects the speed's default."""
        self.request(f"HOLD {'default' if duration_s is None else _format_decimals(duration_s)}")

    def set_priority(self, priority: str) -> None:
        """`nearest`, `centre`, `largest` or `default`: which of several subjects to focus on."""
        self.request(f"PRIORITY {priority}")

    def set_tracking(self, enabled: bool) -> None:
        """Make the window follow its subject across the image, or stop that."""
        self.request(f"TRACK {_format_switch(enabled)}")

    def trigger(self) -> int:
        """Start a focus cycle, and return its number."""
        return Status.from_text(self.request("TRIGGER")).cycle

    def cancel(self) -> None:
        self.request("CANCEL")

    def set_window(self, window: Window | None) -> None:
        """Focus on one window; None selects the default."""
        self.request(f"WINDOW {_format_decimals(*astuple(window)) if window else 'default'}")

    def set_windows(self, windows: Sequence[WeightedWindow]) -> None:
        """Focus on 1 to 10 windows, rounded to 0.001. Each weight is an integer from 1 to 99."""
        if len(windows) > MAX_WINDOW_COUNT:
            raise Refusal("RANGE", f"give at most {MAX_WINDOW_COUNT} windows, got {len(windows)}")
        self.request(f"WINDOWS {' '.join(map(_format_weighted_window, windows))}")

    def set_limits(self, dioptres: tuple[float, float] | None) -> None:
        """Far and near; None for the lens's whole range."""
        self.request(f"LIMITS {_format_decimals(*dioptres) if dioptres else 'default'}")

    def move_to_code(self, code: int, manual: bool = False) -> None:
        """With `manual`, also select manual mode, unless the move is refused."""
        self.request(f"MOVE code {code}{' manual' * manual}")

    def move_to_dioptres(self, dioptres: float, manual: bool = False) -> None:
        """With `manual`, also select manual mode, unless the move is refused."""
        self.request(f"MOVE dioptres {_format_decimals(dioptres)}{' manual' * manual}")

    def set_exposure(self, exposure_ms: float | None, gain: float | None = None) -> None:
        """Fix the exposure time and the analogue gain; None selects automatic exposure."""
        words = ["auto" if exposure_ms is None else _format_decimals(exposure_ms)]
        words += [] if gain is None else [_format_decimals(gain)]
        self.request(f"EXPOSURE {' '.join(words)}")

    def measure_sharpness(self, window: Window | None = None) -> Sharpness:
        """Measure `window`, by default the first focus window, once the lens is at rest."""
        sides = _format_decimals(*astuple(window)) if window else ""
        return Sharpness.from_text(self.request(f"SHARPNESS {sides}"))

    def set_standby(self, enabled: bool) -> None:
        """Release the camera and the lens, and return once they are free; or resume."""
        self.request(f"STANDBY {_format_switch(enabled)}")

    def capture_stills(
        self,
        still_format: str = "jpg",
        focus_first: bool = False,
        bracket: tuple[int, float, float] | None = None,
        download: bool = False,
    ) -> list[str]:
        """Take a still, or a `bracket` of (count, far dioptres, near dioptres); return the names.

        They are in the capture directory, or with `download` are held for `read_still`.
        """
        text = f"CAPTURE {still_format}{' focus' * focus_first}"
        text += f" bracket {bracket[0]} {_format_decimals(*bracket[1:])}" if bracket else ""
        reply = self.request(text + " download" * download, LONG_REQUEST_TIMEOUT_S)
        values = dict(word.split("=", 1) for word in reply.split())
        first = Path(values["file"])
        prefix, _, number = first.stem.rpartition("-")
        return [
            f"{prefix}-{int(number) + index:0{len(number)}}{first.suffix}"
            for index in range(int(values["count"]))
        ]

    def read_still(self, name: str) -> bytes:
        """Return the file of a still that was captured with `download`."""
        content = bytearray()
        while chunk := self.request(f"READ {name} {len(content)}").removeprefix("data="):
            content += base64.b64decode(chunk)
        return bytes(content)

    def store_settings(self) -> None:
        """Make the current settings those that the daemon starts with."""
        self.request("STORE")

    def reset_state(self, scope: str = "factory") -> None:
        """Erase the stored `settings`, `presets` or `uploads`, or with `factory` all three."""
        self.request(f"RESET {scope}")

    def set_preset(self, index: int) -> None:
        """Store the mode, windows and lens position as preset `index`, from 0 to 127."""
        self.request(f"PRESET set {index}")

    def recall_preset(self, index: int) -> None:
        """Apply preset `index`. Raises `Refusal` if it is empty."""
        self.request(f"PRESET recall {index}")

    def clear_preset(self, index: int) -> None:
        self.request(f"PRESET clear {index}")

    def upload_file(self, kind: str, content: bytes) -> None:
        """Send a `profile` or an `actor`, and return once it has passed its trial and is stored."""
        reply = self.request(f"UPLOAD begin {kind} {len(content)} {zlib.crc32(content):08X}")
        while (offset := int(reply.removeprefix("offset="))) < len(content):
            chunk = base64.b64encode(content[offset : offset + MAX_UPLOAD_CHUNK_BYTES])
            reply = self.request(f"UPLOAD data {offset} {chunk.decode()}")
        self.request("UPLOAD commit", LONG_REQUEST_TIMEOUT_S)

    def save_recording(self) -> str:
        """Save the flight recorder's ring; return the file's name in the recordings directory."""
        return self.request("SAVE").removeprefix("file=")

    def preview(self) -> Preview:
        """Return a small grey image of the next frame, with its phase map."""
        content = json.loads(self.request("PREVIEW"))
        return Preview(**content | {"grey": base64.b64decode(content["grey"])})

    def get_image(self, centre: tuple[float, float] | None = None) -> EncodedImage:
        """Return the next frame as a colour JPEG: reduced, or cropped at 1:1 around `centre`."""
        return EncodedImage.from_json(self.request(f"IMAGE {_format_decimals(*centre or ())}"))

    def subscribe(self, *topics: str) -> None:
        """Replace the subscription with any of `state`, `lens`, `frame` and `subject`."""
        self.request(f"SUBSCRIBE {' '.join(topics) or 'none'}")

    def next_event(self, timeout_s: float) -> Event | None:
        """Return the oldest unread event, or None if none arrives within `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        while not self._events:
            if not self._receive_lines(deadline_s):
                return None
        return self._events.popleft()

    def focus(self, timeout_s: float = 30) -> Status:
        """Run one focus cycle, and return the status with its terminal state."""
        self.trigger()
        return self.wait(timeout_s)

    def wait(self, timeout_s: float = 30) -> Status:
        """Return the status once the cycle or move has ended, or on a fault or standby."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            status = self.status()
            is_busy = status.state == "scanning" or status.moving
            # While it tracks a moving subject, a focused lens never comes to rest.
            if not is_busy or status.state in ("focused", "fault", "standby"):
                return status
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"the lens has not come to rest in {timeout_s:g} s")
            time.sleep(POLL_INTERVAL_S)

    def request(self, text: str, min_timeout_s: float = 0) -> str:
        """Send any request, and return the text after its OK."""
        self._sequence, self._reply = get_next_sequence(self._sequence), None
        line = encode_line(self._sequence, text)
        if LineReader().feed(line) != [(self._sequence, text.strip())]:
            raise InputError(f"a request is one line of ASCII, of at most {MAX_LINE_BYTES} bytes")
        timeout_s = max(self._timeout_s, min_timeout_s)
        self._socket.settimeout(timeout_s)
        with contextlib.suppress(ConnectionError):  # the daemon's reason may be waiting to be read
            self._socket.sendall(line)
        deadline_s = time.monotonic() + timeout_s
        while self._reply is None:
            if not self._receive_lines(deadline_s):
                raise TimeoutError(f"the daemon did not answer in {timeout_s:g} s")
        keyword, _, rest = self._reply.partition(" ")
        if keyword != "OK":
            code, _, message = rest.partition(" ")
            raise Refusal(code, message)
        return rest

    def _receive_lines(self, deadline_s: float) -> bool:
        """Read once from the socket. Returns False if `deadline_s` passed first."""
        self._socket.settimeout(max(deadline_s - time.monotonic(), 1e-6))
        try:
            data = self._socket.recv(1 << 18)
        except TimeoutError:
            return False
        if not data:
            raise ConnectionError("the daemon closed the connection")
        for sequence, text in filter(None, self._reader.feed(data)):
            if sequence == UNSOLICITED and text.startswith("ERR BUSY "):
                raise ConnectionRefusedError(text.removeprefix("ERR BUSY "))
            if sequence == self._sequence:
                self._reply = text
            elif text.startswith("EVT SUBJECT "):
                self._events.append(Event("subject", Status(), Tracking.from_text(text)))
            elif text.startswith("EVT "):
                self._events.append(Event(text.split()[1].lower(), Status.from_text(text)))
        return True

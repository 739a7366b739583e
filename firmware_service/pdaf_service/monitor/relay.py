"""Translates between the page's HTTP requests and the daemon's client."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any, Self
from urllib.parse import parse_qsl

from pdaf_hw.errors import InputError
from pdaf_service.client import Client
from pdaf_service.protocol.messages import EVENT_FIELDS, STILL_FORMATS

Message = dict[str, Any]

UPDATE_INTERVAL_S = 0.125
UPDATES_PER_COUNTERS = 8
CONTROL_VERBS = (
    *("MODE", "SENSITIVITY", "TRIGGER", "CANCEL", "WINDOW", "WINDOWS", "LIMITS", "MOVE", "SAVE"),
    *("SPEED", "RANGE", "PAUSE", "TRANSITION", "HOLD", "PRIORITY", "TRACK", "STANDBY"),
)
STILL_MEDIA_TYPES = {"jpg": "image/jpeg", "dng": "image/x-adobe-dng"}


@dataclass(frozen=True)
class Response:
    media_type: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_message(cls, message: Message) -> Self:
        return cls("application/json", json.dumps(message).encode())


def generate_updates(daemon: Client) -> Iterator[Message]:
    """Yield the daemon's state and the frames since the last update. Raises `OSError` if lost."""
    daemon.subscribe("frame")
    frames: list[Message] = []
    for index in count():
        update: Message = {
            "frames": frames,
            "status": asdict(daemon.status()),
            "settings": asdict(daemon.get_settings()),
            "tracking": asdict(daemon.get_tracking()),
            "windows": [asdict(entry) for entry in daemon.get_windows()],
        }
        has_subjects = update["tracking"]["subject_count"] > 0
        update["subjects"] = list(map(asdict, daemon.get_subjects())) if has_subjects else []
        if index % UPDATES_PER_COUNTERS == 0:
            update |= _read_counters(daemon)
        yield update | {"time_s": time.monotonic()}
        frames = list(_collect_frames(daemon, time.monotonic() + UPDATE_INTERVAL_S))


def _read_counters(daemon: Client) -> Message:
    before_s = time.monotonic()
    counters = daemon.counters()
    return {
        "counters": asdict(counters),
        # Bounds on when the daemon started. If two reports do not overlap, it has restarted.
        "start_bounds_s": (before_s - counters.uptime_s - 1, time.monotonic() - counters.uptime_s),
        "media": asdict(daemon.get_media_counters()),
        # Repeated, because the module is unknown until the daemon has found its camera.
        "identity": asdict(daemon.identify()),
    }


def _collect_frames(daemon: Client, deadline_s: float) -> Iterator[Message]:
    while (timeout_s := deadline_s - time.monotonic()) > 0 and (
        event := daemon.next_event(timeout_s)
    ):
        fields = {key: getattr(event.status, key) for key in EVENT_FIELDS["frame"]}
        yield fields | {"time_s": time.monotonic()}


def fetch_phase_map(daemon: Client, query: str) -> Response:
    """Return the next preview's `shift` and `confidence`."""
    preview = daemon.preview()
    return Response.from_message({"shift": preview.shift, "confidence": preview.confidence})


def fetch_image(daemon: Client, query: str) -> Response:
    """Return the next frame as a JPEG, or with `x` and `y` in `query` its 1:1 crop.

    The body is empty if the camera gives no image.
    """
    parameters = dict(parse_qsl(query))
    try:
        centre = (float(parameters["x"]), float(parameters["y"])) if query else None
    except (KeyError, ValueError):
        raise InputError("x and y must be numbers from 0 to 1") from None
    return Response("image/jpeg", daemon.get_image(centre).jpeg)


def send_control(daemon: Client, request: str) -> Response:
    """Forward one request of the native protocol. The daemon validates its arguments."""
    if request.partition(" ")[0].upper() not in CONTROL_VERBS:
        raise InputError(f"a request starts with one of {', '.join(CONTROL_VERBS)}")
    return Response.from_message({"reply": daemon.request(request)})


def capture_still(daemon: Client, request: str) -> Response:
    """Return a still as an attachment. `request` is a format, then optionally `focus`."""
    still_format, _, option = request.partition(" ")
    if still_format not in STILL_FORMATS or option not in ("", "focus"):
        raise InputError(f"a capture request is {'|'.join(STILL_FORMATS)} [focus]")
    (name,) = daemon.capture_stills(still_format, focus_first=bool(option), download=True)
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(STILL_MEDIA_TYPES[still_format], daemon.read_still(name), headers)

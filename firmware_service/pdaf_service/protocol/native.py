"""The native host protocol. docs/protocol.md is its specification."""

import base64
import binascii
import re
from collections.abc import Sequence
from concurrent.futures import Future

from pdaf_hw.framing import MAX_LINE_BYTES, REPLY_WORDS, UNSOLICITED, LineReader, encode_line
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import EVENT_FIELDS, TOPICS, Command, Refusal, Report, Status
from pdaf_service.protocol.requests import parse_command, parse_integer, split_request
from pdaf_service.protocol.session import Service, Session
from pdaf_service.protocol.upload import UploadHeader

REPLY_CACHE_SIZE = 32
MAX_PENDING_REQUESTS = 4
MAX_ERROR_CHARACTERS = MAX_LINE_BYTES - len(encode_line(65535, ""))
LONG_REPLY_VERBS = ("preview", "image", "read")
"""Their replies exceed `MAX_LINE_BYTES`, so they are served only on the socket, and not cached."""
STATUS_REPLY_FIELDS: dict[type, tuple[str, ...]] = {
    messages.SetMode: ("mode",),
    messages.SetSensitivity: ("sensitivity",),
    messages.Trigger: ("cycle",),
    messages.Cancel: ("state",),
    messages.SetWindow: ("window",),
    messages.SetLimits: ("limits",),
    messages.MoveToCode: EVENT_FIELDS["lens"],
    messages.MoveToDioptres: EVENT_FIELDS["lens"],
    messages.RecallPreset: ("mode", "lens", "dioptres"),
}
_POLLING = re.compile(
    rb"\$\d+ (?:(?:STATUS|COUNTERS|ID|SETTINGS|TRACKING|MEDIA|(?:SUBJECT|WINDOWS) \d+)\*"
    rb"|PREVIEW|IMAGE|READ |UPLOAD data |EVT FRAME "
    rb"|OK (?:state=\w+ fault=|uptime_s=|\{|product=|speed=\w+ range=|subject(?:_count)?="
    rb"|window_count=\d+ index=|offset=|video=|data=)).*\n?",
    re.IGNORECASE,
)


def remove_polling(traffic: bytes) -> bytes:
    """Return `traffic` without read-only requests, upload chunks, their replies, frame events."""
    return _POLLING.sub(b"", traffic)


def format_error(refusal: Refusal) -> str:
    """Return the ERR reply for `refusal`, in characters that a line can hold."""
    message = re.sub(r"[^ -~]|[$*]", "?", str(refusal))
    return f"ERR {refusal.code} {message}"[:MAX_ERROR_CHARACTERS]


def _select_entry(entries: Sequence[Report], index_word: str) -> str:
    if not entries:
        raise Refusal("RANGE", "the list is empty")
    return entries[parse_integer(index_word, "INDEX", 0, len(entries) - 1)].to_text()


class NativeSession(Session):
    """`is_local` is true on the Unix socket, where a reply may exceed `MAX_LINE_BYTES`."""

    def __init__(self, service: Service, is_local: bool = False):
        self._service = service
        self._is_local = is_local
        self._reader = LineReader()
        self._reply_cache: dict[int, tuple[tuple[str, ...], str]] = {}
        self._pending: dict[tuple[int, tuple[str, ...]], Future[str]] = {}
        """Deferred requests, by sequence number and words."""
        self._topics: set[str] = set()
        self._last_status = service.get_status()
        self._last_tracking = service.get_tracking()

    @property
    def needs_every_frame(self) -> bool:
        return "frame" in self._topics or "subject" in self._topics

    def get_greeting(self) -> bytes:
        return encode_line(UNSOLICITED, "EVT READY")

    def receive_bytes(self, data: bytes) -> bytes:
        replies = []
        lines = self._reader.feed(data)
        for line in lines:
            if line is None:
                self._service.host_counts.damaged_count += 1
            elif line[1].split()[0].upper() not in REPLY_WORDS:
                reply = self._handle_request(line[0], tuple(split_request(line[1])))
                if reply is not None:
                    replies.append(encode_line(line[0], reply))
        if lines and lines[-1] is None:
            # Prompts an immediate retry. One per read, so that noise cannot saturate the link.
            replies.append(encode_line(UNSOLICITED, "ERR FRAME"))
        return b"".join(replies)

    def _handle_request(self, sequence: int, words: tuple[str, ...]) -> str | None:
        """Return the reply, or None if it is deferred."""
        self._service.host_counts.request_count += 1
        cached_words, cached_reply = self._reply_cache.get(sequence, ((), ""))
        if words == cached_words or (sequence, words) in self._pending:
            self._service.host_counts.repeat_count += 1
            return cached_reply if words == cached_words else None
        try:
            result = self._dispatch_request(sequence, list(words))
            if isinstance(result, Future):
                self._pending[sequence, words] = result
                return None
            reply = f"OK {result}".rstrip()
        except Refusal as refusal:
            reply = format_error(refusal)
        if words == ("id",):
            self._reply_cache.clear()  # a restarted host reuses its sequence numbers
        else:
            self._cache_reply(sequence, words, reply)
        return reply

    def _cache_reply(self, sequence: int, words: tuple[str, ...], reply: str) -> None:
        self._reply_cache.pop(sequence, None)
        self._reply_cache[sequence] = words, reply
        if len(self._reply_cache) > REPLY_CACHE_SIZE:
            del self._reply_cache[next(iter(self._reply_cache))]

    def _dispatch_request(self, sequence: int, words: list[str]) -> str | Future[str]:
        """Return the text after OK, or a future of it."""
        if sequence == UNSOLICITED:
            raise Refusal("SEQUENCE", "requests are numbered from 1")
        service = self._service
        match words:
            case ["id"]:
                return service.get_identity().to_text()
            case ["status"]:
                return service.get_status().to_text()
            case ["settings"]:
                return service.get_settings().to_text()
            case ["counters"]:
                return service.get_counters().to_text()
            case ["media"]:
                return service.get_media_counters().to_text()
            case ["tracking"]:
                return service.get_tracking().to_text()
            case ["subject", index]:
                return _select_entry(service.get_subjects(), index)
            case ["windows", index] if "," not in index:
                return _select_entry(service.get_windows(), index)
            case ["subscribe", *topics] if topics == ["none"] or set() < set(topics) <= set(TOPICS):
                self._topics, self._last_tracking = set(topics), service.get_tracking()
                return ""
            case [verb, *_] if verb in LONG_REPLY_VERBS and not self._is_local:
                raise Refusal("COMMAND", f"{verb.upper()} is served only on the socket")
            case ["capture", *_, "download"] if not self._is_local:
                raise Refusal("COMMAND", "CAPTURE download is served only on the socket")
            case ["upload", *arguments] if (reply := self._receive_upload(arguments)) is not None:
                return reply
        command = parse_command(words)
        if isinstance(command, Command):
            return self._execute_command(command)
        if len(self._pending) >= MAX_PENDING_REQUESTS:
            raise Refusal("BUSY", "earlier requests are still unanswered")
        return service.submit(command)

    def _execute_command(self, command: Command) -> str:
        status = self._service.execute(command)
        if type(command) in STATUS_REPLY_FIELDS:
            return status.to_text(*STATUS_REPLY_FIELDS[type(command)])
        key = command.name if isinstance(command, messages.SetParameter) else "window_count"
        return self._service.get_settings().to_text(key)

    def _receive_upload(self, arguments: list[str]) -> str | None:
        """Return the reply to an upload's `begin`, `data` or `abort`; None for other words."""
        buffer = self._service.upload_buffer
        match arguments:
            case ["begin", kind, size, crc32] if kind in messages.UPLOAD_KINDS:
                if not re.fullmatch("[0-9a-f]{8}", crc32):
                    raise Refusal("ARGUMENT", f"CRC32 must be 8 hex digits, got {crc32[:20]}")
                header = UploadHeader(kind, parse_integer(size, "SIZE", 1, 2**32), int(crc32, 16))
                return f"offset={buffer.begin_upload(header)}"
            case ["data", offset_word, text]:
                offset = parse_integer(offset_word, "OFFSET", 0, 2**32)
                try:
                    chunk = base64.b64decode(text, validate=True)
                except binascii.Error as error:
                    raise Refusal("ARGUMENT", f"BASE64 is invalid: {error}") from None
                return f"offset={buffer.append_chunk(offset, chunk)}"
            case ["abort"]:
                buffer.discard_upload()
                return ""
        return None

    def handle_status(self, status: Status, now_s: float, is_congested: bool) -> bytes:
        previous, self._last_status = self._last_status, status
        events = self._encode_events(previous, status, is_congested) if self._topics else b""
        return events + self._encode_deferred_replies()

    def _encode_events(self, previous: Status, status: Status, is_congested: bool) -> bytes:
        reports: dict[str, Report] = {}
        if any(getattr(previous, key) != getattr(status, key) for key in EVENT_FIELDS["state"]):
            reports["state"] = status
        if previous.moving and not status.moving:
            reports["lens"] = status
        if previous.frame != status.frame and "frame" in self._topics:
            if is_congested:
                self._service.host_counts.unsent_count += 1
            else:
                reports["frame"] = status
        if "subject" in self._topics:
            old, new = self._last_tracking, self._service.get_tracking()
            if (old.subject, old.lost_count) != (new.subject, new.lost_count):
                reports["subject"] = self._last_tracking = new
        return b"".join(
            encode_line(UNSOLICITED, f"EVT {topic.upper()} {report.to_text(*EVENT_FIELDS[topic])}")
            for topic, report in reports.items()
            if topic in self._topics
        )

    def _encode_deferred_replies(self) -> bytes:
        replies = b""
        for sequence, words in [key for key, future in self._pending.items() if future.done()]:
            try:
                reply = f"OK {self._pending.pop((sequence, words)).result()}".rstrip()
            except Refusal as refusal:
                reply = format_error(refusal)
            if words[0] not in LONG_REPLY_VERBS:
                self._cache_reply(sequence, words, reply)
            replies += encode_line(sequence, reply)
        return replies

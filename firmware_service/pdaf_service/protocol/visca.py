"""VISCA, as one fixed-lens camera at the end of a chain.

A command takes one of two *sockets*: it is acknowledged at once, and completed when the lens has
arrived, the focus cycle has ended or the preset is on disk. VISCA's manual focus is our manual and
auto (one-shot) modes, and its auto focus is our continuous mode.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto

from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Refusal, Status
from pdaf_service.protocol.session import Service, Session
from pdaf_service.protocol.visca_packets import (
    PacketReader,
    decode_nibbles,
    encode_nibbles,
    is_nibble_sequence,
)

BROADCAST = 8
SOCKETS = (1, 2)
NETWORK_CHANGE, ACK, COMPLETION, ERROR = 0x38, 0x40, 0x50, 0x60
SYNTAX, BUFFER_FULL, CANCELLED, NO_SOCKET, NOT_EXECUTABLE = 0x02, 0x03, 0x04, 0x05, 0x41
ON, OFF = 0x02, 0x03
VERSION = bytes.fromhex("0000 5044 0001 02")
"""Vendor (none), model ("PD"), revision, and the number of sockets."""
STANDARD_SPEED = 3
SLOWEST_TRAVEL_S = 8.0
"""Infinity to macro at speed 0. Speed p is p + 1 times as fast."""
MAX_DRIVE_STEP_S = 0.2


class _Condition(Enum):
    LENS_ARRIVED = auto()
    CYCLE_ENDED = auto()


_Completion = _Condition | Future[str] | None
"""What a command's completion message waits for."""


@dataclass
class _Drive:
    """A near or far movement, which lasts until it is stopped or reaches `code_range`'s end."""

    code: float
    codes_per_s: float
    code_range: tuple[float, float]
    last_update_s: float | None = None


def _encode_switch(is_on: bool) -> bytes:
    return bytes([ON if is_on else OFF])


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


class ViscaSession(Session):
    """`positions` are the host's numbers for infinity and macro; None means lens codes.

    A fixed `address` is kept whatever the controller assigns. With None it starts at 1.
    """

    def __init__(
        self, service: Service, positions: tuple[int, int] | None = None, address: int | None = None
    ):
        self._service = service
        self._positions = positions
        self._reader = PacketReader()
        self._fixed_address, self._address = address, address or 1
        self._busy_sockets: dict[int, _Condition | Future[str]] = {}
        self._recall_socket = 0
        self._drive: _Drive | None = None

    @property
    def needs_every_frame(self) -> bool:
        return bool(self._drive or self._busy_sockets)

    def get_greeting(self) -> bytes:
        return self._encode_reply(NETWORK_CHANGE)

    def receive_bytes(self, data: bytes) -> bytes:
        return b"".join(self._handle_packet(packet) for packet in self._reader.feed(data))

    def _encode_reply(self, *body: int) -> bytes:
        return bytes([0x80 | self._address << 4, *body, 0xFF])

    def _handle_packet(self, packet: bytes) -> bytes:
        receiver, body = packet[0] & 0xF, list(packet[1:])
        if receiver not in (self._address, BROADCAST):
            return b""
        self._service.host_counts.request_count += 1
        match body:
            case [0x30, address] if receiver == BROADCAST and 1 <= address <= 7:
                self._address = self._fixed_address or address
                return bytes([0x88, 0x30, self._address + 1, 0xFF])
            case [0x01, 0x00, 0x01 | 0x10]:  # OBS-PTZ sends IF_Clear with 0x10
                self._drive = None
                for socket in list(self._busy_sockets):
                    self._cancel_socket(socket)
                if receiver == BROADCAST:
                    return packet + b"\xff"
                return self._encode_reply(COMPLETION)
            case _ if receiver == BROADCAST:
                return b""
            case [first] if first >> 4 == 0x2:
                socket = first & 0xF
                error_code = CANCELLED if self._cancel_socket(socket) else NO_SOCKET
                return self._encode_reply(ERROR | socket, error_code)
        socket = 0
        try:
            if body[:1] == [0x09]:
                return self._encode_reply(COMPLETION, *self._answer_inquiry(body[1:]))
            socket = next((index for index in SOCKETS if index not in self._busy_sockets), 0)
            action = self._parse_command(body)
            if not socket:
                return self._encode_reply(ERROR, BUFFER_FULL)
            completion = action()
        except Refusal as refusal:
            if refusal.code == "COMMAND":
                self._service.host_counts.damaged_count += 1
                return self._encode_reply(ERROR, SYNTAX)
            return self._encode_reply(ERROR | socket, NOT_EXECUTABLE)
        if completion is None:
            return self._encode_reply(ACK | socket) + self._encode_reply(COMPLETION | socket)
        self._busy_sockets[socket] = completion
        if body[:4] == [0x01, 0x04, 0x3F, 0x02]:
            self._recall_socket = socket
        elif socket == self._recall_socket:
            self._recall_socket = 0
        return self._encode_reply(ACK | socket)

    def _answer_inquiry(self, body: list[int]) -> bytes:
        status = self._service.get_status()
        match body:
            case [0x00, 0x02]:
                return VERSION
            case [0x04, 0x00]:
                return _encode_switch(status.state != "standby")
            case [0x04, 0x06]:  # digital zoom
                return _encode_switch(False)
            case [0x04, 0x28]:
                return self._encode_position(self._get_near_limit_code())
            case [0x04, 0x38]:
                return _encode_switch(status.mode == "continuous")
            case [0x04, 0x3F]:
                return bytes([self._service.get_settings().preset or 0])
            case [0x04, 0x47]:  # zoom: always at the wide end
                return encode_nibbles(0)
            case [0x04, 0x48]:
                return self._encode_position(self._get_lens_code())
            case [0x04, 0x57]:  # AF mode: always normal
                return b"\x00"
            case [0x04, 0x58]:
                return _encode_switch(status.sensitivity == "normal")
            case [0x7E, 0x7E, 0x00]:
                return self._encode_lens_block(status)
            case [0x7E, 0x7E, 0x02]:  # Companion reads the power state from this block
                return bytes([status.state != "standby", *[0] * 12])
        raise Refusal("COMMAND", "unknown inquiry")

    def _encode_lens_block(self, status: Status) -> bytes:
        """Return zoom, the near limit's high byte, focus, and the mode and activity bits."""
        mode_bits = (status.sensitivity == "normal") << 2 | (status.mode == "continuous")
        activity_bits = (
            (status.state == "failed") << 3  # low contrast
            | (self._recall_socket in self._busy_sockets) << 2
            | (status.moving or status.state == "scanning" or self._drive is not None) << 1
        )
        return (
            encode_nibbles(0)
            + self._encode_position(self._get_near_limit_code())[:2]
            + self._encode_position(self._get_lens_code())
            + bytes([0, mode_bits, activity_bits])
        )

    def _parse_command(self, body: list[int]) -> Callable[[], _Completion]:
        """Return the function that executes the command in `body`. Raises `Refusal`."""
        service = self._service
        match body[2:] if body[:2] == [0x01, 0x04] else None:
            case [0x00, 0x02 | 0x03 as power]:
                return lambda: service.submit(messages.SetStandby(power == OFF))
            case [0x06, 0x03] | [0x57, 0x00]:  # digital zoom off; normal AF mode
                return lambda: None
            case [0x06, 0x02] | [0x57, 0x01 | 0x02]:
                return self._refuse_unsupported
            case [0x07, drive] if drive in (0x00, 0x02, 0x03) or drive & 0xE8 == 0x20:
                return lambda: None
            case [0x47, *nibbles] if is_nibble_sequence(nibbles, 4):
                return lambda: None
            case [0x47, *nibbles] if is_nibble_sequence(nibbles, 8):
                code = self._decode_position(nibbles[4:])
                is_auto_focus = service.get_status().mode == "continuous"
                return lambda: None if is_auto_focus else self._move_lens(code)
            case [0x08, 0x00]:
                return self._stop_drive
            case [0x08, 0x02 | 0x03 as direction]:
                return lambda: self._start_drive(direction == 0x03, STANDARD_SPEED)
            case [0x08, drive] if drive & 0xE8 == 0x20:
                return lambda: self._start_drive(drive >> 4 == 3, drive & 0xF)
            case [0x38, 0x02 | 0x03 | 0x10 as choice]:
                return lambda: self._set_mode(choice)
            case [0x58, 0x02 | 0x03 as choice]:
                sensitivity = "normal" if choice == ON else "low"
                return lambda: self._execute(messages.SetSensitivity(sensitivity), None)
            case [0x18, 0x01]:
                return lambda: self._execute(messages.Trigger(), _Condition.CYCLE_ENDED)
            case [0x18, 0x02]:
                return lambda: self._move_lens(service.get_profile().infinity_code)
            case [0x19, 0x01]:
                return lambda: self._execute(messages.InitialiseLens(), _Condition.LENS_ARRIVED)
            case [0x48 | 0x28 as item, *nibbles] if is_nibble_sequence(nibbles, 4):
                code = self._decode_position(nibbles)
                return lambda: self._move_lens(code) if item == 0x48 else self._set_near_limit(code)
            case [0x3F, 0x00, index] if index <= messages.MAX_PRESET_INDEX:
                return lambda: service.submit(messages.ClearPreset(index))
            case [0x3F, 0x01, index] if index <= messages.MAX_PRESET_INDEX:
                return lambda: service.submit(messages.SetPreset(index))
            case [0x3F, 0x02, index] if index <= messages.MAX_PRESET_INDEX:
                return lambda: self._execute(messages.RecallPreset(index), _Condition.LENS_ARRIVED)
        raise Refusal("COMMAND", "unknown command")

    def _refuse_unsupported(self) -> None:
        raise Refusal("MODE", "this camera lacks the requested mode")

    def _execute(self, command: messages.Command, condition: _Condition | None) -> _Completion:
        """Execute `command`. One that moves the lens, and so has a `condition`, ends a drive."""
        self._service.execute(command)
        if condition:
            self._drive = None
        return condition

    def _decode_position(self, nibbles: list[int]) -> float:
        """Return the lens code of a VISCA position."""
        profile = self._service.get_profile()
        code: float = decode_nibbles(nibbles)
        if self._positions:
            infinity, macro = self._positions
            code = profile.get_code_at(
                (code - infinity) / (macro - infinity) * profile.macro_dioptres
            )
        if not profile.lens_range[0] <= round(code) <= profile.lens_range[1]:
            raise Refusal("COMMAND", f"code {code:.0f} is outside the lens range")
        return code

    def _encode_position(self, code: int) -> bytes:
        position: float = code
        if self._positions:
            profile, (infinity, macro) = self._service.get_profile(), self._positions
            fraction = profile.get_dioptres_at(code) / profile.macro_dioptres
            position = infinity + (macro - infinity) * fraction
        return encode_nibbles(round(_clamp(position, 0, 0xFFFF)))

    def _get_lens_code(self) -> int:
        code = self._service.get_status().lens
        if code is None:
            raise Refusal("FAULT", "the lens has not been found")
        return code

    def _get_near_limit_code(self) -> int:
        return max(self._service.get_code_limits(), key=self._service.get_profile().get_dioptres_at)

    def _set_mode(self, choice: int) -> None:
        was_continuous = self._service.get_status().mode == "continuous"
        is_continuous = not was_continuous if choice == 0x10 else choice == ON
        if is_continuous != was_continuous:
            self._service.execute(messages.SetMode("continuous" if is_continuous else "manual"))
        self._drive = None

    def _set_near_limit(self, code: float) -> None:
        profile = self._service.get_profile()
        far = min(map(profile.get_dioptres_at, self._service.get_code_limits()))
        self._service.execute(messages.SetLimits((far, profile.get_dioptres_at(code))))

    def _move_lens(self, code: float) -> _Completion:
        target = round(_clamp(code, *self._service.get_code_limits()))
        return self._execute(messages.MoveToCode(target), _Condition.LENS_ARRIVED)

    def _start_drive(self, is_near: bool, speed: int) -> None:
        profile, code = self._service.get_profile(), self._get_lens_code()
        self._move_lens(code)  # refused in auto focus; otherwise it ends any one-push cycle
        codes_per_s = (profile.macro_code - profile.infinity_code) * (speed + 1) / SLOWEST_TRAVEL_S
        # A lens that is already outside the focus range may only move back towards it.
        low, high = profile.focus_range
        code_range = min(low, code), max(high, code)
        self._drive = _Drive(code, codes_per_s if is_near else -codes_per_s, code_range)

    def _stop_drive(self) -> None:
        self._drive = None

    def _cancel_socket(self, socket: int) -> bool:
        """Free `socket`, and return whether it was busy."""
        completion = self._busy_sockets.pop(socket, None)
        if completion is _Condition.CYCLE_ENDED:
            self._service.execute(messages.Cancel())
        return completion is not None

    def handle_status(self, status: Status, now_s: float, is_congested: bool) -> bytes:
        if self._drive:
            self._advance_drive(self._drive, now_s)
        status = self._service.get_status()  # the argument may predate a waiting command
        replies = b""
        for socket, completion in list(self._busy_sockets.items()):
            if (result := _get_result(completion, status)) is not None:
                kind, *error_code = result
                replies += self._encode_reply(kind | socket, *error_code)
                del self._busy_sockets[socket]
        return replies

    def _advance_drive(self, drive: _Drive, now_s: float) -> None:
        elapsed_s = 0 if drive.last_update_s is None else now_s - drive.last_update_s
        requested = drive.code + drive.codes_per_s * min(elapsed_s, MAX_DRIVE_STEP_S)
        status = self._service.get_status()
        is_overridden = status.state != "idle" or status.lens != round(drive.code)
        drive.code = _clamp(_clamp(requested, *drive.code_range), *self._service.get_code_limits())
        drive.last_update_s = now_s
        try:
            if not is_overridden and round(drive.code) != status.lens:
                self._service.execute(messages.MoveToCode(round(drive.code)))
        except Refusal:
            is_overridden = True
        if is_overridden or drive.code != requested:
            self._drive = None


def _get_result(completion: _Condition | Future[str], status: Status) -> tuple[int, ...] | None:
    """Return the reply kind and any error code of a finished command; None while it runs."""
    if isinstance(completion, Future):
        if not completion.done():
            return None
        return (ERROR, NOT_EXECUTABLE) if completion.exception() else (COMPLETION,)
    if status.state in ("fault", "standby"):
        return ERROR, NOT_EXECUTABLE
    if completion is _Condition.LENS_ARRIVED:
        return None if status.moving else (COMPLETION,)
    return {
        "focused": (COMPLETION,),
        "failed": (ERROR, NOT_EXECUTABLE),
        "idle": (ERROR, CANCELLED),
    }.get(status.state)

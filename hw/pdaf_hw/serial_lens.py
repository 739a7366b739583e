"""A lens behind the serial bridge of `hw/bridge`. docs/lens-link.md specifies the protocol."""

import termios
import time
from contextlib import suppress
from typing import Self

from serial import SerialTimeoutException

from pdaf_hw.devices import Lens
from pdaf_hw.drivers.serial_port import open_serial_port
from pdaf_hw.drivers.settings import LensSettings
from pdaf_hw.errors import DeviceError
from pdaf_hw.framing import UNSOLICITED, LineReader, build_crc_frame, encode_line, get_next_sequence
from pdaf_hw.module import Module

PROTOCOL_VERSION = "1"
MAX_ATTEMPTS = 5
REPLY_TIMEOUT_S = 0.1
RESTART_EVENT = "EVT RESTART"
BRIDGE_ERRORS = {
    "ERR CHIP": ("the lens driver chip does not respond", "check its wiring and power"),
    "ERR RANGE": ("the bridge refused a code outside its range", None),
}


def encode_move_request(sequence: int, code: int) -> bytes:
    """Return the line that moves the lens to `code`."""
    return build_crc_frame(b"%d MOVE %d" % (sequence, code))


class SerialLens(Lens):
    """Opens and locks `port`, and identifies the bridge. Raises `DeviceError`."""

    def __init__(self, port: str, baud: int = 115200) -> None:
        self.retries = 0
        self.crc_errors = 0
        self._port = port
        self._sequence = 0
        self._has_restarted = False
        self._reader = LineReader()
        self._serial = open_serial_port(port, baud, REPLY_TIMEOUT_S)
        try:
            self._identify_bridge()
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_settings(cls, settings: LensSettings, camera_node: str | None, module: Module) -> Self:
        """Open `settings.port`."""
        assert settings.port
        return cls(settings.port, settings.baud)

    def _identify_bridge(self) -> None:
        match self._send_request("ID").split():
            case ["pdaf-bridge", protocol, *_] if protocol != PROTOCOL_VERSION:
                raise self._make_error(
                    f"the bridge uses protocol {protocol}, not {PROTOCOL_VERSION}"
                )
            case ["pdaf-bridge", _, version, chip, low, high, *_]:
                self.name = chip
                self.firmware_version = version
                self.code_range = (self._parse_code(low), self._parse_code(high))
            case _:
                raise self._make_error("this is not a pdaf bridge")
        self._has_restarted = False
        self.position = self._parse_code(self._send_request("POS"))

    def _drive(self, code: int) -> None:
        self._sequence = get_next_sequence(self._sequence)
        reply = self._exchange_lines(encode_move_request(self._sequence, code))
        self._raise_on_restart()
        if self._parse_code(reply) != code:
            raise self._make_error(f"the bridge moved to {reply}, not {code}")

    def _verify_position(self) -> None:
        code = self._parse_code(self._send_request("POS"))
        self._raise_on_restart()
        # Firmware 1.0 sends no restart event, but returns to its rest code.
        if code != self.position:
            raise self._make_error(
                f"the bridge holds {code}, not {self.position}: it has restarted"
            )

    def close(self) -> None:
        self._serial.close()

    def _raise_on_restart(self) -> None:
        if self._has_restarted:
            self._send_request("ID")  # acknowledges the event
            self._has_restarted = False
            raise self._make_error("the bridge has restarted")

    def _send_request(self, text: str) -> str:
        self._sequence = get_next_sequence(self._sequence)
        return self._exchange_lines(encode_line(self._sequence, text))

    def _exchange_lines(self, request: bytes) -> str:
        """Send `request` until it is acknowledged, and return the text after `OK`."""
        for attempt in range(MAX_ATTEMPTS):
            self.retries += attempt > 0
            try:
                # pyserial also times out after a complete write, if the thread was descheduled.
                with suppress(SerialTimeoutException):
                    self._serial.write(request)
                reply = self._read_reply()
            except (OSError, termios.error) as error:
                raise self._make_error(f"the link is down ({error})") from None
            if reply is None:
                continue
            if not reply.startswith("OK "):
                default = f"the bridge replied '{reply}'", None
                raise self._make_error(*BRIDGE_ERRORS.get(reply, default))
            return reply[3:]
        raise self._make_error(
            f"no valid reply in {MAX_ATTEMPTS} attempts", "check the cable and the baud rate"
        )

    def _read_reply(self) -> str | None:
        """Return the reply to the current request, or None after a timeout or a corrupt line."""
        deadline_s = time.monotonic() + REPLY_TIMEOUT_S
        while time.monotonic() < deadline_s:
            data = self._serial.read(1)
            data += self._serial.read(self._serial.in_waiting)
            is_corrupt = False
            for line in self._reader.feed(data):
                if line == (UNSOLICITED, RESTART_EVENT):
                    self._has_restarted = True
                elif line is None or line[0] == UNSOLICITED:
                    self.crc_errors += 1
                    is_corrupt = True
                elif line[0] == self._sequence and line[1].startswith(("OK", "ERR")):
                    return line[1]
            if is_corrupt:
                break
        return None

    def _parse_code(self, text: str) -> int:
        if not text.isdigit():
            raise self._make_error(f"the bridge sent '{text}' as a lens code")
        return int(text)

    def _make_error(self, message: str, hint: str | None = None) -> DeviceError:
        return DeviceError(f"lens on {self._port}: {message}", hint)

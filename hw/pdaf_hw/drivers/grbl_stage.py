"""An XY stage driven by GRBL's G-code over a serial port.

Moves are relative, and this driver accumulates the position. That is independent of the
controller's coordinate and status-report settings. Most boards reset, and lose their position, when
the port is opened.
"""

import math
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pdaf_hw.devices import Resource
from pdaf_hw.drivers.serial_port import open_serial_port
from pdaf_hw.errors import DeviceError, InputError

POLL_INTERVAL_S = 0.2
"""GRBL recommends at most five status requests a second."""
MAX_LINE_BYTES = 256
HOMING_TIMEOUT_S = 180.0
MIN_SPEED_MM_PER_S = 1.0
"""Assumed for timeouts, because the controller limits the feed rate to an unknown value."""
ERROR_DESCRIPTIONS = {
    "error:5": "homing is not enabled ($22)",
    "error:9": "it is locked by an alarm; home it",
    "ALARM:1": "it hit a limit switch; reset it and home it",
    "ALARM:2": "the move would leave its travel; reset it, and use a smaller grid or move it in",
    "ALARM:8": "homing could not pull off the switch",
    "ALARM:9": "homing found no switch",
}


class GrblStage(Resource):
    """`position_mm` is relative to the position at opening, or to home if `home` is set.

    Raises `DeviceError` if the controller does not answer or is locked.
    """

    def __init__(
        self,
        port: str,
        baud: int = 115200,
        feed_mm_per_min: float = 600.0,
        home: bool = False,
        timeout_s: float = 6.0,
    ):
        self.position_mm = (0.0, 0.0)
        self._port, self._feed_mm_per_min, self._timeout_s = port, feed_mm_per_min, timeout_s
        self._line_buffer = b""
        self._serial = open_serial_port(port, baud, POLL_INTERVAL_S)
        try:
            state = self._wait_until_stopped()
            if home:
                self._execute_command("$H", HOMING_TIMEOUT_S)
            elif state != "Idle":
                hint = "home it" if state == "Alarm" else "reset it"
                raise self._make_error(f"the stage is in the state {state}", hint)
        except BaseException:
            self.close()
            raise

    def move_to(self, x_mm: float, y_mm: float) -> None:
        """Move to a position and wait until the motors stop. Raises `DeviceError` on failure."""
        delta_x_mm, delta_y_mm = (
            round(x_mm - self.position_mm[0], 4),
            round(y_mm - self.position_mm[1], 4),
        )
        if not math.isfinite(delta_x_mm + delta_y_mm):
            raise InputError(f"the stage position must be finite, got x_mm={x_mm}, y_mm={y_mm}")
        speed = min(self._feed_mm_per_min / 60, MIN_SPEED_MM_PER_S)
        move = f"G21 G91 G94 G1 X{delta_x_mm:.4f} Y{delta_y_mm:.4f} F{self._feed_mm_per_min:.1f}"
        self._execute_command(move, self._timeout_s)
        self.position_mm = self.position_mm[0] + delta_x_mm, self.position_mm[1] + delta_y_mm
        # "ok" only means that a move is queued. A dwell is not answered until the queue is empty.
        self._execute_command(
            "G90 G4 P0.01", self._timeout_s + math.hypot(delta_x_mm, delta_y_mm) / speed
        )

    def close(self) -> None:
        self._serial.close()

    def _wait_until_stopped(self) -> str:
        """Return the controller's state, once it has booted and finished any earlier move."""
        deadline = time.monotonic() + self._timeout_s
        state = None
        while time.monotonic() < deadline:
            self._write_bytes(b"?")
            for line in self._read_lines(POLL_INTERVAL_S):
                if line.startswith("<"):
                    state = line[1:].replace(",", "|").partition("|")[0]
                    if state not in ("Run", "Jog", "Home"):
                        return state
        if state:
            raise self._make_error(f"the stage is still moving after {self._timeout_s:g} s")
        raise self._make_error("no GRBL controller answers", "check the baud rate")

    def _execute_command(self, text: str, timeout_s: float) -> None:
        self._write_bytes(text.encode() + b"\n")
        for line in self._read_lines(timeout_s):
            if line == "ok":
                return
            if line.startswith("Grbl"):
                raise self._make_error("the stage's controller restarted")
            if line.startswith(("error", "ALARM")):
                message = f": {ERROR_DESCRIPTIONS[line]}" if line in ERROR_DESCRIPTIONS else ""
                raise self._make_error(f"the stage answered '{text}' with {line}{message}")
        raise self._make_error(f"the stage did not finish '{text}' within {timeout_s:.0f} s")

    def _write_bytes(self, content: bytes) -> None:
        with self._translate_io_errors():
            self._serial.write(content)

    def _read_lines(self, timeout_s: float) -> Iterator[str]:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            with self._translate_io_errors():
                self._line_buffer += self._serial.read_until(size=MAX_LINE_BYTES)
            if self._line_buffer.endswith(b"\n") or len(self._line_buffer) >= MAX_LINE_BYTES:
                line, self._line_buffer = self._line_buffer, b""
                yield line.decode("ascii", "replace").strip()

    @contextmanager
    def _translate_io_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, termios.error):
            raise self._make_error("the stage was disconnected") from None

    def _make_error(self, message: str, hint: str | None = None) -> DeviceError:
        return DeviceError(f"{self._port}: {message}", hint)

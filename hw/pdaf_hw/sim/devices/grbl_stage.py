"""A GRBL 1.1 controller and its XY carriage, behind a pseudo-terminal.

As on the real one, a move is acknowledged as soon as it is queued and then takes time. The
carriage has backlash, and rings for a moment after it stops.
"""

import math
import re
import time

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.backlash import apply_backlash
from pdaf_hw.sim.devices.pty_device import SerialDevice

BANNER = "Grbl 1.1h ['$' for help]"
TRAVEL_MM = 150.0
"""On each side of the origin. Home is at the minimum of both axes."""
BACKLASH_MM = 0.15
RING_MM = 0.3
RING_HZ = 40.0
RING_DECAY_S = 0.04
KNOWN_G_CODES = {0, 1, 4, 21, 90, 91, 94}

Point = NDArray[np.float64]


class SimStage(SerialDevice):
    """Open `port` with `GrblStage`. `speed` is the ratio of simulated time to real time."""

    def __init__(
        self, position_mm: tuple[float, float] = (0, 0), speed: float = 1.0, homing: bool = False
    ):
        self._speed, self._homing = speed, homing
        self._motor = np.array(position_mm, float)
        self._move: tuple[Point, Point, float, float] = (
            self._motor,
            self._motor,
            -math.inf,
            -math.inf,
        )
        """The carriage's start and end, and the times at which it leaves and arrives."""
        self._line_buffer = b""
        super().__init__("sim-stage")
        self.reset()
        self._listen()

    def reset(self) -> None:
        """Restart the controller, which sets its zero to the current position."""
        self._zero, self._relative, self._feed = self._motor, False, 0.0
        self._locked = self._homing
        self._send_lines("", BANNER, *(["[MSG:'$H'|'$X' to unlock]"] if self._locked else []))

    @property
    def carriage_mm(self) -> Point:
        """The carriage's true position, including backlash and ringing."""
        start, end, start_s, end_s = self._move
        elapsed_s = self._get_time_s() - end_s
        if elapsed_s < 0:
            return np.asarray(end + (end - start) * elapsed_s / (end_s - start_s))
        if elapsed_s > 20 * RING_DECAY_S:
            return end
        ring = math.exp(-elapsed_s / RING_DECAY_S) * math.sin(2 * math.pi * RING_HZ * elapsed_s)
        return np.asarray(end + np.sign(end - start) * RING_MM * ring)

    def _get_time_s(self) -> float:
        return time.monotonic() * self._speed

    def _is_moving(self) -> bool:
        return self._get_time_s() < self._move[3]

    def _send_lines(self, *lines: str) -> None:
        self._send("".join(f"{line}\r\n" for line in lines).encode())

    def _receive(self, data: bytes) -> None:
        if b"?" in data:
            state = "Alarm" if self._locked else "Run" if self._is_moving() else "Idle"
            x, y = self._motor - self._zero
            self._send_lines(f"<{state}|MPos:{x:.3f},{y:.3f},0.000|FS:0,0>")
        *lines, self._line_buffer = re.split(
            rb"[\r\n]", self._line_buffer + data.replace(b"?", b"")
        )
        for line in lines:
            self._send_lines(
                self._execute_line(line.decode("ascii", "replace").replace(" ", "").upper())
            )

    def _execute_line(self, line: str) -> str:
        if line == "$H":
            if not self._homing:
                return "error:5"
            self._start_move(np.full(2, -TRAVEL_MM), 6000)
            self._finish_move()
            self._zero, self._locked = self._motor, False
            return "ok"
        if self._locked:
            return "error:9"
        if not re.fullmatch(r"([GXYFP]-?\d+\.?\d*)*", line):
            return "error:20"
        words = [(letter, float(value)) for letter, value in re.findall(r"(\D)([-\d.]+)", line)]
        codes, values = {value for letter, value in words if letter == "G"}, dict(words)
        if codes - KNOWN_G_CODES:
            return "error:20"
        self._relative = 91 in codes or (self._relative and 90 not in codes)
        self._feed = values.get("F", self._feed)
        if 4 in codes:
            self._finish_move()
            self._stopping.wait(values.get("P", 0) / self._speed)
        elif values.keys() & {"X", "Y"}:
            if not self._feed:
                return "error:22"
            target = self._motor.copy()
            for axis, letter in enumerate("XY"):
                if letter in values:
                    target[axis] = values[letter] + (target if self._relative else self._zero)[axis]
            if np.abs(target).max() > TRAVEL_MM:
                self._locked = True
                return "ALARM:2"
            self._start_move(target, self._feed)
        return "ok"

    def _start_move(self, target: Point, feed_mm_per_min: float) -> None:
        self._finish_move()
        start = self._move[1]
        end = np.array([apply_backlash(start[axis], target[axis], BACKLASH_MM) for axis in (0, 1)])
        duration_s = math.dist(self._motor, target) / feed_mm_per_min * 60 + 1e-6
        now_s = self._get_time_s()
        self._motor, self._move = target, (start, end, now_s, now_s + duration_s)

    def _finish_move(self) -> None:
        self._stopping.wait(max(self._move[3] - self._get_time_s(), 0) / self._speed)

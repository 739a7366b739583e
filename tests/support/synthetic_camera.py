"""A camera that costs almost no CPU time, and into which a test can inject faults."""

import struct
import time
from collections import deque
from enum import IntEnum
from pathlib import Path

import numpy as np

from pdaf_hw.devices import Camera, Frame, PhaseGrid
from pdaf_hw.errors import CameraStoppedError, DeviceError, InputError
from pdaf_hw.sensor.raw_buffer import RawFormat, RawFrame, get_pd_lattices
from pdaf_hw.window import FULL_FRAME

CONTROLS = struct.Struct("3i")
"""The `Condition`, the lens code that is in focus, and the frame rate (0 for unpaced)."""
Condition = IntEnum(
    "Condition", "GOOD MISSING STALLED NO_GRID NAN SHORT FROZEN NOISE BLANK STOPPED", start=0
)
NOMINAL_PERIOD_NS = 33_333_333
MAX_GAIN = 16
_RNG = np.random.default_rng(0)
PHASE_NOISE = _RNG.normal(0, 2, (97, 12, 16)).astype(np.float32)
TEXTURE = np.kron(_RNG.uniform(-1, 1, (18, 36)), np.ones((4, 4)))
BLANK_RGB = np.zeros((18, 32, 3), np.uint8)


class GridFrame(Frame):
    """`amplitude` is that of the texture which contrast is measured on, in DN."""

    def __init__(self, sequence, timestamp_ns, grid, amplitude, rgb=None):
        self.sequence, self.timestamp_ns = sequence, timestamp_ns
        self._grid, self._amplitude, self._rgb = grid, amplitude, rgb

    def read_rgb(self):
        return self._rgb

    def read_grid(self):
        return self._grid

    def read_decimated_image(self, window):
        return (500 + self._amplitude * TEXTURE).astype(np.uint16)


class SyntheticCamera(Camera):
    """A phase grid that follows the lens, or for PD pixels one packed raw frame that is sharp.

    `get_controls` returns the values of `CONTROLS`. Unpaced, its clock is virtual, at 30 fps.
    `raw_path` is a file that replaces the raw frame. With `has_isp`, grids come with a blank image.
    """

    def __init__(self, module, get_controls, get_lens_code, raw_path=None):
        self.module, self._get_controls, self._get_lens_code = module, get_controls, get_lens_code
        self.exposure, self.is_closed, self.has_isp = (None, None), False, False
        self._sequence, self._due_s, self._virtual_ns = 0, time.monotonic(), 0
        self._codes = deque(maxlen=module.frame_delay + 1)
        self._rng = np.random.default_rng(0)
        if module.layout:
            self._format = RawFormat.parse("SRGGB10_CSI2P", module)
            self._buffer = np.full((self._format.height, self._format.stride), 90, np.uint8)
            lattices = get_pd_lattices(module.layout, FULL_FRAME)
            bars = self._rng.integers(200, 800, lattices[0].columns).astype(np.uint16)
            for lattice in lattices:
                self._format.write(self._buffer, lattice, np.tile(bars, (lattice.rows, 1)))
            if raw_path:
                with Path(raw_path).open("rb") as file:
                    file.readinto(self._buffer)

    def get_time_ns(self):
        return time.monotonic_ns() if self._get_controls()[2] else self._virtual_ns

    def set_exposure(self, exposure_ms, gain=None):
        if (gain or 1) > MAX_GAIN:
            raise InputError(f"gain must be at most {MAX_GAIN}, got {gain}")
        self.exposure = exposure_ms, gain

    def capture(self, timeout_s=1.0):
        deadline_s = time.monotonic() + timeout_s
        while (controls := self._get_controls())[0] == Condition.STALLED:
            if time.monotonic() > deadline_s:
                raise DeviceError(f"no frame in {timeout_s} s")
            time.sleep(0.01)
        condition, in_focus, fps = controls
        self._virtual_ns += NOMINAL_PERIOD_NS
        if condition == Condition.MISSING:
            raise DeviceError("the camera is disconnected")
        if condition == Condition.STOPPED:
            raise CameraStoppedError("the camera is stopped")
        dropped_count = 0
        if fps:
            dropped_count = max(int((time.monotonic() - self._due_s) * fps), 0)
            time.sleep(max(self._due_s - time.monotonic(), 0))
            self._due_s += (1 + dropped_count) / fps
        self._sequence += 0 if condition == Condition.FROZEN else 1 + dropped_count
        if self.module.layout:
            return self._make_raw_frame(condition)
        self._codes.extend([self._get_lens_code()] * min(1 + dropped_count, 9))
        return self._make_grid_frame(condition, in_focus - self._codes[0])

    def _make_grid_frame(self, condition, defocus_codes):
        phase = PHASE_NOISE[self._sequence % len(PHASE_NOISE)] + defocus_codes / self.module.dcc
        if condition == Condition.NAN:
            phase *= np.nan
        has_detail = condition != Condition.BLANK
        grid = PhaseGrid(phase, np.full(phase.shape, 300 * has_detail, np.float32))
        amplitude = 300 * has_detail / (1 + (defocus_codes / 60) ** 2)
        grid = None if condition == Condition.NO_GRID else grid
        rgb = BLANK_RGB if self.has_isp else None
        return GridFrame(self._sequence, self.get_time_ns(), grid, amplitude, rgb)

    def _make_raw_frame(self, condition):
        buffer = self._buffer[:-1] if condition == Condition.SHORT else self._buffer
        if condition == Condition.NOISE:
            buffer = np.frombuffer(self._rng.bytes(buffer.size), np.uint8)
        return RawFrame(buffer, self._format, self.module, self._sequence, self.get_time_ns())

    def close(self):
        self.is_closed = True

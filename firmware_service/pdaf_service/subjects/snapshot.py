"""A copy of a frame that outlives the driver's buffer, and its rendering for display."""

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.module import Module
from pdaf_hw.window import FULL_FRAME, Window

DISPLAY_GAMMA = 2.2


class PhaseSnapshot(Frame):
    """The phase data of a whole frame."""

    def __init__(self, frame: Frame, module: Module):
        self.sequence, self.timestamp_ns = frame.sequence, frame.timestamp_ns
        self._layout = module.layout
        self._planes, self._grid = frame.read_planes(FULL_FRAME), frame.read_grid()

    def read_planes(self, window: Window) -> Pixels | None:
        if self._planes is None or self._layout is None:
            return None
        return np.ascontiguousarray(self._planes[:, :, *self._layout.get_tile_slices(window)])

    def read_grid(self) -> PhaseGrid | None:
        return self._grid


def get_aspect_ratio(module: Module) -> float:
    """Return the image's width over its height. A dual pixel's two halves are one pixel."""
    layout = module.layout
    width, height = layout.tile_counts if layout and layout.shared_microlens else module.sensor
    return width / height


def encode_gamma(pixels: np.ndarray, module: Module) -> NDArray[np.float32]:
    """Return digital numbers as display levels from 0 to 1, with the 99th percentile at 1."""
    signal = np.maximum(pixels.astype(np.float32) - module.black_level, 0)
    white = max(float(np.percentile(signal, 99)), module.white_level / 64)
    return np.asarray(np.minimum(signal / white, 1) ** (1 / DISPLAY_GAMMA), np.float32)

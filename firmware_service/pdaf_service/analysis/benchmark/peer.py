"""The conventional pipeline: strided NumPy reads, OpenCV, and the paper's agent."""

from collections.abc import Sequence

import cv2
import numpy as np

from pdaf_hw.module import Module
from pdaf_hw.sensor.embedded_data import ENTRY_BYTES, HEADER_ENTRIES, LINE_BYTES
from pdaf_hw.sensor.raw_buffer import Bytes, Lattice, get_image_lattice, get_pd_lattices
from pdaf_hw.serial_lens import encode_move_request
from pdaf_hw.window import Window
from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY, OnnxActor, RecurrentState
from pdaf_models.policies.step_and_settle import PaperPolicy

TEMPLATE_SIDE = 32
"""As in our tracker, which also searches half of the window's size in each direction."""


def correlate_planes(planes: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the summed shift and response of the left planes against the right that follow."""
    pair_count, shift, response = len(planes) // 2, 0.0, 0.0
    for left, right in zip(planes[:pair_count], planes[pair_count:], strict=True):
        (pair_shift, _), pair_response = cv2.phaseCorrelate(left, right)
        shift, response = shift + pair_shift, response + pair_response
    return shift, response


def read_lattice(raw: Bytes, lattice: Lattice) -> np.ndarray:
    """Return the pixels of a packed RAW10 buffer as floats."""
    if lattice.step_x % 4:  # dense sites: unpack every second pixel, twice
        pixels = np.empty((lattice.rows, lattice.columns), np.float32)
        for first in (0, 1):
            x, count = lattice.x + first * lattice.step_x, (lattice.columns + 1 - first) // 2
            half = Lattice(x, lattice.y, 2 * lattice.step_x, lattice.step_y, count, lattice.rows)
            pixels[:, first::2] = read_lattice(raw, half)
        return pixels
    group, index = divmod(lattice.x, 4)
    rows, step = raw[lattice.y :: lattice.step_y][: lattice.rows], lattice.step_x // 4 * 5
    high, low = (rows[:, group * 5 + byte :: step][:, : lattice.columns] for byte in (index, 4))
    return (high.astype(np.uint16) << 2 | low >> 2 * index & 3).astype(np.float32)


class PeerPipeline:
    """From a raw buffer or a grid line to the bytes of a lens move."""

    def __init__(self, module: Module, windows: Sequence[Window], measures_contrast: bool):
        self._module, self._measures_contrast = module, measures_contrast
        self._agent = OnnxActor(
            SHIPPED_ACTORS_DIRECTORY / "paper.onnx",
            "paper",
            PaperPolicy.INPUTS,
            PaperPolicy.OUTPUTS,
        )
        self._state: RecurrentState | None = None
        self._template: np.ndarray | None = None
        self.set_windows(windows)

    def set_windows(self, windows: Sequence[Window]) -> None:
        module, self._window = self._module, windows[0]
        if module.layout:
            self._pd_lattices = [get_pd_lattices(module.layout, window) for window in windows]
        if module.grid:
            self._cells = self._window.get_cell_slices(*module.grid)
        self._image_lattice = get_image_lattice(module, self._window)

    def process_pixels(self, raw: Bytes) -> None:
        """Correlate every window, and focus on the one with the strongest response."""
        results = [
            correlate_planes([read_lattice(raw, lattice) for lattice in lattices])
            for lattices in self._pd_lattices
        ]
        self._send_move(raw, max(results, key=lambda result: result[1])[0])

    def process_grid(self, raw: Bytes, line: bytes) -> None:
        """Decode the window's cells, and take their mean weighted by confidence."""
        assert self._module.grid
        entries = np.frombuffer(line, np.uint8, LINE_BYTES)[HEADER_ENTRIES * ENTRY_BYTES :]
        cells = entries.reshape(*self._module.grid[::-1], ENTRY_BYTES)[self._cells].astype(np.int32)
        confidence = cells[..., 0] << 3 | cells[..., 1] >> 5
        phase = ((cells[..., 1] & 0x1F) << 6 | cells[..., 2] >> 2) ^ 0x400
        weights = np.minimum(confidence, 512) * (confidence >= self._module.grid_min_confidence)
        self._send_move(raw, int((weights * (phase - 0x400)).sum()) / max(int(weights.sum()), 1))

    def track_window(self, raw: Bytes) -> None:
        """Move the window to the best normalised cross-correlation with its first content."""
        window = self._window
        region = Window.from_centre(*window.centre, 2 * window.width, 2 * window.height)
        pixels = read_lattice(raw, get_image_lattice(self._module, region).decimate())
        side = 2 * TEMPLATE_SIDE
        patch = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)
        if self._template is None:
            self._template = patch[side // 4 : -side // 4, side // 4 : -side // 4].copy()
        x, y = cv2.minMaxLoc(cv2.matchTemplate(patch, self._template, cv2.TM_CCOEFF_NORMED))[3]
        centre_x = region.x + (x + TEMPLATE_SIDE / 2) / side * region.width
        centre_y = region.y + (y + TEMPLATE_SIDE / 2) / side * region.height
        self.set_windows([Window.from_centre(centre_x, centre_y, window.width, window.height)])

    def _send_move(self, raw: Bytes, shift: float) -> None:
        if self._measures_contrast:
            cv2.meanStdDev(cv2.Laplacian(read_lattice(raw, self._image_lattice), cv2.CV_32F))
        (move,), self._state = self._agent.step((shift, 0.0), self._state)
        encode_move_request(1, 300 + round(move) % 300)

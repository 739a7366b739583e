"""The phase grid that Sony's IMX708 and IMX519 send as a line of embedded data.

The correlation is computed on chip. In a 10-bit mode the line is made of 5-byte entries: two
of header, then 16x12 cells row by row. A cell's first three bytes hold, from the top bit, 11 bits
of confidence and 11 of two's-complement phase. The line has no checksum.
"""

import numpy as np

from pdaf_hw.devices import PhaseGrid
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_kernels import unpack_grid_cells

GRID_COLUMNS, GRID_ROWS = 16, 12
ENTRY_BYTES = 5
HEADER_ENTRIES = 2
LINE_BYTES = (HEADER_ENTRIES + GRID_COLUMNS * GRID_ROWS) * ENTRY_BYTES
MIN_PHASE, MAX_PHASE = -1024, 1023
MAX_CONFIDENCE = 2047

LINE_ALIGNMENTS_BYTES = (1, 16, 32, 64)
"""The line paddings that a CSI-2 receiver may apply."""
MAX_PHASE_ROUGHNESS = 96.0
"""In raw phase units. Misaligned bytes decode to adjacent phases that differ by several hundred."""
MIN_CELL_PAIR_COUNT = 16
OFFSET_CONFIRMATION_COUNT = 3

NO_EMBEDDED_NODE_WARNING = "the kernel offers no embedded-data node for the phase grid"
INVALID_GRID_WARNING = "the embedded data has no valid phase grid"

_FIELD_MASK = 0x7FF
_CONFIDENCE_SHIFT, _PHASE_SHIFT = 13, 2
_BYTE_SHIFTS = np.array([16, 8, 0])


def decode_grid(line: bytes) -> PhaseGrid | None:
    """Return the grid in raw units, or None if `line` is truncated or has an invalid header."""
    if len(line) < LINE_BYTES or line[0] != 0 or line[1] >= 0x40:
        return None
    cells = np.empty((2, GRID_ROWS, GRID_COLUMNS), np.float32)
    unpack_grid_cells(
        np.frombuffer(line, np.uint8), HEADER_ENTRIES * ENTRY_BYTES, ENTRY_BYTES, cells
    )
    return PhaseGrid(cells[0], cells[1])


def encode_grid(grid: PhaseGrid) -> bytes:
    """Return the line that a sensor would send, with values rounded and clamped to 11 bits."""
    if not grid.phase.shape == grid.confidence.shape == (GRID_ROWS, GRID_COLUMNS):
        raise InputError(
            f"grid must have the shape {GRID_ROWS, GRID_COLUMNS}, got {grid.phase.shape}"
        )
    confidence = np.rint(grid.confidence).clip(0, MAX_CONFIDENCE).astype(np.int64)
    phase = np.rint(grid.phase).clip(MIN_PHASE, MAX_PHASE).astype(np.int64)
    words = confidence << _CONFIDENCE_SHIFT | (phase & _FIELD_MASK) << _PHASE_SHIFT
    entries = np.zeros((LINE_BYTES // ENTRY_BYTES, ENTRY_BYTES), np.uint8)
    entries[HEADER_ENTRIES:, :3] = words.reshape(-1, 1) >> _BYTE_SHIFTS & 0xFF
    return entries.tobytes()


def get_grid_offset(frame_width: int, line: int, alignment_bytes: int = 1) -> int:
    """Return the byte offset of embedded line `line`, with lines padded to `alignment_bytes`."""
    line_bytes = frame_width * 10 // 8
    return line * -(-line_bytes // alignment_bytes) * alignment_bytes


def compute_phase_roughness(grid: PhaseGrid) -> float:
    """Return the mean phase difference of horizontally adjacent confident cells.

    The result is infinite if there are fewer than `MIN_CELL_PAIR_COUNT` such pairs, or if
    the phase has no noise at all, as when it is decoded from an entry's unused bytes.
    """
    is_confident = (grid.confidence[:, 1:] > 0) & (grid.confidence[:, :-1] > 0)
    differences = np.abs(np.diff(grid.phase, axis=1))[is_confident]
    is_measurement = differences.size >= MIN_CELL_PAIR_COUNT and differences.any()
    return float(differences.mean()) if is_measurement else np.inf


class GridLocator:
    """Decodes the grid from embedded buffers whose line padding is uncertain.

    Zero padding passes the header test, so each candidate offset is also scored by the spatial
    smoothness of its phase. An offset is fixed once it has won in consecutive frames.
    """

    def __init__(self, module: Module, expected_alignment_bytes: int):
        if module.grid != (GRID_COLUMNS, GRID_ROWS):
            raise InputError(
                f"embedded data has a {GRID_COLUMNS}x{GRID_ROWS} grid, "
                f"but {module.name} has grid={module.grid}"
            )
        frame_width, line = module.sensor[0], module.grid_line
        alignments = (expected_alignment_bytes, *LINE_ALIGNMENTS_BYTES)
        offsets = (get_grid_offset(frame_width, line, alignment) for alignment in alignments)
        self.offsets = list(dict.fromkeys(offsets))
        """The remaining candidates, in bytes. The first wins a tie."""
        self.byte_range = slice(min(self.offsets), max(self.offsets) + LINE_BYTES)
        """The part of an embedded buffer that `decode` takes."""
        self._recent_offsets: list[int] = []

    def decode(self, data: bytes) -> PhaseGrid | None:
        """Return the grid in `data`, which is a buffer's `byte_range`, or None if there is none."""
        grids = {
            offset: grid
            for offset in self.offsets
            if (grid := decode_grid(data[offset - self.byte_range.start :])) is not None
        }
        if len(self.offsets) == 1 or not grids:
            return grids.get(self.offsets[0])
        offset = min(grids, key=lambda offset: compute_phase_roughness(grids[offset]))
        if compute_phase_roughness(grids[offset]) > MAX_PHASE_ROUGHNESS:
            return None
        self._recent_offsets = [*self._recent_offsets, offset][-OFFSET_CONFIRMATION_COUNT:]
        if self._recent_offsets == [offset] * OFFSET_CONFIRMATION_COUNT:
            self.offsets = [offset]
        return grids[offset]


class GridStatus:
    """Debounces the reasons for missing grids into `Camera.phase_warning`."""

    MIN_MISSING_COUNT = 3

    def __init__(self) -> None:
        self._missing_count = 0

    def update(self, reason: str | None) -> str | None:
        """Record why a frame has no grid, or None if it has one. Returns the warning."""
        self._missing_count = self._missing_count + 1 if reason else 0
        return reason if self._missing_count >= self.MIN_MISSING_COUNT else None

"""Compiled: unpacks pixels from a raw buffer, in one pass in address order, and grid cells."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cython
import numpy as np

if TYPE_CHECKING:
    from pdaf_hw.sensor.raw_buffer import Lattice, RawFormat

if not cython.compiled:
    from pdaf_hw.sensor.kernel_support import (
        Bytes,
        Floats,
        Index,
        Indices,
        Word32,
        Word64,
        Words,
        allocate_bytes,
        allocate_indices,
        copy_bytes,
        load_word32,
        load_word64,
        prefetch_byte,
        view_bytes,
        view_floats,
        view_words,
    )

MIN_PIXELS_WITHOUT_GIL = 400_000
"""A shorter read keeps the GIL, because reacquiring it can take longer than the read."""
MIN_SPARSE_STEP = cython.declare(cython.int, 8)
"""From this column step, a row's reads are bound by memory rather than by arithmetic."""


@cython.final
@cython.cclass
class RowReader:
    """The unread rows of each plane, in buffer coordinates: x and y ascend whatever the flips."""

    source: Bytes
    row_copy: Bytes
    output: Words
    stride: Index
    height: Index
    is_packed: cython.bint
    is_uncached: cython.bint
    is_mirrored: cython.bint
    spare_bits: cython.int
    plane_count: Index
    first_x: Indices
    next_y: Indices
    step_x: Indices
    step_y: Indices
    column_count: Indices
    row_count: Indices
    output_index: Indices
    output_step: Indices

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def read_rows(self) -> cython.void:
        """Visit each buffer row that a plane needs once, and serve all of its planes."""
        while True:
            y: Index = self.height
            for plane in range(self.plane_count):
                if self.row_count[plane]:
                    y = min(y, self.next_y[plane])
            if y == self.height:
                return
            row: Bytes = self.source
            row_start: Index = y * self.stride
            # Each access to an uncached buffer goes to DRAM, so its span is copied in one burst.
            # The last row is copied too, because a 64-bit load would pass the end of the buffer.
            if self.is_uncached or (self.height - 1 - y) * self.stride < 8:
                start: Index = self.stride
                end: Index = 0
                for plane in range(self.plane_count):
                    if self.row_count[plane] and self.next_y[plane] == y:
                        start = min(start, _get_start_byte(self.is_packed, self.first_x[plane]))
                        end = max(end, self.get_end_byte(plane))
                copy_bytes(self.row_copy, self.source, row_start + start, end - start)
                row, row_start = self.row_copy, -start
            for plane in range(self.plane_count):
                if self.row_count[plane] and self.next_y[plane] == y:
                    prefetch_offset: Index = 0
                    if self.row_count[plane] > 1 and not self.is_uncached:
                        if self.step_x[plane] >= MIN_SPARSE_STEP:
                            prefetch_offset = self.step_y[plane] * self.stride
                        else:
                            self.prefetch_next_row(plane)
                    self.unpack_row(plane, row, row_start, prefetch_offset)
                    self.next_y[plane] += self.step_y[plane]
                    self.row_count[plane] -= 1
                    self.output_index[plane] += self.output_step[plane]

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def prefetch_next_row(self, plane: Index) -> cython.void:
        """Hardware prefetchers do not follow the jump from one row of a lattice to the next."""
        start: Index = (self.next_y[plane] + self.step_y[plane]) * self.stride
        end: Index = start + self.get_end_byte(plane)
        start += _get_start_byte(self.is_packed, self.first_x[plane])
        for index in range(start, end, 64):
            prefetch_byte(self.source, index)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def get_end_byte(self, plane: Index) -> Index:
        last_x: Index = self.first_x[plane] + (self.column_count[plane] - 1) * self.step_x[plane]
        return _get_end_byte(self.is_packed, last_x)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def unpack_row(
        self, plane: Index, row: Bytes, row_start: Index, prefetch_offset: Index
    ) -> cython.void:
        """Unless `prefetch_offset` is 0, each read prefetches that many bytes further on."""
        output: Words = self.output
        output_index: Index = self.output_index[plane]
        count: Index = self.column_count[plane]
        step_x: Index = self.step_x[plane]
        direction: Index = 1
        if self.is_mirrored:
            output_index, direction = output_index + count - 1, -1
        word: Word64
        if not self.is_packed:
            start: Index = row_start + 2 * self.first_x[plane]
            spare_bits: cython.int = self.spare_bits
            for index in range(count):
                word = load_word64(row, start + 2 * step_x * index)
                if prefetch_offset:
                    prefetch_byte(row, start + 2 * step_x * index + prefetch_offset)
                output[output_index + direction * index] = (word & 0xFFFF) >> spare_bits
            return
        # CSI-2 RAW10 stores the high bytes of four pixels, then their low bits in a fifth byte.
        # Every `period`-th pixel has the same index in its group, and so the same shifts.
        period: Index = 1 if step_x % 4 == 0 else 2 if step_x % 2 == 0 else 4
        byte_step: Index = step_x * period // 4 * 5
        for first in range(min(period, count)):
            x: Index = self.first_x[plane] + first * step_x
            start = row_start + x // 4 * 5
            if period * direction == 1 and x % 4 and not prefetch_offset:
                _unpack_groups(row, start, byte_step, x % 4, output, output_index, count)
                return
            high_shift: cython.int = 8 * (x % 4)
            low_shift: cython.int = 32 + 2 * (x % 4)
            for index in range((count - first + period - 1) // period):
                word = load_word64(row, start + index * byte_step)
                if prefetch_offset:
                    prefetch_byte(row, start + index * byte_step + prefetch_offset)
                output[output_index + direction * (first + index * period)] = (
                    word >> high_shift & 0xFF
                ) << 2 | word >> low_shift & 3


def unpack_lattices(
    buffer: np.ndarray,
    raw_format: "RawFormat",
    requests: "Sequence[tuple[Lattice, Sequence[tuple[int, int]]]]",
) -> np.ndarray:
    """Return the pixels of every request as one flat uint16 array.

    A request is a lattice and (x, y) offsets; it gives one plane per offset, as [row, column].
    Raises `ValueError` if a plane extends outside the frame.
    """
    reader: RowReader = RowReader.__new__(RowReader)
    reader.stride, reader.height = raw_format.stride, raw_format.height
    reader.is_packed, reader.is_uncached = raw_format.packed, raw_format.uncached
    reader.is_mirrored, reader.spare_bits = raw_format.hflip, raw_format.spare_bits
    is_inverted: cython.bint = raw_format.vflip
    width: Index = raw_format.width
    if _get_end_byte(reader.is_packed, width - 1) > reader.stride:
        raise ValueError(f"a row of {width} pixels exceeds the stride of {reader.stride} bytes")
    reader.source = view_bytes(buffer, reader.stride * reader.height)

    arena: list[object] = []
    count: Index = 0
    for request in requests:
        count += len(request[1])
    reader.plane_count = count
    reader.row_copy = allocate_bytes(arena, reader.stride + 8)
    reader.first_x, reader.next_y = allocate_indices(arena, count), allocate_indices(arena, count)
    reader.step_x, reader.step_y = allocate_indices(arena, count), allocate_indices(arena, count)
    reader.column_count = allocate_indices(arena, count)
    reader.row_count = allocate_indices(arena, count)
    reader.output_index = allocate_indices(arena, count)
    reader.output_step = allocate_indices(arena, count)

    pixel_count: Index = 0
    plane: Index = 0
    for lattice, offsets in requests:
        step_x: Index = lattice.step_x
        step_y: Index = lattice.step_y
        column_count: Index = lattice.columns
        row_count: Index = lattice.rows
        for offset_x, offset_y in offsets:
            x: Index = lattice.x + offset_x
            y: Index = lattice.y + offset_y
            last_x: Index = x + (column_count - 1) * step_x
            last_y: Index = y + (row_count - 1) * step_y
            if not (
                min(step_x, step_y) > 0
                and 0 <= x <= last_x < width
                and 0 <= y <= last_y < reader.height
            ):
                raise ValueError(f"{lattice} is outside the {width}x{reader.height} frame")
            reader.first_x[plane] = width - 1 - last_x if reader.is_mirrored else x
            reader.next_y[plane] = reader.height - 1 - last_y if is_inverted else y
            reader.step_x[plane], reader.step_y[plane] = step_x, step_y
            reader.column_count[plane], reader.row_count[plane] = column_count, row_count
            reader.output_index[plane] = pixel_count + is_inverted * (row_count - 1) * column_count
            reader.output_step[plane] = -column_count if is_inverted else column_count
            pixel_count += row_count * column_count
            plane += 1

    pixels = np.empty(pixel_count, np.uint16)
    reader.output = view_words(pixels, pixel_count)
    if pixel_count < MIN_PIXELS_WITHOUT_GIL:
        reader.read_rows()
    else:
        with cython.nogil:
            reader.read_rows()
    return pixels


def unpack_grid_cells(line: np.ndarray, start: Index, step: Index, cells: np.ndarray) -> None:
    """Write the phases and then the confidences of a sensor's grid to the float32 `cells`.

    Entries begin at byte `start` of `line`, `step` bytes apart; `embedded_data` has their layout.
    """
    count: Index = cells.size // 2
    source: Bytes = view_bytes(line, start + count * step)
    output: Floats = view_floats(cells, 2 * count)
    for index in range(count):
        word: Word32 = load_word32(source, start + index * step)
        confidence: cython.int = (word & 0xFF) << 3 | word >> 13 & 7
        phase: cython.int = (word >> 8 & 0x1F) << 6 | word >> 18 & 0x3F
        output[index] = (phase ^ 0x400) - 0x400 if confidence else 0
        output[count + index] = confidence


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _unpack_groups(
    row: Bytes,
    start: Index,
    byte_step: Index,
    pixel: cython.int,
    output: cython.restrict[Words],
    output_index: Index,
    count: Index,
) -> cython.void:
    """Unpack `pixel` 1, 2 or 3 of each group. Its two bytes fit 32 bits, so this vectorises."""
    low_shift: cython.int = 32 - 6 * pixel
    for index in range(count):
        word: Word32 = load_word32(row, start + pixel + index * byte_step)
        output[output_index + index] = (word & 0xFF) << 2 | word >> low_shift & 3


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _get_start_byte(is_packed: cython.bint, x: Index) -> Index:
    return x // 4 * 5 if is_packed else x * 2


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _get_end_byte(is_packed: cython.bint, x: Index) -> Index:
    return _get_start_byte(is_packed, x) + (5 if is_packed else 2)

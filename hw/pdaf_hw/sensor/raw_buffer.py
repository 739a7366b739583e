"""Reads lattices of pixels from a raw Bayer buffer, without unpacking the whole frame."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, gcd, isqrt
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_kernels import unpack_lattices
from pdaf_hw.window import Window

Bytes = NDArray[np.uint8]

IMAGE_PITCH = 4
"""The distance, in sensor pixels, between the imaging pixels that contrast is measured on."""
MIN_IMAGE_SIDE = 32
MIN_DECIMATED_PIXELS = 37_500

_NO_OFFSET = ((0, 0),)


@dataclass(frozen=True)
class Lattice:
    """Evenly spaced sensor pixels, from (`x`, `y`) in the unflipped image."""

    x: int
    y: int
    step_x: int
    step_y: int
    columns: int
    rows: int

    def decimate(self) -> "Lattice":
        """Return the sparsest sub-lattice that keeps `MIN_DECIMATED_PIXELS`."""
        step = isqrt(self.columns * self.rows // MIN_DECIMATED_PIXELS)
        if step <= 1:
            return self
        steps = self.step_x * step, self.step_y * step
        return Lattice(self.x, self.y, *steps, ceil(self.columns / step), ceil(self.rows / step))


@lru_cache
def _get_tile_lattice(layout: Layout, window: Window) -> Lattice:
    rows, columns = layout.get_tile_slices(window)
    x = layout.origin[0] + columns.start * layout.tile[0]
    y = layout.origin[1] + rows.start * layout.tile[1]
    return Lattice(x, y, *layout.tile, columns.stop - columns.start, rows.stop - rows.start)


def get_pd_lattices(layout: Layout, window: Window) -> list[Lattice]:
    """Return one lattice for each plane in `window`: the left sites, then the right."""
    tiles = _get_tile_lattice(layout, window)
    return [
        Lattice(tiles.x + x, tiles.y + y, *layout.tile, tiles.columns, tiles.rows)
        for x, y in layout.left + layout.right
    ]


def get_image_lattice(module: Module, window: Window, bayer: str = "RGGB") -> Lattice:
    """Return pixels of one colour in `window`: clear of the PD sites and green, if possible."""
    return _get_image_lattice(module.sensor, module.layout, window, bayer)


@lru_cache
def _get_image_lattice(
    sensor: tuple[int, int], layout: Layout | None, window: Window, bayer: str
) -> Lattice:
    x, y = _select_image_origin(layout, bayer)
    width, height = sensor
    rows, columns = window.get_cell_slices(
        width // IMAGE_PITCH, height // IMAGE_PITCH, MIN_IMAGE_SIDE
    )
    return Lattice(
        x + columns.start * IMAGE_PITCH,
        y + rows.start * IMAGE_PITCH,
        IMAGE_PITCH,
        IMAGE_PITCH,
        columns.stop - columns.start,
        rows.stop - rows.start,
    )


@lru_cache(maxsize=16)
def _select_image_origin(layout: Layout | None, bayer: str) -> tuple[int, int]:
    def compute_cost(origin: tuple[int, int]) -> tuple[bool, bool]:
        is_on_site = layout is not None and any(
            all(
                (layout.origin[axis] + site[axis] - origin[axis])
                % gcd(layout.tile[axis], IMAGE_PITCH)
                == 0
                for axis in (0, 1)
            )
            for site in layout.left + layout.right
        )
        return is_on_site, bayer[origin[1] % 2 * 2 + origin[0] % 2] != "G"

    return min(((x, y) for y in range(IMAGE_PITCH) for x in range(IMAGE_PITCH)), key=compute_cost)


@dataclass(frozen=True)
class RawFormat:
    """How a buffer stores its pixels: CSI-2 packed RAW10, or little-endian 16-bit words."""

    width: int
    height: int
    stride: int
    packed: bool
    spare_bits: int = 0
    """Unused low bits of a left-aligned word."""
    bayer: str = "RGGB"
    """The colour order of the unflipped image."""
    hflip: bool = False
    vflip: bool = False
    uncached: bool = False
    """Each access goes to DRAM, so the needed span of a row is copied before it is unpacked."""

    @classmethod
    def parse(cls, name: str, module: Module, stride: int | None = None) -> Self:
        """Return the format of libcamera's `name`, such as SRGGB10_CSI2P or SRGGB16.

        Raises `InputError` if `name` is not supported or `stride`, in bytes, is too small.
        """
        match = re.fullmatch(r"S(RGGB|GRBG|GBRG|BGGR)(10_CSI2P|10|12|14|16)", name.upper())
        if not match:
            raise InputError(
                f"raw format '{name}' is not supported",
                "use SRGGB10_CSI2P, or SRGGB10, 12, 14 or 16, in any Bayer order",
            )
        bayer, storage = match.groups()
        width, height = module.sensor
        packed = storage == "10_CSI2P"
        row_bytes = -(-width // 4) * 5 if packed else width * 2
        if stride is not None and stride < row_bytes:
            raise InputError(f"stride {stride} is too small: a row of {name} takes {row_bytes}")
        spare_bits = 16 - module.white_level.bit_length() if storage == "16" else 0
        return cls(width, height, stride or row_bytes, packed, spare_bits, bayer)

    @property
    def frame_bytes(self) -> int:
        return self.stride * self.height

    def validate_size(self, byte_count: int) -> None:
        """Raise `InputError` unless `byte_count` is the size of one frame."""
        if byte_count != self.frame_bytes:
            has_padding = byte_count % self.height == 0 and byte_count > self.frame_bytes
            raise InputError(
                f"the frame has {byte_count} bytes, but {self.width}x{self.height} with stride "
                f"{self.stride} takes {self.frame_bytes}",
                f"is the stride {byte_count // self.height}?" if has_padding else None,
            )

    def write(self, buffer: Bytes, lattice: Lattice, pixels: Pixels) -> None:
        """Store `pixels` at `lattice` in `buffer`, as [row, byte]. Flips are not applied."""
        rows = buffer.reshape(self.height, self.stride)[lattice.y :: lattice.step_y][: lattice.rows]
        if not self.packed:
            words = rows[:, : 2 * self.width].view("<u2")[:, lattice.x :: lattice.step_x]
            words[:, : lattice.columns] = pixels << self.spare_bits
            return
        period = 4 // gcd(lattice.step_x, 4)
        for first in range(min(period, lattice.columns)):
            values = pixels[:, first::period]
            group, index = divmod(lattice.x + first * lattice.step_x, 4)
            high, low = (
                rows[:, 5 * group + byte :: lattice.step_x * period // 4 * 5][:, : values.shape[1]]
                for byte in (index, 4)
            )
            high[:] = values >> 2
            low[:] = low & (0xFF ^ 3 << 2 * index) | (values & 3) << 2 * index


class RawFrame(Frame):
    """A frame in a C-contiguous raw buffer. Closing it calls `release`, to requeue the buffer.

    Each read passes over the buffer once, in address order, and is safe in any thread.
    Raises `InputError` if `buffer` is not the size of one frame.
    """

    def __init__(
        self,
        buffer: Bytes,
        raw_format: RawFormat,
        module: Module,
        sequence: int = 0,
        timestamp_ns: int = 0,
        *,
        exposure_ns: int | None = None,
        readout_ns: int | None = None,
        grid: PhaseGrid | None = None,
        release: Callable[[], None] | None = None,
    ):
        raw_format.validate_size(buffer.size)
        self._buffer: Bytes | None = buffer
        self.format = raw_format
        self.module = module
        self.sequence = sequence
        self.timestamp_ns = timestamp_ns
        self.exposure_ns = exposure_ns
        self.readout_ns = readout_ns
        self._grid = grid
        self._release = release

    def read_planes(self, window: Window) -> Pixels | None:
        if (layout := self.module.layout) is None:
            return None
        tiles = _get_tile_lattice(layout, window)
        pixels = self._unpack([(tiles, layout.left + layout.right)])
        return pixels.reshape(2, -1, tiles.rows, tiles.columns)

    def read_grid(self) -> PhaseGrid | None:
        return self._grid

    def read_image(self, window: Window) -> Pixels:
        return self._read_lattice(get_image_lattice(self.module, window, self.format.bayer))

    def read_decimated_image(self, window: Window) -> Pixels:
        lattice = get_image_lattice(self.module, window, self.format.bayer)
        return self._read_lattice(lattice.decimate())

    def read_planes_and_image(self, window: Window) -> tuple[Pixels | None, Pixels]:
        if (layout := self.module.layout) is None:
            return None, self.read_decimated_image(window)
        tiles = _get_tile_lattice(layout, window)
        image = get_image_lattice(self.module, window, self.format.bayer).decimate()
        pixels = self._unpack([(image, _NO_OFFSET), (tiles, layout.left + layout.right)])
        image_size = image.rows * image.columns
        return (
            pixels[image_size:].reshape(2, -1, tiles.rows, tiles.columns),
            pixels[:image_size].reshape(image.rows, image.columns),
        )

    def read(self, lattices: Sequence[Lattice]) -> Pixels:
        """Return the pixels of `lattices`, which have one size, as [lattice, row, column]."""
        pixels = self._unpack([(lattice, _NO_OFFSET) for lattice in lattices])
        return pixels.reshape(len(lattices), lattices[0].rows, lattices[0].columns)

    def close(self) -> None:
        release, self._release, self._buffer = self._release, None, None
        if release:
            release()

    def _read_lattice(self, lattice: Lattice) -> Pixels:
        return self._unpack([(lattice, _NO_OFFSET)]).reshape(lattice.rows, lattice.columns)

    def _unpack(self, requests: Sequence[tuple[Lattice, Sequence[tuple[int, int]]]]) -> Pixels:
        if (buffer := self._buffer) is None:
            raise RuntimeError("the frame is closed")
        return unpack_lattices(buffer, self.format, requests)

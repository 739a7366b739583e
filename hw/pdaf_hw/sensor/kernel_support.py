"""The types and memory operations of `raw_kernels.py`, when it is interpreted.

In the compiled kernel, `raw_kernels.pxd` replaces each flat array below with a pointer.
"""

import warnings
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Index: TypeAlias = int
Word32: TypeAlias = int
Word64: TypeAlias = int
Bytes: TypeAlias = NDArray[np.uint8]
Words: TypeAlias = NDArray[np.uint16]
Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = list[int]

warnings.warn(
    "the kernel of pdaf_hw is not compiled and will be very slow; run `pip install -e .`",
    RuntimeWarning,
    stacklevel=2,
)


def view_bytes(array: NDArray[Any], count: Index) -> Bytes:
    """Return the first `count` items of the C-contiguous `array`, flattened."""
    return array.reshape(-1)[:count]


def view_words(array: NDArray[Any], count: Index) -> Words:
    return array.reshape(-1)[:count]


def view_floats(array: NDArray[Any], count: Index) -> Floats:
    return array.reshape(-1)[:count]


def allocate_bytes(arena: list[object], count: Index) -> Bytes:
    """Return `count` zeros, which stay valid as long as `arena` does."""
    return np.zeros(count, np.uint8)


def allocate_indices(arena: list[object], count: Index) -> Indices:
    return [0] * count


def copy_bytes(output: Bytes, source: Bytes, start: Index, count: Index) -> None:
    """Copy `count` bytes from index `start` of `source` to the beginning of `output`."""
    output[:count] = source[start : start + count]


def prefetch_byte(source: Bytes, index: Index) -> None:
    """Hint that the cache line of `source[index]` will be read soon. It has no visible effect."""


def load_word32(source: Bytes, start: Index) -> Word32:
    """Return the four bytes from index `start` as a little-endian integer."""
    return int(source[start : start + 4].view("<u4")[0])


def load_word64(source: Bytes, start: Index) -> Word64:
    """Return the eight bytes from index `start` as a little-endian integer."""
    return int(source[start : start + 8].view("<u8")[0])

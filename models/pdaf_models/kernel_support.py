"""The types and memory operations of the `*_kernels.py` modules, when they are interpreted.

In a compiled kernel, `kernel_support.pxd` replaces each flat array below with a pointer. A pointer
does not keep its array alive, so a kernel holds a reference to every array that it views.
"""

import warnings
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Index: TypeAlias = int
Float32: TypeAlias = float
Floats: TypeAlias = NDArray[np.float32]
FloatBlock: TypeAlias = list[float]
"""32 floats on the stack."""
Words: TypeAlias = NDArray[np.uint16]
Integers: TypeAlias = NDArray[np.int32]

warnings.warn(
    "the kernels of pdaf_models are not compiled and will be very slow; run `pip install -e .`",
    RuntimeWarning,
    stacklevel=2,
)


def _view_buffer(array: NDArray[Any], code: str, count: Index) -> NDArray[Any]:
    """Return `array` flattened. It must be C-contiguous, with `count` items of type `code`."""
    if not (array.flags.c_contiguous and array.dtype.char == code and array.size >= count):
        raise ValueError(f"expected {count} items of type {code}, got {array!r}")
    return array.reshape(-1)[:count]


def view_floats(array: NDArray[Any], count: Index) -> Floats:
    return _view_buffer(array, "f", count)


def view_words(array: NDArray[Any], count: Index) -> Words:
    return _view_buffer(array, "H", count)


def view_integers(array: NDArray[Any], count: Index) -> Integers:
    return _view_buffer(array, "i", count)


def allocate_floats(arena: list[object], count: Index) -> Floats:
    """Return `count` zeros, which stay valid as long as `arena` does."""
    return np.zeros(count, np.float32)


def advance(values: Floats, offset: Index) -> Floats:
    """Return a view of `values` that starts at `offset`, which is not negative."""
    return values[offset:]

"""The array types that the kernels accept."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def convert_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` C-contiguous, as uint16 if they are so already and otherwise as float32."""
    return np.ascontiguousarray(pixels, np.uint16 if pixels.dtype.char == "H" else np.float32)

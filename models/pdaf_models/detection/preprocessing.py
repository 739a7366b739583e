"""Input checks and resampling that the detectors share."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pdaf_models.errors import ModelInputError

Floats = NDArray[np.float32]

MAX_MODEL_BYTES = 2 << 30


def check_model_size(path: Path) -> None:
    """Raise `ModelInputError` if the file is too large, and `OSError` if it is missing."""
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise ModelInputError(f"{path} is over the limit of {MAX_MODEL_BYTES >> 30} GiB")


def resize_to_rgb(image: Floats, scale: float) -> Floats:
    """Return `image`, given as [y, x, 1 or 3 channels], scaled by `scale` and with 3 channels."""
    size = max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1)
    method = Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR
    channels = [
        np.asarray(Image.fromarray(np.ascontiguousarray(channel, np.float32)).resize(size, method))
        for channel in np.moveaxis(image, 2, 0)
    ]
    return np.broadcast_to(np.stack(channels, axis=2), (*size[::-1], 3))

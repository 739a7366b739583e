"""Detection of infrared illumination, under which a NoIR module's phase data are invalid.

All three colour filters transmit infrared, so it makes the raw channels nearly equal. The ratio
and the area threshold are those of libcamera's `check_for_ir`.
"""

import numpy as np
from numpy.typing import ArrayLike

MAX_CHANNEL_RATIO = 1.25
MIN_NEUTRAL_FRACTION = 0.5
INFRARED_WARNING = "the phase grid is ignored under infrared illumination"


def is_infrared_illuminated(channels: ArrayLike) -> bool:
    """`channels` is [colour, region]: raw signal above the black level, before white balance."""
    signal = np.asarray(channels, np.float32)
    is_neutral = signal.max(axis=0) < MAX_CHANNEL_RATIO * signal.min(axis=0)
    return bool(is_neutral.mean() > MIN_NEUTRAL_FRACTION)

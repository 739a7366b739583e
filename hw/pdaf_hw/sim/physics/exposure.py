"""The time interval in which each row of one rolling-shutter frame is exposed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.sim.physics.voice_coil import LensTrajectory


@dataclass(frozen=True, eq=False)
class Exposure:
    """The row at fraction f of the height is exposed until `timestamp_ns + f * readout_ns`."""

    timestamp_ns: int
    exposure_ns: int
    readout_ns: int
    lens: LensTrajectory
    scene_time_s: float = 0.0
    """The time of the scene's motion at `timestamp_ns`."""

    def sample_rows(
        self, row_fractions: NDArray[np.float64], sample_count: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Split each row's exposure into `sample_count` equal intervals.

        Return each interval's central scene time in seconds and its mean lens code, both as
        [sample, row, 1].
        """
        offsets_ns = np.linspace(-self.exposure_ns, 0, sample_count + 1)[:, None, None]
        edges_s = (offsets_ns + row_fractions[:, None] * self.readout_ns) / 1e9
        codes = self.lens.compute_mean_codes(self.timestamp_ns, edges_s[:-1], edges_s[1:])
        return self.scene_time_s + (edges_s[:-1] + edges_s[1:]) / 2, codes

    @property
    def centre_time_s(self) -> float:
        """The scene time at the middle of the centre row's exposure."""
        return self.scene_time_s + (self.readout_ns - self.exposure_ns) / 2e9

    def compute_mean_code(self) -> float:
        """Return the mean lens position during the exposure of the centre row."""
        return float(self.sample_rows(np.array([0.5]), 1)[1].item())

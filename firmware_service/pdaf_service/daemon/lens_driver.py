"""The focus loop's lens: its moves, their settling, its link counters and parking."""

import contextlib
import logging
import math
import time

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame, Lens
from pdaf_hw.serial_lens import SerialLens

log = logging.getLogger(__name__)

PARK_STEP_COUNT = 64
"""Over the whole range, as the kernel's lens drivers ramp."""
PARK_STEP_S = 0.004


class LensDriver:
    """Times are on the camera's clock."""

    def __init__(self) -> None:
        self.lens: Lens | None = None
        self._retry_count = self._crc_error_count = 0
        self._settled_ns = 0
        self._frames_since_move = 0

    def get_link_counts(self) -> tuple[int, int]:
        """Return the retries and the damaged lines on the serial link, over all connections."""
        lens = self.lens
        if not isinstance(lens, SerialLens):
            return self._retry_count, self._crc_error_count
        return self._retry_count + lens.retries, self._crc_error_count + lens.crc_errors

    def start_settling(self, profile: Profile, sent_ns: int) -> None:
        """Note a move that the lens acknowledged at `sent_ns`."""
        self._settled_ns = sent_ns + round((profile.settle_ms + profile.lens_latency_ms) * 1e6)
        self._frames_since_move = 0

    def get_settled_code(self, now_ns: int) -> int | None:
        """Return the code at which the lens is at rest, or None while it settles."""
        return self.lens.position if self.lens and now_ns >= self._settled_ns else None

    def register_frame(self, frame: Frame, profile: Profile) -> bool:
        """Count `frame`, and return whether the lens had settled before its exposure began."""
        self._frames_since_move += 1
        if frame.exposure_ns is None:
            return self._frames_since_move > profile.frame_delay + 1
        return frame.timestamp_ns - frame.exposure_ns >= self._settled_ns

    def park_lens(self, profile: Profile, limits: tuple[int, int], dioptres: float) -> None:
        """Ramp the lens to `dioptres`, within `limits`, so that it does not hit its end stop."""
        if self.lens is None:
            return
        low, high = limits
        start, end = (
            min(max(code, low), high)
            for code in (self.lens.position, profile.get_code_at(dioptres))
        )
        travel_fraction = abs(end - start) / (profile.lens_range[1] - profile.lens_range[0])
        step_count = max(math.ceil(travel_fraction * PARK_STEP_COUNT), 1)
        try:
            for step in range(1, step_count + 1):
                self.lens.move(round(start + (end - start) * step / step_count))
                time.sleep(PARK_STEP_S)
        except OSError as error:
            log.warning("could not park the lens: %s", error)

    def close_lens(self) -> None:
        counts, lens = self.get_link_counts(), self.lens
        self.lens, (self._retry_count, self._crc_error_count) = None, counts
        if lens:
            with contextlib.suppress(OSError):
                lens.close()

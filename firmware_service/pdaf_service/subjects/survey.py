"""Ranks the subjects at the start of a cycle, independently of where the lens starts.

A fine texture far from focus reads like a blank wall, and a cell on a depth edge reads as
whichever side is sharper. So unless the first frame is decisive, it is discarded, and the windows
are measured from three fixed lens positions that leave no depth far from focus.
"""

import math
from collections.abc import Sequence

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_hw.devices import Frame
from pdaf_service.subjects.depth_map import (
    CellLayout,
    DefocusMap,
    compute_evidence,
    measure_defocus_map,
)
from pdaf_service.subjects.ranking import Ranking, rank_subjects
from pdaf_service.subjects.selection import Priority

PROBE_FRACTIONS = (1 / 6, 1 / 2, 5 / 6)
"""Of the search range."""
MAX_FRAMES_PER_PROBE = 12
"""The frame after this many is measured even if a move is still reported as pending."""
CANDIDATE_GAINS = tuple(sign * 2 ** (step / 3) for sign in (1, -1) for step in range(-4, 5))
MIN_GAIN_EVIDENCE = 10.0
"""The log likelihood by which a gain must beat its opposite sign to be adopted."""


class Surveyor:
    """Call `update` with each frame until `probe_code` is None, for the survey's ranking."""

    def __init__(self, pipeline: ObservationPipeline):
        self._pipeline = pipeline
        self.limits = pipeline.profile.lens_range
        self.near_direction = math.copysign(1, pipeline.profile.codes_per_dioptre)
        self.probe_code: int | None = None
        self._gain = 1.0 if pipeline.profile.dcc_measured else None
        """Measured over true defocus. A nominal DCC's size and sign come from the probes."""
        self._remaining_codes: list[int] = []
        self._maps: list[DefocusMap] = []
        self._pending_frame_count = 0

    def cancel(self) -> None:
        """Abandon a running survey."""
        self.probe_code = None

    def rank_frame(
        self, frame: Frame, lens_code: float, layout: CellLayout, priority: Priority
    ) -> Ranking | None:
        """Return the ranking from this frame alone, which was exposed at `lens_code`."""
        defocus_map = measure_defocus_map(self._pipeline, frame, layout, lens_code)
        return self._rank_maps([defocus_map], layout, priority)

    def update(
        self,
        frame: Frame,
        lens_code: float,
        move_pending: bool,
        layout: CellLayout,
        priority: Priority,
    ) -> Ranking | None:
        """Start or continue a survey. Returns None while probing, or if nothing has a depth."""
        if self.probe_code is None:
            ranking = self.rank_frame(frame, lens_code, layout, priority)
            if self._gain and ranking and ranking.is_decisive and not move_pending:
                return ranking
            self._maps, self._remaining_codes = [], self._plan_probes(lens_code)
        elif move_pending and self._pending_frame_count < MAX_FRAMES_PER_PROBE:
            self._pending_frame_count += 1
            return None
        else:
            latest = measure_defocus_map(self._pipeline, frame, layout, lens_code)
            # A moved window keeps its cells, but a resized one may not.
            self._maps = [item for item in self._maps if item.error.size == latest.error.size]
            self._maps.append(latest)
        self._pending_frame_count = 0
        self.probe_code = self._remaining_codes.pop(0) if self._remaining_codes else None
        if self.probe_code is not None:
            return None
        if not self._pipeline.profile.dcc_measured:
            self._gain = _estimate_gain(self._maps) or self._gain
        return self._rank_maps(self._maps, layout, priority)

    def _plan_probes(self, lens_code: float) -> list[int]:
        """Start at the closer end, so that the lens crosses the range in one direction."""
        low, high = (
            min(max(code, self.limits[0]), self.limits[1])
            for code in self._pipeline.profile.focus_range
        )
        codes = {round(low + fraction * (high - low)) for fraction in PROBE_FRACTIONS}
        return sorted(codes, reverse=lens_code > (low + high) / 2)

    def _rank_maps(
        self, maps: Sequence[DefocusMap], layout: CellLayout, priority: Priority
    ) -> Ranking | None:
        evidence = compute_evidence(maps, self._gain or 1.0)
        return rank_subjects(layout, evidence, priority, self.near_direction)


def _estimate_gain(maps: Sequence[DefocusMap]) -> float | None:
    """Return the gain at which the probes agree best on each cell's depth, if they show one."""
    totals = {
        gain: float(compute_evidence(maps, gain).max(axis=1).sum()) for gain in CANDIDATE_GAINS
    }
    best = max(totals, key=totals.__getitem__)
    opposite = max(total for gain, total in totals.items() if gain * best < 0)
    return best if totals[best] - opposite >= MIN_GAIN_EVIDENCE else None

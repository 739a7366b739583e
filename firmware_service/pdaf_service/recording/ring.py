"""The recorder's most recent steps, in segments that each start with a snapshot."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from pdaf_service.controller import State
from pdaf_service.recording.capture import CapturedStep
from pdaf_service.recording.mcap_io import Entry

MAX_LAST_CYCLE_STEPS = 300


@dataclass(slots=True)
class Segment:
    steps: list[CapturedStep] = field(default_factory=list)
    thumbnails: list[Entry] = field(default_factory=list)


class StepRing:
    """Holds at least the last `capacity` steps, and the last cycle before those.

    A bad lock may be older than the ring when somebody notices it. Not thread-safe.
    """

    def __init__(self, capacity: int):
        self.step_count = 0
        self._capacity = capacity
        self._segments: deque[Segment] = deque()
        self._last_cycle: list[Segment] = []
        self._was_scanning = False

    def add_step(self, step: CapturedStep) -> None:
        """Append `step`. The first one must have a snapshot."""
        if step.snapshot:
            self._segments.append(Segment())
        self._segments[-1].steps.append(step)
        self.step_count += 1
        while self.step_count - len(self._segments[0].steps) >= self._capacity:
            self._evict_segment()

    def add_thumbnail(self, entry: Entry) -> None:
        self._segments[-1].thumbnails.append(entry)

    def iterate_segments(self) -> Iterator[Segment]:
        yield from self._last_cycle
        yield from self._segments

    def _evict_segment(self) -> None:
        segment = self._segments.popleft()
        self.step_count -= len(segment.steps)
        # A cycle of one frame never reports `scanning`, but its snapshot does.
        was_started = (segment.steps[0].snapshot or {}).get("state") == State.SCANNING
        if was_started or any(step.result.state == State.SCANNING for step in segment.steps):
            if not self._was_scanning:
                self._last_cycle = []
            self._last_cycle.append(segment)
            while sum(len(item.steps) for item in self._last_cycle) > MAX_LAST_CYCLE_STEPS:
                del self._last_cycle[0]
        self._was_scanning = segment.steps[-1].result.state == State.SCANNING

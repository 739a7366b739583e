"""Chooses the one window that the engine measures. It does no I/O and reads no clock.

Three stages each refine the window of the one before: the configured windows, the subject that
the priority picks inside them, and the tracker that follows it. A detected subject replaces all
three. With one window, no priority and no tracking, no pixel is read.
"""

from collections.abc import Sequence

import numpy as np

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_hw.devices import Frame
from pdaf_hw.errors import InputError
from pdaf_hw.window import DEFAULT_WINDOW, MAX_WINDOW_COUNT, WeightedWindow, Window
from pdaf_service.subjects.depth_map import CellLayout
from pdaf_service.subjects.ranking import Ranking
from pdaf_service.subjects.selection import Priority, Selection, TrackingState
from pdaf_service.subjects.survey import Surveyor
from pdaf_service.subjects.tracker import TemplateTracker

MIN_MOVE_OVERLAP = 1 / 3
"""A window has moved, rather than been replaced, if this fraction of the larger one overlaps."""
REVIEW_INTERVAL_NS = 100_000_000
"""How often continuous mode checks its choice of subject."""
SWITCH_SCORE_RATIO = 1.5
"""A subject must outscore the current one by this factor to replace it."""
MIN_SWITCH_GAP_UNITS = 60.0
DEFAULT_HOLD_TIME_S = 0.3


def is_same_subject(first: Window, second: Window) -> bool:
    """Return whether `second` is `first` after a small move or change of size."""
    return first.compute_overlap_area(second) >= MIN_MOVE_OVERLAP * max(first.area, second.area)


class SubjectSelector:
    """Call `select` with every frame. `selection` is its latest result."""

    def __init__(self, pipeline: ObservationPipeline):
        self.pipeline = pipeline
        self.windows: tuple[WeightedWindow, ...] = (WeightedWindow(DEFAULT_WINDOW),)
        self.priority: Priority | None = None
        self.is_tracking_enabled = False
        self.hold_time_s = DEFAULT_HOLD_TIME_S
        """How long a new subject must persist, and how long a tracked one may be hidden."""
        self.selection = Selection(DEFAULT_WINDOW)
        self._enabled_windows: tuple[WeightedWindow, ...] = self.windows
        self._layout: CellLayout | None = None
        self._window_index = 0
        self._window = DEFAULT_WINDOW
        """The chosen subject's rectangle in `_enabled_windows[_window_index]`."""
        self._needs_survey = True
        self._surveyor = Surveyor(pipeline)
        self._review_timestamp_ns = 0
        self._challenge_timestamp_ns: int | None = None
        self._tracker: TemplateTracker | None = None
        self._detected_tracker: TemplateTracker | None = None
        self._is_change_pending = False

    def set_windows(self, windows: Sequence[WeightedWindow]) -> bool:
        """Set the focus windows; none means the default window.

        Returns True if this selects another subject, and False if the windows only moved.
        Raises `InputError` for more than 10 windows, or if every weight is 0.
        """
        if len(windows) > MAX_WINDOW_COUNT:
            raise InputError(f"at most {MAX_WINDOW_COUNT} windows may be set, got {len(windows)}")
        windows = tuple(windows) or (WeightedWindow(DEFAULT_WINDOW),)
        enabled = tuple(weighted for weighted in windows if weighted.weight > 0)
        if not enabled:
            raise InputError("at least one window must have a weight above 0")
        if windows == self.windows and not self._tracker:
            return False
        previous, tracker = self._enabled_windows, self._tracker
        self.windows, self._enabled_windows = windows, enabled
        self._layout = self._tracker = None
        is_moved = [weighted.weight for weighted in previous] == [w.weight for w in enabled]
        if is_moved:
            old, new = previous[self._window_index].window, enabled[self._window_index].window
            self._window = _map_window(self._window, old, new)
            is_moved = (
                is_same_subject(tracker.window, self._window)
                if tracker
                else is_same_subject(old, new)
            )
        if not is_moved:
            self._reset_choice()
        if self._detected_tracker:
            return False
        self.selection = Selection(self._window, tracking_state=self.selection.tracking_state)
        return not is_moved

    def set_priority(self, priority: Priority | None) -> None:
        """Set the rule for several depths. None keeps a single window whole."""
        if priority != self.priority:
            self.priority, self._tracker = priority, None
            self._reset_choice()

    def set_tracking(self, enabled: bool) -> None:
        """Enable or disable following the subject that the window shows in the next frame."""
        if self._tracker and not enabled:
            self._is_change_pending |= not is_same_subject(self._tracker.window, self._window)
            self._tracker = None
        self.is_tracking_enabled = enabled

    def set_limits(self, low_code: int, high_code: int) -> None:
        """Keep `Selection.probe_code` inside these lens codes."""
        if (low_code, high_code) != self._surveyor.limits:
            self._surveyor.limits = low_code, high_code
            self._surveyor.cancel()

    def set_detected_subject(self, tracker: TemplateTracker | None, is_new: bool) -> None:
        """Focus on `tracker`'s subject instead of the windows, or with None return to them."""
        self._detected_tracker = tracker
        self._is_change_pending |= is_new
        if tracker is None and is_new:
            self._tracker = None
            self._reset_choice()

    def restart(self) -> None:
        """Select the subject again in the next cycle. One that is being tracked is kept."""
        if self._tracker and self._tracker.state == TrackingState.TRACKING:
            return
        self._tracker, self._needs_survey = None, True
        self._surveyor.cancel()

    def select(
        self,
        frame: Frame,
        lens_code: float,
        is_scanning: bool,
        move_pending: bool = False,
        is_continuous: bool = False,
    ) -> Selection:
        """Return the window to measure in `frame`, which was exposed at `lens_code`.

        `move_pending` means that the lens has not reached its last command in this frame.
        `is_continuous` allows a change of subject between cycles.
        """
        tracker = self._detected_tracker or self._tracker
        is_choosing = tracker is None and self._has_alternatives()
        if is_choosing and self._needs_survey and is_scanning:
            # The engine holds the lens from the first probe until it is told of a change.
            self._is_change_pending = True
            if (probe_code := self._run_survey(frame, lens_code, move_pending)) is not None:
                self.selection = Selection(self._window, probe_code=probe_code)
                return self.selection
        elif is_choosing:
            self._surveyor.cancel()
            if is_continuous:
                self._review_choice(frame, lens_code)
        if (
            tracker is None
            and self.is_tracking_enabled
            and not (is_choosing and self._needs_survey)
        ):
            black_level = self.pipeline.module.black_level
            tracker = self._tracker = TemplateTracker(self._window, black_level)
        window, state = self._window, TrackingState.OFF
        if tracker:
            was_lost = tracker.state == TrackingState.LOST
            tracker.update(frame, self.hold_time_s)
            window, state = tracker.window, tracker.state
            self._is_change_pending |= was_lost and state == TrackingState.TRACKING
        changed = self._is_change_pending and (is_scanning or is_continuous)
        self._is_change_pending = False
        last = self.selection
        is_same = last.window is window and last.tracking_state is state and last.probe_code is None
        if changed or last.changed or not is_same:
            self.selection = Selection(window, changed, state)
        return self.selection

    def _has_alternatives(self) -> bool:
        if self.priority is None and len(self._enabled_windows) == 1:
            return False
        return bool(self.pipeline.module.layout or self.pipeline.module.grid)

    def _get_layout(self) -> CellLayout:
        self._layout = self._layout or CellLayout(self.pipeline.module, self._enabled_windows)
        return self._layout

    def _get_priority(self) -> Priority:
        return self.priority or Priority.LARGEST

    def _reset_choice(self) -> None:
        self._needs_survey = True
        self._surveyor.cancel()
        self._apply_choice(None)

    def _apply_choice(self, ranking: Ranking | None) -> None:
        """Adopt the best subject. Without one, take the whole window of the highest weight."""
        self._challenge_timestamp_ns = None
        if ranking:
            self._window_index, self._window = ranking.window_index, ranking.window
            return
        layout = self._get_layout()
        weights = layout.get_weights(self._get_priority())
        self._window_index = int(np.bincount(layout.window_indices, weights).argmax())
        self._window = layout.windows[self._window_index]

    def _run_survey(self, frame: Frame, lens_code: float, move_pending: bool) -> int | None:
        layout, priority = self._get_layout(), self._get_priority()
        ranking = self._surveyor.update(frame, lens_code, move_pending, layout, priority)
        if self._surveyor.probe_code is None:
            self._apply_choice(ranking)
            self._needs_survey = False
            self._review_timestamp_ns = frame.timestamp_ns
        return self._surveyor.probe_code

    def _review_choice(self, frame: Frame, lens_code: float) -> None:
        """Without moving the lens, switch to a subject that has ranked first for the hold time."""
        if 0 <= frame.timestamp_ns - self._review_timestamp_ns < REVIEW_INTERVAL_NS:
            return
        self._review_timestamp_ns = frame.timestamp_ns
        layout = self._get_layout()
        ranking = self._surveyor.rank_frame(frame, lens_code, layout, self._get_priority())
        if ranking is None or not self._is_better_subject(ranking, layout):
            self._challenge_timestamp_ns = None
        elif self._challenge_timestamp_ns is None:
            self._challenge_timestamp_ns = frame.timestamp_ns
        elif abs(frame.timestamp_ns - self._challenge_timestamp_ns) > self.hold_time_s * 1e9:
            self._apply_choice(ranking)
            self._is_change_pending = True

    def _is_better_subject(self, ranking: Ranking, layout: CellLayout) -> bool:
        half_size = self._window.width / 2, self._window.height / 2
        is_inside = (np.abs(layout.centres - self._window.centre) < half_size).all(axis=1)
        best = ranking.clusters[0]
        current = max(ranking.clusters, key=lambda cluster: (cluster.cells & is_inside).sum())
        if not (current.cells & is_inside).any():
            return True
        if abs(best.position - current.position) < MIN_SWITCH_GAP_UNITS:
            return False
        return self.priority == Priority.NEAREST or best.score > SWITCH_SCORE_RATIO * current.score


def _map_window(window: Window, source: Window, target: Window) -> Window:
    """Return the part of `target` that corresponds to `window` inside `source`."""
    if window == source:
        return target
    scale_x, scale_y = target.width / source.width, target.height / source.height
    return Window.from_centre(
        target.x + (window.centre[0] - source.x) * scale_x,
        target.y + (window.centre[1] - source.y) * scale_y,
        window.width * scale_x,
        window.height * scale_y,
    )

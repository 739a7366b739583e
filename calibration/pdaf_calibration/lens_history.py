"""The one model of where the lens was during an exposure.

A rolling shutter exposes each row at another time, so a move can take effect part-way through a
window. The position of a frame is the mean commanded position over the exposure of the window's
rows. A frame without exposure times is placed by its sequence number and the profile's frame delay.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pdaf_calibration.profile import MAX_FRAME_DELAY, Profile
from pdaf_hw.devices import Frame
from pdaf_hw.window import DEFAULT_WINDOW, Window
from pdaf_models.tracking.response_kernels import (
    Moves,
    compute_exposed_fraction,
    compute_mean_positions,
    compute_motion_bound,
)

DEFAULT_INTERVAL_S = 1 / 30
ASSUMED_PROCESSING_NS = 3_000_000
"""From the end of readout until a move is sent, where the caller does not record the time."""
MIN_DURATION_FRAMES = 1e-3
MAX_EXTRA_DELAY_FRAMES = 3
MAX_MOVE_COUNT = 64
UNKNOWN_STEP_CODES = 1000.0
SETTLED_LOG_RATIO = math.log(25)
"""`settle_ms` is the time in which ringing decays to 4%."""


@dataclass(slots=True)
class Move:
    step: float
    """In codes; 0 if the previous position is unknown."""
    after_sequence: int | None
    sent_ns: int | None
    """Both are None until the next frame, if no frame has preceded the move."""
    max_size: float
    """A bound on the size of the step, in codes."""


@dataclass(slots=True)
class Exposure:
    """A window's exposure. Durations are in frame intervals."""

    time_s: float
    """Its midpoint, on the camera's clock."""
    interval_s: float
    duration: float
    row_span: float
    min_extra_delay: float
    """A lower extra delay would let a move precede its command."""
    next_move_lead: float
    """As `compute_exposed_fraction` takes it, for a move that answers this frame."""
    position: float
    """The last commanded position, in codes."""
    moves: Moves
    is_from_unknown: bool
    """The oldest of `moves` began at an unknown position."""

    def compute_position(self, extra_delay: float = 0.0) -> float:
        """Return the mean lens position in codes, for a lens `extra_delay` frames late."""
        return self.compute_positions((extra_delay,))[0] if self.moves else self.position

    def compute_positions(self, extra_delays: Sequence[float]) -> list[float]:
        """Return `compute_position` for each of `extra_delays`."""
        return compute_mean_positions(
            self.position, self.moves, self.duration, self.row_span, extra_delays
        )

    def compute_motion(self, extra_delay: float, settle_s: float) -> float:
        """Return a bound on the mean distance from `position`, ringing included, in codes."""
        decay = SETTLED_LOG_RATIO * self.interval_s / max(settle_s, 1e-6)
        return compute_motion_bound(self.moves, self.duration, self.row_span, extra_delay, decay)

    def compute_horizon_s(self, extra_delay: float) -> float:
        """Return the time from `time_s` to the exposures that the next move will affect."""
        lead, frames = self.next_move_lead - extra_delay + 1, 1.0
        while lead < self.duration + self.row_span:
            frames += 1 - compute_exposed_fraction(lead, self.duration, self.row_span)
            lead += 1
        return frames * self.interval_s


class LensCommandHistory:
    """The recent moves of a lens that rests at `position` codes."""

    def __init__(self, profile: Profile, position: float):
        self.position = position
        self._frame_delay = profile.frame_delay
        self._latency_s = profile.lens_latency_ms / 1000
        self._settle_s = profile.settle_ms / 1000
        self._moves: list[Move] = []
        self._interval_s = DEFAULT_INTERVAL_S
        self._sequence: int | None = None
        self._timestamp_ns = self._readout_ns = 0

    def record(self, position: float, sent_ns: int | None = None) -> Move:
        """Add a move to `position` codes. By default it directly follows the last frame."""
        if sent_ns is None and self._sequence is not None:
            sent_ns = self._timestamp_ns + self._readout_ns + ASSUMED_PROCESSING_NS
        step = position - self.position
        move = Move(step, self._sequence, sent_ns, abs(step))
        self._moves.append(move)
        del self._moves[:-MAX_MOVE_COUNT]
        self.position = position
        return move

    def reset(self, position: float) -> None:
        """Restart from a move to `position` codes, from an unknown position at an unknown time."""
        self.position, self._moves = position, [Move(0.0, None, None, UNKNOWN_STEP_CODES)]

    def get_exposure(self, frame: Frame, window: Window = DEFAULT_WINDOW) -> Exposure:
        """Return the exposure of `window` in `frame`. Call it for frames in order."""
        self._advance(frame)
        interval_s, moves = self._interval_s, []
        if frame.exposure_ns is None or frame.readout_ns is None:
            time_s, duration, row_span = frame.timestamp_ns / 1e9, 1.0, MIN_DURATION_FRAMES
            min_extra_delay = -float(self._frame_delay)
            next_move_lead = min_extra_delay + row_span
            for move in self._moves:
                lead = frame.sequence - (move.after_sequence or 0) + next_move_lead
                moves.append((move.step, lead, move.max_size))
        else:
            interval_ns = interval_s * 1e9
            duration = max(frame.exposure_ns / interval_ns, MIN_DURATION_FRAMES)
            row_span = max(window.height * frame.readout_ns / interval_ns, MIN_DURATION_FRAMES)
            end_ns = frame.timestamp_ns + round((window.y + window.height) * frame.readout_ns)
            time_s = end_ns / 1e9 - (duration + row_span) / 2 * interval_s
            min_extra_delay = -self._latency_s / interval_s
            next_move_ns = frame.timestamp_ns + frame.readout_ns + ASSUMED_PROCESSING_NS
            next_move_lead = (end_ns - next_move_ns) / interval_ns + min_extra_delay
            for move in self._moves:
                lead = (end_ns - (move.sent_ns or 0)) / interval_ns + min_extra_delay
                moves.append((move.step, lead, move.max_size))
        max_lead = duration + row_span + MAX_EXTRA_DELAY_FRAMES + 2 * self._settle_s / interval_s
        while moves and moves[0][1] > max_lead:
            del moves[0], self._moves[0]
        return Exposure(
            time_s,
            interval_s,
            duration,
            row_span,
            min_extra_delay,
            next_move_lead,
            self.position,
            moves,
            bool(moves) and moves[0][2] > abs(moves[0][0]),
        )

    def _advance(self, frame: Frame) -> None:
        if self._sequence is not None:
            frame_count = frame.sequence - self._sequence
            elapsed_ns = frame.timestamp_ns - self._timestamp_ns
            if frame_count < 0 or elapsed_ns < 0:  # the camera restarted, and so may its clock
                for move in self._moves:
                    move.after_sequence = move.sent_ns = None
            elif frame_count and 1e6 < elapsed_ns / frame_count < MAX_FRAME_DELAY * 1e9:
                self._interval_s = elapsed_ns / frame_count / 1e9
        self._sequence, self._timestamp_ns = frame.sequence, frame.timestamp_ns
        self._readout_ns = frame.readout_ns or 0
        for move in self._moves:
            if move.after_sequence is None:
                move.after_sequence = frame.sequence - 1
            if move.sent_ns is None:
                move.sent_ns = frame.timestamp_ns

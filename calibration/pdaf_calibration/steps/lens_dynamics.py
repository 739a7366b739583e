"""Frame delay, lens latency, settle time and hysteresis.

On a slope of the focus curve, contrast gives the lens position to a fraction of a code, with or
without PD pixels. The slope is sampled once into a lookup table, and moves are measured with it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.analysis.focus_curve import FocusCurve, FocusScan
from pdaf_calibration.profile import MAX_FRAME_DELAY, MAX_LENS_LATENCY_MS, Profile, ProfileFields
from pdaf_calibration.reporting.checks import Checklist
from pdaf_hw.devices import Frame
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_models.tracking.response_kernels import compute_exposed_fraction

WINDOW = DEFAULT_WINDOW
TABLE_SIZE = 13
STEP_FRACTION = 0.2
"""Of the travel: the length of the timed move."""
IMMEDIATE_STEP_COUNT, PHASED_STEP_COUNT = 5, 6
FRAMES_AFTER_DELAY = 8
SETTLED_FRACTION = 0.04
MAX_SETTLE_MS = 150.0
MAX_HYSTERESIS_FRACTION = 0.04
LATE_MOVES = "moves show late or not at all: check the lens driver, and the camera's buffering"


class StepSample(NamedTuple):
    """One frame after a move."""

    frame_number: int
    """Counted from the last frame before the move."""
    progress: float
    """The fraction of the move that the frame shows."""
    interval_ms: float
    lead_ms: float
    """From the command until the window's exposure ends. NaN without exposure times."""
    exposure_ms: float
    row_span_ms: float


@dataclass(frozen=True)
class StepResponse:
    """Arrays are [step, frame]."""

    times_ms: np.ndarray
    """From the command until the middle of the window's exposure."""
    progress: np.ndarray


class _ContrastPositionTable:
    """Maps contrast to the code that reaches it when moving toward focus, on one slope."""

    def __init__(self, positioner: LensPositioner, curve: FocusCurve, travel: float):
        self._camera, self._scan = positioner.camera, FocusScan(positioner.module, WINDOW)
        self.direction = 1 if curve.best_code > sum(positioner.lens.code_range) / 2 else -1
        distances = (curve.best_code - curve.codes) * self.direction
        half_width = max(float(distances[curve.contrast >= 0.5].max()), 0.03 * travel)
        offsets = np.geomspace(half_width / 4, half_width + STEP_FRACTION * travel, TABLE_SIZE)
        codes = positioner.scan_positions(
            curve.best_code - self.direction * offsets, self.direction
        )
        self._codes, contrasts = np.array([(code, self._capture_contrast(2)) for code in codes]).T
        self._contrasts = np.maximum.accumulate(contrasts)
        self.start_code = float(self._codes[0])
        self.end_code = round(curve.best_code - self.direction * half_width)

    def measure_position(self, frame: Frame) -> float:
        return float(np.interp(self._measure_contrast(frame), self._contrasts, self._codes))

    def capture_position(self, frame_count: int) -> float:
        return float(np.interp(self._capture_contrast(frame_count), self._contrasts, self._codes))

    def _capture_contrast(self, frame_count: int) -> float:
        total = 0.0
        for _ in range(frame_count):
            with self._camera.capture() as frame:
                total += self._measure_contrast(frame)
        return total / frame_count

    def _measure_contrast(self, frame: Frame) -> float:
        contrast = self._scan.measure_contrast(frame)
        return float(np.log(contrast.fine * contrast.coarse + 1e-24))


def measure_lens_dynamics(
    positioner: LensPositioner, curve: FocusCurve, profile: Profile, checks: Checklist
) -> tuple[ProfileFields, StepResponse]:
    """Measure the lens on the chart that gave `curve`, and give `positioner` the results."""
    positioner.set_timing(None)
    positioner.hysteresis_codes, positioner.position = 0.0, positioner.lens.position
    table = _ContrastPositionTable(positioner, curve, profile.travel_codes)
    fields, response = _measure_timing(positioner, table, checks)
    positioner.set_timing(profile.model_copy(update=fields))

    total = 0.0
    for direction in (table.direction, -table.direction) * 2:
        positioner.approach_position(table.end_code, direction)
        total -= table.capture_position(3) * direction
    hysteresis = max(total / 2, 0.0)
    checks.require_limit(
        "hysteresis",
        hysteresis,
        f"{hysteresis:.1f} codes",
        "lens sticks or has backlash: check for dirt or a rubbing barrel",
        high=round(MAX_HYSTERESIS_FRACTION * profile.travel_codes, 1),
    )
    positioner.hysteresis_codes = hysteresis
    return fields | {"hysteresis_codes": round(hysteresis, 2)}, response


def _measure_timing(
    positioner: LensPositioner, table: _ContrastPositionTable, checks: Checklist
) -> tuple[ProfileFields, StepResponse]:
    steps = [_record_step(positioner, table, 0.0) for _ in range(IMMEDIATE_STEP_COUNT)]
    frame_numbers, progress, intervals_ms, leads_ms, *_ = np.moveaxis(np.array(steps), 2, 0)
    if not np.median(progress[:, -1]) > 0.5:
        summary = f"no move shows within {progress.shape[1]} frames"
        checks.require_check("frame delay", False, summary, None, LATE_MOVES)
    first_frames = frame_numbers[np.arange(len(steps)), (progress > 0.5).argmax(axis=1)]
    delay = int(np.median(first_frames)) - 1
    text = f"{delay} frames still show the previous position"
    checks.require_limit("frame delay", delay, text, LATE_MOVES, high=MAX_FRAME_DELAY)
    # The ringing is the same in every step, so the variance between steps is noise.
    noise = float(progress[:, -FRAMES_AFTER_DELAY // 2 :].var(axis=0, ddof=1).mean() ** 0.5)
    tolerance, interval_ms = max(SETTLED_FRACTION, 4.5 * noise), float(np.median(intervals_ms))

    fields: ProfileFields = {"frame_delay": min(delay, MAX_FRAME_DELAY)}
    if np.isnan(leads_ms).any():
        times_ms, start_ms = frame_numbers * interval_ms, delay * interval_ms
    else:
        # Moves at other phases of the frame period sample the response between the exposures.
        waits_ms = np.arange(1, PHASED_STEP_COUNT + 1) / (PHASED_STEP_COUNT + 1) * interval_ms
        steps += [_record_step(positioner, table, wait_ms) for wait_ms in waits_ms]
        _, progress, _, leads_ms, exposures_ms, spans_ms = np.moveaxis(np.array(steps), 2, 0)
        times_ms = leads_ms - (exposures_ms + spans_ms) / 2
        start_ms = _fit_latency_ms(leads_ms, exposures_ms, spans_ms, progress)
        text = f"{start_ms:.1f} ms from a command until the lens moves"
        checks.require_limit("lens latency", start_ms, text, LATE_MOVES, high=MAX_LENS_LATENCY_MS)
        fields["lens_latency_ms"] = min(start_ms, MAX_LENS_LATENCY_MS)

    settle_ms = _find_settle_time_ms(times_ms - start_ms, progress, tolerance)
    checks.require_limit(
        "settle time",
        settle_ms,
        f"within {tolerance:.0%} of a move by {settle_ms:.0f} ms",
        "lens rings or creeps: check the driver's damping, and that the fixture is rigid",
        high=round(max(MAX_SETTLE_MS, 2 * interval_ms)),
    )
    return fields | {"settle_ms": round(settle_ms, 1)}, StepResponse(times_ms, progress)


def _record_step(
    positioner: LensPositioner, table: _ContrastPositionTable, wait_ms: float
) -> list[StepSample]:
    """Send the timed move `wait_ms` after a frame, and sample the frames that follow."""
    camera = positioner.camera
    positioner.approach_position(table.start_code, table.direction)
    with camera.capture() as frame:
        last_sequence, last_timestamp_ns = frame.sequence, frame.timestamp_ns
    camera.sleep_until(camera.get_time_ns() + round(wait_ms * 1e6))
    positioner.send_move(table.end_code)
    sent_ns = camera.get_time_ns()
    samples = []
    for _ in range(MAX_FRAME_DELAY + FRAMES_AFTER_DELAY):
        with camera.capture() as frame:
            distance = table.measure_position(frame) - table.start_code
            frame_number = frame.sequence - last_sequence
            interval_ms = (frame.timestamp_ns - last_timestamp_ns) / frame_number / 1e6
            times_ms = np.full(3, np.nan)
            if frame.exposure_ns is not None and frame.readout_ns is not None:
                end_ns = (
                    frame.timestamp_ns - sent_ns + (WINDOW.y + WINDOW.height) * frame.readout_ns
                )
                times_ms = np.array([end_ns, frame.exposure_ns, WINDOW.height * frame.readout_ns])
            progress = distance / (table.end_code - table.start_code)
            samples.append(StepSample(frame_number, progress, interval_ms, *times_ms / 1e6))
    return samples


def _fit_latency_ms(
    leads_ms: np.ndarray, exposures_ms: np.ndarray, spans_ms: np.ndarray, progress: np.ndarray
) -> float:
    """Return the latency with which the lens history's model best predicts `progress`."""
    candidates_ms = np.arange(0, 2 * MAX_LENS_LATENCY_MS, 0.5)
    predicted = np.vectorize(compute_exposed_fraction, otypes=[float])(
        leads_ms - candidates_ms[:, None, None],
        exposures_ms.clip(min=0.01),
        spans_ms.clip(min=0.01),
    )
    costs = np.square(predicted - progress.clip(0, 1)).sum(axis=(1, 2))
    return float(np.median(candidates_ms[costs <= costs.min() + 1e-6]))


def _find_settle_time_ms(times_ms: np.ndarray, progress: np.ndarray, tolerance: float) -> float:
    """Return the first sample time after which `progress` stays within `tolerance` of its end."""
    residuals = np.abs(progress - np.median(progress[:, -3:]))
    last_unsettled_ms = times_ms[residuals > tolerance].max(initial=0)
    return float(times_ms[times_ms > last_unsettled_ms + 1e-6].min(initial=times_ms.max()))

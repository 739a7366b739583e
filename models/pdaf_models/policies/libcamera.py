"""A baseline with the behaviour of the Raspberry Pi autofocus in libcamera, as of July 2025.

A proportional loop on phase runs while the pooled confidence is high enough. After a dropout, a
coarse and then a fine contrast scan take over, and two confident phase samples can end them early.

It runs on this project's phase estimator and contrast metric, so a comparison is of the control
alone. It differs from the original in three ways, all in its favour: contrast comes from the
current frame, no frames are skipped at the start, and the loop gain is relative to the profile's
DCC. A scene change is detected from brightness, in place of three colour channels.
"""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from pdaf_models.observation import PHASE_AND_CONTRAST, MeasurementFlags, Observation
from pdaf_models.policies.base import (
    Policy,
    PolicyOutput,
    State,
    TravelLimits,
    make_terminal_output,
)

CONTRAST_RATIO = 0.75
RETRIGGER_RATIO = 0.8
LOOP_CONFIDENCE = 8
"""The pooled confidence that the phase loop requires. It also sets the damping."""
CELL_CONFIDENCE = 16
"""The confidence that a grid cell requires, and that ends a scan early."""
MAX_CONFIDENCE = 512
MIN_SAME_SIGN_FRAMES = 4
EARLY_EXIT_STEPS = (-2.5, 3.0)
"""How far back from the last sample zero phase may lie, in scan steps."""
FINE_SAMPLE_COUNT = 3
PHASE = MeasurementFlags.PHASE | MeasurementFlags.GRID_CELLS


@dataclass(frozen=True)
class LibcameraTuning:
    """The defaults are libcamera's fast IMX708 tuning. Distances are in dioptres."""

    gain: float = 0.5
    """The fraction of the measured defocus that one update moves."""
    squelch: float = 0.125
    max_slew: float = 2.0
    coarse_step: float = 1.25
    fine_step: float = 0.0
    pdaf_frames: int = 16
    dropout_frames: int = 4
    step_frames: int = 4
    retrigger_frames: int = 8
    min_probability: float = 0.85
    """For PD pixels: the estimator's confidence that maps to `LOOP_CONFIDENCE`."""
    max_error_units: float | None = None
    """For PD pixels: if set, the estimated error that maps to `LOOP_CONFIDENCE` instead."""
    grid_confidence_scale: float = 1.0


_STOCK = LibcameraTuning()
PRESETS = {
    "libcamera": replace(_STOCK, squelch=0.015, max_error_units=28),
    "libcamera-stock": _STOCK,
    "libcamera-normal": replace(
        _STOCK,
        gain=0.8 * _STOCK.gain,
        max_slew=1.5,
        coarse_step=1.0,
        fine_step=0.25,
        pdaf_frames=20,
        dropout_frames=6,
        step_frames=5,
        retrigger_frames=10,
    ),
}
"""`libcamera` is retuned on the training scenes; the others keep libcamera's fast and normal."""


class Stage(StrEnum):
    PHASE_LOOP = "phase loop"
    REVERSIBLE_SCAN = "reversible coarse scan"
    COARSE_SCAN = "coarse scan"
    FINE_SCAN = "fine scan"
    SETTLING = "settling"
    DONE = "done"


@dataclass(frozen=True)
class Sample:
    position: float
    contrast: float
    brightness: float
    defocus: float
    confidence: float
    """On the scale of the IMX708's grid."""


@dataclass
class LibcameraCycle:
    """Positions are in normalised lens units."""

    limits: TravelLimits
    is_continuous: bool
    position: float
    """The commanded position, which follows `target` at the maximum slew rate."""
    target: float
    wait_frames: int
    stage: Stage = Stage.PHASE_LOOP
    state: State = State.SCANNING
    dropout_count: int = 0
    same_sign_count: int = 0
    previous_defocus: float = 0.0
    reference_contrast: float = 0.0
    reference_brightness: float = 0.0
    stable_count: int = 0
    """Frames since the scene last changed; 0 if it has not changed."""
    scan_step: float = 0.0
    samples: list[Sample] = field(default_factory=list)
    """Of the current pass of a scan."""
    max_contrast: float = 0.0
    """Of the current pass."""
    min_contrast: float | None = None
    """Of all passes."""


class LibcameraPolicy(Policy[LibcameraCycle]):
    state_type = LibcameraCycle
    initial_measurements = PHASE
    max_frames = 300

    def __init__(self, tuning: LibcameraTuning, units_per_dioptre: float):
        self._tuning, self._units_per_dioptre = tuning, units_per_dioptre

    def start(self, position: float, limits: TravelLimits) -> LibcameraCycle:
        return LibcameraCycle(limits, False, position, position, self._tuning.pdaf_frames)

    def start_continuous(self, position: float, limits: TravelLimits) -> LibcameraCycle:
        return LibcameraCycle(limits, True, position, position, 0)

    def step(self, cycle: LibcameraCycle, observation: Observation) -> PolicyOutput:
        contrast = observation.contrast
        levels = (contrast.coarse, contrast.brightness) if contrast else (0.0, 0.0)
        sample = Sample(cycle.target, *levels, *self._pool_phase(observation))
        is_same_sign = sample.defocus * cycle.previous_defocus > 0
        cycle.same_sign_count = cycle.same_sign_count + 1 if is_same_sign else 1
        cycle.previous_defocus = sample.defocus

        if cycle.stage != Stage.PHASE_LOOP:
            self._advance_scan(cycle, sample)
        elif sample.confidence >= LOOP_CONFIDENCE:
            self._advance_phase_loop(cycle, sample)
        else:
            self._handle_dropout(cycle, sample)

        max_move = self._tuning.max_slew * self._units_per_dioptre
        cycle.target = cycle.limits.clip(cycle.target)
        cycle.position = min(
            max(cycle.target, cycle.position - max_move), cycle.position + max_move
        )
        if cycle.stage == Stage.DONE:
            reason = "contrast scan" if cycle.scan_step else "phase loop"
            return make_terminal_output(cycle.position, cycle.state == State.FOCUSED, reason)
        state = cycle.state if cycle.is_continuous else State.SCANNING
        return PolicyOutput(
            cycle.position, _select_measurements(cycle), state, reason=str(cycle.stage)
        )

    def _pool_phase(self, observation: Observation) -> tuple[float, float]:
        """Return the window's defocus in units, and its confidence on the grid's scale."""
        tuning = self._tuning
        if observation.grid_cells:
            defocus, confidence = np.array(observation.grid_cells, float).T
            confidence *= tuning.grid_confidence_scale
            weights = np.minimum(confidence, MAX_CONFIDENCE) - CELL_CONFIDENCE / 2
            weights[confidence < CELL_CONFIDENCE] = 0
            if weights.mean() < 1:
                return 0.0, 0.0
            return float(np.average(defocus, weights=weights)), float(weights.mean())
        if observation.features is None:
            return 0.0, 0.0
        if tuning.max_error_units:
            ratio = tuning.max_error_units / max(observation.get_feature("error"), 1e-6)
        else:
            ratio = _compute_odds(observation.confidence) / _compute_odds(tuning.min_probability)
        return observation.defocus, min(LOOP_CONFIDENCE * ratio, MAX_CONFIDENCE)

    def _advance_phase_loop(self, cycle: LibcameraCycle, sample: Sample) -> None:
        tuning = self._tuning
        move, squelch = tuning.gain * sample.defocus, tuning.squelch * self._units_per_dioptre
        if cycle.is_continuous:
            move *= sample.confidence / (sample.confidence + LOOP_CONFIDENCE)
            if cycle.same_sign_count >= MIN_SAME_SIGN_FRAMES:
                self._apply_move(cycle, move * min(abs(move) / squelch, 1) ** 2)
        else:
            if cycle.wait_frames < tuning.step_frames:
                move = 0.0
            elif abs(move) < squelch:
                cycle.wait_frames = tuning.step_frames
            self._apply_move(cycle, move)
            if cycle.wait_frames == 0:
                cycle.stage = Stage.DONE
            cycle.wait_frames -= 1
        cycle.reference_contrast, cycle.reference_brightness = sample.contrast, sample.brightness
        cycle.stable_count = cycle.dropout_count = 0

    def _apply_move(self, cycle: LibcameraCycle, move: float) -> None:
        max_move, limits = self._tuning.max_slew * self._units_per_dioptre, cycle.limits
        cycle.state = State.FOCUSED
        if abs(move) > max_move:
            is_at_limit = cycle.target >= limits.high if move > 0 else cycle.target <= limits.low
            cycle.state = State.FAILED if is_at_limit else State.SCANNING
            move = math.copysign(max_move, move)
        cycle.target = cycle.position + move

    def _handle_dropout(self, cycle: LibcameraCycle, sample: Sample) -> None:
        cycle.dropout_count += 1
        if cycle.dropout_count < self._tuning.dropout_frames:
            return
        pairs = (
            (sample.contrast, cycle.reference_contrast),
            (sample.brightness, cycle.reference_brightness),
        )
        if any(min(pair) < RETRIGGER_RATIO * max(pair) for pair in pairs):
            cycle.reference_contrast, cycle.reference_brightness = (
                sample.contrast,
                sample.brightness,
            )
            cycle.stable_count = 1
        elif cycle.stable_count:
            cycle.stable_count += 1
        if not cycle.is_continuous or cycle.stable_count >= self._tuning.retrigger_frames:
            self._start_scan(cycle)

    def _start_scan(self, cycle: LibcameraCycle) -> None:
        step, limits = self._tuning.coarse_step * self._units_per_dioptre, cycle.limits
        cycle.stage, cycle.scan_step = Stage.COARSE_SCAN, -step
        if not cycle.is_continuous or cycle.position <= limits.low + 2 * step:
            cycle.target, cycle.scan_step = limits.low, step
        elif cycle.position >= limits.high - 2 * step:
            cycle.target = limits.high
        else:
            cycle.stage = Stage.REVERSIBLE_SCAN
        cycle.samples, cycle.max_contrast, cycle.min_contrast = [], 0.0, None
        cycle.state, cycle.wait_frames = State.SCANNING, self._tuning.step_frames

    def _advance_scan(self, cycle: LibcameraCycle, sample: Sample) -> None:
        if cycle.position != cycle.target:
            return
        if cycle.wait_frames > 0:
            cycle.wait_frames -= 1
        elif cycle.stage == Stage.SETTLING:
            _finish_scan(cycle, sample)
        elif (zero := _find_zero_phase(cycle, sample)) is not None:
            cycle.stage, cycle.target = Stage.SETTLING, zero
            cycle.reference_brightness = sample.brightness
            cycle.wait_frames = 0 if cycle.is_continuous else self._tuning.step_frames
        else:
            _record_sample(cycle, sample)
            if _is_pass_complete(cycle):
                self._start_next_pass(cycle)
            else:
                cycle.target += cycle.scan_step
            cycle.wait_frames = self._tuning.step_frames if cycle.target != cycle.position else 0

    def _start_next_pass(self, cycle: LibcameraCycle) -> None:
        fine_step = self._tuning.fine_step * self._units_per_dioptre
        is_bracketed = cycle.samples[0].contrast < CONTRAST_RATIO * cycle.max_contrast
        if cycle.stage == Stage.REVERSIBLE_SCAN and not is_bracketed:
            cycle.stage, cycle.scan_step = Stage.COARSE_SCAN, -cycle.scan_step
        elif cycle.stage == Stage.FINE_SCAN or not fine_step:
            cycle.stage, cycle.target = Stage.SETTLING, _fit_peak(cycle.samples)
        else:
            cycle.stage = Stage.FINE_SCAN
            cycle.scan_step = math.copysign(fine_step, -cycle.scan_step)
            cycle.target = cycle.limits.clip(_fit_peak(cycle.samples) - cycle.scan_step)
        cycle.samples = []


def _select_measurements(cycle: LibcameraCycle) -> MeasurementFlags:
    """Request only what the next step reads."""
    if cycle.stage == Stage.PHASE_LOOP:
        return PHASE | PHASE_AND_CONTRAST if cycle.is_continuous else PHASE
    if cycle.position == cycle.target and cycle.wait_frames == 0:
        return PHASE | PHASE_AND_CONTRAST
    return PHASE if cycle.is_continuous else MeasurementFlags.NOTHING


def _compute_odds(probability: float) -> float:
    return probability / max(1 - probability, 1e-6)


def _record_sample(cycle: LibcameraCycle, sample: Sample) -> None:
    if not cycle.samples or sample.contrast > cycle.max_contrast:
        cycle.max_contrast = sample.contrast
        if cycle.stage != Stage.FINE_SCAN:
            cycle.reference_brightness = sample.brightness
    if cycle.min_contrast is None or sample.contrast < cycle.min_contrast:
        cycle.min_contrast = sample.contrast
    cycle.samples.append(sample)


def _is_pass_complete(cycle: LibcameraCycle) -> bool:
    limits = cycle.limits
    return (
        (cycle.target >= limits.high if cycle.scan_step > 0 else cycle.target <= limits.low)
        or (cycle.stage == Stage.FINE_SCAN and len(cycle.samples) == FINE_SAMPLE_COUNT)
        or cycle.samples[-1].contrast < CONTRAST_RATIO * cycle.max_contrast
    )


def _finish_scan(cycle: LibcameraCycle, sample: Sample) -> None:
    """Check the contrast, also where phase ended the scan."""
    threshold = CONTRAST_RATIO * cycle.max_contrast
    has_peak = cycle.min_contrast is not None and cycle.min_contrast <= threshold <= sample.contrast
    cycle.state = State.FOCUSED if has_peak and threshold > 0 else State.FAILED
    cycle.stage = Stage.PHASE_LOOP if cycle.is_continuous else Stage.DONE
    cycle.reference_contrast = max(cycle.max_contrast, sample.contrast)
    cycle.samples, cycle.dropout_count, cycle.stable_count = [], 0, 0


def _find_zero_phase(cycle: LibcameraCycle, sample: Sample) -> float | None:
    """Return where the line through `sample` and its predecessor has no defocus, if reliable."""
    if not cycle.samples or min(cycle.samples[-1].confidence, sample.confidence) < CELL_CONFIDENCE:
        return None
    previous = cycle.samples[-1]
    travel, change = sample.position - previous.position, sample.defocus - previous.defocus
    if travel * change >= 0:
        return None
    steps_back, (min_steps, max_steps) = sample.defocus / change, EARLY_EXIT_STEPS
    if steps_back > max_steps or (steps_back < min_steps and not cycle.is_continuous):
        return None
    return sample.position - travel * max(steps_back, min_steps)


def _fit_peak(samples: list[Sample]) -> float:
    """Return the vertex of the parabola through the best sample and its two nearest neighbours."""
    positions, contrasts = np.array([(s.position, s.contrast) for s in samples]).T
    best = int(contrasts.argmax())
    first = max(min(best - 1, len(samples) - 3), 0)
    x, y = positions[first : first + 3], contrasts[first : first + 3]
    if len(set(x)) == 3:
        slopes = np.diff(y) / np.diff(x)
        curvature = (slopes[1] - slopes[0]) / (x[2] - x[0])
        if curvature < 0:
            vertex = (x[0] + x[1]) / 2 - slopes[0] / (2 * curvature)
            return float(np.clip(vertex, x.min(), x.max()))
    return float(positions[best])

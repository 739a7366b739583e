"""Finds focus by contrast, with one new lens position on every frame.

Each observation states its own lens position, so a scan does not wait for moves to take effect.
Each scan covers the positions where focus may still be, until a miss is improbable. An error in the
delay shifts the peak along a scan, so the peak and the delay are fitted together, and scans
alternate in direction. A frame with the lens at rest on the peak must then confirm it. If it does
not, the scene has changed, and the search starts again.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from pdaf_models.contrast.gaussian_process import (
    MIN_NOISE,
    PeakPosteriorSamples,
    sample_peak_posterior,
)
from pdaf_models.contrast.peak_fit import (
    CLEAR_SIGMAS,
    OVERRUN_UNITS,
    Peak,
    Prior,
    build_sharpness_curve,
    find_peak,
    find_wide_peak,
)
from pdaf_models.contrast.scan_samples import ScanSamples
from pdaf_models.observation import (
    MISS_UNITS,
    PHASE_AND_CONTRAST,
    TRAVEL_UNITS,
    Contrast,
    MeasurementFlags,
    Observation,
    PhaseStatus,
)
from pdaf_models.policies.base import (
    Policy,
    PolicyOutput,
    State,
    TravelLimits,
    make_terminal_output,
)
from pdaf_models.policies.lock_checks import (
    estimate_contrast_tolerances,
    is_peak_one_sided,
    is_peak_reproduced,
    is_subject_beyond_limits,
)
from pdaf_models.tuning import SearchTuning

MIN_POSITIONS = 3
POSITION_TOLERANCE_UNITS = 3.0
SAMPLED_RADIUS_UNITS = 20.0
"""The first scan skips positions this near to an initial sample."""
PEAK_RADIUS_UNITS = MISS_UNITS - 2 * POSITION_TOLERANCE_UNITS
NEAR_FOCUS_UNITS = 25.0
SCAN_END_TOLERANCE_UNITS = 20.0
RESCAN_UNITS = 70.0
REPEAT_NOISE = 0.03
"""Of log contrast, in a scene that has already changed during the search."""
PHASE_IN_QUESTION = (PhaseStatus.UNVERIFIED, PhaseStatus.REJECTED)
EDGE_UNITS, EXTENSION_UNITS = 50.0, 160.0
MAX_LOCAL_MAXIMA = 4


@dataclass(slots=True)
class SearchState:
    position: float
    limits: TravelLimits
    remaining_frames: int
    prior: Prior | None = None
    fallback_position: float = 0.0
    scan: ScanSamples = field(default_factory=ScanSamples)
    discarded_samples: list[tuple[float, Contrast]] = field(default_factory=list)
    """From before the search started again."""
    stage: Literal["start", "scan", "drain", "confirm"] = "start"
    """`drain` waits for the scan's last position to be exposed; `confirm` for the lens to rest."""
    queue: list[float] = field(default_factory=list)
    scan_end: float = 0.0
    drain_position: float = 0.0
    drain_frames: int = 0
    scanned: tuple[float, float] | None = None
    refinement_count: int = 0
    is_phase_rejected: bool = False
    scan_direction: int = 0

    @property
    def samples(self) -> list[tuple[float, Contrast]]:
        return self.scan.samples


@dataclass(frozen=True)
class _Assessment:
    peak: Peak | None = None
    """None unless it is significant."""
    posterior: PeakPosteriorSamples | None = None
    """None unless the peak is strong."""
    is_promising: bool = False
    """More samples may make the peak significant."""


class ContrastPolicy(Policy[SearchState]):
    """A scan of the whole range, or of the range that a prior leaves."""

    state_type = SearchState
    initial_measurements = MeasurementFlags.CONTRAST

    def __init__(self, tuning: SearchTuning):
        self._tuning = tuning

    def start(self, position: float, limits: TravelLimits) -> SearchState:
        return SearchState(position, limits, self.max_frames - 1)

    def step(self, cycle: SearchState, observation: Observation) -> PolicyOutput:
        if observation.phase_status == PhaseStatus.REJECTED and not cycle.is_phase_rejected:
            cycle.is_phase_rejected, cycle.prior, cycle.stage = True, None, "start"
        output = self._advance(cycle, observation)
        # A scan shows whether phase follows the lens, and phase checks the final position.
        needs_phase = cycle.stage == "confirm" or observation.phase_status in PHASE_IN_QUESTION
        if output.state == State.SCANNING and needs_phase:
            output.measurements = PHASE_AND_CONTRAST
        return output

    def _advance(self, cycle: SearchState, observation: Observation) -> PolicyOutput:
        if cycle.stage == "start":
            return self._start_first_scan(cycle)
        cycle.remaining_frames -= 1
        if cycle.stage == "confirm":
            return self._confirm(cycle, observation)
        cycle.scan.add(observation)
        if cycle.queue:
            return _move_to(cycle, cycle.queue.pop(0))
        assessment = None
        if cycle.stage == "scan":
            cycle.stage, cycle.drain_frames, assessment = "drain", 0, self._assess(cycle)
            cycle.drain_position = _get_best_position(cycle, assessment)
        at_scan_end = abs(observation.lens - cycle.scan_end) <= SCAN_END_TOLERANCE_UNITS
        if observation.pending and not at_scan_end:
            cycle.drain_frames += 1
            return _move_to(cycle, cycle.drain_position)
        return self._continue(cycle, assessment or self._assess(cycle))

    def _continue(self, cycle: SearchState, assessment: _Assessment) -> PolicyOutput:
        converged, targets = self._evaluate(cycle, assessment)
        return self._start_scan(cycle, targets) or self._finish(cycle, assessment, converged)

    def _start_first_scan(self, cycle: SearchState) -> PolicyOutput:
        low, high = -math.inf, math.inf
        if prior := cycle.prior:
            low = prior.centre - max(prior.below, self._tuning.min_extent_units)
            high = prior.centre + max(prior.above, self._tuning.min_extent_units)
        cycle.fallback_position = cycle.limits.clip(prior.centre if prior else cycle.position)
        output = self._start_scan(cycle, self._space_positions(cycle, low, high))
        return output or self._finish(cycle, self._assess(cycle), converged=False)

    def _start_scan(self, cycle: SearchState, targets: list[float]) -> PolicyOutput | None:
        """Queue the sorted `targets`, at first from the nearer end. None if they do not fit."""
        if not targets or len(targets) + 2 * cycle.drain_frames + 2 > cycle.remaining_frames:
            return None
        low, high = cycle.scanned or (math.inf, -math.inf)
        cycle.scanned = min(low, targets[0]), max(high, targets[-1])
        is_above = cycle.position > (targets[0] + targets[-1]) / 2
        cycle.scan_direction = -cycle.scan_direction or (-1 if is_above else 1)
        queue = targets[:: cycle.scan_direction]
        if cycle.stage == "start":
            unsampled = [
                target
                for target in queue
                if all(abs(target - lens) > SAMPLED_RADIUS_UNITS for lens, _ in cycle.samples)
            ]
            queue = unsampled if len(unsampled) >= MIN_POSITIONS else queue
        cycle.stage, cycle.queue, cycle.scan_end = "scan", queue[1:], queue[-1]
        return _move_to(cycle, queue[0])

    def _finish(self, cycle: SearchState, assessment: _Assessment, converged: bool) -> PolicyOutput:
        target = _get_best_position(cycle, assessment)
        if not converged:
            return make_terminal_output(target, False, "no clear contrast peak within the limits")
        if all(contrast.dark for _, contrast in cycle.samples):
            return make_terminal_output(target, False, "too dark")
        cycle.stage = "confirm"
        is_near = abs(target - cycle.position) <= POSITION_TOLERANCE_UNITS
        return _move_to(cycle, cycle.position if is_near else target)

    def _confirm(self, cycle: SearchState, observation: Observation) -> PolicyOutput:
        if not (observation.is_at_rest and observation.contrast):
            cycle.scan.add(observation)
            return _move_to(cycle, cycle.position)
        samples, rest = list(cycle.samples), (observation.lens, observation.contrast)
        needs_repeat = not cycle.discarded_samples and is_peak_one_sided(samples, *rest)
        if needs_repeat or not is_peak_reproduced(samples, *rest, self._tuning):
            cycle.discarded_samples += samples
            cycle.scan, cycle.scanned, cycle.refinement_count = ScanSamples(), None, 0
            cycle.scan.add(observation)
            cycle.prior = Prior(cycle.position, RESCAN_UNITS / 2, RESCAN_UNITS, RESCAN_UNITS)
            return self._start_first_scan(cycle)
        if is_subject_beyond_limits(
            [*cycle.discarded_samples, *samples], observation, cycle.limits, self._tuning
        ):
            return make_terminal_output(cycle.position, False, "subject beyond the limits")
        # Only this frame's position is independent of the delay.
        cycle.scan.add(observation)
        assessment = self._assess(cycle)
        if abs(_get_best_position(cycle, assessment) - cycle.position) > NEAR_FOCUS_UNITS:
            return self._continue(cycle, assessment)
        output = make_terminal_output(cycle.position, True, "contrast peak confirmed")
        output.contrast_tolerances = estimate_contrast_tolerances(samples, *rest)
        return output

    def _evaluate(self, cycle: SearchState, assessment: _Assessment) -> tuple[bool, list[float]]:
        """Return `(converged, next_positions)`. `next_positions` is empty when the search ends."""
        tuning, limits, peak = self._tuning, cycle.limits, assessment.peak
        assert cycle.scanned
        if peak is None:
            is_complete = cycle.scanned == (limits.low, limits.high) and not assessment.is_promising
            return False, [] if is_complete else self._space_positions(cycle, -math.inf, math.inf)
        best = limits.clip(peak.position)
        beyond = limits.clip_to_margins(best + math.copysign(math.inf, best - TRAVEL_UNITS / 2))
        is_at_end = min(best - limits.low, limits.high - best) < POSITION_TOLERANCE_UNITS
        if is_at_end and abs(beyond - best) > NEAR_FOCUS_UNITS:  # infinity may have drifted
            cycle.limits = limits.extend_to(beyond)
            return False, self._space_positions(cycle, min(best, beyond), max(best, beyond))
        if posterior := assessment.posterior:
            if targets := self._list_positions_beyond_top(cycle):
                return False, targets
            maxima = posterior.find_local_maxima(MAX_LOCAL_MAXIMA)
            cycle.refinement_count += cycle.scanned[0] <= maxima[0] <= cycle.scanned[1]
            is_unique = (
                posterior.get_fraction_near(maxima[0], PEAK_RADIUS_UNITS) >= 1 - tuning.max_risk
            )
            # Maxima that still tie after the refinement scans are equally sharp.
            if is_unique or cycle.refinement_count > tuning.max_refinement_scans:
                is_beyond_limit = abs(best - peak.position) > NEAR_FOCUS_UNITS
                return not (is_beyond_limit and abs(best - maxima[0]) < MISS_UNITS), []
            return False, sorted(maxima)
        near_best = peak.get_probability_between(best - PEAK_RADIUS_UNITS, best + PEAK_RADIUS_UNITS)
        if near_best >= 1 - tuning.max_risk:
            return True, []
        first, last = peak.get_credible_interval(2 * tuning.max_risk)
        extent = 1.5 * tuning.min_extent_units
        return False, self._space_positions(
            cycle, min(first, best - extent), max(last, best + extent)
        )

    def _list_positions_beyond_top(self, cycle: SearchState) -> list[float]:
        """Return where to continue if contrast is still rising at one end of the samples."""
        curve = build_sharpness_curve(cycle.samples)
        top = float(curve.positions[curve.values.argmax()])
        for side in -1, 1:
            end = cycle.limits.clip(top + side * EXTENSION_UNITS)
            is_outermost = (side * (curve.positions - top)).max() < SAMPLED_RADIUS_UNITS
            if is_outermost and side * (end - top) > EDGE_UNITS:
                return self._space_positions(cycle, min(top, end), max(top, end))
        return []

    def _space_positions(self, cycle: SearchState, low: float, high: float) -> list[float]:
        low, high = cycle.limits.clip(low), cycle.limits.clip(high)
        count = max(math.ceil((high - low) / self._tuning.max_step_units) + 1, MIN_POSITIONS)
        positions: list[float] = np.linspace(low, high, count).tolist()
        return positions

    def _assess(self, cycle: SearchState) -> _Assessment:
        tuning, limits = self._tuning, cycle.limits
        if len(cycle.samples) < MIN_POSITIONS:
            return _Assessment()
        bounds = limits.low - OVERRUN_UNITS, limits.high + OVERRUN_UNITS
        hypotheses = cycle.scan.get_hypotheses()
        peak = find_peak(cycle.samples, cycle.prior, bounds, hypotheses)
        cycle.scan.set_positions(hypotheses.positions[peak.hypothesis_index])
        has_firm_prior = cycle.prior is not None and cycle.prior.error < tuning.firm_error_units
        if not peak.sigmas >= (tuning.supporting_sigmas if has_firm_prior else CLEAR_SIGMAS):
            return _Assessment(is_promising=peak.sigmas >= tuning.supporting_sigmas)
        if peak.sigmas < tuning.strong_peak_sigmas:
            return _Assessment(peak)
        low, high = cycle.scanned or (math.inf, -math.inf)
        ends = min(low, peak.position) - EDGE_UNITS, max(high, peak.position) + EDGE_UNITS
        curve = build_sharpness_curve(cycle.samples)
        min_noise = REPEAT_NOISE if cycle.discarded_samples else MIN_NOISE
        low, high = map(limits.clip, ends)
        posterior = sample_peak_posterior(curve, low, high, min_noise, hypotheses)
        cycle.scan.set_positions(hypotheses.positions[posterior.hypothesis_index])
        return _Assessment(peak, posterior)


def _move_to(cycle: SearchState, target: float) -> PolicyOutput:
    cycle.position = target
    return PolicyOutput(target, MeasurementFlags.CONTRAST, reason="contrast scan")


def _get_best_position(cycle: SearchState, assessment: _Assessment) -> float:
    if assessment.posterior:
        return assessment.posterior.find_local_maxima(1)[0]
    if assessment.peak:
        return cycle.limits.clip(assessment.peak.position)
    if len(cycle.samples) >= MIN_POSITIONS:
        peak = find_wide_peak(cycle.samples, cycle.prior, (cycle.limits.low, cycle.limits.high))
        if peak.sigmas >= CLEAR_SIGMAS:
            return peak.position
    return cycle.fallback_position

"""The default policy: an LSTM that acts on every frame and estimates its own uncertainty.

The network is a learned filter. From each frame's phase, contrast and lens position it gives an
estimate of focus, its error, the risk of a miss, and a lens target. With a weak signal, frames
accumulate in its state. If the risk stays high, a contrast search covers the remaining range.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from pdaf_models.contrast.peak_fit import Prior, is_dominated_by_highlights
from pdaf_models.contrast.scan_samples import ScanSamples
from pdaf_models.observation import (
    CONTRAST_FEATURES,
    EMPTY_CONTRAST_FEATURES,
    FEATURES,
    PHASE_AND_CONTRAST,
    TRAVEL_UNITS,
    MeasurementFlags,
    Observation,
    PhaseStatus,
)
from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY, OnnxActor, RecurrentState
from pdaf_models.policies.base import Policy, PolicyOutput, TravelLimits, make_terminal_output
from pdaf_models.policies.contrast_search import ContrastPolicy, SearchState
from pdaf_models.policies.lock_checks import estimate_contrast_tolerances
from pdaf_models.tracking.lstm_tracker import LstmTracker
from pdaf_models.tracking.motion_filter import get_phase_correction
from pdaf_models.tuning import FocusTuning

PHASE_INPUTS = (*FEATURES, "lens_seen", "lens_commanded", "pending")
INPUTS = (*PHASE_INPUTS, *CONTRAST_FEATURES)
OUTPUTS = (
    "target",
    "estimate",
    "log_error",
    "logit_below",
    "logit_above",
    "log_reach_below",
    "log_reach_above",
)
HIGHLIGHT_LOG_CONTRAST = 2.0
MAX_LOG_OUTPUT = 8.0
MAX_DELAY_CHANGE_FRAMES = 0.4
MAX_OUTSIDE_UNITS = 100.0
"""The network is trained on positions up to this far outside the focus range."""


@dataclass(slots=True)
class FocusEstimate:
    """`OUTPUTS`, in units and probabilities."""

    target: float
    position: float
    error: float
    risks: tuple[float, float]
    """That `position` is a miss, with focus below it and above it."""
    extents: tuple[float, float]
    """How far away focus may be in each of those cases."""

    @classmethod
    def from_outputs(cls, outputs: list[float]) -> Self:
        target, position, *logs = outputs
        error, odds_below, odds_above, below, above = [
            math.exp(log if log < MAX_LOG_OUTPUT else MAX_LOG_OUTPUT) for log in logs
        ]
        risks = odds_below / (1 + odds_below), odds_above / (1 + odds_above)
        return cls(target, position, max(error, 1), risks, (below, above))


@dataclass(slots=True)
class ActorCycle:
    position: float
    limits: TravelLimits
    frame_count: int = 0
    start_position: float | None = None
    frames_since_first_move: int = 0
    frames_without_phase: int = 0
    uses_contrast: bool = False
    has_probed: bool = False
    scan: ScanSamples = field(default_factory=ScanSamples)
    extra_delay_frames: float = 0.0
    """The estimate on which the network's inputs were based."""
    estimate: FocusEstimate | None = None
    recurrent_state: RecurrentState | None = None
    search: SearchState | None = None


class ActorPolicy(Policy[ActorCycle]):
    state_type = ActorCycle

    def __init__(self, tuning: FocusTuning, model: Path | None = None):
        path = model or SHIPPED_ACTORS_DIRECTORY / "actor.onnx"
        self._actor = OnnxActor(path, "actor", INPUTS, OUTPUTS)
        self._tuning = tuning.lock
        self.motion_filter = LstmTracker()
        self._search = ContrastPolicy(tuning.search)

    def start(self, position: float, limits: TravelLimits) -> ActorCycle:
        uses_contrast = MeasurementFlags.CONTRAST in self.initial_measurements
        return ActorCycle(position, limits, uses_contrast=uses_contrast)

    def step(self, cycle: ActorCycle, observation: Observation) -> PolicyOutput:
        if cycle.search:
            return self._search.step(cycle.search, observation)
        cycle.frame_count += 1
        if cycle.start_position is None:
            if not -MAX_OUTSIDE_UNITS <= observation.lens <= TRAVEL_UNITS + MAX_OUTSIDE_UNITS:
                inside = cycle.limits.clip(cycle.position)
                if inside != cycle.position or not observation.is_at_rest:
                    cycle.position = inside
                    return _make_output(cycle)
            cycle.start_position = observation.lens
        cycle.frames_since_first_move += bool(
            cycle.frames_since_first_move
            or observation.lens != cycle.start_position
            or (cycle.frame_count > 1 and not observation.pending)
        )
        if abs(observation.extra_delay_frames - cycle.extra_delay_frames) > MAX_DELAY_CHANGE_FRAMES:
            cycle.extra_delay_frames = observation.extra_delay_frames
            if cycle.frames_since_first_move > 1:  # the network has used wrong lens positions
                cycle.recurrent_state, cycle.frames_since_first_move = None, 1
        if cycle.uses_contrast:
            cycle.scan.add(observation)
        if observation.phase_status == PhaseStatus.REJECTED:
            return self._start_search(cycle, observation)
        if observation.features is not None:
            return self._step_network(cycle, observation, observation.features)
        cycle.frames_without_phase += 1
        if (
            cycle.frames_without_phase > self._tuning.max_frames_without_phase
            or observation.phase_status == PhaseStatus.MISSING
            or (cycle.estimate is None and observation.contrast)
        ):
            return self._start_search(cycle, observation)
        return _make_output(cycle)

    def _step_network(
        self, cycle: ActorCycle, observation: Observation, features: tuple[float, ...]
    ) -> PolicyOutput:
        tuning, limits = self._tuning, cycle.limits
        contrast = observation.contrast if cycle.uses_contrast else None
        contrast_inputs = contrast.features if contrast else EMPTY_CONTRAST_FEATURES
        outputs, cycle.recurrent_state = self._actor.step(
            (*features, observation.lens, cycle.position, observation.pending, *contrast_inputs),
            cycle.recurrent_state,
        )
        if not math.isfinite(sum(outputs)):
            return make_terminal_output(cycle.position, False, "the actor's output is not finite")
        cycle.estimate = estimate = FocusEstimate.from_outputs(outputs)
        best = limits.clip_to_margins(estimate.position)
        is_confident = tuning.is_confident(sum(estimate.risks), estimate.error)
        if is_confident and tuning.is_on_target(best - cycle.position, estimate.error):
            if observation.phase_status == PhaseStatus.UNVERIFIED and not cycle.has_probed:
                # Zero phase proves nothing until phase has been seen to follow the lens.
                size = max(
                    tuning.probe_units, tuning.probe_errors * observation.get_feature("error")
                )
                size = min(size, 2 * tuning.probe_units)
                side = math.copysign(size, (limits.low + limits.high) / 2 - best)
                cycle.position, cycle.has_probed = limits.clip(cycle.position + side), True
                cycle.frames_since_first_move = 0
            elif observation.is_at_rest:
                return self._finish(cycle, observation, estimate)
        else:
            target = best if is_confident else limits.clip_to_margins(estimate.target)
            if cycle.frames_since_first_move >= self._get_max_frames(estimate, is_confident):
                return self._start_search(cycle, observation)
            if abs(target - cycle.position) > tuning.deadband_units:
                cycle.position = target
        # Contrast costs as much as phase, so a scene with a clear phase starts without it.
        cycle.uses_contrast |= (
            (cycle.frames_since_first_move > 0 and not is_confident)
            or observation.get_feature("error") > tuning.weak_phase_units
            or observation.get_feature("depth_spread") > tuning.depth_spread_units
        )
        return _make_output(cycle)

    def _finish(
        self, cycle: ActorCycle, observation: Observation, estimate: FocusEstimate
    ) -> PolicyOutput:
        """End the cycle on a frame with the lens at rest, or let contrast decide."""
        tuning = self._tuning
        if abs(estimate.position - cycle.position) > tuning.max_overrun_units:
            return make_terminal_output(cycle.position, False, "subject beyond the limits")
        max_defocus = tuning.support_units + tuning.support_sigmas * observation.get_feature(
            "error"
        )
        is_supported = abs(observation.defocus * get_phase_correction(observation)) < max_defocus
        if _has_only_highlights(observation):  # saturation shrinks their phase
            extent = tuning.highlight_extent_units
            cycle.estimate = replace(
                estimate, error=extent / 3, risks=(0.5, 0.5), extents=(extent, extent)
            )
        elif is_supported and observation.phase_status == PhaseStatus.VERIFIED:
            output = make_terminal_output(cycle.position, True, "phase converged", estimate.error)
            if observation.contrast:
                rest = observation.lens, observation.contrast
                output.contrast_tolerances = estimate_contrast_tolerances(cycle.scan.samples, *rest)
            return output
        return self._start_search(cycle, observation)

    def _get_max_frames(self, estimate: FocusEstimate, is_confident: bool) -> int:
        """Return how many frames may follow the first move before a contrast search."""
        tuning, sides = self._tuning, zip(estimate.risks, estimate.extents, strict=True)
        if sum(risk for risk, extent in sides if extent > tuning.wide_units) > tuning.wide_risk:
            return tuning.wide_max_frames_before_scan
        return tuning.max_frames_before_scan + tuning.confident_extra_frames * is_confident

    def _start_search(self, cycle: ActorCycle, observation: Observation) -> PolicyOutput:
        tuning, prior = self._tuning, None
        if (estimate := cycle.estimate) and observation.phase_status != PhaseStatus.UNVERIFIED:
            below, above = (
                tuning.scan_extent_factor * extent * (risk > tuning.min_side_risk)
                for risk, extent in zip(estimate.risks, estimate.extents, strict=True)
            )
            prior = Prior(estimate.position, estimate.error, below, above)
        remaining_frames = self.max_frames - cycle.frame_count
        cycle.search = SearchState(
            cycle.position, cycle.limits, remaining_frames, prior, scan=cycle.scan
        )
        cycle.scan, cycle.recurrent_state = ScanSamples(), None
        return self._search.step(cycle.search, observation)


def _has_only_highlights(observation: Observation) -> bool:
    if observation.contrast:
        return observation.contrast.clipped and is_dominated_by_highlights(observation.contrast)
    is_grid = observation.get_feature("is_grid")
    return not is_grid and observation.get_feature("band0_log_contrast") > HIGHLIGHT_LOG_CONTRAST


def _make_output(cycle: ActorCycle) -> PolicyOutput:
    measurements = PHASE_AND_CONTRAST if cycle.uses_contrast else MeasurementFlags.PHASE
    error = cycle.estimate.error if cycle.estimate else None
    return PolicyOutput(cycle.position, measurements, uncertainty=error, reason="phase search")

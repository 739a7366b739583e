"""Runs one cycle of any policy, with the guarantees that do not depend on the policy."""

import math
from dataclasses import dataclass
from typing import Any, Generic

from pdaf_models.observation import MeasurementFlags, Observation
from pdaf_models.policies.base import (
    CycleState,
    Policy,
    PolicyOutput,
    State,
    TravelLimits,
    make_terminal_output,
)
from pdaf_models.tracking.transition import Transition, step_transition
from pdaf_models.tuning import FocusTuning

MAX_SETTLING_FRAMES = 30


@dataclass(slots=True)
class RunningCycle(Generic[CycleState]):
    position: float
    limits: TravelLimits
    transition: Transition | None = None
    policy_state: CycleState | None = None
    frame_count: int = 0
    outcome: PolicyOutput | None = None
    """The policy's `focused`, which waits for the lens to come to rest."""


class CycleRunner:
    """Every cycle has a frame limit, and ends in `focused` only with the lens at rest."""

    def __init__(self, policy: Policy[Any], tuning: FocusTuning):
        self.policy, self._tuning = policy, tuning

    def start(
        self, position: float, limits: TravelLimits, transition_time_s: float = 0.0
    ) -> RunningCycle[Any]:
        """Return a new cycle, which first approaches the subject over `transition_time_s`."""
        transition = Transition(position, transition_time_s) if transition_time_s else None
        return RunningCycle(position, limits, transition)

    def step(self, cycle: RunningCycle[Any], observation: Observation) -> PolicyOutput:
        if cycle.transition:
            target = step_transition(cycle.transition, observation, cycle.position, cycle.limits)
            if target is not None:
                cycle.position = target
                return PolicyOutput(target, MeasurementFlags.PHASE, reason="smooth transition")
            cycle.transition = None
        cycle.frame_count += 1
        if cycle.outcome:
            if observation.is_at_rest:
                return cycle.outcome
            if cycle.frame_count >= self.policy.max_frames + MAX_SETTLING_FRAMES:
                return make_terminal_output(cycle.position, False, "the lens did not settle")
            return PolicyOutput(cycle.position, MeasurementFlags.NOTHING, reason="lens settling")
        if cycle.policy_state is None:
            cycle.policy_state = self.policy.start(cycle.position, cycle.limits)
        output = self.policy.step(cycle.policy_state, observation)
        if not math.isfinite(output.target):
            return make_terminal_output(cycle.position, False, "the policy's target is not finite")
        if output.state == State.SCANNING and cycle.frame_count >= self.policy.max_frames:
            return make_terminal_output(cycle.position, False, "timeout")
        travel, cycle.position = output.target - cycle.position, output.target
        is_moving = abs(travel) > self._tuning.lock.deadband_units or not observation.is_at_rest
        if output.state == State.FOCUSED and is_moving:
            cycle.outcome = output
            return PolicyOutput(cycle.position, MeasurementFlags.NOTHING, reason="lens settling")
        return output

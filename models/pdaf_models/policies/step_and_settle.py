"""The published baselines: measure, move, wait for the move to take effect, and repeat."""

import json
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pdaf_models.observation import MISS_UNITS, SHARP_UNITS, MeasurementFlags, Observation
from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY, OnnxActor, RecurrentState
from pdaf_models.policies.base import Policy, PolicyOutput, TravelLimits, make_terminal_output

PAPER_UNITS_PER_COLUMN = -220.0
"""The agent reads columns of the paper's sensor; any other module is rescaled to those."""


@dataclass(slots=True)
class SteppingCycle:
    position: float
    limits: TravelLimits
    move_count: int = 0
    last_defocus: float = 0.0
    last_travel: float = 0.0
    near_focus_count: int = 0
    recurrent_state: RecurrentState | None = None


class SteppingPolicy(Policy[SteppingCycle]):
    """Ends after two consecutive near-focus estimates, as Ho and Chen's protocol does."""

    state_type = SteppingCycle
    max_moves = 7

    @abstractmethod
    def estimate_defocus(self, cycle: SteppingCycle, observation: Observation) -> float:
        """Return the next move, in units."""

    def is_reliable(self, observation: Observation) -> bool:
        return True

    def start(self, position: float, limits: TravelLimits) -> SteppingCycle:
        return SteppingCycle(position, limits)

    def step(self, cycle: SteppingCycle, observation: Observation) -> PolicyOutput:
        if observation.pending:
            return PolicyOutput(cycle.position, self.initial_measurements)
        if cycle.move_count < self.max_moves:
            if observation.features is None and observation.paper_defocus is None:
                return make_terminal_output(cycle.position, False, "no phase data")
            cycle.last_defocus = defocus = self.estimate_defocus(cycle, observation)
            cycle.near_focus_count = (cycle.near_focus_count + 1) * (abs(defocus) <= SHARP_UNITS)
            cycle.last_travel = cycle.limits.clip(cycle.position + defocus) - cycle.position
            cycle.position += cycle.last_travel
            cycle.move_count += 1
            if cycle.near_focus_count < 2:
                return PolicyOutput(cycle.position, self.initial_measurements)
        focused = abs(cycle.last_defocus) <= MISS_UNITS and self.is_reliable(observation)
        reason = "phase converged" if focused else "phase did not converge"
        return make_terminal_output(cycle.position, focused, reason)


class LinearPolicy(SteppingPolicy):
    """Shift times DCC, on our estimator."""

    def __init__(self, gain: float = 0.9):
        self._gain = gain

    def estimate_defocus(self, cycle: SteppingCycle, observation: Observation) -> float:
        # A long move is shortened, in case the DCC is too large.
        return observation.defocus * (self._gain if abs(observation.defocus) > 60 else 1)

    def is_reliable(self, observation: Observation) -> bool:
        return observation.confidence >= 0.5


class BayesPolicy(SteppingPolicy):
    """Chan and Chen (2018): a Gaussian of the shift at each distance, inverted by Bayes' rule."""

    initial_measurements = MeasurementFlags.PAPER_PHASE

    def __init__(self, table: Path | None = None):
        columns = json.loads((table or SHIPPED_ACTORS_DIRECTORY / "bayes.json").read_bytes())
        self._distances, self._means, self._deviations = (
            np.array(columns[name]) for name in ("distance", "mean", "spread")
        )

    def estimate_defocus(self, cycle: SteppingCycle, observation: Observation) -> float:
        """Return the posterior median."""
        residuals = ((observation.paper_defocus or 0.0) - self._means) / self._deviations
        cost = 0.5 * residuals**2 + np.log(self._deviations)
        posterior = np.cumsum(np.exp(cost.min() - cost))
        return float(self._distances[np.searchsorted(posterior, posterior[-1] / 2)])


class PaperPolicy(SteppingPolicy):
    """Chan and Chen (2019): an LSTM on the paper's shift and its own last move."""

    initial_measurements = MeasurementFlags.PAPER_PHASE
    max_moves = 5
    INPUTS = ("shift_columns", "last_move")
    OUTPUTS = ("move",)

    def __init__(self, model: Path | None = None):
        self._actor = OnnxActor(
            model or SHIPPED_ACTORS_DIRECTORY / "paper.onnx", "paper", self.INPUTS, self.OUTPUTS
        )

    def estimate_defocus(self, cycle: SteppingCycle, observation: Observation) -> float:
        shift_columns = (observation.paper_defocus or 0.0) / PAPER_UNITS_PER_COLUMN
        (defocus,), cycle.recurrent_state = self._actor.step(
            (shift_columns, cycle.last_travel), cycle.recurrent_state
        )
        return defocus

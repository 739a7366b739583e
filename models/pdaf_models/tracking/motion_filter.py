"""Filters that estimate a subject's focus position and velocity from phase."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdaf_models.observation import Observation
from pdaf_models.onnx_actor import RecurrentState
from pdaf_models.tuning import KalmanTuning

DEFAULT_INTERVAL_S, MAX_INTERVAL_S = 1 / 30, 0.5
INITIAL_VARIANCE = 1e6
INITIAL_SPEED = 200.0
"""The standard deviation of a new subject's velocity, in units a second."""
MIN_MOVING_SPEED = 20.0


@dataclass(slots=True)
class MotionEstimate:
    """Positions are lens positions that would focus the subject, in units."""

    time_s: float
    position: float
    velocity: float
    """In units a second."""
    error: float
    """The expected standard error of `position`."""
    target: float
    """The position predicted for the observation's horizon."""
    moving_probability: float
    memory: RecurrentState
    """The filter's own state."""
    lens: float = 0.0
    """The lens position in the frame of this estimate."""

    def predict_position(self, time_s: float) -> float:
        return self.position + self.velocity * min(time_s - self.time_s, MAX_INTERVAL_S)


class MotionFilter(ABC):
    @abstractmethod
    def update(self, previous: MotionEstimate | None, observation: Observation) -> MotionEstimate:
        """Return the estimate after `observation`, which must have phase features."""


def get_interval_from(time_s: float | None, observation: Observation) -> float:
    """Return the seconds since `time_s`, or a typical frame interval if they are unknown."""
    if time_s is None or observation.time_s <= time_s:
        return DEFAULT_INTERVAL_S
    return min(observation.time_s - time_s, MAX_INTERVAL_S)


def get_phase_correction(observation: Observation) -> float:
    """Return the factor that corrects `move` for a DCC of the wrong size or sign."""
    gain = observation.phase_gain
    return 1.0 if 0.7 < gain < 1.4 else 1 / gain


def get_corrected_phase(observation: Observation) -> tuple[float, float]:
    """Return the defocus and its error in units, after `get_phase_correction`."""
    correction = get_phase_correction(observation)
    return observation.defocus * correction, observation.get_feature("error") * abs(correction)


def update_kalman(
    tuning: KalmanTuning, state: list[Any], interval_s: Any, lens: Any, defocus: Any, error: Any
) -> list[Any]:
    """Return `[position, velocity, position variance, covariance, velocity variance]`.

    One step of a constant-velocity Kalman filter, on floats or on tensors.
    """
    position, velocity, variance, covariance, velocity_variance = state
    noise = tuning.acceleration_density * interval_s
    variance = variance + interval_s * (
        2 * covariance + interval_s * (velocity_variance + noise / 3)
    )
    covariance = covariance + interval_s * (velocity_variance + noise / 2)
    position = position + velocity * interval_s
    total = variance + (tuning.error_factor * error) ** 2 + tuning.min_error_units**2
    total = total + (tuning.defocus_error_fraction * defocus) ** 2
    innovation = (lens + defocus - position) / total
    return [
        position + variance * innovation,
        velocity + covariance * innovation,
        variance * (1 - variance / total),
        covariance * (1 - variance / total),
        velocity_variance + noise - covariance**2 / total,
    ]


class KalmanFilter(MotionFilter):
    def __init__(self, tuning: KalmanTuning):
        self._tuning = tuning

    def update(self, previous: MotionEstimate | None, observation: Observation) -> MotionEstimate:
        initial = [observation.lens, 0.0, INITIAL_VARIANCE, 0.0, INITIAL_SPEED**2]
        state = update_kalman(
            self._tuning,
            previous.memory.tolist() if previous else initial,
            get_interval_from(previous.time_s if previous else None, observation),
            observation.lens,
            *get_corrected_phase(observation),
        )
        position, velocity, variance, _, velocity_variance = state
        sigmas = abs(velocity) / math.sqrt(velocity_variance + MIN_MOVING_SPEED**2)
        return MotionEstimate(
            observation.time_s,
            position,
            velocity,
            math.sqrt(variance),
            position + velocity * observation.horizon_s,
            math.erf(sigmas / 2**0.5),
            np.array(state, np.float32),
        )

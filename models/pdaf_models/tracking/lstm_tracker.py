"""The actor's motion filter: an LSTM trained on moving subjects."""

import math
from pathlib import Path

from pdaf_models.observation import FEATURES, INDEX, MOVE_FEATURES, SIZE_FEATURES, Observation
from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY, OnnxActor
from pdaf_models.tracking.motion_filter import (
    MotionEstimate,
    MotionFilter,
    get_interval_from,
    get_phase_correction,
)

CONTRAST_INPUTS = ("log_fine", "log_coarse", "has_contrast")
MOTION_INPUTS = ("lens_offset", "lens_travel", "frame_travel", "interval_s", "horizon_frames")
"""`lens_offset` is from the predicted position. The travels are the lens's and the subject's."""
INPUTS = (*FEATURES, *MOTION_INPUTS, "is_first", *CONTRAST_INPUTS)
OUTPUTS = ("position_correction", "frame_travel", "lead_per_frame", "log_error", "moving_logit")
DEFOCUS_ERROR_FRACTION = 0.25
_SIZE_START, _SIZE_STOP = len(MOVE_FEATURES), len(MOVE_FEATURES) + len(SIZE_FEATURES)


class LstmTracker(MotionFilter):
    def __init__(self, model: Path | None = None):
        path = model or SHIPPED_ACTORS_DIRECTORY / "tracker.onnx"
        self._network = OnnxActor(path, "tracker", INPUTS, OUTPUTS)

    def update(self, previous: MotionEstimate | None, observation: Observation) -> MotionEstimate:
        features = observation.features
        assert features
        if (factor := get_phase_correction(observation)) != 1:
            features = (
                *(value * factor for value in features[:_SIZE_START]),
                *(value * abs(factor) for value in features[_SIZE_START:_SIZE_STOP]),
                *features[_SIZE_STOP:],
            )
        interval_s = get_interval_from(previous.time_s if previous else None, observation)
        travel = previous.velocity * interval_s if previous else 0.0
        predicted = previous.position + travel if previous else observation.lens + features[0]
        horizon_frames = observation.horizon_s / interval_s
        lens, contrast = observation.lens, observation.contrast
        lens_travel = lens - previous.lens if previous else 0.0
        motion = lens - predicted, lens_travel, travel, interval_s, horizon_frames
        logs = 0.0, 0.0, 0.0
        if contrast:
            logs = math.log(contrast.fine + 1e-9), math.log(contrast.coarse + 1e-9), 1.0
        (correction, travel, lead, log_error, moving_logit), memory = self._network.step(
            (*features, *motion, not previous, *logs), previous.memory if previous else None
        )
        # The estimate is no worse than the measurement that it agrees with.
        residual = lens + features[0] - predicted - correction
        max_error = math.hypot(
            features[INDEX["error"]],
            features[INDEX["depth_spread"]],
            residual,
            DEFOCUS_ERROR_FRACTION * features[0],
        )
        return MotionEstimate(
            observation.time_s,
            predicted + correction,
            travel / interval_s,
            min(math.exp(min(log_error, 8)), max_error),
            predicted + correction + lead * horizon_frames,
            0.5 + math.tanh(moving_logit / 2) / 2,
            memory,
            lens,
        )

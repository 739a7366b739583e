"""Every threshold of the controller. Distances are in units; see `observation`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class LockTuning(_Section):
    """When the actor reports focus, and when it starts a contrast search."""

    max_risk: PositiveFloat = 0.01
    """Of a miss, for a lock."""
    max_error_units: PositiveFloat = 10.0
    deadband_units: PositiveFloat = 4.0
    """A smaller correction is not sent to the lens."""
    tolerance_units: PositiveFloat = 7.0
    tolerance_errors: NonNegativeFloat = 0.4
    """For a lock, the lens must rest within the sum of these two from the estimate."""
    support_units: PositiveFloat = 12.0
    support_sigmas: NonNegativeFloat = 2.0
    """And that frame's own phase must be within the sum of these two."""
    max_overrun_units: PositiveFloat = 12.5
    """A subject further beyond a limit fails the cycle."""
    max_motion_units: PositiveFloat = 16.0
    """A lens is at rest if the bound on its motion, with the envelope of its ringing, is lower."""
    max_frames_before_scan: PositiveInt = 10
    """Counted from the first frame that shows a move."""
    confident_extra_frames: int = 6
    wide_max_frames_before_scan: PositiveInt = 6
    """Applies if focus is further than `wide_units` with a probability above `wide_risk`."""
    wide_risk: PositiveFloat = 0.1
    wide_units: PositiveFloat = 100.0
    min_side_risk: PositiveFloat = 0.006
    """A side of the estimate with a lower risk is not scanned."""
    scan_extent_factor: PositiveFloat = 1.3
    weak_phase_units: PositiveFloat = 12.5
    depth_spread_units: PositiveFloat = 20.0
    """Above either of these two, contrast is measured from the second frame."""
    probe_units: PositiveFloat = 70.0
    probe_errors: NonNegativeFloat = 4.0
    """A lens that starts in focus verifies phase by the larger move, up to twice the first."""
    highlight_extent_units: PositiveFloat = 90.0
    """The scan around a phase estimate on saturated highlights."""
    max_frames_without_phase: PositiveInt = 5

    def is_confident(self, risk: Any, error_units: Any) -> Any:
        """Accept floats, or the tensors of a training batch."""
        return (risk < self.max_risk) & (error_units < self.max_error_units)

    def is_on_target(self, offset_units: Any, error_units: Any) -> Any:
        return abs(offset_units) <= self.tolerance_units + self.tolerance_errors * error_units


class SearchTuning(_Section):
    """The contrast search."""

    max_step_units: PositiveFloat = 40.0
    min_extent_units: PositiveFloat = 36.0
    """To each side of an estimate: the slopes locate a peak better than its top does."""
    max_risk: PositiveFloat = 0.02
    supporting_sigmas: PositiveFloat = 2.5
    """Peak significance that confirms a phase estimate with an error under `firm_error_units`."""
    firm_error_units: PositiveFloat = 20.0
    strong_peak_sigmas: PositiveFloat = 30.0
    """Above this, the curve is interpolated instead of fitted."""
    max_refinement_scans: int = 2
    min_rest_contrast_fraction: PositiveFloat = 0.85
    """For a lock, a frame at rest must reach this fraction of the scan's range of contrast."""
    max_end_slope_ratio: PositiveFloat = 0.65
    """For a lock at a limit, contrast must fall below this fraction of the peak nearby."""


class ContinuousTuning(_Section):
    """Continuous mode between cycles."""

    hold_time_s: NonNegativeFloat = 0.35
    fast_hold_time_s: NonNegativeFloat = 0.0
    """How long an occluder is ignored, at normal and at fast speed."""
    follow_units: PositiveFloat = 9.0
    fast_follow_units: PositiveFloat = 6.0
    """The defocus at which a resting lens starts to follow, at normal and at fast speed."""
    follow_sigmas: PositiveFloat = 2.8
    """The defocus must also exceed this many estimated errors."""
    start_probability: PositiveFloat = 0.95
    stop_probability: PositiveFloat = 0.3
    stop_time_s: PositiveFloat = 0.3
    """Following stops once motion has been less probable than `stop_probability` for this long."""
    max_error_units: PositiveFloat = 16.0
    """With a larger estimated error, phase does not establish focus."""
    max_error_growth: PositiveFloat = 2.5
    """A resting lens refocuses if the error exceeds both that and this multiple of its minimum."""
    weak_phase_units: PositiveFloat = 8.0
    """With a larger error in one frame, contrast must confirm that the subject has moved."""
    probation_time_s: NonNegativeFloat = 0.3
    """A lock that phase cannot verify is reported once contrast has been steady for this long."""
    max_following_error_units: PositiveFloat = 35.0
    """Up to this error, a moving subject is followed, in the state `scanning`."""
    jump_units: PositiveFloat = 30.0
    jump_sigmas: PositiveFloat = 3.5
    """A measurement beyond both, from the prediction, is of another subject or is corrupt."""
    focused_units: PositiveFloat = 36.0
    focused_sigmas: PositiveFloat = 2.5
    """`focused` requires that the defocus plus this many errors is below `focused_units`."""
    min_error_fraction: NonNegativeFloat = 0.36
    """Of one frame's phase error: no filter does better on a subject that may accelerate."""
    max_bias_units: PositiveFloat = 25.0
    """If phase differs by more from a contrast lock, it is of another surface and not followed."""


class KalmanTuning(_Section):
    """The `kalman` baseline; `benchmarks/tune_kalman.py` gives these values."""

    acceleration_density: PositiveFloat = 72_000.0
    """In units² / s³."""
    error_factor: PositiveFloat = 0.96
    min_error_units: PositiveFloat = 6.0
    defocus_error_fraction: NonNegativeFloat = 0.28


class FocusTuning(_Section):
    format: Literal[1] = 1
    drift_margin_units: NonNegativeFloat = 100.0
    """How far beyond the profile's focus range the lens may follow a measurement."""
    lock: LockTuning = LockTuning()
    search: SearchTuning = SearchTuning()
    continuous: ContinuousTuning = ContinuousTuning()
    kalman: KalmanTuning = KalmanTuning()

"""The check that a camera's phase data follow the lens."""

import numpy as np

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile, compute_window_mean
from pdaf_calibration.reporting.checks import Check, CheckStatus
from pdaf_hw.devices import Camera, Lens
from pdaf_hw.sensor.infrared import INFRARED_WARNING
from pdaf_hw.window import DEFAULT_WINDOW

FRAMES_PER_POSITION = 5
SETTLE_FRAMES, SETTLE_NS = 3, 50_000_000
TRAVEL_FRACTIONS = (0, 0.25, 0.5)
"""Lens positions from infinity toward macro. Most scenes are near focus at two of them."""
MIN_CONFIDENCE = 0.2
MIN_RESPONSE = 0.15
"""The minimum change of shift, as a fraction of the change that the DCC predicts."""
MAX_MISSING_FRACTION, WARNING_MISSING_FRACTION = 0.5, 0.1

CALIBRATE_HINT = "run `pdaf calibrate`, and give its file with --profile, or as [focus] profile"
AIM_HINT = "aim the centre of the image at well-lit vertical edges about 50 cm away"
GRID_HINT = (
    "use Raspberry Pi's kernel, and reseat the ribbon cable; `pdaf doctor --save-embedded FILE` "
    "saves a buffer for a bug report"
)


def check_signal(camera: Camera, lens: Lens, profile: Profile) -> Check:
    """Measure the shift at three lens positions, and restore the lens. Raises `DeviceError`.

    Imaging pixels also correlate, so only a shift that follows the lens proves a PD signal.
    """
    module = camera.module
    if module.layout is None and module.grid is None:
        return Check("signal", "skipped", f"{module.name} has no PD data, and uses contrast")
    codes = [round(profile.get_code_at(f * profile.macro_dioptres)) for f in TRAVEL_FRACTIONS]
    codes = np.clip(codes, *lens.code_range).tolist()
    pipeline = ObservationPipeline(module, profile)
    start_code = lens.position
    try:
        samples = {code: _sample_phase(code, camera, lens, pipeline) for code in codes}
    finally:
        lens.move(int(np.clip(start_code, *lens.code_range)))

    def report_fallback(reason: str, hint: str, status: CheckStatus = "failed") -> Check:
        return Check("signal", status, f"{reason}, so pdaf focuses by contrast", hint)

    missing_fraction = 1 - sum(map(len, samples.values())) / (FRAMES_PER_POSITION * len(samples))
    if camera.phase_warning == INFRARED_WARNING:
        return report_fallback(INFRARED_WARNING, "repeat the check in visible light", "warning")
    if missing_fraction > MAX_MISSING_FRACTION:
        reason = f"{missing_fraction:.0%} of the frames have no valid phase grid"
        return report_fallback(camera.phase_warning or reason, GRID_HINT)
    shifts = {
        code: np.median([shift for shift, _ in pairs])
        for code, pairs in samples.items()
        if pairs and np.median([confidence for _, confidence in pairs]) >= MIN_CONFIDENCE
    }
    if len(shifts) < 2:
        return report_fallback("there is no PD signal in the focus window", AIM_HINT)
    shift_per_code = np.polyfit(list(shifts), list(shifts.values()), 1)[0]
    response = -shift_per_code * compute_window_mean(profile.dcc, DEFAULT_WINDOW)
    if abs(response) < MIN_RESPONSE:
        hint = "check that the lens moves"
        if module.layout:
            hint += (
                ", that this variant of the sensor has PD pixels and does not correct them, "
                "and the sites with `pdaf layout`"
            )
        return report_fallback("the PD shift does not follow the lens", hint)
    if response < 0:
        return Check("signal", "failed", "the PD shift runs against the DCC's sign", CALIBRATE_HINT)
    summary = f"the PD shift follows the lens, at {response:.0%} of what the DCC predicts"
    if missing_fraction > WARNING_MISSING_FRACTION:
        summary += f", but {missing_fraction:.0%} of the phase grids are missing or corrupt"
        return Check("signal", "warning", summary, GRID_HINT)
    return Check("signal", "passed", summary)


def _sample_phase(
    code: int, camera: Camera, lens: Lens, pipeline: ObservationPipeline
) -> list[tuple[float, float]]:
    """Return (shift, confidence) of each frame with PD data, with the lens at rest at `code`."""
    lens.move(code)
    camera.sleep_until(camera.get_time_ns() + SETTLE_NS)
    for _ in range(pipeline.profile.frame_delay + SETTLE_FRAMES):
        camera.capture().close()
    samples = []
    for _ in range(FRAMES_PER_POSITION):
        with camera.capture() as frame:
            observation = pipeline.observe(frame, DEFAULT_WINDOW, code)
        if observation.features is not None:
            samples.append((observation.shift, observation.confidence))
    return samples

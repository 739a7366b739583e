"""Translation between `FocusParameters` and an engine's settings."""

from collections.abc import Collection

from pdaf_calibration.profile import Profile
from pdaf_hw.window import WeightedWindow, Window
from pdaf_service.autofocus.engine import AutofocusEngine
from pdaf_service.controller import FocusMode, FocusRange, FocusSpeed, Pause
from pdaf_service.daemon.parameters import FocusParameters, WindowSetting, get_window_sides
from pdaf_service.daemon.rotation import rotate_window
from pdaf_service.protocol.messages import MAX_WINDOW_WEIGHT, Refusal
from pdaf_service.subjects.selection import Priority

LOW_SENSITIVITY_HOLD_S = 1.0
MODE_BY_NAME = {
    "manual": FocusMode.MANUAL,
    "auto": FocusMode.ONE_SHOT,
    "continuous": FocusMode.CONTINUOUS,
}
PAUSE_BY_NAME = {"immediate": Pause.IMMEDIATE, "deferred": Pause.DEFERRED, "resume": Pause.NONE}
NAME_BY_MODE = {mode: name for name, mode in MODE_BY_NAME.items()}
NAME_BY_PAUSE = {pause: name for name, pause in PAUSE_BY_NAME.items()}


def convert_to_dioptres(profile: Profile, codes: tuple[int, int]) -> tuple[float, float]:
    """Return the far and the near end of a range of lens codes."""
    far, near = sorted(map(profile.get_dioptres_at, codes))
    return far, near


def compute_code_limits(profile: Profile, dioptres: tuple[float, float] | None) -> tuple[int, int]:
    """Return the limits in codes. Raises `Refusal` if the lens reaches none of `dioptres`."""
    min_code, max_code = profile.lens_range
    if dioptres is None:
        return min_code, max_code
    low, high = sorted(round(profile.get_code_at(end)) for end in dioptres)
    if low > max_code or high < min_code:
        far, near = convert_to_dioptres(profile, profile.lens_range)
        raise Refusal("RANGE", f"the lens reaches only {far:.2f} to {near:.2f} dioptres")
    return max(low, min_code), min(high, max_code)


def apply_parameters(
    engine: AutofocusEngine, parameters: FocusParameters, keys: Collection[str], rotation: int
) -> None:
    """Apply the fields `keys` of `parameters`. Raises `Refusal`, and then changes nothing.

    `rotation` is the clockwise degrees from the sensor's readout to the windows' image.
    """
    controller = engine.controller
    if "limits_dioptres" in keys:
        controller.set_limits(*compute_code_limits(engine.profile, parameters.limits_dioptres))
    if "windows" in keys:
        engine.set_windows(
            [
                WeightedWindow(rotate_window(Window(*entry.window), -rotation), entry.weight)
                for entry in parameters.windows
            ]
        )
    priority = parameters.priority
    engine.set_priority(None if priority == "default" else Priority(priority))
    engine.selector.set_tracking(parameters.track)
    controller.set_range(FocusRange(parameters.range))
    controller.set_speed(FocusSpeed(parameters.speed))
    controller.set_transition_time(parameters.transition_s)
    if {"hold_s", "sensitivity"} & set(keys):
        hold_s = parameters.hold_s
        is_low = parameters.sensitivity == "low"
        controller.set_hold_time(max(hold_s or 0, LOW_SENSITIVITY_HOLD_S) if is_low else hold_s)
    engine.set_mode(MODE_BY_NAME[parameters.mode])
    if "pause" in keys and parameters.mode == "continuous":
        controller.set_pause(PAUSE_BY_NAME[parameters.pause])


def read_parameters(engine: AutofocusEngine, rotation: int) -> dict[str, object]:
    """Return the fields of `FocusParameters` that `AutofocusEngine.set_controls` can change."""
    state, selector = engine.controller.snapshot, engine.selector
    max_weight = max(entry.weight for entry in selector.windows)
    is_integral = all(entry.weight in range(MAX_WINDOW_WEIGHT + 1) for entry in selector.windows)
    scale = 1 if is_integral else MAX_WINDOW_WEIGHT / max_weight
    windows = tuple(
        WindowSetting(
            window=get_window_sides(rotate_window(entry.window, rotation)),
            weight=max(round(entry.weight * scale), 1),
        )
        for entry in selector.windows
    )
    return {
        "mode": NAME_BY_MODE[state.mode],
        "windows": windows,
        "speed": state.speed.value,
        "range": state.focus_range.value,
        "pause": NAME_BY_PAUSE[state.pause],
        "transition_s": state.transition_time_s,
        "hold_s": state.hold_time_s,
        "priority": selector.priority.value if selector.priority else "default",
        "track": selector.is_tracking_enabled,
    }

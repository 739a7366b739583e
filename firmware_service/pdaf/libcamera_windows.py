"""Translation of libcamera's metering controls to the engine's unflipped coordinates."""

from dataclasses import dataclass, replace
from typing import Any

from pdaf_hw.drivers.picamera2.geometry import SensorGeometry, clip_window, get_absolute_window
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.window import DEFAULT_WINDOW, WeightedWindow, Window
from pdaf_service.autofocus.controls import Controls

METERING_CONTROLS = frozenset({"AfMetering", "AfWindows", "AfWindowWeights"})


@dataclass(frozen=True)
class Metering:
    """An application's metering controls, kept as given because the flips may change."""

    uses_windows: bool = False
    rectangles: tuple[tuple[float, ...], ...] = ()
    weights: tuple[float, ...] = ()

    def merge_controls(self, controls: Controls, geometry: SensorGeometry) -> "Metering":
        """Return these settings updated by `controls`. Raises `InputError` if they are invalid."""
        merged = self
        if controls.AfMetering is not None:
            merged = replace(merged, uses_windows=bool(controls.AfMetering))
        if controls.AfWindows is not None:
            # An empty rectangle is libcamera's default, and means no window.
            rectangles = tuple(rectangle for rectangle in controls.AfWindows if any(rectangle))
            for rectangle in rectangles:
                if geometry.convert_rectangle(rectangle) is None:
                    raise InputError(
                        f"AfWindows: {rectangle} must overlap the array {geometry.module_crop}"
                    )
            is_same_count = len(rectangles) == len(merged.weights)
            weights = merged.weights if is_same_count else (1.0,) * len(rectangles)
            merged = replace(merged, rectangles=rectangles, weights=weights)
        if controls.AfWindowWeights is not None:
            merged = replace(merged, weights=tuple(controls.AfWindowWeights))
            if len(merged.weights) != len(merged.rectangles):
                raise InputError(
                    f"AfWindowWeights needs one weight for each of the {len(merged.rectangles)} "
                    f"AfWindows, got {len(merged.weights)}"
                )
        return merged

    def compute_windows(self, geometry: SensorGeometry, visible: Window) -> list[WeightedWindow]:
        """Return the windows inside the sensor mode, or else the centre of the `visible` image."""
        windows = []
        for rectangle, weight in zip(self.rectangles, self.weights, strict=True):
            window = geometry.convert_rectangle(rectangle)
            window = window and clip_window(window, geometry.mode_window)
            if window and weight and self.uses_windows:
                windows.append(WeightedWindow(window, weight))
        return windows or [WeightedWindow(get_absolute_window(DEFAULT_WINDOW, visible))]


def make_window_controls(windows: list[WeightedWindow], module: Module) -> dict[str, Any]:
    """Return the `AutofocusEngine` controls that select `windows`."""
    width, height = module.crop[2:] if module.crop else module.sensor
    return {
        "AfMetering": 1,
        "AfWindows": [
            (w.x * width, w.y * height, w.width * width, w.height * height)
            for w in (entry.window for entry in windows)
        ],
        "AfWindowWeights": [entry.weight for entry in windows],
    }

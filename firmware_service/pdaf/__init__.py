"""The public API for programs that own their camera and lens."""

from typing import TYPE_CHECKING, Any

from pdaf_hw.devices import PhaseGrid
from pdaf_hw.errors import DeviceError, InputError, PdafError
from pdaf_models.tuning import FocusTuning
from pdaf_service.autofocus.engine import AutofocusEngine, FrameResult
from pdaf_service.controller import State

if TYPE_CHECKING:
    from pdaf.picamera2_autofocus import Picamera2Autofocus

__all__ = [
    "AutofocusEngine",
    "DeviceError",
    "FocusTuning",
    "FrameResult",
    "InputError",
    "PdafError",
    "PhaseGrid",
    "Picamera2Autofocus",
    "State",
]


def __getattr__(name: str) -> Any:
    # It imports the daemon and Linux's camera interfaces, which the engine does not need.
    if name == "Picamera2Autofocus":
        from pdaf.picamera2_autofocus import Picamera2Autofocus

        return Picamera2Autofocus
    raise AttributeError(f"module 'pdaf' has no attribute '{name}'")

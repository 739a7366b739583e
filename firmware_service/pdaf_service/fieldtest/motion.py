"""Subjects that move in depth, with the true focus error of each frame.

A real scene has no ground truth while it moves. So on hardware the scene stays still, and the
motion is emulated: an offset that the controller does not see is added to every lens command. To
the controller this is a subject that changes depth, and the error is the real lens position minus
the still scene's focus.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from pdaf_calibration.acquisition.lens_positioner import LensPositioner
from pdaf_calibration.lens_history import LensCommandHistory
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame
from pdaf_hw.sim import scenarios
from pdaf_hw.sim.moving_scene import Curve, MovingScene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.window import Window
from pdaf_service.autofocus.engine import AutofocusEngine

LEAD_IN_S = 0.5
"""From the initial lock until an emulated motion starts."""


class MovingSubject(Protocol):
    """Times count from the start of the motion's clock. Codes are the controller's."""

    profile: Profile
    """The profile that the controller must use."""
    motion_interval_s: tuple[float, float]

    def prepare_lens(self) -> int:
        """Bring the lens to rest in focus on the subject's first position, and return its code."""

    def restart_clock(self) -> None: ...

    def measure_error_codes(self, frame: Frame, window: Window) -> float:
        """Return the lens position minus true focus, during the exposure of `frame`."""

    def drive_lens(self, engine: AutofocusEngine, time_s: float) -> None:
        """Send the controller's target."""


def make_step_curve(profile: Profile, defocus_codes: float) -> Curve:
    """Return a jump, centred in the focus range, that leaves the lens `defocus_codes` off."""
    centre = (profile.infinity_code + profile.macro_code) / 2
    codes = centre + defocus_codes / 2, centre - defocus_codes / 2
    return Curve([LEAD_IN_S, LEAD_IN_S + 1e-9], codes)


def make_motion_curve(profile: Profile, name: str) -> Curve:
    """Return the in-focus code over time for `walk-in`, `walk-out` or `hand-held`."""
    phases = np.linspace(0, 1, 500)
    if name == "hand-held":
        far_m, near_m = scenarios.HAND_HELD_DISTANCES_M
        distances_m = np.interp(np.cos(4 * np.pi * phases), (-1, 1), (near_m, far_m))
        duration_s = 2 / scenarios.HAND_HELD_HZ
    else:
        far_m, near_m = scenarios.WALK_DISTANCES_M
        distances_m = far_m + (near_m - far_m) * (phases if name == "walk-in" else 1 - phases)
        duration_s = (far_m - near_m) / scenarios.WALK_SPEED_M_PER_S
    dioptres = np.minimum(1 / distances_m, profile.macro_dioptres)
    return Curve(LEAD_IN_S + phases * duration_s, list(map(profile.get_code_at, dioptres)))


class EmulatedSubject:
    """A still scene, sharp at `true_code`, that appears to be sharp at `focus_codes(time_s)`."""

    def __init__(
        self, positioner: LensPositioner, profile: Profile, true_code: float, focus_codes: Curve
    ):
        self._positioner, self._true_code = positioner, true_code
        self._get_focus_code: Callable[[float], float] = lambda time_s: float(focus_codes(time_s))
        # The offset reverses the lens without the controller, so backlash is compensated here.
        self.profile = profile.model_copy(update={"hysteresis_codes": 0.0})
        start_s, *_, end_s = np.asarray(focus_codes.times_s).tolist()
        self.motion_interval_s = start_s, end_s
        self._history = LensCommandHistory(profile, true_code)

    def prepare_lens(self) -> int:
        self._positioner.move_and_wait(self._true_code)
        self._history = LensCommandHistory(self.profile, self._positioner.position)
        low, high = self.profile.lens_range
        return min(max(round(self._get_focus_code(0)), low), high)

    def restart_clock(self) -> None:
        """`drive_lens` is given the time."""

    def measure_error_codes(self, frame: Frame, window: Window) -> float:
        return float(self._history.get_exposure(frame, window).compute_position() - self._true_code)

    def drive_lens(self, engine: AutofocusEngine, time_s: float) -> None:
        positioner, target = self._positioner, engine.controller.target
        position = self._true_code + target - self._get_focus_code(time_s)
        if abs(position - positioner.position) > 0.5:
            positioner.send_move(position)
            self._history.record(positioner.position, positioner.camera.get_time_ns())
        engine.record_move(target, positioner.camera.get_time_ns())


class SimulatedSubject:
    """The moving scene that `rig` renders, scored against the simulator's ground truth."""

    def __init__(self, rig: SimRig, scene: MovingScene, profile: Profile, window: Window):
        self._rig, self._window = rig, window
        self.profile, self.motion_interval_s = profile, scene.motion_interval_s

    def prepare_lens(self) -> int:
        rig = self._rig
        code = rig.camera.optics.find_focus_code(self._window, 0.0)
        LensPositioner(rig.camera, rig.lens).move_and_wait(code)
        return rig.lens.position

    def restart_clock(self) -> None:
        self._rig.camera.set_optics(self._rig.camera.optics)

    def measure_error_codes(self, frame: Frame, window: Window) -> float:
        camera = self._rig.camera
        exposure = camera.last_exposure
        assert exposure
        code = exposure.compute_mean_code()
        focus_codes = camera.optics.find_acceptable_codes(window, exposure.centre_time_s)
        return min((code - focus_code for focus_code in focus_codes), key=abs)

    def drive_lens(self, engine: AutofocusEngine, time_s: float) -> None:
        lens, target = self._rig.lens, engine.controller.target
        if target != lens.position:
            lens.move(target)
            engine.record_move(target, self._rig.camera.get_time_ns())

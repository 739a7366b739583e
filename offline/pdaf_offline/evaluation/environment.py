"""One scene and module instance, simulated or recorded, on which any controller can run."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from pdaf_calibration.observation_pipeline import LensScale
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Camera, Frame, Lens
from pdaf_hw.module import Module
from pdaf_hw.sim.devices.camera import SimCamera
from pdaf_hw.sim.moving_scene import MovingScene
from pdaf_hw.sim.physics.moving_optics import make_optics
from pdaf_hw.sim.physics.sensor import Sensor
from pdaf_hw.sim.physics.voice_coil import VoiceCoil
from pdaf_hw.sim.rig import WiredLens
from pdaf_hw.sim.scene import Scene
from pdaf_hw.sim.timing import DEFAULT_TIMING, FOCAL_STACK_TIMING, SensorTiming, SimClock
from pdaf_hw.storage.sweep import ReplayCamera, Sweep
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_models.policies.registry import MODEL_CONTROLLERS, make_policy
from pdaf_offline.datasets.sweeps import get_true_focus
from pdaf_offline.evaluation.suite import CaseSpec
from pdaf_service.analysis.controller_spec import ControllerSpec
from pdaf_service.autofocus import Autofocus
from pdaf_service.autofocus.engine import FrameResult
from pdaf_service.controller import Controller, make_controller

_load_policy = cache(make_policy)


@dataclass(frozen=True)
class PolicySpec(ControllerSpec):
    """A controller to evaluate. To try other tunings, override `make_controller`."""

    def make_controller(self, profile: Profile, code: int) -> Controller:
        """Return a new controller, with the lens at `code`."""
        if self.name in MODEL_CONTROLLERS:  # independent of the module, and slow to load
            return Controller(_load_policy(self.name, 1.0, self.model), profile, code)
        return make_controller(self.name, profile, code)


@dataclass(frozen=True)
class FrameRecord:
    """One frame and its ground truth. Errors are from the nearest correct focus, in units."""

    result: FrameResult
    time_s: float
    """Since the scene was set."""
    exposure_error_units: float
    """Of the lens during the exposure."""
    resting_error_units: float
    """Of the position at which the lens will rest after this frame's move."""
    resting_units: float


class EvaluationEnvironment(ABC):
    seed: int
    kind: str
    module: Module
    profile: Profile
    focus_code: float
    electrons: float | None = None

    @property
    def lens_scale(self) -> LensScale:
        return LensScale(self.profile)

    @abstractmethod
    def open_devices(self, start_code: int) -> tuple[Camera, Lens]:
        """Return a new camera and lens, with the lens at rest at `start_code`."""


class SimulatedEnvironment(EvaluationEnvironment):
    """The case of `spec` with the default timing, and a profile that states the true delay."""

    def __init__(self, spec: CaseSpec, has_pd_pixels: bool = True):
        case = spec.make_case()
        self.instance = replace(
            case.instance, frame_delay=case.module.frame_delay, has_pd_pixels=has_pd_pixels
        )
        self.seed, self.kind, self.module = spec.seed, case.kind, case.module
        self.profile = spec.make_profile(replace(case, instance=self.instance))
        self.timing = DEFAULT_TIMING
        self.source_scene = case.scene
        """The case's scene, also after `replace_scene`."""
        self._sensor = Sensor(self.module, self.instance)
        self._set_scene(case.scene)

    def replace_scene(self, scene: Scene | MovingScene) -> Self:
        """Return a copy that renders `scene`."""
        environment = copy.copy(self)
        environment._set_scene(scene)
        return environment

    def replace_timing(self, timing: SensorTiming, delay_error: int = 0) -> Self:
        """Return a copy with `timing`, and a lens `delay_error` frames slower than its profile."""
        environment = copy.copy(self)
        environment.timing = timing
        if timing.has_exposure_times and delay_error < 0:
            # No lens precedes its command, so here the profile overstates the latency.
            extra_ms = -delay_error * timing.get_period_ns(self.module) / 1e6
            environment.profile = self.profile.model_copy(
                update={
                    "frame_delay": self.profile.frame_delay - delay_error,
                    "lens_latency_ms": self.profile.lens_latency_ms + extra_ms,
                }
            )
        else:
            frame_delay = max(self.instance.frame_delay + delay_error, 0)
            environment.instance = replace(self.instance, frame_delay=frame_delay)
        return environment

    def remove_dynamics(self) -> Self:
        """Return a copy in which each frame shows exactly the last move, as in a focal stack."""
        environment = self.replace_timing(FOCAL_STACK_TIMING)
        environment.instance = replace(
            self.instance, frame_delay=0, settle_ms=0.1, hysteresis_codes=0.0, command_latency_ms=0
        )
        environment.profile = self.profile.adapt_for_replay()
        return environment

    def open_devices(self, start_code: int) -> tuple[SimCamera, Lens]:
        electrons = self.optics.scene.electrons
        latency_ns = self.timing.get_actuator_latency_ns(self.module, self.instance, electrons)
        coil = VoiceCoil(self.instance, start_code, SimClock(), latency_ns)
        camera = SimCamera(self.optics, coil, self.seed + start_code, self.timing)
        camera.sensor = self._sensor  # reuses its fixed-pattern cache
        return camera, WiredLens(coil, self.module.lens_range, start_code)

    def _set_scene(self, scene: Scene | MovingScene) -> None:
        self.optics = make_optics(self.module, self.instance, scene)
        self.electrons = scene.electrons
        self.focus_code = self.optics.find_focus_code(DEFAULT_WINDOW)


class RecordedEnvironment(EvaluationEnvironment):
    kind = "recorded"

    def __init__(self, directory: Path, profile: Path | None, seed: int):
        self._sweep = Sweep(directory)
        self.seed, self.module = seed, self._sweep.module
        self.profile = Profile.load(profile, self.module).adapt_for_replay()
        self.focus_code = get_true_focus(self._sweep)

    def open_devices(self, start_code: int) -> tuple[Camera, Lens]:
        camera = ReplayCamera(self._sweep, start_code)
        return camera, camera.lens


class EvaluationRun:
    """The autofocus engine on an environment's devices. The engine never sees the ground truth."""

    def __init__(self, environment: EvaluationEnvironment, policy: PolicySpec, start_code: int):
        self.environment = environment
        self.camera, self._lens = environment.open_devices(start_code)
        self.controller = policy.make_controller(environment.profile, start_code)
        self._autofocus = Autofocus(
            environment.module, self.controller, self._lens, clock_ns=self.camera.get_time_ns
        )
        self.engine = self._autofocus.engine
        self._scale = environment.lens_scale

    def set_scene(self, environment: SimulatedEnvironment) -> None:
        """Render the scene of `environment` from the next frame on."""
        assert isinstance(self.camera, SimCamera)
        self.camera.set_optics(environment.optics)

    def step(self, corrupt: Callable[[Frame], Frame] | None = None) -> FrameRecord:
        """Process one frame, after passing it through `corrupt`, and move the lens."""
        camera, exposure_code = self.camera, float(self._lens.position)
        with camera.capture() as frame:
            result = self._autofocus.step(corrupt(frame) if corrupt else frame)
        time_s, resting_code = 0.0, float(self._lens.position)
        focus_codes = [self.environment.focus_code]
        if isinstance(camera, SimCamera) and (exposure := camera.last_exposure):
            time_s, resting_code = exposure.centre_time_s, camera.coil.resting_code
            exposure_code = exposure.compute_mean_code()
            focus_codes = camera.optics.find_acceptable_codes(DEFAULT_WINDOW, time_s)
        exposure_error, resting_error = (
            min((code - focus for focus in focus_codes), key=abs) * self._scale.units_per_code
            for code in (exposure_code, resting_code)
        )
        resting_units = self._scale.to_units(resting_code)
        return FrameRecord(result, time_s, exposure_error, resting_error, resting_units)

    def run_frames(self, frame_count: int) -> list[FrameRecord]:
        return [self.step() for _ in range(frame_count)]

    def finish_cycle(self) -> list[FrameRecord]:
        """Process frames while the state is `scanning`."""
        records = []
        while self.controller.state == "scanning":
            records.append(self.step())
        return records

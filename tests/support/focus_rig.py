"""A simulated rig with the default controller, and the ground truth for assertions."""

from dataclasses import replace

from pdaf_calibration.profile import Profile
from pdaf_hw.module import load_module
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.timing import DEFAULT_TIMING
from pdaf_offline.datasets.simulated_cases import AROUND_WINDOW
from pdaf_service.autofocus import Autofocus
from pdaf_service.controller import FocusMode, make_controller


def make_flat_scene(normalised_dioptres, electrons=800, kind="objects", seed=0):
    scene = procedural_scene(seed, kind, electrons, AROUND_WINDOW)
    layer = replace(scene.layers[0], normalised_dioptres=normalised_dioptres)
    return replace(scene, layers=(layer,))


class FocusRig:
    """The controller has the nominal profile, so it knows none of the instance's `defects`."""

    def __init__(
        self,
        scene,
        module="chan2019",
        controller="actor",
        start_code=None,
        timing=DEFAULT_TIMING,
        **defects,
    ):
        module = load_module(module)
        instance = replace(ModuleInstance.make_typical(module), **defects)
        self.rig = SimRig(module, scene, instance, start_code=start_code, timing=timing)
        camera, lens = self.rig.camera, self.rig.lens
        self.controller = make_controller(controller, Profile.nominal(module), lens.position)
        self.autofocus = Autofocus(module, self.controller, lens, clock_ns=camera.get_time_ns)
        self.engine = self.autofocus.engine
        self.units_per_code = self.engine.pipeline.lens_scale.units_per_code

    @property
    def error_units(self):
        """The distance from true focus at which the lens comes to rest."""
        return abs(self.rig.coil.resting_code - self.rig.in_focus_code()) * self.units_per_code

    @property
    def exposure_error_units(self):
        code = self.rig.camera.last_exposure.compute_mean_code()
        return abs(code - self.rig.in_focus_code()) * self.units_per_code

    def run_cycle(self):
        return list(self.autofocus.cycle(self.rig.camera))

    def run_frames(self, frame_count):
        return [self.autofocus.step(self.rig.camera.capture()) for _ in range(frame_count)]

    def start_continuous(self, frame_count=30):
        self.engine.set_mode(FocusMode.CONTINUOUS)
        return self.run_frames(frame_count)

    def get_span_units(self, results):
        codes = [result.lens_code for result in results]
        return (max(codes) - min(codes)) * self.units_per_code

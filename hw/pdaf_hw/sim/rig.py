"""A simulated camera and its lens, wired together."""

from contextlib import ExitStack

from pdaf_hw.devices import Lens, Resource
from pdaf_hw.module import Module
from pdaf_hw.serial_lens import SerialLens
from pdaf_hw.sim.devices.camera import SimCamera
from pdaf_hw.sim.devices.lens_bridge import SimBridge
from pdaf_hw.sim.moving_scene import MovingScene
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.moving_optics import make_optics
from pdaf_hw.sim.physics.voice_coil import VoiceCoil
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.scene import DAYLIGHT_ELECTRONS, Scene
from pdaf_hw.sim.timing import DEFAULT_TIMING, SensorTiming, SimClock
from pdaf_hw.window import DEFAULT_WINDOW, Window


class WiredLens(Lens):
    """Drives the coil directly, without a serial link."""

    name = "simulated"

    def __init__(self, coil: VoiceCoil, code_range: tuple[int, int], position: int):
        self._coil = coil
        self.code_range = code_range
        self.position = position

    def _drive(self, code: int) -> None:
        self._coil.drive(code)

    def close(self) -> None:
        """There is nothing to release."""


class SimRig(Resource):
    """A simulated `camera` and `lens` that share one `clock`.

    With `serial`, the lens is the bridge's firmware behind a pty, driven through pyserial. With
    `realtime`, the clock runs at `speed` times real time; otherwise it is virtual.
    """

    def __init__(
        self,
        module: Module,
        scene: Scene | MovingScene | None = None,
        instance: ModuleInstance | None = None,
        *,
        seed: int = 0,
        start_code: int | None = None,
        serial: bool = False,
        realtime: bool = False,
        speed: float = 1.0,
        timing: SensorTiming = DEFAULT_TIMING,
    ):
        self.module = module
        self.instance = instance or ModuleInstance.make_typical(module)
        if start_code is None:
            start_code = round(self.instance.infinity_code)
        scene = scene or procedural_scene(seed, "objects", DAYLIGHT_ELECTRONS / 2)
        self.clock = SimClock(speed if realtime else None)
        latency_ns = timing.get_actuator_latency_ns(module, self.instance, scene.electrons)
        self.coil = VoiceCoil(self.instance, start_code, self.clock, latency_ns)
        self.camera = SimCamera(make_optics(module, self.instance, scene), self.coil, seed, timing)
        self.lens: Lens = WiredLens(self.coil, module.lens_range, start_code)
        with ExitStack() as opened:
            if serial:
                bridge = SimBridge(self.coil.drive, module.lens_range, start_code)
                self.lens = opened.enter_context(SerialLens(opened.enter_context(bridge).port))
            self._opened = opened.pop_all()

    def reopen_camera(self) -> SimCamera:
        """Replace `camera` with a new one, whose sequence numbers start at 0, and return it."""
        previous = self.camera
        previous.close()
        self.camera = SimCamera(previous.optics, self.coil, previous.seed, previous.timing)
        self.camera.scene_start_ns = previous.scene_start_ns
        return self.camera

    def set_scene(self, scene: Scene | MovingScene) -> None:
        """Render `scene` from the next frame on."""
        self.camera.set_optics(make_optics(self.module, self.instance, scene))

    def in_focus_code(self, window: Window = DEFAULT_WINDOW) -> float:
        """Return the ground-truth lens code for `window` in the last frame, for scoring only."""
        exposure = self.camera.last_exposure
        return self.camera.optics.find_focus_code(window, exposure.centre_time_s if exposure else 0)

    def close(self) -> None:
        self.camera.close()
        self._opened.close()

"""The engine, joined to a lens that it drives."""

from collections.abc import Callable, Iterator

from pdaf_hw.devices import Camera, Frame, Lens
from pdaf_hw.module import Module
from pdaf_hw.window import DEFAULT_WINDOW, WeightedWindow, Window
from pdaf_service.autofocus.engine import AutofocusEngine, FrameResult
from pdaf_service.controller import Controller, State


class Autofocus:
    """`clock_ns` reads the camera's clock. Without it, a move directly follows its frame."""

    def __init__(
        self,
        module: Module,
        controller: Controller,
        lens: Lens,
        window: Window = DEFAULT_WINDOW,
        clock_ns: Callable[[], int] | None = None,
    ):
        self.engine = AutofocusEngine(module, controller=controller)
        self.engine.set_windows([WeightedWindow(window)])
        self.controller, self.lens, self._clock_ns = controller, lens, clock_ns

    def step(self, frame: Frame) -> FrameResult:
        """Process `frame` and move the lens. Raises `DeviceError`."""
        result = self.engine.process(frame)
        self.drive_lens()
        return result

    def drive_lens(self) -> None:
        """Send the controller's target, unless the lens holds it. Raises `DeviceError`."""
        target = self.controller.target
        if target != self.lens.position:
            self.lens.move(target)
            if self._clock_ns:
                self.engine.record_move(target, self._clock_ns())

    def cycle(self, camera: Camera) -> Iterator[FrameResult]:
        """Trigger, and yield each frame's result until the cycle ends."""
        self._clock_ns = camera.get_time_ns
        self.engine.trigger()
        while self.controller.state == State.SCANNING:
            with camera.capture() as frame:
                result = self.step(frame)
            yield result

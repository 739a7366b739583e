"""Requests that the focus loop serves, because they need its camera or one of its frames."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pdaf_hw.devices import Camera, Frame
from pdaf_hw.errors import InputError
from pdaf_hw.window import Window
from pdaf_models.observation import MeasurementFlags
from pdaf_service.autofocus.engine import AutofocusEngine
from pdaf_service.protocol.messages import Refusal, Sharpness

MAX_TASK_COUNT = 32
MAX_FRAMES_UNTIL_REST = 15

T = TypeVar("T")


@dataclass(frozen=True)
class FrameContext:
    camera: Camera
    frame: Frame
    engine: AutofocusEngine
    is_lens_at_rest: bool


@dataclass
class _Task:
    run: Callable[[FrameContext], Any]
    remaining_frames: int
    future: Future[Any] = field(default_factory=Future)


class FrameTaskQueue:
    """Any thread may add a task. Only the focus loop calls the other methods."""

    def __init__(self) -> None:
        self._tasks: deque[_Task] = deque()

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def add_task(self, run: Callable[[FrameContext], T], wait_for_rest: bool = False) -> Future[T]:
        """Call `run` with the next frame; with `wait_for_rest`, preferably one of a still lens."""
        if len(self._tasks) >= MAX_TASK_COUNT:
            raise Refusal("BUSY", f"{MAX_TASK_COUNT} requests are waiting for a frame")
        task = _Task(run, MAX_FRAMES_UNTIL_REST if wait_for_rest else 0)
        self._tasks.append(task)
        return task.future

    def run_task(self, context: FrameContext) -> None:
        """Run the oldest task if it is due. One per frame bounds the loop's latency."""
        task = self._tasks[0]
        task.remaining_frames -= 1
        if task.remaining_frames > 0 and not context.is_lens_at_rest:
            return
        try:
            task.future.set_result(task.run(context))
        except InputError as error:
            refusal = error if isinstance(error, Refusal) else Refusal("RANGE", str(error))
            task.future.set_exception(refusal)
        self._tasks.popleft()  # after a device error it stays, and `reject_tasks` answers it

    def reject_tasks(self, refusal: Refusal) -> None:
        while self._tasks:
            self._tasks.popleft().future.set_exception(refusal)


def measure_sharpness(context: FrameContext, window: Window) -> Sharpness:
    """Return the sharpness of `window`, which is in fractions of the sensor's readout."""
    frame = context.frame
    observation = context.engine.pipeline.observe(frame, window, 0, MeasurementFlags.CONTRAST)
    if observation.contrast is None:
        raise Refusal("FAULT", "the frames have no imaging pixels")
    percent = 100 * math.sqrt(max(observation.contrast.fine, 0))
    return Sharpness(percent, frame.sequence % 2**32, not context.is_lens_at_rest)

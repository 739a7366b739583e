"""Captures an engine's steps, with the snapshots of its controller that replay starts from.

A step has a snapshot if a command changed the controller since the previous step, and otherwise
at a fixed interval. So replay needs no knowledge of the commands, and can start anywhere.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pdaf_calibration.observation_pipeline import LensScale
from pdaf_hw.window import WeightedWindow
from pdaf_service.autofocus.engine import AutofocusEngine, FrameResult
from pdaf_service.controller import Controller, State
from pdaf_service.recording.mcap_io import Entry, encode_recording
from pdaf_service.recording.messages import SetupMessage, StartMessage, StepMessage, WindowMessage
from pdaf_service.subjects.selection import Priority

SNAPSHOT_INTERVAL_STEPS = 30


def compute_model_digest(model: Path | None) -> str | None:
    """Return the SHA-256 of a user's model file, or None for the shipped model."""
    return sha256(model.read_bytes()).hexdigest() if model else None


@dataclass(slots=True)
class CapturedStep:
    """References to immutable values. `build_message` does the work, off the focus loop."""

    time_ns: int
    setup: SetupMessage
    index: int
    snapshot_index: int
    snapshot: dict[str, Any] | None
    result: FrameResult
    windows: tuple[WeightedWindow, ...] | None
    priority: Priority | None

    def build_message(self) -> StepMessage:
        result = self.result
        values = {
            "index": self.index,
            "since": self.snapshot_index,
            "frame": result.sequence,
            "timestamp_ns": result.timestamp_ns,
            "measured": result.measured.value,
            "observation": result.observation,
            "decision": result.decision,
            "lens_dioptres": result.lens_position,
            "confidence": result.observation.confidence if result.observation.features else None,
            "window": result.selection.window,
            "windows": self.windows
            and [WindowMessage(**vars(item.window), weight=item.weight) for item in self.windows],
            "priority": self.priority,
            "tracking": result.selection.tracking_state,
            "start": self.snapshot and self._build_start(self.snapshot),
        }
        return StepMessage.model_validate(values)

    def _build_start(self, snapshot: dict[str, Any]) -> StartMessage:
        start = StartMessage.model_validate(snapshot)
        if snapshot["state"] != State.IDLE:
            start.aim = LensScale(self.setup.profile).to_units(start.position)
        return start


def make_step_entries(steps: Iterable[CapturedStep]) -> Iterator[Entry]:
    """Yield an entry for each step, and one for each setup before its first step."""
    setup = None
    for step in steps:
        if step.setup is not setup:
            setup = step.setup
            yield Entry(step.time_ns, "setup", setup)
        yield Entry(step.time_ns, "step", step.build_message)


class StepCapture:
    """Becomes `engine`'s step listener, and passes each step to `on_step`.

    `get_time_ns` returns the wall-clock time at which a result is logged.
    """

    def __init__(
        self,
        engine: AutofocusEngine,
        controller_name: str,
        model: Path | None,
        get_time_ns: Callable[[FrameResult], int],
        on_step: Callable[[CapturedStep], None],
    ):
        self._setup = SetupMessage(
            version=version("pdaf"),
            controller=controller_name.lower(),
            model_sha256=compute_model_digest(model),
            profile=engine.profile,
            tuning=engine.controller.tuning.model_dump(mode="json"),
        )
        self._selector, self._get_time_ns, self._on_step = engine.selector, get_time_ns, on_step
        self._index = self._snapshot_index = 0
        self._command_count: int | None = None
        self._snapshot: dict[str, Any] | None = None
        self._windows = engine.selector.windows
        self._is_snapshot_requested = False
        engine.step_listener = self

    def request_snapshot(self) -> None:
        """Make the next step one that replay can start from."""
        self._is_snapshot_requested = True

    def before_step(self, controller: Controller) -> None:
        self._index += 1
        self._snapshot = None
        is_commanded = controller.command_count != self._command_count
        is_due = self._index - self._snapshot_index >= SNAPSHOT_INTERVAL_STEPS
        if is_commanded or is_due or self._is_snapshot_requested:
            command = controller.last_command if is_commanded else None
            self._snapshot = controller.get_state() | {
                "commanded": is_commanded,
                "command": command,
            }
            self._snapshot_index, self._command_count = self._index, controller.command_count
            self._is_snapshot_requested = False

    def after_step(self, result: FrameResult) -> None:
        previous_windows, self._windows = self._windows, self._selector.windows
        has_windows = self._snapshot or self._windows is not previous_windows
        self._on_step(
            CapturedStep(
                self._get_time_ns(result),
                self._setup,
                self._index,
                self._snapshot_index,
                self._snapshot,
                result,
                self._windows if has_windows else None,
                self._selector.priority,
            )
        )


class MemoryRecording:
    """Keeps every step of `engine` until `clear`. Times follow the camera's clock."""

    def __init__(self, engine: AutofocusEngine, controller_name: str, model: Path | None = None):
        self._steps: list[CapturedStep] = []
        self._epoch_ns: int | None = None
        self._capture = StepCapture(
            engine, controller_name, model, self._get_time_ns, self._steps.append
        )

    def clear(self) -> None:
        """Discard the steps so far."""
        self._steps.clear()
        self._capture.request_snapshot()

    def encode(self) -> bytes:
        """Return the steps as an MCAP file."""
        return encode_recording(make_step_entries(self._steps))

    def _get_time_ns(self, result: FrameResult) -> int:
        if self._epoch_ns is None:
            self._epoch_ns = time.time_ns() - result.timestamp_ns
        return self._epoch_ns + result.timestamp_ns

"""Feeds a recording's observations to a controller, and compares the decisions.

The observations follow the recorded lens, whatever the replayed controller commands. So only the
first difference of a cycle is meaningful, and each cycle starts from the recorded state.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pdaf_hw.errors import InputError
from pdaf_models.observation import MeasurementFlags
from pdaf_models.tuning import FocusTuning
from pdaf_service.controller import Decision, State, make_controller
from pdaf_service.recording.capture import compute_model_digest
from pdaf_service.recording.mcap_io import FORMAT, RecordingReader
from pdaf_service.recording.messages import (
    DecisionMessage,
    FaultMessage,
    SetupMessage,
    StartMessage,
    StepMessage,
)
from pdaf_service.recording.reading import read_messages

StepCallback = Callable[[StepMessage, Decision], None]
"""Receives each recorded step that is compared, and the replayed decision."""


@dataclass(frozen=True)
class Difference:
    """Its field names are `--json` keys."""

    frame: int
    recorded_lens: int
    recorded_state: str
    replayed_lens: int
    replayed_state: str


@dataclass
class ReplayReport:
    recorded_controller: str = ""
    controller: str = ""
    recorded_version: str = ""
    format: int = FORMAT
    is_finished: bool = True
    """False if the file is truncated."""
    frame_count: int = 0
    cycle_count: int = 0
    skipped_count: int = 0
    """Frames that follow a gap in the recording, before the next snapshot."""
    unmeasured_count: int = 0
    """Frames that lack a measurement which the replayed controller requires."""
    differing_count: int = 0
    differences: list[Difference] = field(default_factory=list)
    """The first of each cycle."""
    faults: list[str] = field(default_factory=list)

    @property
    def is_same(self) -> bool:
        return not (self.differing_count or self.unmeasured_count)

    def to_json(self) -> dict[str, Any]:
        """Return the report under its documented `--json` keys."""
        return {
            "same": self.is_same,
            "recorded_controller": self.recorded_controller,
            "controller": self.controller,
            "recorded_version": self.recorded_version,
            "format": self.format,
            "finished": self.is_finished,
            "frames": self.frame_count,
            "cycles": self.cycle_count,
            "skipped": self.skipped_count,
            "unmeasured": self.unmeasured_count,
            "differing": self.differing_count,
            "differences": [vars(difference) for difference in self.differences],
            "faults": self.faults,
        }


class _Replayer:
    """Replays the steps that follow one setup message."""

    def __init__(
        self, setup: SetupMessage, model: Path | None, report: ReplayReport, on_step: StepCallback
    ):
        self._report, self._on_step = report, on_step
        tuning = None
        with contextlib.suppress(ValidationError):  # another version's keys: use the defaults
            tuning = FocusTuning.model_validate(setup.tuning or {})
        code = setup.profile.lens_range[0]
        self._controller = make_controller(report.controller, setup.profile, code, model, tuning)
        self._is_same_name = report.controller == setup.controller
        self._is_same_policy = (
            self._is_same_name
            and compute_model_digest(model) == setup.model_sha256
            and report.format == FORMAT
        )
        self._last_index = -1
        self._last_decision: DecisionMessage | None = None
        self._has_state = self._has_measurements = False
        self._has_diverged = self._has_cycle_difference = False

    def replay_step(self, step: StepMessage) -> None:
        # Format 1 omits frames in which its controller only waited, and says so with `since`.
        is_omission = self._report.format == 1 and step.since <= self._last_index
        if step.index != self._last_index + 1 and not is_omission:
            self._has_state, self._last_decision = False, None
        self._synchronise(step)
        self._last_index, self._last_decision = step.index, step.decision
        if not self._has_state:
            self._report.skipped_count += 1
            return
        missing = self._controller.required_measurements.value & ~step.measured
        # Another version of a controller may ask for contrast earlier, but can do without it.
        is_optional = self._is_same_name and missing == MeasurementFlags.CONTRAST.value
        self._has_measurements &= is_optional or not missing
        self._report.unmeasured_count += bool(missing) or not self._has_measurements
        if self._has_measurements:
            self._compare(step, self._controller.step(step.observation.to_observation()))

    def _synchronise(self, step: StepMessage) -> None:
        """Restore the recorded state where a command changed it, or the replay has left it."""
        start, last = step.start, self._last_decision
        is_commanded = bool(start and start.commanded)
        was_scanning = last is not None and last.state == State.SCANNING
        is_starting = bool(start and is_commanded and self._get_state(start) == State.SCANNING)
        is_new_cycle = (is_starting or step.decision.state == State.SCANNING) and not was_scanning
        is_new_cycle |= bool(start and start.command == "trigger")
        self._report.cycle_count += is_new_cycle
        is_stale = self._has_diverged or not self._has_measurements
        if start and (is_commanded or not self._has_state or (is_stale and self._is_same_policy)):
            self._restore_snapshot(start)
        elif is_new_cycle and is_stale and last and self._has_state and not self._is_same_policy:
            position = {"target": last.target, "position": last.target}
            self._restart_policy(self._controller.get_state() | position | {"state": "scanning"})
        if is_new_cycle or is_commanded:
            self._has_cycle_difference = False

    def _get_state(self, start: StartMessage) -> str:
        format_1_state = State.IDLE if start.aim is None else State.SCANNING
        return str((start.model_extra or {}).get("state", format_1_state))

    def _restore_snapshot(self, start: StartMessage) -> None:
        values = start.model_dump(exclude={"aim", "commanded", "command"})
        values["state"] = self._get_state(start)
        if self._is_same_policy:
            with contextlib.suppress(InputError):  # another version's policy state
                self._set_state(values)
                return
        self._restart_policy(values)

    def _restart_policy(self, values: dict[str, Any]) -> None:
        """Restore the settings and the lens. A running policy starts with no memory."""
        self._set_state(values | {"policy": None, "is_starting": values.get("is_holding", False)})

    def _set_state(self, values: dict[str, Any]) -> None:
        self._controller.set_state(values)
        self._has_state = self._has_measurements = True
        self._has_diverged = False

    def _compare(self, step: StepMessage, replayed: Decision) -> None:
        self._report.frame_count += 1
        self._on_step(step, replayed)
        recorded = step.decision
        if (replayed.target, replayed.state) == (recorded.target, recorded.state):
            return
        self._report.differing_count += 1
        if not self._has_cycle_difference:
            self._report.differences.append(
                Difference(
                    step.frame, recorded.target, recorded.state, replayed.target, replayed.state
                )
            )
        self._has_diverged = self._has_cycle_difference = True


def replay_recording(
    path: Path,
    controller: str | None = None,
    model: Path | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
    on_step: StepCallback = lambda step, replayed: None,
) -> ReplayReport:
    """Replay the file at `path` through `controller`, by default the recorded one.

    Raises `InputError` if the file is damaged, or none of its frames can be replayed.
    """
    report, reader, replayer = ReplayReport(), RecordingReader(path), None
    for _, _, message in read_messages(reader):
        if isinstance(message, SetupMessage):
            if message.model_sha256 and not (model or controller):
                raise InputError(
                    f"{path} was recorded with a --model (SHA-256 {message.model_sha256[:12]})",
                    "give that file, or --controller for a shipped one",
                )
            report.recorded_controller, report.recorded_version = (
                message.controller,
                message.version,
            )
            report.controller = (controller or message.controller).lower()
            report.format = reader.format
            replayer = _Replayer(message, model, report, on_step)
        elif isinstance(message, FaultMessage):
            report.faults.append(f"{message.kind}: {message.message}")
        elif isinstance(message, StepMessage) and replayer:
            replayer.replay_step(message)
            on_progress(reader.fraction_read)
    if report.unmeasured_count and not report.frame_count:
        raise InputError(
            f"{report.controller} needs measurements that {report.recorded_controller} did not take"
        )
    if not report.frame_count:
        raise InputError(f"{path} holds no frames to replay")
    report.is_finished = reader.is_finished
    return report

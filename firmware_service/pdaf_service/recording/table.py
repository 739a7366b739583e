"""A recording as one row for each step, in lens codes and seconds, and its export as CSV."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pdaf_calibration.observation_pipeline import LensScale
from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import open_atomically
from pdaf_hw.storage.csv_format import encode_csv_rows
from pdaf_service.recording.mcap_io import Entry, RecordingReader
from pdaf_service.recording.messages import SetupMessage, StepMessage
from pdaf_service.recording.reading import read_messages


class StepRow(NamedTuple):
    """Its field names are the CSV columns. None is a value that was not measured or recorded."""

    time_s: float
    frame: int
    state: str
    reason: str
    command: str | None
    target_code: int
    uncertainty_codes: float | None
    lens_code: float
    lens_dioptres: float
    measured_focus_code: float | None
    shift: float | None
    confidence: float | None
    contrast: float | None
    phase_status: str | None
    tracking: str | None
    window_x: float | None
    window_y: float | None
    window_width: float | None
    window_height: float | None
    time_utc: str


def read_rows(reader: RecordingReader) -> Iterator[Entry]:
    """Yield `read_messages`, with a `StepRow` for each step. Raises `InputError` if it has none."""
    setup, start_ns = None, None
    for entry in read_messages(reader):
        if isinstance(entry.content, SetupMessage):
            setup = entry.content
        if not isinstance(entry.content, StepMessage):
            yield entry
        elif setup:
            start_ns = entry.time_ns if start_ns is None else start_ns
            yield entry._replace(content=_make_row(entry.content, setup, entry.time_ns, start_ns))
    if start_ns is None:
        raise InputError(f"{reader.path} holds no frames")


def export_csv(recording: Path, output_path: Path) -> int:
    """Write a row for each step of `recording`, and return their number."""
    row_count = 0
    with open_atomically(output_path) as file:
        file.write(encode_csv_rows([StepRow._fields]))
        for entry in read_rows(RecordingReader(recording)):
            if isinstance(entry.content, StepRow):
                file.write(encode_csv_rows([entry.content]))
                row_count += 1
    return row_count


def _make_row(step: StepMessage, setup: SetupMessage, time_ns: int, start_ns: int) -> StepRow:
    scale, observation = LensScale(setup.profile), step.observation.to_observation()
    has_phase, window = observation.features is not None, step.window
    lens_code = scale.to_code(observation.lens)
    sides = (window.x, window.y, window.width, window.height) if window else (None,) * 4
    uncertainty = step.decision.uncertainty_codes
    x, y, width, height = (side and round(side, 4) for side in sides)
    return StepRow(
        time_s=round((time_ns - start_ns) / 1e9, 4),
        frame=step.frame,
        state=step.decision.state,
        reason=step.decision.reason,
        command=step.start.command if step.start else None,
        target_code=step.decision.target,
        uncertainty_codes=uncertainty and round(uncertainty, 2),
        lens_code=round(lens_code, 2),
        lens_dioptres=round(setup.profile.get_dioptres_at(lens_code), 3),
        measured_focus_code=(
            round(scale.to_code(observation.lens + observation.defocus), 2) if has_phase else None
        ),
        shift=round(observation.shift, 4) if has_phase else None,
        confidence=round(observation.confidence, 3) if has_phase else None,
        contrast=float(f"{observation.contrast.fine:.4g}") if observation.contrast else None,
        phase_status=observation.phase_status if window else None,
        tracking=step.tracking,
        window_x=x,
        window_y=y,
        window_width=width,
        window_height=height,
        time_utc=datetime.fromtimestamp(time_ns / 1e9, UTC).isoformat(timespec="milliseconds"),
    )

"""Building an engine from a profile and a model, and identifying those files."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from pdaf_hw.module import Module
from pdaf_models.observation import MeasurementFlags
from pdaf_service.autofocus.engine import AutofocusEngine
from pdaf_service.daemon.config import FocusSettings

DIGEST_HEX_DIGITS = 12


@dataclass(frozen=True)
class LoadedEngine:
    engine: AutofocusEngine
    files: dict[str, Path | None]
    """The `profile` and the `actor`; None for the nominal profile or the shipped model."""
    profile_id: str
    actor_id: str


def _identify_file(path: Path | None, default: str) -> str:
    """Return the start of the file's SHA-256, or `default` without a file."""
    return sha256(path.read_bytes()).hexdigest()[:DIGEST_HEX_DIGITS] if path else default


def load_engine(
    module: Module, focus: FocusSettings, files: dict[str, Path | None]
) -> LoadedEngine:
    """Raises `InputError` or `OSError` if a file is invalid, or is not for `module`."""
    engine = AutofocusEngine(
        module, files["profile"], None, focus.controller, files["actor"], focus.tuning
    )
    engine.extra_measurements = MeasurementFlags.PHASE  # every status reports the shift
    profile_id = _identify_file(files["profile"], "nominal")
    return LoadedEngine(engine, files, profile_id, _identify_file(files["actor"], "shipped"))

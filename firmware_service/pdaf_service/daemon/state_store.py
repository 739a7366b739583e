"""Stored settings, presets and uploads, which survive a restart and a power failure.

One manifest, `state.json`, is replaced atomically. An upload is first written under a name that
holds its SHA-256, and counts only once the manifest names it. So at every instant the directory
holds either the old state or the new one, complete.
"""

import fcntl
import logging
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pdaf_hw.errors import InputError
from pdaf_hw.storage.atomic_write import sync_directory, write_atomically
from pdaf_hw.storage.schema import Document, load_json
from pdaf_service.daemon.parameters import FocusParameters, Mode, WindowList
from pdaf_service.protocol.messages import MAX_PRESET_INDEX

log = logging.getLogger(__name__)

MANIFEST_NAME = "state.json"
UPLOAD_SUFFIXES = {"profile": ".json", "actor": ".onnx"}


class StoredSettings(Document):
    focus: FocusParameters
    lens_dioptres: float | None = None
    exposure_ms: float | None = None
    gain: float | None = None


class Preset(Document):
    mode: Mode
    windows: WindowList
    lens_dioptres: float


class StoredState(Document):
    format: Literal[1] = 1
    settings: StoredSettings | None = None
    presets: dict[Annotated[int, Field(ge=0, le=MAX_PRESET_INDEX)], Preset] = {}  # noqa: RUF012
    uploads: dict[Literal["profile", "actor"], Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}  # noqa: RUF012
    """The SHA-256 of each upload in use."""


class StateStore:
    """`state` mirrors `directory`, which is created by the first write.

    Writing methods block on the disk, and raise `OSError` with the stored state unchanged.
    """

    def __init__(self, directory: Path):
        self.directory = directory
        self._manifest = directory / MANIFEST_NAME
        self.state = StoredState()

    def load_state(self) -> None:
        """Read `state`. An unreadable manifest is logged, and leaves it empty."""
        try:
            self.state = self._load_manifest()
        except (InputError, OSError) as error:
            log.error("ignoring the stored settings, presets and uploads: %s", error)

    def get_upload_path(self, kind: str) -> Path | None:
        """Return the file of the uploaded `profile` or `actor`; None if absent or corrupt."""
        digest = dict[Any, str](self.state.uploads).get(kind)
        if digest is None:
            return None
        path = self._make_upload_path(kind, digest)
        if path.is_file() and sha256(path.read_bytes()).hexdigest() == digest:
            return path
        log.error("ignoring the uploaded %s: %s is missing or corrupt", kind, path)
        return None

    def save_settings(self, settings: StoredSettings) -> None:
        self._update_manifest(lambda state: {"settings": settings})

    def save_preset(self, index: int, preset: Preset | None) -> None:
        """Set the preset at `index`, or clear it with None."""

        def get_changes(state: StoredState) -> dict[str, Any]:
            presets = state.presets | {index: preset}
            return {"presets": {key: value for key, value in presets.items() if value}}

        self._update_manifest(get_changes)

    def save_upload(self, kind: str, content: bytes) -> Path:
        """Replace the uploaded `profile` or `actor`, and return its file."""
        digest = sha256(content).hexdigest()
        path = self._make_upload_path(kind, digest)

        def get_changes(state: StoredState) -> dict[str, Any]:
            write_atomically(path, content)
            return {"uploads": {**state.uploads, kind: digest}}

        self._update_manifest(get_changes)
        return path

    def clear_sections(self, *sections: str) -> None:
        """Erase any of `settings`, `presets` and `uploads`, in one step."""
        self._update_manifest(lambda _: {name: getattr(StoredState(), name) for name in sections})

    def _make_upload_path(self, kind: str, digest: str) -> Path:
        return self.directory / f"upload-{digest}{UPLOAD_SUFFIXES[kind]}"

    def _load_manifest(self) -> StoredState:
        return load_json(self._manifest, StoredState) if self._manifest.exists() else StoredState()

    def _update_manifest(self, get_changes: Callable[[StoredState], dict[str, Any]]) -> None:
        """Read, modify and write under a lock, because two daemons may share the directory."""
        self.directory.mkdir(parents=True, exist_ok=True)
        sync_directory(self.directory.parent)
        with (self.directory / "state.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            backup = self._manifest.with_suffix(".invalid")
            try:
                state = self._load_manifest()
            except InputError:  # perhaps a later version's, so it is kept
                self._manifest.replace(backup)
                state = StoredState()
            state = state.model_copy(update=get_changes(state))
            write_atomically(self._manifest, state.model_dump_json().encode() + b"\n")
            self.state = state
            in_use = {self._make_upload_path(*upload) for upload in state.uploads.items()}
            unused = (
                set() if backup.exists() else set(self.directory.glob("upload-" + "?" * 64 + ".*"))
            )
            for pattern in (f".{MANIFEST_NAME}.*.partial", ".upload-*.partial"):
                unused |= set(self.directory.glob(pattern))
            for path in unused - in_use:
                path.unlink(missing_ok=True)

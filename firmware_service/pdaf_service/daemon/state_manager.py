"""Requests that change the stored state, and the choice of the profile and actor in use."""

import gc
import logging
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Resource
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.storage.schema import load_json
from pdaf_models.errors import ModelInputError
from pdaf_models.policies.registry import make_policy
from pdaf_service.daemon import upload_trial
from pdaf_service.daemon.command_handler import FocusCommandHandler
from pdaf_service.daemon.config import Config
from pdaf_service.daemon.engine_loader import LoadedEngine, load_engine
from pdaf_service.daemon.engine_parameters import compute_code_limits
from pdaf_service.daemon.frame_tasks import FrameTaskQueue
from pdaf_service.daemon.state_store import UPLOAD_SUFFIXES, Preset, StateStore, StoredSettings
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Refusal
from pdaf_service.protocol.upload import UploadBuffer

log = logging.getLogger(__name__)


def get_configured_settings(config: Config) -> StoredSettings:
    camera = config.camera
    return StoredSettings(
        focus=config.focus.get_parameters(), exposure_ms=camera.exposure_ms, gain=camera.gain
    )


def get_initial_settings(
    config: Config, store: StateStore, pinned_keys: Collection[str]
) -> StoredSettings:
    """Return the stored settings, or else the configured ones. A pinned `mode` overrides both."""
    settings = store.state.settings
    if settings is None:
        return get_configured_settings(config)
    log.info("the settings stored in %s override the configuration", store.directory)
    if "mode" in pinned_keys and config.focus.mode != settings.focus.mode:
        focus = settings.focus.model_copy(update={"mode": config.focus.mode, "pause": "resume"})
        return settings.model_copy(update={"focus": focus})
    return settings


class StateManager(Resource):
    """Does its work in order on one thread. `on_engine` is given each engine that is attached."""

    def __init__(
        self,
        config: Config,
        store: StateStore,
        handler: FocusCommandHandler,
        tasks: FrameTaskQueue,
        on_engine: Callable[[LoadedEngine], None],
    ):
        self.loaded: LoadedEngine | None = None
        self.upload_buffer = UploadBuffer(config.host.allow_uploads)
        self._config, self._store, self._handler = config, store, handler
        self._tasks, self._on_engine = tasks, on_engine
        self._configured_files = {"profile": config.focus.profile, "actor": config.focus.model}
        self._upload: Future[str] | None = None
        self._worker = ThreadPoolExecutor(1, "store")

    def validate_configured_files(self) -> None:
        """Raise `InputError` now for files that would stop the daemon when the camera appears."""
        focus = self._config.focus
        try:
            make_policy(focus.controller, 1.0, focus.model)
        except ModelInputError as error:
            raise InputError(str(error)) from None
        if focus.profile:
            load_json(focus.profile, Profile)

    def attach_first_engine(self, module: Module, pinned_keys: Collection[str]) -> None:
        """Use each stored upload that loads, unless its kind is pinned. Raises `InputError`."""
        kinds = [kind for kind in messages.UPLOAD_KINDS if kind not in pinned_keys]
        uploads = [(kind, path) for kind in kinds if (path := self._store.get_upload_path(kind))]
        loaded = self._load_with_uploads(module, uploads)
        configured = get_configured_settings(self._config)
        try:
            compute_code_limits(loaded.engine.profile, configured.focus.limits_dioptres)
        except Refusal as refusal:
            raise InputError(f"focus.limits_dioptres: {refusal}") from None
        try:
            self._attach_engine(loaded)
        except Refusal as refusal:
            log.warning("a host's limits are not used: %s", refusal)
            self._handler.execute(messages.SetLimits(configured.focus.limits_dioptres))
            self._attach_engine(loaded)

    def _load_with_uploads(self, module: Module, uploads: list[tuple[str, Path]]) -> LoadedEngine:
        for count in range(len(uploads), 0, -1):
            for subset in combinations(uploads, count):
                try:
                    return self._load_engine(module, self._configured_files | dict(subset))
                except InputError as error:
                    log.error("an uploaded file is not used: %s", error)
        return self._load_engine(module, self._configured_files)

    def _load_engine(self, module: Module, files: dict[str, Path | None]) -> LoadedEngine:
        if self.loaded:
            # A replaced engine is a reference cycle that holds megabytes of native memory, which
            # the collector's thresholds do not count.
            gc.collect()
        return load_engine(module, self._config.focus, files)

    def _attach_engine(self, loaded: LoadedEngine) -> None:
        self._handler.attach_engine(loaded.engine)
        self.loaded = loaded
        self._on_engine(loaded)

    def store_settings(self) -> Future[str]:
        settings = self._handler.snapshot_settings()
        return self._submit_work(lambda: self._store.save_settings(settings))

    def set_preset(self, index: int) -> Future[str]:
        settings = self._handler.snapshot_settings()
        if settings.lens_dioptres is None:
            raise Refusal("FAULT", "the camera has not been found")
        focus = settings.focus
        preset = Preset(
            mode=focus.mode, windows=focus.windows, lens_dioptres=settings.lens_dioptres
        )
        return self._submit_work(lambda: self._store.save_preset(index, preset))

    def clear_preset(self, index: int) -> Future[str]:
        return self._submit_work(lambda: self._store.save_preset(index, None))

    def reset_state(self, scope: str) -> Future[str]:
        """Erase `scope`, one of `RESET_SCOPES`. Uploads are erased only while they are enabled."""
        sections = [scope]
        if scope == "uploads":
            self.upload_buffer.require_enabled()
        elif scope == "factory":
            sections = ["settings", "presets", *["uploads"] * self.upload_buffer.is_enabled]
        return self._submit_work(lambda: self._reset_sections(sections))

    def commit_upload(self) -> Future[str]:
        if self._upload and not self._upload.done():
            raise Refusal("BUSY", "an upload's trial is running")
        kind, content = self.upload_buffer.verify_upload()
        self._handler.require_devices()
        self._upload = self._submit_work(lambda: self._install_upload(kind, content))
        return self._upload

    def _submit_work(self, work: Callable[[], str | None]) -> Future[str]:
        def run_work() -> str:
            try:
                return work() or ""
            except OSError as error:
                log.error("could not write the stored state: %s", error)
                raise Refusal("DISK", error.strerror or str(error)) from None

        return self._worker.submit(run_work)

    def _reset_sections(self, sections: list[str]) -> None:
        current = replacement = self.loaded
        settings = self._handler.snapshot_settings()
        if "settings" in sections:
            settings = get_configured_settings(self._config)
        if current and "uploads" in sections and current.files != self._configured_files:
            try:
                replacement = self._load_engine(current.engine.module, self._configured_files)
            except (InputError, OSError) as error:
                raise Refusal("UPLOAD", f"the configured files do not load: {error}") from None
        if replacement:
            compute_code_limits(replacement.engine.profile, settings.focus.limits_dioptres)
        self._store.clear_sections(*sections)
        if "settings" in sections:
            self._handler.restore_settings(settings)
        if replacement and replacement is not current:
            self._attach_engine(replacement)

    def _install_upload(self, kind: str, content: bytes) -> str:
        """Load, try and store an upload. After any failure, the previous engine runs again."""
        previous, handler = self.loaded, self._handler
        assert previous
        with tempfile.TemporaryDirectory(prefix="pdaf-upload-") as directory:
            path = Path(directory) / f"{kind}{UPLOAD_SUFFIXES[kind]}"
            path.write_bytes(content)
            try:
                candidate = self._load_engine(previous.engine.module, previous.files | {kind: path})
            except InputError as error:
                raise Refusal("UPLOAD", str(error).replace(f"{directory}/", "")) from None
            original_code = previous.engine.controller.target
            handler.begin_trial()
            try:
                reference = upload_trial.run_trial_cycle(handler, self._tasks)
                self._attach_engine(candidate)
                upload_trial.defocus_lens(handler)
                outcome = upload_trial.run_trial_cycle(handler, self._tasks)
                units_per_code = previous.engine.pipeline.lens_scale.units_per_code
                upload_trial.evaluate_trial(reference, outcome, units_per_code)
                if kind == "profile":
                    upload_trial.evaluate_phase_calibration(
                        reference, outcome, candidate.engine.profile, units_per_code
                    )
                files = previous.files | {kind: self._store.save_upload(kind, content)}
                self.loaded = replace(candidate, files=files)
            except BaseException as error:
                log.warning("the uploaded %s is not used: %s", kind, error)
                self._attach_engine(previous)
                raise
            finally:
                handler.end_trial(original_code)
        log.info("the uploaded %s passed its trial, and is in use", kind)
        return f"profile={candidate.profile_id} actor={candidate.actor_id}"

    def close(self) -> None:
        """Finish the queued writes. A trial that is still running fails."""
        self._handler.stop_trials()
        self._worker.shutdown()

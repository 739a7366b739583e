"""Importing picamera2, listing its cameras, and opening one without libcamera's autofocus.

libcamera rewrites the VCM on every frame, even in manual mode, unless the tuning lacks `rpi.af`.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.stream_format import select_camera

TUNING_VARIABLE = "LIBCAMERA_RPI_TUNING_FILE"
AUTOFOCUS_ALGORITHM = "rpi.af"
LIBCAMERA_AUTOFOCUS_MESSAGE = "libcamera's autofocus is running and would also drive the lens"
INSTALL_HINT = (
    "run `sudo apt install --no-install-recommends python3-picamera2`, and use a venv made by "
    "the system's Python with --system-site-packages"
)
_REOPENED_ATTRIBUTE = "_has_pdaf_tuning"
_PRESERVED_ATTRIBUTES = (
    "pre_callback",
    "post_callback",
    "options",
    "preview_configuration_",
    "still_configuration_",
    "video_configuration_",
)


@dataclass(frozen=True)
class CameraInfo:
    number: int
    sensor_name: str


def import_picamera2() -> Any:
    """Return the `picamera2` module. Raises `InputError` if it is missing or broken."""
    try:
        return import_module("picamera2")
    except ModuleNotFoundError as error:
        raise InputError(f"picamera2 cannot be imported ({error})", INSTALL_HINT) from None
    except (ImportError, ValueError) as error:
        raise InputError(
            f"picamera2 cannot be imported ({error})",
            "if the venv has its own numpy, run `pip uninstall numpy` there, so that the "
            "system's is used",
        ) from None


def list_cameras() -> list[CameraInfo]:
    """Return libcamera's cameras, numbered as `Picamera2()` expects."""
    with translate_errors("list cameras"):
        cameras = import_picamera2().Picamera2.global_camera_info()
    # Picamera2() takes the index in this list, which is not libcamera's "Num".
    return [CameraInfo(number, get_sensor_name(camera)) for number, camera in enumerate(cameras)]


def get_sensor_name(properties: Mapping[str, Any]) -> str:
    """Return the kernel's name for the sensor with libcamera's `properties`."""
    return str(properties.get("Model", "")).lower()


def find_camera(device: str | None, module: Module | None = None) -> CameraInfo:
    """Return the camera numbered `device`, or else the only one that matches `module`."""
    if device and not device.isdecimal():
        raise InputError(f"picamera2 takes a camera number as its device, not '{device}'")
    cameras = {c.number: c for c in list_cameras() if not device or c.number == int(device)}
    if not cameras:
        name = f"camera {device}" if device else "camera"
        raise DeviceError(f"libcamera finds no {name}", "try `rpicam-hello --list-cameras`")
    names = {number: camera.sensor_name for number, camera in cameras.items()}
    return cameras[select_camera(names, module)]


def load_tuning(path: str) -> dict[str, Any]:
    """Return the tuning in `path`, or in libcamera's file of that name. Raises `PdafError`."""
    try:
        with translate_errors(f"load {path}"):
            tuning: dict[str, Any] = import_picamera2().Picamera2.load_tuning_file(path)
    except json.JSONDecodeError as strict_error:
        # libcamera parses tunings as YAML, and its vc4/ov64a40.json has a trailing comma.
        try:
            tuning = json.loads(re.sub(r",(?=\s*[]}])", "", strict_error.doc))
        except json.JSONDecodeError as error:
            raise InputError(f"the tuning file {path} is not JSON: {error}") from None
    return tuning


def remove_autofocus(tuning: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `tuning`, in format version 1 or 2, without `rpi.af`."""
    result = {key: value for key, value in tuning.items() if key != AUTOFOCUS_ALGORITHM}
    if "algorithms" in result:
        result["algorithms"] = [s for s in result["algorithms"] if AUTOFOCUS_ALGORITHM not in s]
    return result


def open_without_autofocus(camera: CameraInfo) -> Any:
    """Return a `Picamera2` whose tuning lacks `rpi.af`. Raises `PdafError`."""
    with _restart_with_tuning(load_tuning(f"{camera.sensor_name}.json")) as path:
        return import_picamera2().Picamera2(camera.number, tuning=path)


def disable_libcamera_autofocus(picam2: Any, tuning: str | Path | Mapping[str, Any] | None) -> None:
    """Reopen `picam2` in place with `rpi.af` removed, keeping its configuration and callbacks.

    `tuning` is a file or a loaded tuning, and defaults to the sensor's. Does nothing if that has
    no `rpi.af`, or if `picam2` already has a custom tuning. Raises `InputError` if it is in use.
    """
    if tuning is None:
        if TUNING_VARIABLE in os.environ or getattr(picam2, _REOPENED_ATTRIBUTE, False):
            return
        tuning = load_tuning(f"{get_sensor_name(picam2.camera_properties)}.json")
        if remove_autofocus(tuning) == tuning:
            return
    elif not isinstance(tuning, Mapping):
        tuning = load_tuning(str(Path(tuning).resolve() if Path(tuning).exists() else tuning))
    if picam2.started or picam2._preview or picam2.encoders:
        raise InputError(
            "libcamera's autofocus cannot be disabled on a camera that is in use",
            "construct Picamera2Autofocus before starting the camera, a preview or an encoder",
        )
    number = [camera["Num"] for camera in picam2.global_camera_info()].index(picam2.camera_idx)
    attributes = {name: getattr(picam2, name) for name in _PRESERVED_ATTRIBUTES}
    config, controls = picam2.camera_config, picam2.controls.make_dict()
    allocator_class = type(picam2.allocator)
    picam2.close()
    with _restart_with_tuning(tuning) as path:
        picam2.__init__(number, tuning=path)
        if not isinstance(picam2.allocator, allocator_class):
            picam2.allocator = allocator_class()
        vars(picam2).update(attributes | {_REOPENED_ATTRIBUTE: True})
        if config:
            picam2.configure(config)
        picam2.set_controls(controls)


@contextmanager
def _restart_with_tuning(tuning: Mapping[str, Any]) -> Iterator[str]:
    """Restart libcamera's manager, which reads the tuning only then. Yields the tuning's path."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(remove_autofocus(tuning), file)
        file.flush()
        os.environ[TUNING_VARIABLE] = file.name
        try:
            with translate_errors("open the camera"):
                import_picamera2().Picamera2._cm.reset()
                yield file.name
        finally:
            os.environ.pop(TUNING_VARIABLE, None)


def make_exposure_controls(settings: CameraSettings) -> dict[str, object]:
    """Return picamera2's controls for the exposure in `settings`. 0 selects automatic."""
    if settings.exposure_ms is None:
        return {"ExposureTime": 0, "AnalogueGain": 0.0}
    exposure_us = max(round(settings.exposure_ms * 1000), 1)
    return {"ExposureTime": exposure_us, "AnalogueGain": settings.gain or 1.0}


def get_sensor_flips(picam2: Any, transform: Any) -> tuple[bool, bool]:
    """Return the sensor's (hflip, vflip) for a configuration's `transform`.

    libcamera compensates for an upside-down mounting, so the mapping is its own inverse.
    """
    is_upside_down = picam2.camera_properties.get("Rotation") == 180
    return bool(transform.hflip) != is_upside_down, bool(transform.vflip) != is_upside_down


@contextmanager
def translate_errors(action: str) -> Iterator[None]:
    """Convert picamera2's `RuntimeError` to a `DeviceError` that states the root cause."""
    try:
        yield
    except RuntimeError as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        raise DeviceError(f"picamera2 cannot {action}: {root}") from None

"""Checks that stream from the camera and move the lens."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from pdaf_calibration.profile import Profile
from pdaf_calibration.reporting.checks import Check
from pdaf_hw.devices import Camera, Lens
from pdaf_hw.drivers.registry import open_camera, open_lens, select_camera_backend
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module, format_size
from pdaf_hw.serial_lens import SerialLens
from pdaf_hw.storage.atomic_write import write_atomically
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_service.cli.options.hardware import Hardware
from pdaf_service.doctor.signal_check import CALIBRATE_HINT, check_signal
from pdaf_service.doctor.system_checks import has_console

FRAME_COUNT = 5
MIN_SIGNAL_LEVEL, MAX_SIGNAL_LEVEL = 0.01, 0.9
CAMERA_HINT = "check the ribbon cable, and the module and mode against docs/hardware.md"
LENS_HINT = "check the lens's cable and power, and stop any other program that uses it"
IN_PROCESS_HINT = "see docs/picamera2.md; `pdaf run --camera v4l2` reads the grid directly"
EXPECTED_ERRORS = (OSError, InputError)


def check_devices(
    hardware: Hardware, profile_path: Path | None, embedded_path: Path | None = None
) -> Iterator[Check]:
    """Yield the checks of the camera, lens, profile and PD signal.

    If `embedded_path` is given, one embedded-data buffer is written to it.
    """
    module = camera = lens = profile = None
    with ExitStack() as resources:
        rig = resources.enter_context(hardware.open_sim_rig()) if hardware.sim else None
        try:
            module = hardware.resolve_module()
            opened = rig.camera if rig else resources.enter_context(open_camera(hardware.camera))
            yield _check_frames(opened)
            camera = opened
        except EXPECTED_ERRORS as error:
            yield Check.from_error("camera", error, CAMERA_HINT)
        if embedded_path:
            yield _save_embedded_data(camera, embedded_path)

        try:
            lens = rig.lens if rig else _open_lens(hardware, module, resources)
            yield _check_lens(lens)
        except EXPECTED_ERRORS as error:
            lens = None
            yield Check.from_error("lens", error, LENS_HINT)

        try:
            profile = Profile.load(profile_path, module) if module else None
            yield _check_profile(profile, profile_path)
        except EXPECTED_ERRORS as error:
            yield Check.from_error("profile", error, CALIBRATE_HINT)

        if camera is None or lens is None:
            yield Check("signal", "skipped", "it requires a working camera and lens")
            return
        profile = profile or Profile.nominal(camera.module)
        try:
            yield check_signal(camera, lens, profile)
        except OSError as error:
            yield Check.from_error("signal", error, LENS_HINT)
            return
        if camera.module.grid and not rig and find_spec("picamera2"):
            camera.close()
            yield _check_in_process_grid(hardware, camera.module, lens, profile)


def _open_lens(hardware: Hardware, module: Module | None, resources: ExitStack) -> Lens | None:
    port = hardware.lens.port
    if port and has_console(port):
        return None
    if module:
        return resources.enter_context(open_lens(hardware.lens, hardware.camera))
    return resources.enter_context(SerialLens(port, hardware.lens.baud)) if port else None


def _check_lens(lens: Lens | None) -> Check:
    if lens is None:
        return Check("lens", "skipped", "it depends on a check that failed")
    lens.check()
    low, high = lens.code_range
    return Check("lens", "passed", f"{lens.name} is at {lens.position}, of {low} to {high}")


def _check_profile(profile: Profile | None, path: Path | None) -> Check:
    if profile is None:
        return Check("profile", "skipped", "the module is not known")
    if path is None:
        return Check("profile", "warning", "none is given, so nominal optics apply", CALIBRATE_HINT)
    return Check("profile", "passed", f"{path} matches this module")


def _check_frames(camera: Camera) -> Check:
    module = camera.module
    stamps = []
    for _ in range(FRAME_COUNT):
        with camera.capture() as frame:
            stamps.append((frame.sequence, frame.timestamp_ns))
            pixels = frame.read_image(DEFAULT_WINDOW)
    exposure_count, elapsed_ns = np.subtract(stamps[-1], stamps[0])
    fps = exposure_count * 1e9 / max(elapsed_ns, 1)
    summary = f"{module.name} streams {format_size(module.sensor)} at {fps:.0f} fps"
    if pixels is not None:
        level = (pixels.mean() - module.black_level) / (module.white_level - module.black_level)
        if level < MIN_SIGNAL_LEVEL:
            hint = "uncover the lens, add light, or lower the frame rate"
            return Check("camera", "warning", f"{summary}, but the image is black", hint)
        if level > MAX_SIGNAL_LEVEL:
            hint = "shorten the exposure, or use automatic exposure"
            return Check("camera", "warning", f"{summary}, but the image is saturated", hint)
    return Check("camera", "passed", summary)


def _save_embedded_data(camera: Camera | None, path: Path) -> Check:
    try:
        if camera is None or (data := camera.capture_embedded_data()) is None:
            hint = "it requires a streaming sensor with an on-chip grid"
            return Check("embedded", "failed", "the camera delivers no embedded data", hint)
        write_atomically(path, data)
    except OSError as error:
        return Check.from_error("embedded", error, CAMERA_HINT)
    return Check("embedded", "passed", f"saved {len(data)} bytes to {path}")


def _check_in_process_grid(
    hardware: Hardware, module: Module, lens: Lens, profile: Profile
) -> Check:
    """Repeat the signal check on libcamera's buffers, as `Picamera2Autofocus` reads them."""
    name, settings = "in-process", hardware.camera
    if select_camera_backend(settings, module, prefer_isp=False) == "picamera2":
        return Check(name, "skipped", "the signal check has used libcamera's buffers")
    settings = settings.model_copy(update={"backend": "picamera2", "device": None})
    try:
        with open_camera(settings) as camera:
            check = check_signal(camera, lens, profile)
    except EXPECTED_ERRORS as error:
        return Check.from_error(name, error, IN_PROCESS_HINT, "warning")
    check = replace(check, name=name, summary=f"under picamera2, {check.summary}")
    if check.status == "passed":
        return check
    return replace(check, status="warning", hint=IN_PROCESS_HINT)

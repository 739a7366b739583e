"""Selection and opening of a hardware camera and lens from the tables in `backends`."""

from contextlib import ExitStack
from importlib.util import find_spec
from pkgutil import resolve_name

from pdaf_hw.devices import Camera, Lens
from pdaf_hw.drivers.backends import CAMERA_BACKENDS, LENS_BACKENDS
from pdaf_hw.drivers.settings import CameraSettings, LensSettings
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module, find_module_for_sensor, load_module


def resolve_module(settings: CameraSettings) -> Module:
    """Return the module that `open_camera` would deliver, without starting the camera."""
    if settings.module:
        return load_module(settings.module).select_mode(settings.mode)
    camera_class = resolve_name(CAMERA_BACKENDS[_get_explicit_backend(settings) or "v4l2"])
    sensor_name = camera_class.find_sensor_name(settings.device)
    return find_module_for_sensor(sensor_name).select_mode(settings.mode)


def select_camera_backend(settings: CameraSettings, module: Module, prefer_isp: bool) -> str:
    """Return the name of the back end that `settings` asks for, or else the best for `module`.

    Stock libcamera supports no sensor with PD pixels, and V4L2 reads a grid most directly.
    """
    if backend := _get_explicit_backend(settings):
        return backend
    suits_libcamera = module.layout is None and (module.grid is None or prefer_isp)
    return "picamera2" if suits_libcamera and find_spec("picamera2") else "v4l2"


def _get_explicit_backend(settings: CameraSettings) -> str | None:
    if settings.backend != "auto":
        return settings.backend
    if settings.device is None:
        return None
    return "picamera2" if settings.device.isdecimal() else "v4l2"


def open_camera(settings: CameraSettings, prefer_isp: bool = False) -> Camera:
    """Return a streaming camera. `prefer_isp` favours a back end with an ISP and an encoder.

    Raises `DeviceError`, which a retry may clear, or `InputError`, which it will not.
    """
    module = resolve_module(settings)
    backend = select_camera_backend(settings, module, prefer_isp)
    camera: Camera = resolve_name(CAMERA_BACKENDS[backend])(module, settings)
    return camera


def open_lens(settings: LensSettings, camera: CameraSettings) -> Lens:
    """Return the lens of `camera`, restricted to its module's `lens_range`.

    Raises `DeviceError`, or `InputError` if the lens cannot cover that range.
    """
    module = resolve_module(camera)
    default_backend = "serial" if settings.port else "v4l2"
    backend = default_backend if settings.backend == "auto" else settings.backend
    camera_node = camera.device if _get_explicit_backend(camera) == "v4l2" else None
    with ExitStack() as on_failure:
        lens_class = resolve_name(LENS_BACKENDS[backend])
        lens: Lens = lens_class.from_settings(settings, camera_node, module)
        on_failure.enter_context(lens)
        low, high = module.lens_range
        if low < lens.code_range[0] or high > lens.code_range[1]:
            raise InputError(
                f"{module.name} has lens_range [{low}, {high}], but {lens.name} takes only "
                f"{list(lens.code_range)}",
                "give a module file with this lens's range",
            )
        lens.code_range = module.lens_range
        on_failure.pop_all()
    return lens

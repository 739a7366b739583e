"""The devices of the focus loop that runs inside a picamera2 application."""

from collections.abc import Callable
from typing import Any

from pdaf_hw.devices import Camera, Lens
from pdaf_hw.drivers.picamera2.application_camera import ApplicationCamera
from pdaf_hw.drivers.picamera2.library import get_sensor_name
from pdaf_hw.drivers.picamera2.request_frame import RequestFrame
from pdaf_hw.drivers.registry import open_lens
from pdaf_hw.drivers.v4l2.discovery import find_libcamera_source
from pdaf_hw.module import Module, find_module_for_sensor, load_module
from pdaf_hw.sensor.stream_format import validate_sensor_name
from pdaf_hw.window import Window
from pdaf_service.daemon.config import Config
from pdaf_service.daemon.device_factory import DeviceSource


class ApplicationSource(DeviceSource):
    """The callbacks are `ApplicationCamera`'s. Raises `InputError` for an unknown sensor."""

    def __init__(
        self,
        picam2: Any,
        config: Config,
        get_focus_window: Callable[[], Window],
        on_capture: Callable[[RequestFrame], None],
    ):
        self.camera: ApplicationCamera | None = None
        """The camera that was opened last."""
        self._picam2, self._config, self._get_focus_window = picam2, config, get_focus_window
        self._on_capture = on_capture
        self._sensor_name = get_sensor_name(picam2.camera_properties)
        name = config.camera.module
        module = load_module(name) if name else find_module_for_sensor(self._sensor_name)
        validate_sensor_name(module, self._sensor_name)
        self._module = module.select_mode(config.camera.mode)

    def get_module(self) -> Module:
        return self._module

    def open_camera(self) -> Camera:
        self.camera = ApplicationCamera(
            self._picam2,
            self._module,
            self._config.camera,
            self._get_focus_window,
            self._on_capture,
        )
        return self.camera

    def open_lens(self) -> Lens:
        settings = self._config.camera
        source = None
        if not (self._config.lens.port or self._config.lens.device):
            source = find_libcamera_source(self._picam2.camera.id, self._sensor_name)
        fields = {
            "backend": "v4l2",
            "module": settings.module or self._module.name,
            "device": str(source.sensor.node) if source else None,
        }
        return open_lens(self._config.lens, settings.model_copy(update=fields))

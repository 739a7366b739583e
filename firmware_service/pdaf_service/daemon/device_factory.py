"""The sources from which the daemon opens its devices, at start-up and after each fault."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from pdaf_hw.devices import Camera, Lens, Resource
from pdaf_hw.drivers.registry import open_camera, open_lens, resolve_module
from pdaf_hw.drivers.settings import CameraSettings, LensSettings
from pdaf_hw.module import Module

if TYPE_CHECKING:
    from pdaf_hw.sim.rig import SimRig


class DeviceSource(Resource):
    """Each method raises `OSError` while its device is missing. The caller closes the devices."""

    is_simulated = False

    @abstractmethod
    def get_module(self) -> Module: ...

    @abstractmethod
    def open_camera(self) -> Camera: ...

    @abstractmethod
    def open_lens(self) -> Lens: ...

    def close(self) -> None:
        """By default there is nothing to release."""


class HardwareSource(DeviceSource):
    """`prefer_isp` favours a camera back end that has a video encoder."""

    def __init__(self, camera: CameraSettings, lens: LensSettings, prefer_isp: bool = False):
        self._camera, self._lens, self._prefer_isp = camera, lens, prefer_isp

    def get_module(self) -> Module:
        return resolve_module(self._camera)

    def open_camera(self) -> Camera:
        return open_camera(self._camera, self._prefer_isp)

    def open_lens(self) -> Lens:
        return open_lens(self._lens, self._camera)


class SimSource(DeviceSource):
    """A simulated `rig`, which this closes, with its lens behind the bridge's firmware."""

    is_simulated = True

    def __init__(self, rig: "SimRig", camera: CameraSettings):
        from pdaf_hw.sim.devices.lens_bridge import SimBridge

        self._rig, self._settings = rig, camera
        self._bridge = SimBridge(rig.coil.drive, rig.module.lens_range, rig.lens.position)

    def get_module(self) -> Module:
        return self._rig.module

    def open_camera(self) -> Camera:
        camera = self._rig.reopen_camera()
        camera.set_exposure(self._settings.exposure_ms, self._settings.gain)
        return camera

    def open_lens(self) -> Lens:
        from pdaf_hw.serial_lens import SerialLens

        return SerialLens(self._bridge.port)

    def close(self) -> None:
        self._bridge.close()
        self._rig.close()

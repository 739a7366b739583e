"""One contract, over the simulator and every back end."""

import pytest
from support.backends import kernel, libcamera_board  # noqa: F401
from support.contract import CameraContract, LensContract
from support.fake_pi import IMX708, TINY
from support.modules import write_tiny_module

from pdaf_hw.drivers.registry import open_camera, open_lens
from pdaf_hw.drivers.settings import CameraSettings, LensSettings
from pdaf_hw.module import list_built_in_modules, load_module
from pdaf_hw.sim.devices.lens_bridge import SimBridge
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig


@pytest.fixture(scope="module")
def scene():
    return procedural_scene(0, "objects", 3000)


class TestSimulatedCamera(CameraContract):
    @pytest.fixture(params=list_built_in_modules())
    def camera(self, request, scene):
        with SimRig(load_module(request.param), scene) as rig:
            yield rig.camera


class TestV4l2Camera(CameraContract):
    @pytest.fixture(params=["unicam", "rp1-cfe"])
    def receiver(self, request):
        return request.param

    @pytest.fixture(params=["pixels", "grid"])
    def camera(self, request, receiver, kernel, tmp_path):  # noqa: F811
        if request.param == "grid":
            kernel.attach_camera(receiver, IMX708)
            settings = CameraSettings(mode="1536x864")
        else:
            kernel.attach_camera(receiver, TINY)
            settings = CameraSettings(module=write_tiny_module(tmp_path))
        with open_camera(settings) as camera:
            yield camera


class TestPicamera2Camera(CameraContract):
    @pytest.fixture(params=["pi4", "pi5"])
    def camera(self, request, libcamera_board, tmp_path):  # noqa: F811
        libcamera_board.is_pi5 = request.param == "pi5"
        with open_camera(CameraSettings(module=write_tiny_module(tmp_path), device=0)) as camera:
            yield camera


class TestSimulatedLens(LensContract):
    @pytest.fixture
    def lens(self):
        with SimRig(load_module("dual-pixel")) as rig:
            yield rig.lens


class TestSerialLens(LensContract):
    @pytest.fixture
    def lens(self):
        with (
            SimBridge(lambda code: None, (0, 1023), 0) as bridge,
            open_lens(LensSettings(port=bridge.port), CameraSettings(module="chan2019")) as lens,
        ):
            yield lens


class TestV4l2Lens(LensContract):
    @pytest.fixture
    def lens(self, kernel):  # noqa: F811
        kernel.attach_camera("rp1-cfe", IMX708)
        with open_lens(LensSettings(), CameraSettings()) as lens:
            yield lens

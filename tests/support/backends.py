"""Fixtures that emulate a Raspberry Pi. Import the ones that a test file needs."""

import json
import sys
from contextlib import contextmanager

import pytest
from support import fake_libcamera, real_picamera2
from support.fake_pi import FOCUS, IMX708, FakeKernel
from support.fake_scenes import DefocusScene, StaticScene
from support.modules import make_speckle

from pdaf_hw.module import load_module
from pdaf_hw.sensor.embedded_data import encode_grid


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    return FakeKernel(tmp_path, monkeypatch)


@pytest.fixture
def libcamera_board(tmp_path, monkeypatch):
    """The real picamera2, over a fake libcamera with the tiny sensor."""
    if not real_picamera2.DIRECTORY.is_dir():
        pytest.skip("picamera2 is missing; run `make .tools/picamera2`")
    with emulate_libcamera(tmp_path, monkeypatch) as board:
        yield board


@contextmanager
def emulate_libcamera(tmp_path, monkeypatch):
    fake_libcamera.reset_board(StaticScene(make_speckle()))
    board = fake_libcamera.board
    board.tuning_directory = tmp_path / "libcamera/src/ipa/rpi/vc4/data"
    board.tuning_directory.mkdir(parents=True)
    for name in ("tiny", "imx708", "imx708_noir"):
        (board.tuning_directory / f"{name}.json").write_text(json.dumps(fake_libcamera.TUNING))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "libcamera", fake_libcamera)
    picamera2 = real_picamera2.import_without_a_board(monkeypatch)
    yield board
    for camera in list(picamera2.Picamera2._cm.cameras.values()):
        camera.close()
    picamera2.Picamera2._cm._cms = None
    fake_libcamera._managers.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "picamera2"]:
        del sys.modules[name]


def attach_libcamera_sensor(board, kernel, model, receiver="unicam"):
    """Attach the sensor `model` to both the fake kernel and the fake libcamera."""
    board.kernel_board = kernel.attach_camera(receiver, model)
    board.sensor_name = model.name.split()[0]
    board.modes = {size: crop for size, (crop, *_) in model.modes.items()}
    board.is_pi5 = receiver == "rp1-cfe"
    return board.kernel_board


def attach_camera_module_3(board, kernel, focus_codes, receiver="unicam", model=IMX708):
    """Attach an IMX708 whose unflipped left and right halves are in focus at `focus_codes`."""
    attach_libcamera_sensor(board, kernel, model, receiver)
    board.scene = DefocusScene(load_module("imx708"), focus_codes)
    board.readout_ns = 17_300_000
    return board.kernel_board.lens


def connect_to_simulator(board, rig):
    """Take the board's grid lines from `rig`, whose coil follows the board's VCM driver."""

    def make_grid_line():
        rig.lens.move(board.lens.controls[FOCUS].value)
        with rig.camera.capture() as frame:
            return encode_grid(frame.read_grid())

    board.grid_line = make_grid_line

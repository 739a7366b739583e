"""End-to-end tests on the commercially available modules."""

import json
import threading

import numpy as np
import pytest
from support.backends import connect_to_simulator, kernel  # noqa: F401
from support.fake_pi import FOCUS, IMX708, pack_raw10

from pdaf_hw.module import load_module
from pdaf_hw.sim.rig import SimRig
from pdaf_service.client import Client
from pdaf_service.daemon.config import load_config
from pdaf_service.daemon.device_factory import HardwareSource
from pdaf_service.daemon.service import Daemon

MISS_CODES = 33
"""What the controllers count as a miss: a sixteenth of this module's focus range."""


@pytest.mark.parametrize(("receiver", "start_code"), [("unicam", 450), ("rp1-cfe", 900)])
def test_the_daemon_focuses_a_module_3_from_embedded_bytes(kernel, tmp_path, receiver, start_code):  # noqa: F811
    kernel.run_in_real_time()
    board = kernel.attach_camera(receiver, IMX708)
    board.lens.controls[FOCUS].value = start_code
    tables = {
        "focus": {"controller": "linear", "mode": "auto"},
        "host": {"socket": tmp_path / "s"},
        "recorder": {"folder": tmp_path / "recordings"},
        "state": {"directory": tmp_path / "state"},
    }
    config = load_config(None, tables)
    # A move is sent during one frame's readout, so the next frame is the first to show it.
    module = load_module("imx708").model_copy(update={"frame_delay": 1})
    stop = threading.Event()
    with SimRig(module, seed=1, start_code=start_code) as rig:
        connect_to_simulator(board, rig)
        in_focus = rig.in_focus_code()
        assert abs(start_code - in_focus) > 4 * MISS_CODES
        with Daemon(config, HardwareSource(config.camera, config.lens)) as daemon:
            thread = threading.Thread(target=daemon.run, args=(stop.is_set,))
            thread.start()
            try:
                with Client(daemon.socket, connect_timeout_s=30) as client:
                    status = client.focus(60)
                    held = board.lens.controls[FOCUS].value
            finally:
                stop.set()
                thread.join()
    assert (status.state, status.lens) == ("focused", held)
    assert held == pytest.approx(in_focus, abs=MISS_CODES)


def test_phase_reads_a_full_imx258_dump(run_cli, tmp_path):
    """The dump is made from the vendor's table of sites, with none of pdaf's own code."""
    width, height, stride, shift_pixels = 4208, 3120, 5280, 6
    noise = np.random.default_rng(0).normal(size=width + 200)
    stripes = np.convolve(noise, np.hanning(61), "same")
    stripes = (500 + 100 * stripes / stripes.std()).clip(64, 1023)
    pixels = np.tile(stripes[100 : 100 + width].astype(np.uint16), (height, 1))
    for first_x, left_y in ((26, 29), (30, 45)):
        x = np.arange(first_x, 4184, 8)
        for y, source_x in ((left_y, x + shift_pixels // 2), (left_y + 4, x - shift_pixels // 2)):
            pixels[y:3096:32, x] = 32 + stripes[100 + source_x] / 2
    dump = tmp_path / "imx258.raw"
    dump.write_bytes(pack_raw10(pixels, stride))

    options = ("--layout", "imx258", "--format", "SRGGB10_CSI2P", "--stride", stride)
    result = run_cli("pdaf", "phase", "--raw", dump, *options, "--json")
    assert result.returncode == 0, result.stderr
    phase = json.loads(result.stdout)
    assert phase["shift"] == pytest.approx(shift_pixels / 4, abs=0.05)
    assert phase["confidence"] > 0.8

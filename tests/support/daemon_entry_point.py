"""`pdaf run` with a `SyntheticCamera` that another process controls. Run it as a script.

Everything else is the real daemon: the lens is whatever serial port the configuration names.
PDAF_TEST_CAMERA names a file that holds `CONTROLS`, which is read for every frame.
"""

import math
import mmap
import os
import sys
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.synthetic_camera import CONTROLS, Condition, SyntheticCamera

from pdaf_hw.errors import DeviceError
from pdaf_models.policies.base import Policy, PolicyOutput
from pdaf_service import controller
from pdaf_service.cli.main import main as run_pdaf
from pdaf_service.daemon import device_factory
from pdaf_service.daemon.service import Daemon


class SyntheticSource(device_factory.HardwareSource):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        with Path(os.environ["PDAF_TEST_CAMERA"]).open("rb") as file:
            self._controls = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def get_controls(self):
        return CONTROLS.unpack_from(self._controls)

    def get_module(self):
        if self.get_controls()[0] == Condition.MISSING:
            raise DeviceError("no camera is attached")
        return super().get_module()

    def open_camera(self):
        module, raw_path = self.get_module(), os.environ.get("PDAF_TEST_RAW_FRAME")
        camera = SyntheticCamera(
            module, self.get_controls, lambda: self._lens_used.position, raw_path
        )
        camera.has_isp = "PDAF_TEST_ISP" in os.environ
        return camera

    def open_lens(self):
        self._lens_used = super().open_lens()
        return self._lens_used


class DivergentPolicy(Policy):
    """Outputs targets that are far outside the lens range, or not finite."""

    state_type = int
    TARGETS = (1e9, -1e9, 5000.0, math.nan, -3.0, math.inf, 1e300, -math.inf)
    step_count = 0

    def start(self, position, limits):
        return 0

    def step(self, cycle, observation):
        self.step_count += 1
        target = self.TARGETS[self.step_count % len(self.TARGETS)]
        return PolicyOutput(target, self.initial_measurements)


class RaisingPolicy(DivergentPolicy):
    def step(self, cycle, observation):
        self.step_count += 1
        if self.step_count > 1:
            raise ValueError("math domain error")
        return PolicyOutput(300.0, self.initial_measurements)


def journal_commands(file):
    """Write each command that the daemon executes or starts for a host to `file`."""

    def add_journal(method):
        def call_and_journal(self, command):
            result = method(self, command)
            if not threading.current_thread().name.startswith("media-stills"):
                print(repr(command), file=file)
            return result

        return call_and_journal

    Daemon.execute, Daemon.submit = add_journal(Daemon.execute), add_journal(Daemon.submit)


def main():
    make_policy = controller.make_policy
    faulty = {"divergent": DivergentPolicy, "raising": RaisingPolicy}
    controller.make_policy = lambda name, *rest: (
        faulty[name]() if name in faulty else make_policy(name, *rest)
    )
    device_factory.HardwareSource = SyntheticSource
    if journal := os.environ.get("PDAF_TEST_JOURNAL"):
        journal_commands(Path(journal).open("w", buffering=1))  # noqa: SIM115
    sys.argv[1:1] = ["run"]
    run_pdaf()


if __name__ == "__main__":
    main()

"""An engine on synthetic IMX708 grids, with a recorder. Infinity is code 445."""

import numpy as np
from support.subject_scenes import FRAME_NS, ImageFrame, make_texture

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import PhaseGrid
from pdaf_hw.module import load_module
from pdaf_service.autofocus.engine import AutofocusEngine
from pdaf_service.recording.recorder import Recorder

MODULE = load_module("imx708")
PROFILE = Profile.nominal(MODULE).model_copy(update={"frame_delay": 0, "dcc_measured": True})
TEXTURE = make_texture(0, (96, 54))


class GridFrame(ImageFrame):
    def __init__(self, sequence, defocus_codes):
        contrast = 1 / (1 + (defocus_codes / 40) ** 2)
        super().__init__(64 + 200 * TEXTURE**contrast, sequence)
        self.timestamp_ns = sequence * FRAME_NS
        phase = np.random.default_rng(sequence).normal(defocus_codes / MODULE.dcc, 2, (12, 16))
        self._grid = PhaseGrid(phase.astype(np.float32), np.full((12, 16), 300, np.float32))

    def read_grid(self):
        return self._grid


class RecordedEngine:
    def __init__(self, directory, controller="linear", mode=2, model=None, **recorder_options):
        options = {"quota_bytes": 10**8, "ring_step_count": 900, "continuous": False}
        self.directory, self.sequence = directory, 0
        self.recorder = Recorder(directory, **options | recorder_options)
        self.replace_engine(controller, mode, model)

    def replace_engine(self, controller, mode=2, model=None):
        self.engine = AutofocusEngine(MODULE, PROFILE, controller=controller, model=model)
        self.engine.set_controls({"AfMode": mode})
        self.recorder.attach(self.engine, controller, model)

    def run_frames(self, frame_count, in_focus_code=700):
        """Return the result of each frame. The lens reaches each target at once."""
        results = []
        for _ in range(frame_count):
            self.sequence += 1
            frame = GridFrame(self.sequence, in_focus_code - self.engine.controller.target)
            results.append(self.engine.process(frame))
            self.recorder.offer_frame(frame)
        return results

    def save_and_close(self):
        future = self.recorder.save()
        self.recorder.close()
        return self.directory / future.result(timeout=60)

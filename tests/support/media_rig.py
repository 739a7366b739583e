"""A `MediaService` behind a fake focus loop, a simulated daemon, and outside decoders."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.colour_frames import MODULE, make_mosaic, make_quadrant_scene, make_raw_frame

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Camera
from pdaf_service.client import Client
from pdaf_service.media.messages import FrameInfo
from pdaf_service.media.service import MediaService
from pdaf_service.media.settings import CaptureSettings, VideoSettings
from pdaf_service.protocol import messages

TIMEOUT_S = 60
FRAME_INTERVAL_NS = 33_333_333
CODES_PER_DIOPTRE = 60
SETTLE_FRAME_COUNT = 2


def find_program(name):
    """Return the path of `name` on PATH or in .tools/media, or skip the test."""
    tools_directory = Path(__file__).parents[2] / ".tools/media/bin"
    return (
        shutil.which(name)
        or shutil.which(name, path=tools_directory)
        or pytest.skip(f"{name} is not installed")
    )


def decode_with_ffmpeg(source, size, *input_options, frame_count=None):
    """Return the RGB frames that the system's FFmpeg decodes without any error."""
    limit = ["-frames:v", str(frame_count)] if frame_count else []
    command = [find_program("ffmpeg"), "-nostdin", "-v", "fatal", *input_options, "-i", source]
    command += [*limit, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    result = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=False)
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout, np.uint8).reshape(-1, size[1], size[0], 3)


def probe_with_ffprobe(path):
    """Return the description of the file's only stream."""
    command = [find_program("ffprobe"), "-v", "error", "-count_frames", "-show_streams"]
    result = subprocess.run([*command, "-of", "json", path], capture_output=True, check=True)
    (stream,) = json.loads(result.stdout)["streams"]
    return stream


class SimulatedDaemon(ExitStack):
    """`pdaf run --sim --module imx708` with `arguments`, working in `directory`."""

    def __init__(self, directory, *arguments):
        super().__init__()
        with ExitStack() as opened:
            # Not under `directory`, whose path can be too long for a socket.
            self.socket = Path(opened.enter_context(tempfile.TemporaryDirectory())) / "control.sock"
            variables = {"PDAF_SOCKET": str(self.socket), "XDG_STATE_HOME": str(directory)}
            self.environment = os.environ | variables
            command = [Path(sys.executable).with_name("pdaf"), "run", "--sim", "--module", "imx708"]
            self.process = opened.enter_context(
                subprocess.Popen([*command, *arguments], cwd=directory, env=self.environment)
            )
            opened.callback(self.process.kill)
            self.client = opened.enter_context(Client(self.socket, TIMEOUT_S, TIMEOUT_S))
            self.enter_context(opened.pop_all())


class QuadrantCamera(Camera):
    """Pixel (0, 0) of each frame holds `marker`, which ties a still to its frame."""

    module = MODULE

    def __init__(self):
        self.sequence = self.open_frame_count = self.marker = 0
        self._mosaic = make_mosaic(make_quadrant_scene())
        self._lock = threading.Lock()

    def capture(self, timeout_s=1.0):
        self.sequence += 1
        self._add_open_frames(1)
        self._mosaic[0, 0] = self.marker
        frame = make_raw_frame(
            self._mosaic,
            sequence=self.sequence,
            timestamp_ns=self.sequence * FRAME_INTERVAL_NS,
            release=lambda: self._add_open_frames(-1),
        )
        frame.exposure_ns, frame.analogue_gain = 10_000_000, 2.0
        return frame

    def _add_open_frames(self, count):
        with self._lock:
            self.open_frame_count += count

    def close(self):
        assert self.open_frame_count == 0


class FakeFocus:
    """A lens that settles `SETTLE_FRAME_COUNT` frames after each move."""

    def __init__(self):
        self.status = messages.Status(mode="auto", lens=120, limits=(0.0, 10.0))
        self.pause, self.commands = "resume", []
        self.cycle_result, self.is_subject_moving = ("focused", 300), False
        self._code, self._frames_since_move, self._frames_to_cycle_end = 120, 9, 0
        self._lock = threading.Lock()

    def get_status(self):
        return self.status

    def get_settings(self):
        return messages.Settings(pause=self.pause)

    def execute(self, command):
        with self._lock:
            self.commands.append(command)
            match command:
                case messages.Trigger():
                    self._frames_to_cycle_end = 3
                    self.update_status(state="scanning")
                case messages.SetMode(mode):
                    self.update_status(mode=mode)
                case messages.MoveToCode(code):
                    self.update_status(lens=code)
                case messages.MoveToDioptres(dioptres, True):
                    self.update_status(lens=round(dioptres * CODES_PER_DIOPTRE), mode="manual")
                case messages.SetParameter("pause", action):
                    self.pause = action
            return self.status

    def update_status(self, **fields):
        self.status = replace(self.status, **fields)

    def advance_frame(self):
        """Return the `FrameInfo` of the frame just exposed, then send the next move."""
        with self._lock:
            self._frames_to_cycle_end -= 1
            if self._frames_to_cycle_end == 0:
                self.update_status(state=self.cycle_result[0], lens=self.cycle_result[1])
            if self.is_subject_moving and self.pause == "resume":
                self.update_status(lens=(self.status.lens + 1) % 600)
            self._frames_since_move += 1
            is_at_rest = self._frames_since_move > SETTLE_FRAME_COUNT
            info = FrameInfo(
                self.status.state, self._code, self._code / CODES_PER_DIOPTRE, is_at_rest
            )
            if self._code != self.status.lens:
                self._code, self._frames_since_move = self.status.lens, 0
            return info


class MediaRig(ExitStack):
    """A frame's marker is the lens code if the lens was at rest, and otherwise 1023."""

    def __init__(self, directory, video=None, capture=None, rotation_degrees=0, camera=None):
        super().__init__()
        self.capture_directory = directory / "captures"
        self.focus = FakeFocus()
        self.camera = self.enter_context(camera or QuadrantCamera())
        settings = VideoSettings(**video or {}), CaptureSettings(**capture or {})
        self.media = self.enter_context(
            MediaService(*settings, self.capture_directory, self.focus, 30)
        )
        profile = Profile.nominal(self.camera.module)
        self.media.attach_camera(self.camera, profile, rotation_degrees)
        self.callback(self.media.detach_camera)

    def submit_frame(self):
        info = self.focus.advance_frame()
        self.camera.marker = info.lens_code if info.is_lens_at_rest else 1023
        self.media.submit_frame(self.camera.capture(), info)

    def start_loop(self, interval_s=0.01):
        stop_event = threading.Event()

        def run_loop():
            while not stop_event.wait(interval_s):
                self.submit_frame()

        thread = threading.Thread(target=run_loop)
        thread.start()
        self.callback(thread.join)
        self.callback(stop_event.set)
        return self

    def submit_until(self, predicate):
        deadline_s = time.monotonic() + TIMEOUT_S
        while not predicate():
            assert time.monotonic() < deadline_s, f"predicate still false after {TIMEOUT_S} s"
            self.submit_frame()
            time.sleep(0.005)

    def wait_for_result(self, future):
        self.submit_until(future.done)
        return future.result()

    def wait_for_video_frames(self, count):
        self.submit_until(lambda: self.media.get_counts()["video_frames"] >= count)

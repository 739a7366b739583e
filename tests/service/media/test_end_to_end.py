"""Video and stills through the installed commands, on the simulated Camera Module 3."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import rawpy
from PIL import ExifTags, Image
from support.daemon_process import wait_until
from support.media_rig import TIMEOUT_S, SimulatedDaemon, decode_with_ffmpeg, probe_with_ffprobe


def measure_centre_sharpness(image):
    """Return the RMS horizontal gradient of the middle, at a width of 576 pixels."""
    grey = np.asarray(image.convert("L").resize((576, 324), Image.Resampling.BOX), float)
    return np.sqrt(np.mean(np.diff(grey[122:202, 238:338]) ** 2))


def test_the_daemon_delivers_a_playable_video_and_sharp_stills(tmp_path, run_cli):
    def run_ctl(*arguments):
        result = run_cli("pdaf", "ctl", *arguments, "--json", cwd=tmp_path, env=daemon.environment)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    with SimulatedDaemon(tmp_path, "--video-out", "video.mp4") as daemon:
        process, client = daemon.process, daemon.client
        assert run_ctl("trigger", "--wait")["state"] == "focused"
        run_ctl("capture", "--out", "still.jpg")
        focus_dioptres = client.status().dioptres
        client.move_to_dioptres(focus_dioptres + 5, manual=True)
        run_ctl("capture", "--out", "defocused.dng")
        wait_until(lambda: client.get_media_counters().video_frames >= 10, TIMEOUT_S)
        process.terminate()
        assert process.wait(TIMEOUT_S) == 0

    with rawpy.imread(str(tmp_path / "defocused.dng")) as raw:
        assert raw.raw_image.shape == (2592, 4608)
        defocused = raw.postprocess(
            half_size=True, use_camera_wb=True, no_auto_bright=True, gamma=(2.4, 12.92)
        )
    with Image.open(tmp_path / "still.jpg") as still:
        assert still.size == (4608, 2592)
        distance_m = still.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.SubjectDistance]
        assert 1 / float(distance_m) == pytest.approx(focus_dioptres, abs=0.3)
        defocused_sharpness = measure_centre_sharpness(Image.fromarray(defocused))
        assert measure_centre_sharpness(still) > 2 * defocused_sharpness
        assert np.ptp(np.asarray(still.reduce(16)), axis=2).mean() > 10, "the still is grey"
    stream = probe_with_ffprobe(tmp_path / "video.mp4")
    assert (stream["codec_name"], stream["width"], stream["height"]) == ("h264", 1280, 720)
    assert int(stream["nb_read_frames"]) >= 10


def test_the_video_plays_after_every_process_is_killed(tmp_path):
    path = tmp_path / "video.mp4"
    with SimulatedDaemon(tmp_path, "--video-out", "video.mp4") as daemon:
        process = daemon.process
        wait_until(lambda: path.exists() and path.read_bytes().count(b"moof") >= 3, TIMEOUT_S)
        tasks = Path(f"/proc/{process.pid}/task").iterdir()
        (writer_pid,) = (pid for task in tasks for pid in (task / "children").read_text().split())
        process.send_signal(signal.SIGSTOP)  # so that it starts no other writer
        os.kill(int(writer_pid), signal.SIGKILL)
    frames = decode_with_ffmpeg(path, (1280, 720), frame_count=2)
    assert len(frames) == 2
    assert np.ptp(frames[-1, ::8, ::8], axis=2).mean() > 10, "the video is grey"

"""Focus with and without 720p30 encoding beside it, in a real daemon on the simulated IMX708.

Rows: `off` has no video. `simulator` encodes the simulator's own colour frames. `raw` focuses on
the same frames, but hands the media service packed RAW10 buffers, so that it pays what it pays
behind the V4L2 back end: unpacking, white balance and development. `callback` is the time that the
focus loop spends handing over a frame. Needs three idle cores; exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from pdaf_service.client import Client

ROWS = ("off", "simulator", "raw")
START_DIOPTRES = (0.5, 9.0, 2.0, 12.0, 7.0)
SETTLE_TIME_S = 0.3
WARM_UP_TIME_S = 3.0
RAW_BUFFER_COUNT = 5
MAX_CALLBACK_P99_MS = 0.3
MAX_EXTRA_LOCK_FRAMES = 0.5


def make_raw_buffers(module):
    """Return the format and some packed buffers of a moving texture with sensor noise."""
    from pdaf_hw.sensor.raw_buffer import Lattice, RawFormat

    rng = np.random.default_rng(0)
    raw_format = RawFormat.parse("SRGGB10_CSI2P", module)
    width, height = module.sensor
    texture = rng.uniform(100, 600, (height // 8, width // 8)).repeat(8, 0).repeat(8, 1)
    buffers = np.zeros((RAW_BUFFER_COUNT, height, raw_format.stride), np.uint8)
    for index, buffer in enumerate(buffers):
        pixels = np.roll(texture, 6 * index, 1) + rng.normal(0, 5, texture.shape)
        raw_format.write(buffer, Lattice(0, 0, 1, 1, width, height), pixels.astype(np.uint16))
    return raw_format, buffers


def run_daemon(row, timings_path):
    """Run `pdaf` with `submit_frame` timed, and save (start, duration) pairs in seconds."""
    from pdaf_hw.module import load_module
    from pdaf_hw.sensor.raw_buffer import RawFrame
    from pdaf_service.cli.main import main as run_pdaf
    from pdaf_service.media.service import MediaService

    module, submit_frame, timings = load_module("imx708"), MediaService.submit_frame, []
    raw_format, buffers = make_raw_buffers(module) if row == "raw" else (None, None)

    def submit_timed_frame(service, frame, info):
        if raw_format:
            frame.close()
            buffer = buffers[frame.sequence % RAW_BUFFER_COUNT]
            frame = RawFrame(buffer, raw_format, module, frame.sequence, frame.timestamp_ns)
        start_s = time.monotonic()
        submit_frame(service, frame, info)
        timings.append((start_s, time.monotonic() - start_s))

    MediaService.submit_frame = submit_timed_frame
    try:
        run_pdaf()
    finally:
        Path(timings_path).write_text(json.dumps(timings))


def count_frames_to_lock(client, start_dioptres):
    """Return the frames from a trigger to `focused`, or None if the cycle fails."""
    client.move_to_dioptres(start_dioptres)
    time.sleep(SETTLE_TIME_S)
    client.subscribe("frame")
    client.trigger()
    frames = []
    while event := client.next_event(5):
        if event.status.state == "scanning":
            frames.append(event.status.frame)
        elif frames:
            break
    client.subscribe()
    while client.next_event(0):
        pass
    is_focused = event and event.status.state == "focused"
    return event.status.frame - frames[0] + 1 if is_focused else None


def measure_row(row, cycle_count, directory):
    socket, video_path = directory / "control.sock", directory / f"{row}.mp4"
    timings_path = directory / "timings.json"
    command = [sys.executable, __file__, "--daemon", row, timings_path, "run", "--sim"]
    command += ["--module", "imx708", "--focus-mode", "auto", "--socket", socket]
    command += [] if row == "off" else ["--video-out", video_path]
    environment = os.environ | {"XDG_STATE_HOME": str(directory)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as daemon:
        try:
            with Client(socket, 30, connect_timeout_s=60) as client:
                time.sleep(WARM_UP_TIME_S)
                counters, media = client.counters(), client.get_media_counters()
                start_s = time.monotonic()
                lock_frames = [
                    count_frames_to_lock(client, START_DIOPTRES[index % len(START_DIOPTRES)])
                    for index in range(cycle_count)
                ]
                end_s = time.monotonic()
                final_counters, final_media = client.counters(), client.get_media_counters()
        finally:
            daemon.terminate()
    timings = np.array(json.loads(timings_path.read_text()))
    callback_ms = 1000 * timings[(timings[:, 0] > start_s) & (timings[:, 0] < end_s), 1]
    locks = [count for count in lock_frames if count is not None]
    size = None
    if row != "off":
        with av.open(video_path) as container:
            frame = next(container.decode(video=0))
            size = f"{frame.width}x{frame.height}"
    return {
        "row": row,
        "focus_frames": final_counters.frames - counters.frames,
        "focus_dropped": final_counters.dropped - counters.dropped,
        "callback_p99_ms": round(float(np.percentile(callback_ms, 99)), 3),
        "loop_p99_ms": final_counters.loop_us[1] / 1000,
        "mean_frames_to_lock": round(float(np.mean(locks)), 2) if locks else None,
        "failed_cycles": cycle_count - len(locks),
        "video_size": size,
        "video_fps": round((final_media.video_frames - media.video_frames) / (end_s - start_s), 1),
        "video_dropped": final_media.video_dropped - media.video_dropped,
    }


def meets_targets(result, baseline):
    return (
        result["focus_dropped"] == result["failed_cycles"] == baseline["failed_cycles"] == 0
        and result["callback_p99_ms"] <= MAX_CALLBACK_P99_MS
        and result["mean_frames_to_lock"] <= baseline["mean_frames_to_lock"] + MAX_EXTRA_LOCK_FRAMES
    )


def main():
    if sys.argv[1:2] == ["--daemon"]:
        _, row, timings_path = sys.argv[1:4]
        del sys.argv[1:4]
        return run_daemon(row, timings_path)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="5 cycles in each row, not 100")
    arguments = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for row in ROWS:
            results.append(measure_row(row, 5 if arguments.quick else 100, Path(directory)))
            print(json.dumps(results[-1]), flush=True)
    return 0 if all(meets_targets(result, results[0]) for result in results[1:]) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times `Picamera2Autofocus`'s camera callback, with and without 720p30 H.264 encoding.

The real picamera2 runs over the tests' fake libcamera, which renders its frames in this process.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.backends import attach_camera_module_3, emulate_libcamera
from support.fake_pi import FakeKernel

import pdaf

FOCUS_CODES = (800, 520, 700, 480, 880, 600)
RECEIVERS = {"Pi 4, raw stream": "unicam", "Pi 5, main stream": "rp1-cfe"}


def run_case(board, kernel, receiver, is_encoding, cycle_count, hold_s):
    attach_camera_module_3(board, kernel, (FOCUS_CODES[-1],) * 2, receiver)
    picamera2 = sys.modules["picamera2"]
    wall_ms, cpu_ms, results, lock_frames = [], [], [], []
    handle_request = pdaf.Picamera2Autofocus._handle_request

    class TimedAutofocus(pdaf.Picamera2Autofocus):
        def _handle_request(self, request):
            start_s, start_cpu_s = time.perf_counter(), time.thread_time()
            handle_request(self, request)
            wall_ms.append((time.perf_counter() - start_s) * 1000)
            cpu_ms.append((time.thread_time() - start_cpu_s) * 1000)

    with picamera2.Picamera2() as picam2:
        autofocus = TimedAutofocus(picam2, {"AfMode": 1}, on_result=results.append)
        main = {"size": (1280, 720), "format": "YUV420"}
        picam2.start(picam2.create_video_configuration(main, raw={"size": (2304, 1296)}))
        if is_encoding:
            picam2.start_encoder(picamera2.encoders.H264Encoder(), picamera2.outputs.Output())
        autofocus.autofocus_cycle()
        del wall_ms[:], cpu_ms[:], results[:]
        for index in range(cycle_count):
            board.scene.focus_codes = (FOCUS_CODES[index % len(FOCUS_CODES)],) * 2
            time.sleep(hold_s)
            start_count = len(results)
            if not autofocus.autofocus_cycle():
                raise SystemExit(f"cycle {index} failed")
            lock_frames.append(len(results) - start_count)
        picam2.stop_encoder()
        sequences = [result.sequence for result in results]
        return {
            "frames": len(sequences),
            "dropped": sequences[-1] - sequences[0] + 1 - len(sequences),
            "median_frames_to_lock": statistics.median(lock_frames),
            "callback_p50_ms": round(np.percentile(wall_ms, 50), 3),
            "callback_p99_ms": round(np.percentile(wall_ms, 99), 3),
            "callback_cpu_p99_ms": round(np.percentile(cpu_ms, 99), 3),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="3 cycles per row instead of 24")
    cycle_count = 3 if parser.parse_args().quick else 24
    for name, receiver in RECEIVERS.items():
        for is_encoding in (False, True):
            with (
                tempfile.TemporaryDirectory() as directory,
                pytest.MonkeyPatch.context() as monkeypatch,
                emulate_libcamera(Path(directory), monkeypatch) as board,
            ):
                kernel = FakeKernel(Path(directory), monkeypatch)
                row = run_case(board, kernel, receiver, is_encoding, cycle_count, hold_s=0.7)
            print(json.dumps({"contrast_from": name, "encoding": is_encoding} | row), flush=True)


if __name__ == "__main__":
    main()

"""The daemon as a real process: start-up, memory, CPU load, host latency, floods and recovery.

No simulator runs: frames are packed 3280x2464 RAW10 from one buffer, or for imx708 a phase grid.
The host and the lens bridge are on pseudo-terminals, so no time on a wire is included.
"""

import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.daemon_process import DaemonProcess, get_resident_mb
from support.synthetic_camera import Condition

from pdaf_hw.framing import encode_line
from pdaf_hw.module import load_module
from pdaf_hw.sim.rig import SimRig
from pdaf_service.cli.runner import json_option, print_json
from pdaf_service.client import Client, Window

PDAF = Path(sys.executable).with_name("pdaf")
LOAD_FPS = 120
REQUESTS = ("STATUS", "STATUS", "COUNTERS", "TRIGGER", "WINDOW default", "LIMITS 0 10")


def measure_duration_s(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure_start_up(controller, repeat_count):
    def measure_ready_s():
        with DaemonProcess("chan2019", fps=30, focus={"controller": controller}) as daemon:
            return measure_duration_s(daemon.start)

    def measure_sim_ready_s():
        with DaemonProcess() as daemon:
            command = [PDAF, "run", "--sim", "--json", "--controller", controller]
            command += ["--socket", daemon.socket, "--recordings", daemon.recordings]
            command += ["--state-directory", daemon.directory / "state"]
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as process:
                seconds = measure_duration_s(process.stdout.readline)
                process.terminate()
            return seconds

    return {
        "ready_s": np.median([measure_ready_s() for _ in range(repeat_count)]),
        "ready_with_sim_s": np.median([measure_sim_ready_s() for _ in range(repeat_count)]),
    }


def get_cpu_time_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def render_sharp_frame(module, path):
    """Write one sharp raw frame. It ignores the lens, so phase and contrast are both measured."""
    with SimRig(load_module(module)) as rig:
        rig.lens.move(round(rig.in_focus_code()))
        for _ in range(5):
            rig.camera.capture().close()
        with rig.camera.capture() as frame:
            path.write_bytes(frame.render_raw_buffer().tobytes())


def measure_load(module, controller, duration_s):
    """Continuous mode at 120 fps, with a host on the serial port. All threads are counted."""
    tables = {"focus": {"controller": controller}, "camera": {"fps": LOAD_FPS}}
    with DaemonProcess(module, fps=LOAD_FPS, **tables) as daemon:
        raw_path = daemon.directory / "frame.raw"
        if load_module(module).layout:
            render_sharp_frame(module, raw_path)
        daemon.start(environment={"PDAF_TEST_RAW_FRAME": str(raw_path)})
        daemon.host.send_request("SUBSCRIBE state")
        daemon.pass_frames(LOAD_FPS)
        before, cpu_s = daemon.client.counters(), get_cpu_time_s(daemon.process.pid)
        elapsed_s = measure_duration_s(lambda: time.sleep(duration_s))
        cpu_s, after = get_cpu_time_s(daemon.process.pid) - cpu_s, daemon.client.counters()
        peak_mb = get_resident_mb(daemon.process.pid, "VmHWM")
        is_focused = daemon.client.status().state == "focused"
    frame_count = after.frames - before.frames
    return {
        f"{module}_120fps_is_focused": is_focused,
        f"{module}_120fps_achieved_fps": frame_count / elapsed_s,
        f"{module}_120fps_cpu_percent": 100 * cpu_s / elapsed_s,
        f"{module}_120fps_cpu_ms_per_frame": 1000 * cpu_s / frame_count,
        f"{module}_120fps_dropped_frames": after.dropped - before.dropped,
        f"{module}_120fps_peak_mb": peak_mb,
    }


def measure_request_latency(daemon, request_count):
    """Requests come at random times, so that they coincide with every part of a frame's work."""
    rng, times_ms = random.Random(0), []
    for _ in range(request_count):
        time.sleep(rng.uniform(0, 0.006))
        times_ms.append(
            1000 * measure_duration_s(lambda: daemon.host.send_request(rng.choice(REQUESTS)))
        )
    command = [PDAF, "ctl", "status", "--socket", daemon.socket]
    ctl_s = [measure_duration_s(lambda: subprocess.check_output(command)) for _ in range(5)]
    return {
        "request_median_ms": np.median(times_ms),
        "request_p99_ms": np.percentile(times_ms, 99),
        "ctl_s": np.median(ctl_s),
    }


def measure_loop(daemon, name, apply_load, duration_s):
    """Return the loop's latency and dropped frames, over the 256 frames that its counters cover."""
    done = threading.Event()

    def run_load():
        while not done.wait(0.001):
            apply_load()

    before, thread = daemon.client.counters(), threading.Thread(target=run_load)
    thread.start()
    time.sleep(duration_s)
    after = daemon.client.counters()
    done.set()
    thread.join()
    return {
        f"{name}_loop_median_ms": after.loop_us[0] / 1000,
        f"{name}_loop_p99_ms": after.loop_us[1] / 1000,
        f"{name}_dropped_frames": after.dropped - before.dropped,
    }


def measure_memory(daemon):
    """Return the peak, after a host has set 100 windows and saved the ring."""
    rng = random.Random(0)
    for _ in range(100):
        daemon.client.set_window(Window(0.1, 0.1, rng.uniform(0.1, 0.6), rng.uniform(0.1, 0.6)))
        daemon.pass_frames(1)
    daemon.client.set_window(None)
    daemon.client.save_recording()
    return {"peak_mb": get_resident_mb(daemon.process.pid, "VmHWM")}


def measure_recovery(daemon):
    """Return the maximum of three times from a device's return until the fault has cleared."""

    def make_cable_setter(function):
        return lambda: setattr(daemon.bridge, "cable", function)

    def make_camera_setter(condition):
        return lambda: daemon.set_camera(condition)

    def measure_recovery_s(inject_fault, clear_fault, outage_s):
        inject_fault()
        daemon.wait_for_status(state="fault")
        time.sleep(outage_s)
        clear_fault()
        return measure_duration_s(lambda: daemon.wait_for_status(fault="none"))

    faults = {
        "lens_unplugged": (daemon.unplug_lens, daemon.plug_lens),
        "lens_silent": (make_cable_setter(lambda data: b""), make_cable_setter(bytes)),
        "camera_missing": (
            make_camera_setter(Condition.MISSING),
            make_camera_setter(Condition.GOOD),
        ),
        "camera_stalled": (
            make_camera_setter(Condition.STALLED),
            make_camera_setter(Condition.GOOD),
        ),
        "frames_corrupt": (make_camera_setter(Condition.SHORT), make_camera_setter(Condition.GOOD)),
    }
    return {
        f"recover_{name}_s": max(
            measure_recovery_s(*pair, outage_s) for outage_s in (0.01, 0.3, 0.65)
        )
        for name, pair in faults.items()
    }


@click.command(help=__doc__)
@click.option("--controller", default="actor", show_default=True)
@click.option("--requests", "request_count", default=3000, show_default=True)
@click.option("--quick", is_flag=True, help="Short runs, to check the script.")
@json_option
def main(controller, request_count, quick, as_json):
    repeat_count, duration_s = (1, 1) if quick else (5, 9)
    metrics = measure_start_up(controller, repeat_count)
    for module in ("chan2019", "imx708"):
        metrics |= measure_load(module, controller, duration_s)
    with DaemonProcess("chan2019", fps=30, focus={"controller": controller}) as daemon:
        daemon.start()
        metrics |= measure_request_latency(daemon, 50 if quick else request_count)
        metrics |= measure_loop(daemon, "quiet", lambda: time.sleep(0.1), duration_s)
        flood = b"".join(encode_line(number, "STATUS") for number in range(30_000, 30_200))
        metrics |= measure_loop(daemon, "flood", lambda: daemon.host.write(flood), duration_s)
        metrics |= measure_memory(daemon)
        with Client(daemon.socket) as viewer:
            metrics |= measure_loop(daemon, "preview", viewer.preview, duration_s)
        metrics |= {"peak_with_preview_mb": get_resident_mb(daemon.process.pid, "VmHWM")}
        metrics |= measure_recovery(daemon)
    metrics = {name: round(float(value), 3) for name, value in metrics.items()}
    if as_json:
        print_json(metrics)
    else:
        click.echo("\n".join(f"{name:<36}{value:g}" for name, value in metrics.items()))


if __name__ == "__main__":
    main()

"""Each fault against the real process. The daemonmarks measure how soon it recovers."""

import os
import random
import signal
import socket
import subprocess
from contextlib import ExitStack
from itertools import pairwise

import pytest
from support.daemon_process import IN_FOCUS, DaemonProcess, get_resident_mb, wait_until
from support.synthetic_camera import Condition

from pdaf_hw.framing import encode_line
from pdaf_service.client import Client, Refusal
from pdaf_service.daemon.host_server import MAX_CLIENT_COUNT

LIMITS, LOW, HIGH = (2.0, 12.0), 509, 829


@pytest.fixture(scope="module")
def shared_daemon():
    with DaemonProcess() as daemon:
        daemon.start().client.set_limits(LIMITS)
        yield daemon
        assert daemon.stop() == 0, daemon.log.read_text()


@pytest.fixture
def daemon(shared_daemon):
    shared_daemon.client.set_mode("continuous")
    shared_daemon.set_camera(in_focus=IN_FOCUS)
    shared_daemon.wait_for_focus(IN_FOCUS)
    return shared_daemon


def check_recovery(daemon, fault, inject_fault, clear_fault):
    inject_fault()
    daemon.wait_for_status(state="fault", fault=fault)
    daemon.client.subscribe("state")
    with pytest.raises(Refusal, match="fault"):
        daemon.client.trigger()
    daemon.set_camera(in_focus=600)
    while event := daemon.client.next_event(0.4):
        assert event.status.state == "fault"
    daemon.client.subscribe()
    assert daemon.client.status().state == "fault"
    clear_fault()
    status = daemon.wait_for_focus(600)
    assert (status.mode, status.limits, status.fault) == ("continuous", LIMITS, "none")
    assert daemon.driven[-1] == status.lens


def test_an_unplugged_lens(daemon):
    check_recovery(daemon, "lens", daemon.unplug_lens, daemon.plug_lens)


@pytest.mark.parametrize(
    "cable", [lambda data: b"", lambda data: data.replace(b" ", b"\xa0")], ids=["silent", "garbled"]
)
def test_a_bad_lens_cable(daemon, cable):
    retries = daemon.client.counters().retries
    check_recovery(
        daemon,
        "lens",
        lambda: setattr(daemon.bridge, "cable", cable),
        lambda: setattr(daemon.bridge, "cable", bytes),
    )
    assert daemon.client.counters().retries > retries


def test_a_rebooted_lens_is_reported_and_restored(daemon):
    daemon.client.set_mode("manual")
    daemon.client.move_to_code(555)
    daemon.client.wait()
    with Client(daemon.socket) as watcher:
        watcher.subscribe("state")
        daemon.bridge.reboot()
        assert watcher.next_event(20).status.fault == "lens"
        assert watcher.next_event(20).status.state == "idle"
    wait_until(lambda: daemon.driven[-2:] == [0, 555])


@pytest.mark.parametrize(
    ("condition", "fault"),
    [
        (Condition.MISSING, "camera"),
        (Condition.STALLED, "camera"),
        (Condition.NAN, "frames"),
        (Condition.FROZEN, "frames"),
    ],
)
def test_a_bad_camera(daemon, condition, fault):
    check_recovery(
        daemon,
        fault,
        lambda: daemon.set_camera(condition),
        lambda: daemon.set_camera(Condition.GOOD),
    )
    wait_until(lambda: list(daemon.recordings.glob("*-fault.mcap")))


def test_a_one_shot_result_does_not_outlive_a_fault(daemon):
    daemon.client.set_mode("auto")
    assert daemon.client.focus().state == "focused"
    daemon.set_camera(Condition.NAN)
    daemon.wait_for_status(state="fault")
    daemon.set_camera(Condition.GOOD)
    assert daemon.wait_for_status(fault="none").state == "idle"


def test_raw_frames_that_are_short_or_noise_are_never_focused():
    with DaemonProcess("chan2019", fps=100) as daemon:
        daemon.start().wait_for_status(state="focused")
        daemon.set_camera(Condition.SHORT)
        daemon.wait_for_status(state="fault", fault="frames")
        daemon.set_camera(Condition.NOISE)
        daemon.wait_for_status(fault="none")
        assert daemon.client.wait().state == "failed"


def test_a_bad_setting_is_refused_at_once_even_without_a_camera():
    with DaemonProcess(condition=Condition.MISSING, focus={"controller": "best"}) as daemon:
        assert daemon.spawn().wait(20) == 2
        assert "no controller 'best'" in daemon.log.read_text()


def test_devices_missing_at_the_start_are_waited_for_and_settings_are_kept():
    with DaemonProcess(condition=Condition.MISSING) as daemon:
        daemon.unplug_lens()
        daemon.start()
        assert "state=fault fault=camera" in daemon.host.send_request("STATUS")
        assert daemon.host.send_request("LIMITS 2 6") == "OK limits=2.000,6.000"
        daemon.set_camera(Condition.GOOD, in_focus=600)
        daemon.wait_for_status(fault="lens")
        daemon.plug_lens()
        assert daemon.wait_for_focus(600).limits == (2, 6)


@pytest.mark.parametrize(
    "noise",
    [
        random.Random(0).randbytes(20_000),
        encode_line(9, "MODE manual")[:-4],
        b"$1 " + b"A" * 50_000,
    ],
    ids=["noise", "half a line", "over-long"],
)
def test_the_request_after_noise_is_answered(daemon, noise):
    daemon.host.write(noise)
    assert "mode=continuous" in daemon.host.send_request("STATUS")


def test_hosts_that_flood_and_never_read_cost_neither_memory_nor_focus(daemon):
    flood = b"".join(encode_line(sequence, "STATUS") for sequence in range(30_000, 34_000))
    before_mb = get_resident_mb(daemon.process.pid)
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(str(daemon.socket))
        stalled.sendall(encode_line(1, "SUBSCRIBE frame") + flood * 2)
        daemon.host.write(flood)
        daemon.set_camera(in_focus=600)
        daemon.wait_for_focus(600)
        assert "mode=continuous" in daemon.host.send_request("STATUS")
        assert daemon.client.counters().unsent > 0
        assert get_resident_mb(daemon.process.pid) - before_mb < 5


def test_a_client_beyond_the_limit_is_told_why(daemon, run_cli):
    with ExitStack() as opened:
        for _ in range(MAX_CLIENT_COUNT - 1):
            opened.enter_context(Client(daemon.socket)).status()
        result = run_cli("pdaf", "ctl", "--socket", daemon.socket, "trigger", "--wait")
    assert (result.returncode, result.stdout) == (2, "")
    assert "already has 32 clients" in result.stderr


def test_a_replugged_host_port_is_opened_again(daemon):
    daemon.plug_host()
    ready = encode_line(0, "EVT READY")
    assert daemon.host.read_exactly(len(ready)) == ready
    assert daemon.host.send_request("ID").startswith("OK product=pdaf")


def test_a_divergent_model_never_takes_the_lens_out_of_its_limits():
    with DaemonProcess(focus={"controller": "divergent", "limits_dioptres": LIMITS}) as daemon:
        daemon.start()
        for _ in range(4):
            assert daemon.client.focus().state == "failed"
        assert daemon.stop() == 0
        assert {LOW, HIGH} <= set(daemon.driven)
        assert all(LOW <= code <= HIGH for code in daemon.driven[1:])  # the first is its power-up


def test_a_crash_parks_the_lens_saves_the_ring_and_asks_for_a_restart():
    with DaemonProcess(focus={"controller": "raising"}) as daemon:
        assert daemon.spawn().wait(20) == 1
        assert max(daemon.driven) > daemon.driven[-1] == 445
        assert list(daemon.recordings.glob("*-fault.mcap"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_parks_the_lens_gently(number):
    with DaemonProcess() as daemon:
        daemon.start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        daemon.wait_for_focus(IN_FOCUS)
        del daemon.driven[:-1]
        daemon.process.send_signal(number)
        assert daemon.process.wait(20) == 0
        assert daemon.driven[-1] == 445
        assert all(0 <= before - after <= 17 for before, after in pairwise(daemon.driven))
        assert not daemon.socket.exists()


@pytest.mark.parametrize("shared", ["host", "socket", "lens"])
def test_a_second_daemon_is_refused_and_the_first_goes_on(daemon, shared):
    arguments = [] if shared == "host" else ["--host-port", ""]
    arguments += [] if shared == "socket" else ["--socket", daemon.directory / "other.sock"]
    second = daemon.spawn(*arguments, stderr=subprocess.PIPE)
    (line,) = second.communicate(timeout=20)[1].decode().splitlines()
    assert second.returncode == 2
    assert "another" in line
    assert ("control.sock" if shared == "socket" else shared) in line
    with Client(daemon.socket) as client:
        assert client.status().state == "focused"


def test_a_log_that_nobody_reads_stalls_neither_the_loop_nor_the_exit():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    with DaemonProcess() as daemon:
        daemon.callback(os.close, reader)
        daemon.callback(os.close, writer)
        daemon.start(stderr=writer).set_camera(Condition.NAN)
        daemon.wait_for_status(state="fault")
        daemon.set_camera(Condition.GOOD)
        daemon.wait_for_focus(IN_FOCUS)
        assert daemon.stop() == 0

"""The recorder inside a real daemon process."""

import resource

import pytest
from support.daemon_process import IN_FOCUS, DaemonProcess, wait_until

from pdaf_service.client import Refusal
from pdaf_service.recording.mcap_io import RecordingReader
from pdaf_service.recording.replay import replay_recording

FILE_SIZE_LIMIT_BYTES = 40_000


def test_after_kill_9_all_but_the_last_second_opens():
    with DaemonProcess(fps=30, recorder={"continuous": True}) as daemon:
        daemon.start().pass_frames(45)
        frame_count = daemon.client.counters().frames
        daemon.pass_frames(30)
        daemon.process.kill()
        daemon.process.wait()
        (path,) = daemon.recordings.iterdir()
        report = replay_recording(path)
        assert (report.is_same, report.is_finished) == (True, False)
        assert report.frame_count >= frame_count


def test_a_full_disk_is_reported_and_focusing_continues():
    limits = (FILE_SIZE_LIMIT_BYTES,) * 2
    with DaemonProcess(recorder={"continuous": True}) as daemon:
        # The limit would also truncate any bytecode file that the daemon wrote.
        daemon.start(
            environment={"PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits),
        )
        wait_until(lambda: daemon.client.counters().unsaved)
        with pytest.raises(Refusal) as refusal:
            daemon.client.save_recording()
        assert refusal.value.code == "DISK"
        daemon.set_camera(in_focus=500)
        daemon.wait_for_focus(500)
        path = min(daemon.recordings.iterdir())
        assert path.stat().st_size == FILE_SIZE_LIMIT_BYTES
        assert replay_recording(path).is_same
        assert daemon.stop() == 0


def test_a_saved_ring_holds_commands_and_traffic_but_no_polling():
    with DaemonProcess() as daemon:
        daemon.start().host.send_request("LIMITS 1 9")
        client = daemon.client
        daemon.wait_for_focus(IN_FOCUS)
        client.subscribe("frame")
        daemon.pass_frames(5)
        client.identify(), client.preview(), client.request("CANCEL")
        path = daemon.recordings / client.save_recording()
        entries = list(RecordingReader(path))
        assert replay_recording(path).is_same
    assert {entry.topic for entry in entries} == {"setup", "step", "command", "serial", "socket"}
    assert {"SetLimits": {"dioptres": [1, 9]}} in [entry.content for entry in entries]
    serial, socket = (
        "".join(entry.content["data"] for entry in entries if entry.topic == topic)
        for topic in ("serial", "socket")
    )
    assert "$1 LIMITS 1 9*" in serial
    texts = [line.partition(" ")[2].partition("*")[0] for line in socket.splitlines()]
    assert texts == ["SUBSCRIBE frame", "OK", "CANCEL", "OK state=idle", "SAVE"]

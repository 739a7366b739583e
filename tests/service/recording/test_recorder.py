import os
import threading

from support.recorded_engine import RecordedEngine

from pdaf_service.recording import recorder
from pdaf_service.recording.directory import RecordingDirectory
from pdaf_service.recording.mcap_io import RecordingReader
from pdaf_service.recording.replay import replay_recording


def read_topic(path, topic):
    return [entry.content for entry in RecordingReader(path) if entry.topic == topic]


def test_the_last_cycle_is_kept_when_it_is_older_than_the_ring(tmp_path):
    rig = RecordedEngine(tmp_path, ring_step_count=50)
    rig.run_frames(60, 700)
    rig.run_frames(300, 500)
    path = rig.save_and_close()
    frames = [step["frame"] for step in read_topic(path, "step")]
    assert frames == [*range(61, 91), *range(301, 361)]
    report = replay_recording(path)
    assert (report.is_same, report.cycle_count, report.skipped_count) == (True, 1, 0)


def test_no_pixels_are_recorded_by_default(tmp_path):
    rig = RecordedEngine(tmp_path)
    rig.run_frames(20)
    assert {entry.topic for entry in RecordingReader(rig.save_and_close())} == {"setup", "step"}


def test_a_repeated_fault_is_saved_once(tmp_path):
    rig = RecordedEngine(tmp_path)
    rig.run_frames(3)
    for _ in range(3):
        rig.recorder.record_fault("lens", "no reply")
    assert len(read_topic(rig.save_and_close(), "fault")) == 3
    assert len(list(tmp_path.glob("*-fault.mcap"))) == 1


def test_continuous_files_keep_the_quota_and_each_replays_alone(tmp_path):
    (tmp_path / "notes.mcap").write_bytes(bytes(3_000_000))
    rig = RecordedEngine(tmp_path, quota_bytes=1_000_000, continuous=True)
    for in_focus_code in (700, 500) * 5:
        rig.run_frames(120, in_focus_code)
    rig.recorder.close()
    paths = sorted(tmp_path.glob("*-continuous.mcap"))
    assert not paths[0].name.startswith("000001")
    assert 500_000 < sum(path.stat().st_size for path in paths) <= 1_000_000
    reports = [replay_recording(path) for path in paths]
    assert all(report.is_same and not report.skipped_count for report in reports)
    assert (tmp_path / "notes.mcap").exists()


def test_continuous_files_do_not_evict_a_fault(tmp_path):
    directory = RecordingDirectory(tmp_path, 1000)
    fault = directory.allocate_file("fault", 100)
    fault.write_bytes(bytes(100))
    for _ in range(20):
        directory.allocate_file("continuous", 200).write_bytes(bytes(200))
    assert (fault.exists(), len(list(tmp_path.iterdir()))) == (True, 5)
    assert RecordingDirectory(tmp_path, 1000).allocate_file("request", 1).name.startswith("000022")


def test_a_hung_disk_drops_recorded_frames_but_never_blocks_the_loop(tmp_path, monkeypatch):
    is_hung, is_released = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fdatasync", lambda file: (is_hung.set(), is_released.wait()))
    monkeypatch.setattr(recorder, "MAX_QUEUED_ITEMS", 100)
    rig = RecordedEngine(tmp_path, continuous=True)
    rig.run_frames(10)
    assert is_hung.wait(60)
    assert rig.run_frames(300, 500)[-1].state == "focused"
    assert rig.recorder.unsaved_count >= 200
    is_released.set()
    for _ in range(2):  # the writer empties the queue before the second save
        rig.recorder.save().result(timeout=60)
    rig.run_frames(30, 500)
    rig.save_and_close()
    report = replay_recording(min(tmp_path.iterdir()))
    assert (report.is_same, report.skipped_count) == (True, 20)

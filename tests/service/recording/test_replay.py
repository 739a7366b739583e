import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.recorded_engine import RecordedEngine

from pdaf_hw.errors import InputError
from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY
from pdaf_models.policies.registry import CONTROLLERS
from pdaf_service.recording.capture import MemoryRecording
from pdaf_service.recording.mcap_io import RecordingReader, encode_recording
from pdaf_service.recording.replay import replay_recording


def rewrite_recording(source, target, edit_entries):
    target.write_bytes(encode_recording(edit_entries(list(RecordingReader(source)))))
    return target


def test_replay_gives_the_same_decisions(recording, run_cli):
    process = run_cli("pdaf", "replay", recording, "--json", "--trace")
    report = json.loads(process.stdout)
    assert (process.returncode, report["same"]) == (0, True)
    assert (report["frames"], len(report["trace"]), report["cycles"]) == (120, 120, 3)
    assert report["faults"] == ["lens: <img src=x onerror=alert(1)>"]


@pytest.mark.parametrize("controller", CONTROLLERS)
def test_every_controller_replays_exactly_from_a_snapshot_inside_a_run(tmp_path, controller):
    rig = RecordedEngine(tmp_path, controller)
    memory = MemoryRecording(rig.engine, controller)
    rig.run_frames(2)
    memory.clear()
    rig.run_frames(40)
    rig.run_frames(30, 550)
    rig.recorder.close()
    (tmp_path / "run.mcap").write_bytes(memory.encode())
    report = replay_recording(tmp_path / "run.mcap")
    assert (report.is_same, report.frame_count) == (True, 70)


def test_one_altered_decision_is_reported(recording, tmp_path):
    def alter_decision(entries):
        (step,) = (entry.content for entry in entries if entry.content.get("index") == 35)
        step["decision"]["target"] += 1
        return entries

    report = replay_recording(rewrite_recording(recording, tmp_path / "a.mcap", alter_decision))
    assert (report.differing_count, report.differences[0].frame) == (1, 35)


def test_replay_shows_where_another_controller_differs(tmp_path, run_cli):
    rig = RecordedEngine(tmp_path, "libcamera")
    recorded = rig.run_frames(40)
    process = run_cli("pdaf", "replay", rig.save_and_close(), "--controller", "LINEAR", "--json")
    first = json.loads(process.stdout)["differences"][0]
    assert (process.returncode, first["frame"]) == (1, 1)
    assert first["recorded_lens"] == recorded[0].lens_code
    assert first["replayed_lens"] == pytest.approx(445 + 0.9 * 255, abs=3)


def test_replay_does_not_invent_measurements(tmp_path):
    rig = RecordedEngine(tmp_path, mode=1)
    rig.engine.trigger()
    rig.run_frames(1)
    with pytest.raises(InputError, match="needs measurements"):
        replay_recording(rig.save_and_close(), "contrast")


def test_a_recording_made_with_a_model_requires_it(tmp_path):
    model = tmp_path / "model.onnx"
    shutil.copy(SHIPPED_ACTORS_DIRECTORY / "actor.onnx", model)
    rig = RecordedEngine(tmp_path, "actor", model=model)
    rig.run_frames(10)
    path = rig.save_and_close()
    with pytest.raises(InputError, match="SHA-256"):
        replay_recording(path)
    assert replay_recording(path, model=model).is_same


def test_frames_after_a_gap_are_skipped_until_the_next_snapshot(recording, tmp_path):
    def drop_step(entries):
        return [entry for entry in entries if entry.content.get("index") != 50]

    report = replay_recording(rewrite_recording(recording, tmp_path / "a.mcap", drop_step))
    assert (report.is_same, report.skipped_count, report.frame_count) == (True, 10, 109)


def test_a_replaced_engine_replays_with_its_own_setup(tmp_path):
    rig = RecordedEngine(tmp_path)
    rig.run_frames(10)
    rig.replace_engine("kalman")
    rig.run_frames(10)
    report = replay_recording(rig.save_and_close())
    assert (report.is_same, report.frame_count, report.controller) == (True, 20, "kalman")


CONTROLS = st.one_of(
    st.fixed_dictionaries({name: values})
    for name, values in {
        "AfMode": st.integers(0, 2),
        "AfTrigger": st.integers(0, 1),
        "AfRange": st.integers(0, 2),
        "AfSpeed": st.integers(0, 1),
        "AfPause": st.integers(0, 2),
        "LensPosition": st.floats(0, 15),
        "AfPriority": st.sampled_from(["nearest", "largest", None]),
        "AfTrackWindow": st.booleans(),
        "AfTransitionTime": st.floats(0, 1),
        "AfHoldTime": st.floats(0, 1),
    }.items()
)


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(CONTROLS, st.integers(450, 900), st.integers(0, 6)), min_size=10))
def test_any_sequence_of_controls_replays_exactly(tmp_path, actions):
    rig = RecordedEngine(tmp_path, "actor", ring_step_count=40)
    for controls, in_focus_code, frame_count in [({}, 700, 1), *actions]:
        rig.engine.set_controls(controls)
        rig.run_frames(frame_count, in_focus_code)
    report = replay_recording(rig.save_and_close())
    assert (report.is_same, report.skipped_count) == (True, 0)


def test_a_file_truncated_anywhere_replays_its_complete_chunks(recording, tmp_path):
    content, frame_counts = recording.read_bytes(), []
    for length in range(len(content) // 3, len(content), len(content) // 17):
        (tmp_path / "cut.mcap").write_bytes(content[:length] + bytes(length % 2 * 4096))
        report = replay_recording(tmp_path / "cut.mcap")
        assert (report.is_same, report.is_finished) == (True, False)
        frame_counts.append(report.frame_count)
    assert frame_counts == sorted(frame_counts)
    assert frame_counts[-1] > 100


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "not a pdaf recording"),
        (lambda content: b"lens,state\n" * 9, "not a pdaf recording"),
        (lambda content: content.replace(b"format\1\0\0\0002", b"format\1\0\0\0003"), "format 3"),
        (lambda content: content.replace(b'{"index":9,', b'}"index":9,'), "damaged"),
        (lambda content: content.replace(b'"frame":9,', b'"frame":8,'), "damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(recording, tmp_path, corrupt, message):
    (tmp_path / "bad.mcap").write_bytes(corrupt(recording.read_bytes()))
    with pytest.raises(InputError, match=message):
        replay_recording(tmp_path / "bad.mcap")


def test_an_invalid_message_is_refused_with_its_key(recording, tmp_path):
    def remove_target(entries):
        del entries[-1].content["decision"]["target"]
        return entries

    with pytest.raises(InputError, match=r"bad 'step\.decision\.target'"):
        replay_recording(rewrite_recording(recording, tmp_path / "a.mcap", remove_target))

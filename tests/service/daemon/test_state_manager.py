"""STORE, presets, resets and uploads, through the native protocol."""

import base64
import errno
import zlib
from hashlib import sha256
from pathlib import Path

import pytest
from support.daemon_process import IN_FOCUS, wait_until
from support.in_process_service import MODULE, PROFILE, InProcessService
from support.state_writer import run_kill_test
from support.synthetic_camera import Condition

import pdaf_models
from pdaf_calibration.profile import Profile
from pdaf_hw.module import load_module
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import MAX_UPLOAD_CHUNK_BYTES, Refusal
from pdaf_service.protocol.upload import UploadHeader

ACTOR = (Path(pdaf_models.__file__).parent / "actors/actor.onnx").read_bytes()


def encode_profile(profile=PROFILE, **changes):
    return profile.model_copy(update=changes).model_dump_json().encode()


GOOD_PROFILE = encode_profile(serial_number="SN 7", settle_ms=12.0)


@pytest.fixture
def start_service(tmp_path):
    """Each call starts a new daemon on the same state directory."""

    def start(allow_uploads=True, pinned_keys=(), **focus):
        tables = {"state": {"directory": tmp_path}, "host": {"allow_uploads": allow_uploads}}
        return InProcessService(pinned_keys=pinned_keys, focus=focus, **tables)

    return start


def send_file(service, kind, content, crc32=None):
    crc32 = zlib.crc32(content) if crc32 is None else crc32
    assert service.send_request(f"UPLOAD begin {kind} {len(content)} {crc32:08X}") == "OK offset=0"
    for offset in range(0, len(content), MAX_UPLOAD_CHUNK_BYTES):
        chunk = base64.b64encode(content[offset : offset + MAX_UPLOAD_CHUNK_BYTES]).decode()
        assert service.send_request(f"UPLOAD data {offset} {chunk}").startswith("OK")


def upload_file(service, kind, content, crc32=None):
    send_file(service, kind, content, crc32)
    return service.send_request("UPLOAD commit")


def test_only_stored_settings_survive_a_restart(start_service):
    with start_service(mode="continuous") as service:
        for text in ("MOVE dioptres 3 manual", "LIMITS 1 9", "WINDOWS 0,0,.5,.5,4 .5,0,.5,1"):
            service.send_request(text)
        for text in ("SPEED fast", "HOLD 2", "PRIORITY centre", "EXPOSURE 5 2", "STORE"):
            assert service.send_request(text).startswith("OK")
        expected = service.get_settings(), service.get_windows()
        service.send_request("SPEED normal")
    with start_service(mode="continuous") as service:
        status = service.run_frames(3)
        assert (service.get_settings(), service.get_windows()) == expected
        assert (status.mode, status.limits, service.source.driven) == ("manual", (1, 9), [0, 541])
        assert service.source.camera.exposure == (5, 2)
    with start_service(pinned_keys=["mode"], mode="auto") as service:
        assert (service.get_status().mode, service.get_settings().speed) == ("auto", "fast")


def test_a_preset_survives_a_restart_and_respects_the_limits(start_service):
    with start_service() as service:
        for text in ("MOVE dioptres 8", "WINDOW 0 0 .5 .5", "PRESET set 4"):
            service.send_request(text)
    with start_service(mode="continuous", limits_dioptres=(0, 5)) as service:
        assert service.send_request("PRESET recall 4") == "OK mode=manual lens=605 dioptres=5.000"
        assert service.get_status().window == (0, 0, 0.5, 0.5)


@pytest.mark.parametrize("allow_uploads", [True, False])
def test_a_factory_reset_erases_everything_but_locked_uploads(start_service, allow_uploads):
    with start_service() as service:
        upload_file(service, "profile", GOOD_PROFILE)
        for text in ("MODE auto", "SPEED fast", "STORE", "PRESET set 1"):
            service.send_request(text)

    def check_reset(service):
        assert (service.get_status().mode, service.get_settings().speed) == ("manual", "normal")
        assert service.send_request("PRESET recall 1") == "ERR RANGE preset 1 is empty"
        assert (service.get_identity().profile == "nominal") == allow_uploads

    with start_service(allow_uploads) as service:
        assert service.send_request("RESET factory") == "OK"
        check_reset(service)
    with start_service(allow_uploads) as service:
        check_reset(service)


@pytest.mark.parametrize(
    ("kind", "content"), [("profile", GOOD_PROFILE), ("actor", ACTOR)], ids=len
)
def test_an_upload_takes_effect_is_named_by_id_and_survives_a_restart(start_service, kind, content):
    digest = sha256(content).hexdigest()[:12]
    with start_service(controller="actor") as service:
        service.send_request("MOVE code 500")
        assert f"{kind}={digest}" in upload_file(service, kind, content)
        status = service.run_frames(5)
        assert (status.state, status.mode, service.source.driven[-1]) == ("idle", "manual", 500)
    with start_service(allow_uploads=False, controller="actor") as service:
        assert getattr(service.get_identity(), kind) == digest
        assert service.get_identity().unit == ("SN_7" if kind == "profile" else None)
        assert service.run_cycle().state == "focused"


@pytest.mark.parametrize(
    ("kind", "content", "crc32", "expected"),
    [
        ("profile", GOOD_PROFILE, 0, "ERR UPLOAD the CRC-32"),
        ("profile", b"{", None, "ERR UPLOAD profile.json"),
        ("profile", encode_profile(Profile.nominal(load_module("chan2019"))), None, "ERR UPLOAD"),
        ("actor", b"not a model", None, "ERR UPLOAD"),
        ("profile", encode_profile(dcc=((-MODULE.dcc,),), dcc_measured=True), None, "ERR TRIAL"),
        ("profile", encode_profile(phase_offset=((150.0,),)), None, "ERR TRIAL"),
    ],
    ids=["crc", "syntax", "other module", "no model", "inverted dcc", "false lock"],
)
def test_a_bad_upload_is_rolled_back(start_service, tmp_path, kind, content, crc32, expected):
    with start_service(
        mode="continuous", controller="actor" if kind == "actor" else "linear"
    ) as service:
        upload_file(service, "profile", encode_profile(settle_ms=11.0))
        identity, files = service.get_identity(), set(tmp_path.iterdir())
        assert upload_file(service, kind, content, crc32).startswith(expected)
        assert (service.get_identity(), set(tmp_path.iterdir())) == (identity, files)
        status = service.run_frames(40)
        assert (status.mode, status.state) == ("continuous", "focused")
        assert status.lens == pytest.approx(IN_FOCUS, abs=10)


@pytest.mark.parametrize("controller", ["actor", "contrast"])
@pytest.mark.parametrize(
    ("dcc_factor", "phase_offset", "expected"),
    [(-1, 0, "ERR TRIAL"), (3, 0, "ERR TRIAL"), (1, 300, "ERR TRIAL"), (1.25, 5, "OK")],
)
def test_a_contrast_lock_does_not_hide_a_wrong_phase_calibration(
    start_service, controller, dcc_factor, phase_offset, expected
):
    content = encode_profile(
        dcc=((dcc_factor * MODULE.dcc,),), dcc_measured=True, phase_offset=((phase_offset,),)
    )
    with start_service(controller=controller) as service:
        assert upload_file(service, "profile", content).startswith(expected)


@pytest.mark.parametrize("interruption", ["cancel", "fault", "standby", "exit"])
def test_an_interrupted_trial_keeps_the_previous_profile(start_service, interruption):
    with start_service() as service:
        send_file(service, "profile", GOOD_PROFILE)
        result = service.submit(messages.CommitUpload())
        wait_until(lambda: service.run_frames() and service.get_identity().profile != "nominal")
        assert service.send_request("MODE continuous").startswith("ERR BUSY")
        if interruption == "fault":
            service.source.condition = Condition.MISSING
        elif interruption == "exit":
            service.close()
        else:
            service.send_request({"cancel": "CANCEL", "standby": "STANDBY on"}[interruption])
        wait_until(lambda: result.done() or not service.run_frames())
        assert isinstance(result.exception(), Refusal)
        assert service.get_identity().profile == "nominal"
    with start_service() as service:
        assert service.get_identity().profile == "nominal"


def test_an_upload_resumes_and_refuses_gaps_and_excess(start_service):
    with start_service() as service:
        assert service.send_request("UPLOAD begin actor 9000000 00000000").startswith("ERR RANGE")
        replies = [
            service.send_request(f"UPLOAD {text}").split(" ", 2)[:2]
            for text in (
                *("begin actor 5 00000001", "data 0 QUJD", "begin actor 5 00000001"),
                *("data 4 QQ==", "data 3 QUJD", "data 3 !", "commit", "abort", "data 3 QQ=="),
            )
        ]
        assert [reply[-1] for reply in replies] == [
            *("offset=0", "offset=3", "offset=3"),
            *("UPLOAD", "UPLOAD", "ARGUMENT", "UPLOAD", "OK", "UPLOAD"),
        ]
        assert service.upload_buffer.begin_upload(UploadHeader("actor", 5, 1)) == 0


def test_a_full_disk_is_reported_and_changes_nothing(start_service, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with start_service() as service:
        service.send_request("PRESET set 1")
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", raise_disk_full)
            for text in ("STORE", "PRESET clear 1", "RESET factory"):
                assert service.send_request(text) == "ERR DISK No space left on device"
            assert upload_file(service, "profile", GOOD_PROFILE).startswith("ERR DISK")
        assert service.get_identity().profile == "nominal"
        assert service.send_request("PRESET recall 1").startswith("OK")


@pytest.mark.parametrize("pattern", ["state.json", "upload-*"])
def test_a_corrupt_stored_file_is_skipped_and_not_lost(start_service, tmp_path, pattern):
    with start_service() as service:
        upload_file(service, "profile", GOOD_PROFILE)
    next(tmp_path.glob(pattern)).write_bytes(b"corrupt")
    with start_service() as service:
        assert (service.get_identity().profile, service.send_request("STORE")) == ("nominal", "OK")
    assert b"corrupt" in [path.read_bytes() for path in tmp_path.iterdir()]
    assert len(list(tmp_path.glob("upload-*"))) == 1


def test_the_stored_state_survives_kills_at_random_moments(tmp_path):
    result = run_kill_test(tmp_path, kill_count=10)
    assert result["errors"] == []
    assert result["write_count"] >= 10

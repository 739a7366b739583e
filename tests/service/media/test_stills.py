"""Still capture: content, metadata, timing against the lens, and the quota."""

import io
import json
from contextlib import contextmanager

import pytest
import rawpy
import tifffile
from PIL import ExifTags, Image
from support.colour_frames import MODULE, classify_quadrants, make_raw_frame
from support.media_rig import MediaRig, QuadrantCamera

from pdaf_hw.errors import DeviceError
from pdaf_service.media import still_store, stills
from pdaf_service.media.messages import Bracket, CaptureRequest
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Refusal


@pytest.fixture
def rig(tmp_path):
    with MediaRig(tmp_path) as rig:
        yield rig


def capture_paths(rig, *arguments, **options):
    names = rig.wait_for_result(rig.media.request_capture(CaptureRequest(*arguments, **options)))
    return [rig.capture_directory / name for name in names]


def read_marker(path):
    with rawpy.imread(str(path)) as raw:
        return int(raw.raw_image[0, 0])


def read_directory(rig):
    return {path.name: path.read_bytes() for path in rig.capture_directory.glob("*")}


@contextmanager
def expect_refusal(code, message=None):
    with pytest.raises(Refusal, match=message) as error:
        yield
    assert error.value.code == code


def test_a_jpeg_is_full_size_and_upright_with_the_focus_distance(tmp_path):
    with MediaRig(tmp_path, rotation_degrees=90) as rig:
        (path,) = capture_paths(rig)
    assert path.name == "still-000001.jpg"
    with Image.open(path) as image:
        assert image.size == MODULE.sensor[::-1]
        assert classify_quadrants(image) == "BR-G"
        exif = image.getexif()
        photo_tags = exif.get_ifd(ExifTags.IFD.Exif)
    assert photo_tags[ExifTags.Base.SubjectDistance] == 0.5
    assert float(photo_tags[ExifTags.Base.ExposureTime]) == 0.01
    assert photo_tags[ExifTags.Base.ISOSpeedRatings] == 200
    assert json.loads(exif[ExifTags.Base.ImageDescription])["dioptres"] == 2


@pytest.mark.parametrize(("code", "expected"), [(240, (2500, 10_000)), (0, (0xFFFFFFFF, 1))])
def test_a_dng_is_exposed_at_rest_after_a_move_and_has_the_distance(rig, code, expected):
    rig.focus.execute(messages.MoveToCode(code))
    (path,) = capture_paths(rig, "dng")
    assert read_marker(path) == code
    with tifffile.TiffFile(path) as file:
        assert file.pages[0].tags[ExifTags.Base.SubjectDistance].value == expected


def test_focus_first_waits_for_the_final_move_of_the_cycle(rig):
    (path,) = capture_paths(rig, "dng", focus_first=True)
    assert read_marker(path) == 300


def test_focus_first_stores_nothing_if_the_cycle_fails(rig):
    rig.focus.cycle_result = "failed", 0
    with expect_refusal("FOCUS", "state failed"):
        capture_paths(rig, focus_first=True)
    assert read_directory(rig) == {}


def test_tracking_is_paused_for_the_exposure_and_then_resumed(rig):
    rig.focus.update_status(mode="continuous", state="focused")
    rig.focus.is_subject_moving = True
    rig.submit_frame()
    (path,) = capture_paths(rig, "dng")
    assert read_marker(path) != 1023
    assert rig.focus.pause == "resume"


def test_a_lens_that_never_settles_is_refused(rig, monkeypatch):
    monkeypatch.setattr(stills, "SETTLE_TIMEOUT_S", 0.1)
    rig.focus.is_subject_moving = True
    rig.submit_frame()
    with expect_refusal("BUSY", "did not settle"):
        capture_paths(rig)


def test_a_bracket_steps_evenly_and_restores_the_lens_and_mode(rig):
    paths = capture_paths(rig, "dng", bracket=Bracket(4, 1, 10))
    assert [read_marker(path) for path in paths] == [60, 240, 420, 600]
    assert [path.stem for path in paths] == [f"still-00000{number}" for number in (1, 2, 3, 4)]
    assert (rig.focus.status.mode, rig.focus.status.lens) == ("auto", 120)
    assert rig.media.get_counts()["stills"] == 4


@pytest.mark.parametrize("bracket", [(1, 0, 5), (33, 0, 5), (3, 5, 1), (3, 0, 11), (3, -1, 5)])
def test_an_invalid_bracket_changes_nothing(rig, bracket):
    with expect_refusal("RANGE"):
        capture_paths(rig, bracket=Bracket(*bracket))
    assert rig.focus.commands == []


def test_a_full_quota_refuses_and_deletes_nothing(tmp_path):
    with MediaRig(tmp_path, capture={"quota_mb": 0.16}) as rig:  # three DNG files
        capture_paths(rig, "dng")
        before = read_directory(rig)
        with expect_refusal("DISK", "quota_mb=0.16"):
            capture_paths(rig, "dng", bracket=Bracket(3, 1, 5))
        assert read_directory(rig) == before
        assert (rig.focus.status.mode, rig.focus.status.lens) == ("auto", 120)
        capture_paths(rig, "dng", bracket=Bracket(2, 1, 5))
        before = read_directory(rig)
        with expect_refusal("DISK"):
            capture_paths(rig, "dng")
        assert read_directory(rig) == before


def test_numbers_continue_after_a_restart_and_after_files_are_collected(rig):
    rig.capture_directory.mkdir()
    (rig.capture_directory / "still-000041.dng").write_bytes(b"earlier")
    (path,) = capture_paths(rig)
    path.unlink()
    assert [path.name, capture_paths(rig)[0].name] == ["still-000042.jpg", "still-000043.jpg"]


def test_an_unusable_capture_directory_is_refused(rig):
    rig.capture_directory.touch()
    with expect_refusal("DISK", "capture directory"):
        capture_paths(rig)


def test_a_download_needs_no_quota_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(still_store, "DOWNLOAD_CHUNK_BYTES", 1000)
    with MediaRig(tmp_path, capture={"quota_mb": 0}) as rig:
        (path,) = capture_paths(rig, download=True)
        with expect_refusal("RANGE"):
            rig.media.read_download(path.name, 10**30).result()
        content = b""
        while chunk := rig.media.read_download(path.name, len(content)).result():
            content += chunk
        assert classify_quadrants(Image.open(io.BytesIO(content))) == "RGB-"
        assert read_directory(rig) == {}
        (stored := tmp_path / "other.txt").touch()
        for name in (path.name, str(stored), "../other.txt"):
            with expect_refusal("ARGUMENT"):
                rig.media.read_download(name, 0).result()


def test_a_second_capture_is_busy_and_a_fault_ends_the_first(rig):
    future = rig.media.request_capture(CaptureRequest())
    with expect_refusal("BUSY"):
        rig.media.request_capture(CaptureRequest())
    rig.focus.update_status(state="fault", fault="camera")
    with expect_refusal("FAULT", "camera fault"):
        future.result()
    rig.focus.update_status(state="idle", fault="none")
    assert len(capture_paths(rig)) == 1


class BinnedCamera(QuadrantCamera):
    has_full_size_mode = True
    is_full_size = is_switch_broken = False

    @contextmanager
    def switch_to_full_size(self):
        assert self.open_frame_count == 0
        if self.is_switch_broken:
            raise DeviceError("cannot set the format")
        self.is_full_size = True
        yield
        self.is_full_size = False

    def capture(self, timeout_s=1.0):
        if self.is_full_size:
            return make_raw_frame(module=MODULE.model_copy(update={"sensor": (384, 256)}))
        return super().capture()


@pytest.mark.parametrize(("switch_mode", "expected_width"), [(True, 384), (False, 192)])
def test_a_still_uses_the_sensors_largest_mode(tmp_path, switch_mode, expected_width):
    with MediaRig(tmp_path, capture={"switch_mode": switch_mode}, camera=BinnedCamera()) as rig:
        (path,) = capture_paths(rig)
        assert not rig.camera.is_full_size
    with Image.open(path) as image:
        assert image.width == expected_width


def test_a_failed_mode_switch_reaches_the_loop_and_the_host(tmp_path):
    with MediaRig(tmp_path, camera=BinnedCamera()) as rig:
        rig.camera.is_switch_broken = True
        future = rig.media.request_capture(CaptureRequest())
        with pytest.raises(DeviceError):
            rig.wait_for_result(future)
        with expect_refusal("FAULT", "no full-size frame"):
            future.result()

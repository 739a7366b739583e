"""`CAPTURE` as a serial host sends it, against the real focus loop and engine."""

import json

import pytest
from PIL import ExifTags, Image
from support.daemon_process import IN_FOCUS
from support.in_process_service import InProcessService, SyntheticSource

from pdaf_service.media import stills


class ColourSource(SyntheticSource):
    """Adds a blank ISP image to each frame, and moves the subject by `velocity_codes` a frame."""

    velocity_codes = 0

    def open_camera(self):
        camera = super().open_camera()
        capture, camera.has_isp = camera.capture, True

        def move_subject_and_capture(timeout_s):
            if not 500 < self.in_focus + self.velocity_codes < 850:
                self.velocity_codes *= -1
            self.in_focus += self.velocity_codes
            return capture(timeout_s)

        camera.capture = move_subject_and_capture
        return camera


@pytest.fixture
def service():
    with InProcessService(ColourSource(), capture={"quota_mb": 0.005}) as service:
        service.run_frames(5)
        yield service


def read_descriptions(service):
    descriptions = []
    for path in sorted((service.directory / "captures").iterdir()):
        with Image.open(path) as image:
            descriptions.append(json.loads(image.getexif()[ExifTags.Base.ImageDescription]))
    return descriptions


def test_focus_first_gives_a_still_at_the_focused_position(service):
    assert service.send_request("CAPTURE focus") == "OK file=still-000001.jpg count=1"
    (description,) = read_descriptions(service)
    assert description["state"] == "focused"
    assert description["lens"] == pytest.approx(IN_FOCUS, abs=5)


def test_a_bracket_returns_to_continuous_mode_and_a_full_quota_refuses(service):
    service.send_request("MODE continuous")
    assert service.send_request("CAPTURE bracket 3 1 5") == "OK file=still-000001.jpg count=3"
    assert service.send_request("CAPTURE bracket 8 1 5").startswith("ERR DISK ")
    dioptres = [description["dioptres"] for description in read_descriptions(service)]
    assert dioptres == pytest.approx([1, 3, 5], abs=0.02)
    status = service.run_frames(60)
    assert (status.mode, status.state) == ("continuous", "focused")


def test_continuous_mode_follows_its_subject_again_after_a_still(service, monkeypatch):
    monkeypatch.setattr(stills, "UNPAUSED_TIMEOUT_S", 0)
    service.send_request("MODE continuous")
    service.run_frames(30)
    service.source.velocity_codes = 3
    service.run_frames(30)
    assert service.send_request("CAPTURE").startswith("OK ")
    assert service.get_settings().pause == "resume"
    service.source.velocity_codes = 0
    assert service.run_frames(90).lens == pytest.approx(service.source.in_focus, abs=10)


def test_a_bracket_restores_paused_continuous_mode(service):
    service.send_request("MODE continuous")
    service.send_request("PAUSE immediate")
    lens_code = service.run_frames(5).lens
    assert service.send_request("CAPTURE bracket 2 1 3").startswith("OK")
    status = service.run_frames(20)
    assert (status.mode, status.lens) == ("continuous", lens_code)
    assert service.get_settings().pause == "immediate"

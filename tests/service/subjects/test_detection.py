import itertools
import os
import threading

import numpy as np
import pytest
from scipy import ndimage
from support.daemon_process import wait_until
from support.onnx_detectors import write_constant_detector, write_red_square_yunet
from support.subject_scenes import ImageFrame, make_card_scene, make_texture, render_sprites

from pdaf import AutofocusEngine
from pdaf_hw.errors import InputError
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.window import DEFAULT_WINDOW, Window
from pdaf_models.detection.boxes import DetectedObject, PixelBox
from pdaf_models.detection.yunet import YuNetFaceDetector
from pdaf_service.subjects.detection import SubjectDetection
from pdaf_service.subjects.detector_loader import load_detector
from pdaf_service.subjects.detector_settings import DetectorSettings

WALL = 0.2 * make_texture(0, (320, 240), contrast=0.2)
SPRITE = 2.5 * make_texture(1, (60, 80), contrast=0.2)
SETTINGS = DetectorSettings(max_rate_hz=120)


class BrightRegionDetector:
    """Finds each bright region. It waits for `is_released`, as a slow detector would."""

    def __init__(self):
        self.class_names, self.is_released = {0: "card"}, threading.Event()
        self.is_released.set()

    def detect_objects(self, image):
        assert self.is_released.wait(60)
        regions, _ = ndimage.label(ndimage.uniform_filter(image[..., 0], 9) > 0.55)
        return [
            DetectedObject(
                "card", 0.9, PixelBox(x.start, y.start, x.stop - x.start, y.stop - y.start)
            )
            for y, x in ndimage.find_objects(regions)
            if 0.02 < regions[y, x].size / regions.size < 0.5
        ]


def process_frame(selector, detection, frame, wait=True):
    selection = selector.select(frame, 300, False, is_continuous=True)
    detection.update(selector, frame, 300)
    if wait:
        wait_until(lambda: not detection.is_busy)
    return selection


@pytest.mark.parametrize("rotation_degrees", [0, 90, 180, 270])
def test_a_late_detection_is_found_where_the_subject_has_moved(rotation_degrees):
    selector, detector = AutofocusEngine("chan2019").selector, BrightRegionDetector()
    detection = SubjectDetection(SETTINGS, rotation_degrees, detector)
    detector.is_released.clear()
    for sequence in range(15):
        frame = render_sprites(sequence, WALL, [(SPRITE, 10 + 10 * sequence, 30)])
        assert process_frame(selector, detection, frame, wait=False).window == DEFAULT_WINDOW
    detector.is_released.set()
    wait_until(lambda: not detection.is_busy)
    change_count = 0
    for sequence in range(15, 24):
        frame = render_sprites(sequence, WALL, [(SPRITE, 10 + 10 * sequence, 30)])
        selection = process_frame(selector, detection, frame)
        change_count += selection.changed
        if sequence > 15:
            expected = (40 + 10 * sequence) / 320, 70 / 240
            assert selection.window.centre == pytest.approx(expected, abs=0.02)
    assert change_count == 1


def test_the_windows_apply_again_when_the_subject_is_gone():
    selector = AutofocusEngine("chan2019").selector
    detection = SubjectDetection(SETTINGS, detector=BrightRegionDetector())
    for sequence in range(14):
        sprites = [(SPRITE, 20, 20)] if sequence < 4 else []
        selection = process_frame(selector, detection, render_sprites(sequence, WALL, sprites))
        assert (selection.window == DEFAULT_WINDOW) == (not 2 <= sequence < 10)
    assert detection.subjects == ()


@pytest.mark.parametrize(("priority", "expected_m"), [("nearest", 0.2), ("largest", 0.5)])
def test_the_engine_focuses_on_the_subject_and_reports_each_distance(priority, expected_m):
    far_card, near_card = Window(0.1, 0.3, 0.35, 0.45), Window(0.65, 0.35, 0.25, 0.3)
    cards = [
        (window, depth, 2.2 * make_texture(seed, contrast=0.3))
        for seed, window, depth in [(1, far_card, 0.2), (2, near_card, 0.5)]
    ]
    scene = make_card_scene(0.0, cards, electrons=3000, wall_level=0.1)
    engine = AutofocusEngine("chan2019", controller="linear")
    engine.set_controls({"AfMode": 2, "AfPriority": priority})
    detection = SubjectDetection(DetectorSettings(), detector=BrightRegionDetector())
    with SimRig(engine.module, scene) as rig:
        for _ in range(20):
            with rig.camera.capture() as frame:
                result = engine.process(frame)
                rig.lens.move(result.lens_code)
                engine.record_move(result.lens_code, rig.camera.get_time_ns())
                detection.update(
                    engine.selector, frame, engine.profile.get_code_at(result.lens_position)
                )
            wait_until(lambda: not detection.is_busy)
    distances_m = sorted(subject.distance_m for subject in detection.subjects)
    assert distances_m == pytest.approx([0.2, 0.5], rel=0.2)
    assert (result.state, 1 / result.lens_position) == (
        "focused",
        pytest.approx(expected_m, rel=0.2),
    )


def test_only_the_configured_class_is_a_subject(tmp_path):
    table = np.zeros((6, 84))
    table[:, :2] = np.transpose([[20, 32, 16, 16, 0.9, 0], [44, 32, 16, 16, 0, 0.8]])
    model = str(write_constant_detector(tmp_path / "yolo.onnx", ("cat", "dog"), output0=table))
    selector = AutofocusEngine("chan2019").selector
    detection = SubjectDetection(DetectorSettings(model=model, label="DOG"))
    for sequence in range(2):
        process_frame(selector, detection, render_sprites(sequence, WALL, []))
    assert [(item.label, item.is_selected) for item in detection.subjects] == [("dog", True)]
    with pytest.raises(InputError, match="no class 'dogs'; use dog"):
        load_detector(DetectorSettings(model=model, label="dogs"))


def test_a_failing_detector_is_reported_and_the_windows_stay(tmp_path):
    model = str(write_constant_detector(tmp_path / "classifier.onnx", output0=np.zeros(1000)))
    selector = AutofocusEngine("chan2019").selector
    detection = SubjectDetection(DetectorSettings(model=model))
    for sequence in range(3):
        selection = process_frame(selector, detection, render_sprites(sequence, WALL, []))
    assert (selection.window, "no YOLO layout" in detection.error) == (DEFAULT_WINDOW, True)


def test_a_yunet_file_is_recognised(tmp_path):
    model = str(write_red_square_yunet(tmp_path / "model.onnx"))
    assert isinstance(load_detector(DetectorSettings(model=model)), YuNetFaceDetector)


def read_video_frames(path, frame_count):
    av = pytest.importorskip("av")
    with av.open(str(path)) as container:
        for sequence, image in enumerate(itertools.islice(container.decode(video=0), frame_count)):
            grey = image.to_ndarray(format="gray") / 255
            yield ImageFrame(64 + 900 * grey**2.2, sequence)


@pytest.mark.skipif(
    not os.environ.get("PDAF_TEST_DETECTOR"), reason="set PDAF_TEST_DETECTOR=1 to download 167 MB"
)
@pytest.mark.parametrize("name", ["walk.mkv", "again.mkv"])
def test_detr_selects_and_keeps_the_person_in_a_real_video(shared_data, name):
    from pdaf_offline.lightfield import fetch_default_detector

    settings = DetectorSettings(model=str(fetch_default_detector()), label="person", max_rate_hz=1)
    selector, detection = AutofocusEngine("chan2019").selector, SubjectDetection(settings)
    selections = []
    for frame in read_video_frames(shared_data / "video" / name, 75):
        selections.append(process_frame(selector, detection, frame, wait=False))
        wait_until(lambda: not detection.is_busy, timeout_s=120)
        if frame.sequence >= 2:
            (person,) = detection.subjects
            window = selections[-1].window
            assert person.window.compute_overlap_area(window) > 0.9 * window.area
    assert sum(selection.changed for selection in selections) == 1
    assert {selection.tracking_state for selection in selections[2:]} == {"tracking"}

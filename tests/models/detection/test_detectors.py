import numpy as np
import pytest
from support.onnx_detectors import write_constant_detector, write_red_square_yunet

from pdaf_models.detection.boxes import DetectedObject, PixelBox, merge_duplicates
from pdaf_models.detection.onnx_detector import OnnxObjectDetector
from pdaf_models.detection.yunet import YuNetFaceDetector
from pdaf_models.errors import ModelInputError

GREY_IMAGE = np.zeros((64, 128, 1), np.float32)


@pytest.mark.parametrize("names", [("cat", "dog"), ()])
@pytest.mark.parametrize(
    ("row", "is_transposed"),
    [
        ([24, 32, 16, 8, 0.1, 0.72], True),
        ([24, 32, 16, 8, 0.9, 0.1, 0.8], False),
        ([16, 28, 32, 36, 0.72, 1], False),
    ],
    ids=["v8", "v5", "end to end"],
)
def test_each_yolo_layout_maps_back_through_the_letterbox(tmp_path, row, is_transposed, names):
    table = np.zeros((84, len(row)))
    table[5] = row
    output = table.T if is_transposed else table
    model = write_constant_detector(tmp_path / "yolo.onnx", names, output0=output)
    (detected,) = OnnxObjectDetector(model).detect_objects(GREY_IMAGE)
    assert (detected.label, detected.box) == ("dog" if names else "class 1", (32, 24, 32, 16))
    assert detected.score == pytest.approx(0.72)


def test_a_file_that_is_no_detector_is_named(tmp_path):
    (tmp_path / "weights.onnx").write_text("weights")
    with pytest.raises(ModelInputError, match=r"weights\.onnx is not an ONNX model"):
        OnnxObjectDetector(tmp_path / "weights.onnx")
    with pytest.raises(ModelInputError, match=r"weights\.onnx is not a YuNet model"):
        YuNetFaceDetector(tmp_path / "weights.onnx")
    classifier = write_constant_detector(tmp_path / "classifier.onnx", output0=np.zeros(1000))
    with pytest.raises(ModelInputError, match="no YOLO layout"):
        OnnxObjectDetector(classifier).detect_objects(GREY_IMAGE)


def test_yunet_gets_bgr_and_its_boxes_are_scaled_back(tmp_path):
    detector = YuNetFaceDetector(write_red_square_yunet(tmp_path / "yunet.onnx"))
    image = np.zeros((480, 640, 3), np.float32)
    assert detector.detect_objects(image) == []
    image[64:128, 192:256, 0] = image[256:320, 384:448, 2] = 1
    (face,) = detector.detect_objects(image)
    assert (face.label, face.box) == ("face", (192, 64, 64, 64))


def test_a_part_merges_with_its_whole_but_not_with_another_class():
    bear = DetectedObject("bear", 0.9, PixelBox(0, 0, 50, 100))
    head = DetectedObject("bear", 0.8, PixelBox(5, 0, 40, 45))
    tie = DetectedObject("tie", 0.7, PixelBox(5, 40, 40, 45))
    assert merge_duplicates([tie, head, bear]) == [bear, tie]

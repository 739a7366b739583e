"""Opens the detector that the settings name."""

from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from pdaf_hw.errors import InputError
from pdaf_models.detection.boxes import DetectedObject
from pdaf_models.detection.onnx_detector import OnnxObjectDetector
from pdaf_models.detection.preprocessing import Floats
from pdaf_service.subjects.detector_settings import DetectorSettings

YUNET_REPOSITORY = "opencv/face_detection_yunet"
YUNET_FILE_NAME = "face_detection_yunet_2023mar.onnx"
YUNET_OUTPUT_NAME = "kps_8"
"""An output that identifies a YuNet file."""


class Detector(Protocol):
    class_names: dict[int, str]

    def detect_objects(self, image: Floats) -> list[DetectedObject]: ...


def load_detector(settings: DetectorSettings) -> Detector:
    """Return the detector, downloading YuNet on first use.

    Raises `InputError` for a missing package or class, and `ModelInputError` for a bad file.
    """
    path = Path(settings.model) if settings.is_file else _fetch_yunet()
    onnx_detector = OnnxObjectDetector(path, settings.min_score, thread_count=1)
    detector: Detector = onnx_detector
    if YUNET_OUTPUT_NAME in onnx_detector.output_names:
        _require_package("cv2")
        from pdaf_models.detection.yunet import YuNetFaceDetector

        detector = YuNetFaceDetector(path, settings.min_score)
    if settings.label:
        _check_label(settings.label, detector, path)
    return detector


def _check_label(label: str, detector: Detector, path: Path) -> None:
    names = [name.lower() for name in detector.class_names.values()]
    if names and label.lower() not in names:
        choices = get_close_matches(label.lower(), names) or names[:20]
        raise InputError(f"{path} has no class '{label}'", f"use {', '.join(choices)}")
    if not names and not label.lower().removeprefix("class ").isdecimal():
        raise InputError(f"{path} has no class names, got label '{label}'", "use 'class N'")


def _require_package(name: str) -> None:
    if not find_spec(name):
        raise InputError(f"the face detector needs {name}", "run pip install 'pdaf[detect]'")


def _fetch_yunet() -> Path:
    _require_package("huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(YUNET_REPOSITORY, YUNET_FILE_NAME)
    try:
        return Path(
            cached
            if isinstance(cached, str)
            else hf_hub_download(YUNET_REPOSITORY, YUNET_FILE_NAME)
        )
    except OSError as error:
        raise InputError(
            f"cannot download {YUNET_REPOSITORY} ({type(error).__name__})",
            f"copy its {YUNET_FILE_NAME} to this machine, and give that path as detector.model",
        ) from None

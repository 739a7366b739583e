"""The YuNet face detector (Wu, Peng and Yu 2023), through OpenCV."""

from pathlib import Path

import cv2
import numpy as np

from pdaf_models.detection.boxes import DetectedObject, clip_corners
from pdaf_models.detection.preprocessing import Floats, check_model_size, resize_to_rgb
from pdaf_models.errors import ModelInputError

FACE_LABEL = "face"
MAX_INPUT_SIDE_PX = 320
"""YuNet is trained on faces of about 10 to 300 pixels."""
MIN_SCORE = 0.7


class YuNetFaceDetector:
    """A YuNet ONNX file. Raises `ModelInputError` if OpenCV cannot load it."""

    def __init__(self, path: Path, min_score: float | None = None):
        check_model_size(path)
        self._path = path
        self.class_names = {0: FACE_LABEL}
        self.min_score = MIN_SCORE if min_score is None else min_score
        size = (MAX_INPUT_SIDE_PX, MAX_INPUT_SIDE_PX)
        try:
            self._network = cv2.FaceDetectorYN.create(str(path), "", size, self.min_score)
        except cv2.error as error:
            raise ModelInputError(f"{path} is not a YuNet model: {error.err}") from None

    def detect_objects(self, image: Floats) -> list[DetectedObject]:
        """Return the faces in `image` ([y, x, 1 or 3 RGB channels], 0 to 1), best score first."""
        scale = min(MAX_INPUT_SIDE_PX / max(image.shape[:2]), 1.0)
        bgr = np.rint(np.clip(resize_to_rgb(image, scale)[..., ::-1], 0, 1) * 255)
        try:
            self._network.setInputSize((bgr.shape[1], bgr.shape[0]))
            _, faces = self._network.detect(np.ascontiguousarray(bgr, np.uint8))
        except cv2.error as error:
            raise ModelInputError(f"{self._path} failed on an image: {error.err}") from None
        objects = []
        # Each row is x, y, width, height, five landmarks, and the score.
        for face in np.empty((0, 15)) if faces is None else faces:
            corners = np.concatenate([face[:2], face[:2] + face[2:4]]) / scale
            if box := clip_corners(corners, image.shape):
                objects.append(DetectedObject(FACE_LABEL, float(face[-1]), box))
        return sorted(objects, key=lambda detected: -detected.score)

"""Object detectors that run on onnxruntime: DETR's output layout, and the YOLO family's."""

import ast
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from pdaf_models.detection.boxes import MAX_CANDIDATE_COUNT, DetectedObject, clip_corners
from pdaf_models.detection.preprocessing import Floats, check_model_size, resize_to_rgb
from pdaf_models.errors import ModelInputError

YOLO_INPUT_SIDE_PX = 640
YOLO_PADDING_LEVEL = 114 / 255
YOLO_MIN_SCORE = 0.4
DETR_SHORT_SIDE_PX = 480
DETR_MAX_LONG_SIDE_PX = 800
DETR_MIN_SCORE = 0.85
PREFERRED_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
RUNTIME_ERRORS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.InvalidProtobuf,
    runtime.NoModel,
    runtime.NotImplemented,
    runtime.RuntimeException,
)

Candidates = tuple[Floats, Floats, np.ndarray]
"""Corners as [box, (left, top, right, bottom)], and each box's score and class index."""


class OnnxObjectDetector:
    """A detector file. Class names come from its `names` metadata, where YOLO exports put them.

    `thread_count` 0 uses every core. Raises `ModelInputError` if the file is not a detector.
    """

    def __init__(self, path: Path, min_score: float | None = None, thread_count: int = 0):
        check_model_size(path)
        self._path = path
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = thread_count
        # Spinning threads would take the cores from the caller's other work.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        available = onnxruntime.get_available_providers()
        providers = [name for name in PREFERRED_PROVIDERS if name in available]
        try:
            self._session = onnxruntime.InferenceSession(str(path), options, providers)
        except RUNTIME_ERRORS as error:
            raise ModelInputError(f"{path} is not an ONNX model that can be run: {error}") from None
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].shape[1] != 3:
            raise ModelInputError(f"{path} must take one image, as [1, 3, height, width]")
        self._input = inputs[0]
        self.class_names = self._read_class_names()
        self.output_names = [output.name for output in self._session.get_outputs()]
        self._is_detr = self.output_names == ["scores", "boxes"]
        default_score = DETR_MIN_SCORE if self._is_detr else YOLO_MIN_SCORE
        self.min_score = default_score if min_score is None else min_score

    def detect_objects(self, image: Floats) -> list[DetectedObject]:
        """Return the objects in `image` ([y, x, 1 or 3 channels], 0 to 1), best score first.

        Duplicates are not merged. Raises `ModelInputError` if the output layout is unknown.
        """
        corners, scores, classes = (self._run_detr if self._is_detr else self._run_yolo)(image)
        objects = []
        for index in np.argsort(-scores)[:MAX_CANDIDATE_COUNT]:
            if not scores[index] >= self.min_score:
                break
            if box := clip_corners(corners[index], image.shape):
                label = self.class_names.get(int(classes[index]), f"class {int(classes[index])}")
                objects.append(DetectedObject(label, float(scores[index]), box))
        return objects

    def _read_class_names(self) -> dict[int, str]:
        metadata = self._session.get_modelmeta().custom_metadata_map
        try:
            names = ast.literal_eval(metadata.get("names", "{}"))
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(index): str(name) for index, name in pairs}
        except (SyntaxError, TypeError, ValueError):
            raise ModelInputError(
                f"{self._path}: the `names` metadata is not a list of names"
            ) from None

    def _run_session(self, image: Floats) -> list[Floats]:
        dtype = np.float16 if self._input.type == "tensor(float16)" else np.float32
        batch = image.transpose(2, 0, 1)[None].astype(dtype, order="C")
        try:
            outputs = self._session.run(None, {self._input.name: batch})
        except RUNTIME_ERRORS as error:
            raise ModelInputError(f"{self._path} failed on an image: {error}") from None
        return [np.asarray(output, np.float32)[0] for output in outputs]

    def _run_detr(self, image: Floats) -> Candidates:
        height, width = image.shape[:2]
        scale = min(
            DETR_SHORT_SIDE_PX / min(height, width), DETR_MAX_LONG_SIDE_PX / max(height, width)
        )
        scores, boxes = self._run_session(resize_to_rgb(image, scale))
        corners = _convert_to_corners(boxes) * np.array([width, height] * 2, np.float32)
        return corners, scores.max(1), scores.argmax(1)

    def _run_yolo(self, image: Floats) -> Candidates:
        height, width = (
            side if isinstance(side, int) else YOLO_INPUT_SIDE_PX for side in self._input.shape[2:]
        )
        scale = min(height / image.shape[0], width / image.shape[1])
        resized = resize_to_rgb(image, scale)
        top, left = (height - resized.shape[0]) // 2, (width - resized.shape[1]) // 2
        letterbox = np.full((height, width, 3), YOLO_PADDING_LEVEL, np.float32)
        letterbox[top : top + resized.shape[0], left : left + resized.shape[1]] = resized
        corners, scores, classes = self._decode_yolo(self._run_session(letterbox)[0])
        return (corners - np.array([left, top] * 2, np.float32)) / scale, scores, classes

    def _decode_yolo(self, table: Floats) -> Candidates:
        """Decode any of three layouts.

        YOLOv8 and later give [4 + classes, box]; YOLOv5 and 7 give [box, 5 + classes]; exports
        with built-in suppression give [box, (two corners, score, class)].
        """
        error = ModelInputError(f"{self._path} gives {[1, *table.shape]}, which is no YOLO layout")
        if table.ndim != 2 or max(table.shape) < 5:
            raise error
        row_count, column_count = table.shape
        class_count = len(self.class_names)
        if row_count == 4 + class_count or (
            column_count not in (6, 5 + class_count) and 5 <= row_count < column_count
        ):
            scores = table[4:].T
            return _convert_to_corners(table[:4].T), scores.max(1), scores.argmax(1)
        if column_count == 6 and row_count <= MAX_CANDIDATE_COUNT and (table[:, 5] % 1 == 0).all():
            used = table[table[:, 4] > 0]
            # A one-class YOLOv5 has six columns too, but gives 1 where this gives class 0.
            if (used[:, 2:4] >= used[:, :2]).all() and (class_count != 1 or not used[:, 5].any()):
                return table[:, :4], table[:, 4], table[:, 5]
        if column_count < 6:
            raise error
        scores = table[:, 4:5] * table[:, 5:]
        return _convert_to_corners(table[:, :4]), scores.max(1), scores.argmax(1)


def _convert_to_corners(boxes: Floats) -> Floats:
    """Convert rows of (centre x, centre y, width, height)."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])

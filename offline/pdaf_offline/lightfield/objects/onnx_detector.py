"""A DETR or YOLO file as a light-field `Detector`."""

from pdaf_models.detection.onnx_detector import OnnxObjectDetector
from pdaf_offline.lightfield.light_field import MIN_BOX_SIDE, Box, Floats
from pdaf_offline.lightfield.objects.detection import Detection


class OnnxDetector(OnnxObjectDetector):
    """Takes a file's path and `min_score`. Raises `ModelInputError` if it is not a detector."""

    def __call__(self, image: Floats) -> list[Detection]:
        return [
            Detection(detected.label, detected.score, Box(*detected.box))
            for detected in self.detect_objects(image)
            if min(detected.box.width, detected.box.height) >= MIN_BOX_SIDE
        ]

"""The `[detector]` table of the configuration. It imports no detector."""

from typing import Annotated

from pydantic import Field

from pdaf_hw.storage.schema import Document

FACES = "faces"


class DetectorSettings(Document):
    model: Annotated[str, Field(min_length=1)] = FACES
    """`faces` for YuNet from its publisher, or the path of a YuNet, DETR or YOLO ONNX file."""
    label: str | None = None
    """The class to focus on, in any letter case. By default, every class."""
    min_score: Annotated[float, Field(gt=0, le=1)] | None = None
    max_rate_hz: Annotated[float, Field(ge=0.01, le=120)] = 5.0

    @property
    def is_file(self) -> bool:
        return self.model.lower() != FACES

"""Media requests and replies. The client imports this module, so it imports no libraries."""

import base64
import json
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class FrameInfo:
    """The focus state of one frame."""

    state: str
    lens_code: int
    """With `dioptres`, the lens position during the exposure."""
    dioptres: float
    is_lens_at_rest: bool
    """Whether the lens had settled before the exposure of the first row began."""


@dataclass(frozen=True)
class Bracket:
    """`count` stills, evenly spaced in dioptres from far to near."""

    count: int
    far_dioptres: float
    near_dioptres: float


@dataclass(frozen=True)
class CaptureRequest:
    format: str = "jpg"
    """`jpg` or `dng`."""
    focus_first: bool = False
    bracket: Bracket | None = None
    download: bool = False
    """Hold the stills for the client to read, instead of storing them in the capture directory."""


@dataclass(frozen=True)
class EncodedImage:
    """An upright JPEG of frame number `frame`. `jpeg` is empty if the camera gives no image."""

    frame: int
    width: int
    height: int
    jpeg: bytes

    def to_json(self) -> str:
        content = {"frame": self.frame, "width": self.width, "height": self.height}
        jpeg = base64.b64encode(self.jpeg).decode()
        return json.dumps(content | {"jpeg": jpeg}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        content = json.loads(text)
        jpeg = base64.b64decode(content["jpeg"])
        return cls(content["frame"], content["width"], content["height"], jpeg)

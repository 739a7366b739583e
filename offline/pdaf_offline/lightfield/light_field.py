"""A two-plane light field in memory.

A point at (x, y) in the centre view appears at (x - d * column, y - d * row) in the view whose
offset from the centre is (column, row). The disparity d is in pixels, and larger is nearer.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from pdaf_hw.errors import InputError
from pdaf_hw.storage.schema import Document

if TYPE_CHECKING:
    from pdaf_offline.lightfield.lenslet.calibration import LensletCalibration

MAX_VIEW_COUNT = 33 * 33
MAX_BYTES = 4 << 30
MIN_VIEW_SIDE = 16
MIN_BOX_SIDE = 8
BATCH_PIXELS = 1 << 16
MAX_GPU_BATCH_SIZE = 32
LUMA_WEIGHTS = (0.299, 0.587, 0.114)

Array = NDArray[Any]
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


class Box(NamedTuple):
    """A rectangle of the centre view, in pixels."""

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def expand(self, margin: int) -> "Box":
        """Return the box enlarged by `margin` pixels on each side."""
        width, height = self.width + 2 * margin, self.height + 2 * margin
        return Box(self.x - margin, self.y - margin, width, height)

    def intersect(self, other: "Box") -> "Box":
        """Return the intersection with `other`, which has size 0 if they are disjoint."""
        x, y = max(self.x, other.x), max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        bottom = min(self.y + self.height, other.y + other.height)
        return Box(x, y, max(right - x, 0), max(bottom - y, 0))

    def relative_to(self, outer: "Box") -> "Box":
        """Return the box in coordinates whose origin is the corner of `outer`."""
        return self._replace(x=self.x - outer.x, y=self.y - outer.y)

    @property
    def area(self) -> int:
        return self.width * self.height


class Geometry(Document):
    """The camera parameters that convert disparity to distance."""

    focal_px: PositiveFloat
    baseline_m: PositiveFloat
    """Between neighbouring views."""
    focus_dioptres: NonNegativeFloat = 0.0
    """The inverse of the distance at which disparity is 0; 0 for parallel cameras."""

    def to_dioptres(self, disparity: Any) -> Any:
        """Return the inverse distance of a disparity in pixels per view."""
        return disparity / (self.focal_px * self.baseline_m) + self.focus_dioptres

    def to_disparity(self, metres: float) -> float:
        """Return the disparity, in pixels per view, of a distance."""
        return (1 / metres - self.focus_dioptres) * self.focal_px * self.baseline_m

    def metres(self, disparity: Floats | float) -> Floats:
        """Return the distance along the optical axis, which is infinite at 0 dioptres or less."""
        with np.errstate(divide="ignore"):
            return np.asarray(1 / np.maximum(self.to_dioptres(disparity), 0), np.float32)


def validate_size(views: int, channels: int, height: int, width: int, sample_bytes: int) -> None:
    """Raise `InputError` if a light field of this shape exceeds a limit."""
    if views > MAX_VIEW_COUNT:
        raise InputError(f"{views} views are over the limit of {MAX_VIEW_COUNT}")
    if min(height, width) < MIN_VIEW_SIDE:
        raise InputError(f"views of {width}x{height} are under {MIN_VIEW_SIDE} pixels a side")
    size_bytes = views * channels * height * width * sample_bytes
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"{views} views of {width}x{height} take {size_bytes / 2**30:.1f} GiB, "
            f"over the limit of {MAX_BYTES >> 30} GiB",
            "use fewer or smaller views",
        )


def sum_bins(images: Tensor, factor: int, dim: int) -> Tensor:
    """Return sums of `factor` samples along `dim`. Adding slices is faster than pooling."""
    return reduce(torch.add, images.unfold(dim, factor, factor).unbind(-1))


@dataclass(frozen=True, eq=False)
class LightField:
    views: Tensor
    """[view, channel, y, x], uint8, uint16 or float32 from 0 to 1, with 1 or 3 channels."""
    offsets: Integers
    """[view, (column, row)] from the centre view, which is at (0, 0)."""
    geometry: Geometry | None = None
    notes: tuple[str, ...] = field(default=())
    """The corrections that loading applied, as messages for the user."""

    lenslet_pitch_px: float | None = None
    """Set if the views came from a lenslet image, raw or interleaved."""
    lenslet_calibration: "LensletCalibration | None" = None
    """Set if the views were decoded from a raw lenslet image."""

    def __post_init__(self) -> None:
        if len(self.views) < 2:
            raise InputError(f"a light field needs at least 2 views, got {len(self.views)}")

    @property
    def bounds(self) -> Box:
        return Box(0, 0, self.views.shape[3], self.views.shape[2])

    @cached_property
    def centre_index(self) -> int:
        return self.find_nearest_view(0, 0)

    @cached_property
    def angular_radius(self) -> int:
        """The largest column or row offset of a view."""
        return int(np.abs(self.offsets).max())

    @property
    def white_level(self) -> int:
        return 1 if self.views.is_floating_point() else torch.iinfo(self.views.dtype).max

    def find_nearest_view(self, column: float, row: float) -> int:
        """Return the index of the view whose offset is nearest to (`column`, `row`)."""
        return int(np.hypot(*(self.offsets - (column, row)).T).argmin())

    def to(self, device: str | torch.device) -> Self:
        """Return a copy on `device`. Computation runs on the device that holds the views."""
        return replace(self, views=self.views.to(device))

    def view(self, column: int = 0, row: int = 0) -> Floats:
        """Return the view at an offset as [y, x, channel], from 0 to 1.

        The centre view is the all-in-focus image. Raises `InputError` if the view is absent.
        """
        index = self.find_nearest_view(column, row)
        if tuple(self.offsets[index]) != (column, row):
            raise InputError(f"there is no view at column {column}, row {row} from the centre")
        return (self.views[index].float() / self.white_level).permute(1, 2, 0).cpu().numpy()

    def crop_views(
        self,
        indices: list[int],
        box: Box,
        channel: int | None = None,
        white_level: float = 1.0,
        binning: int = 1,
    ) -> Tensor:
        """Return the luma, or one channel, of some views as [view, y, x], from 0 to `white_level`.

        Each output pixel is the mean of `binning` x `binning` pixels of `box`. Edge pixels are
        repeated where `box` leaves the view.
        """
        width, height = box.width // binning, box.height // binning
        inside = box.intersect(self.bounds).relative_to(box)
        top, left = -(-inside.y // binning), -(-inside.x // binning)
        bottom, right = (inside.y + inside.height) // binning, (inside.x + inside.width) // binning
        source = self.views[
            :,
            slice(None) if channel is None else slice(channel, channel + 1),
            box.y + top * binning : box.y + bottom * binning,
            box.x + left * binning : box.x + right * binning,
        ]
        scale = white_level / self.white_level / binning**2
        weights = [scale * weight for weight in (LUMA_WEIGHTS if source.shape[1] == 3 else [1])]
        # Summing rows as int16 halves the memory traffic.
        is_narrow = source.dtype == torch.uint8 and 1 < binning <= 128
        grey = torch.empty(len(indices), height, width, device=source.device)
        interior = grey[:, top:bottom, left:right]
        batch_size = max(BATCH_PIXELS // box.area, 1) if source.is_cpu else MAX_GPU_BATCH_SIZE
        buffer = source.new_empty(
            (min(batch_size, len(indices)), *source.shape[1:]),
            dtype=torch.int16 if is_narrow else torch.float32,
        )
        for start in range(0, len(indices), batch_size):
            output = interior[start : start + batch_size]
            for slot, index in zip(buffer, indices[start : start + batch_size], strict=False):
                slot.copy_(source[index])
            first, *others = sum_bins(buffer[: len(output)], binning, 2).float().unbind(1)
            luma = torch.mul(first, weights[0], out=output if binning == 1 else first)
            for plane, weight in zip(others, weights[1:], strict=True):
                luma.add_(plane, alpha=weight)
            if binning > 1:
                output.copy_(sum_bins(luma, binning, 2))
        if interior.shape != grey.shape:
            grey[:, top:bottom, :left] = interior[..., :1]
            grey[:, top:bottom, right:] = interior[..., -1:]
            grey[:, :top] = grey[:, top, None]
            grey[:, bottom:] = grey[:, bottom - 1, None]
        return grey

    def downsample_views(
        self, indices: list[int], factor: int, box: Box | None = None
    ) -> "LightField":
        """Return some of the views, or `box` of them, in grey and binned by `factor`."""
        grey = self.crop_views(indices, box or self.bounds, binning=factor)
        return LightField(grey[:, None], self.offsets[indices])

    def validate_range(self, low: float, high: float) -> None:
        """Raise `InputError` unless the views still overlap at disparities `low` < `high`."""
        if not (low < high and max(-low, high) * self.angular_radius < max(self.bounds)):
            raise InputError(
                f"the disparity range must have low < high and stay in the frame, "
                f"got low={low:g}, high={high:g}"
            )

    def clip_box(self, box: Box) -> Box:
        """Return the part of `box` inside the view. Raises `InputError` if that is too small."""
        inside = Box(*box).intersect(self.bounds)
        if min(inside.width, inside.height) < MIN_BOX_SIDE:
            raise InputError(
                f"box {list(box)} must cover at least {MIN_BOX_SIDE} pixels each way of the "
                f"{self.bounds.width}x{self.bounds.height} view, as x, y, width, height"
            )
        return inside

"""The positions of a sensor's phase-detection pixels.

A tile repeats over the sensor and contains left/right pairs. Each tile gives one row of the
assembled images, and one column for each of its pairs, in the order listed. The pixels of one
pair over all tiles make a *plane*: with two pairs, the paper's odd and even sub-images.
"""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, model_validator

from pdaf_hw.storage.schema import Document
from pdaf_hw.window import Window

MAX_SENSOR_SIDE = 20_000
MAX_PAIRS = 64
MIN_WINDOW_TILES = 12
"""A smaller window is widened to this: fewer tiles cannot resolve a shift."""

Side = Annotated[int, Field(gt=0, le=MAX_SENSOR_SIDE)]
Size = tuple[Side, Side]
Point = tuple[NonNegativeInt, NonNegativeInt]
Sites = Annotated[tuple[Point, ...], Field(min_length=1, max_length=MAX_PAIRS)]


class Layout(Document):
    sensor: Size
    tile: Size
    left: Sites
    right: Sites
    origin: Point = (0, 0)
    """The position of the first tile."""
    tiles: Size | None = None
    """Tile columns and rows, if they end before the sensor's edge."""
    shared_microlens: bool = False
    """Dual pixels: both halves sample the same image point, at any storage position."""

    @model_validator(mode="after")
    def _validate_sites(self) -> Self:
        if len(self.left) != len(self.right):
            raise ValueError(
                f"left and right must list the same number of sites, got {len(self.left)} "
                f"and {len(self.right)}"
            )
        for x, y in self.left + self.right:
            if x >= self.tile[0] or y >= self.tile[1]:
                raise ValueError(f"site [{x}, {y}] lies outside the tile {list(self.tile)}")
        if len(set(self.left)) < self.pairs or len(set(self.right)) < self.pairs:
            raise ValueError("a site is listed twice")
        for axis, count in enumerate(self.tile_counts):
            if count < 1 or self.origin[axis] + count * self.tile[axis] > self.sensor[axis]:
                raise ValueError(f"the tiles do not fit on the sensor {list(self.sensor)}")
        return self

    @property
    def pairs(self) -> int:
        """Pairs in a tile, which is also the assembled images' interleave."""
        return len(self.left)

    @property
    def tile_counts(self) -> tuple[int, int]:
        """The number of tile columns and rows."""
        return self.tiles or (
            (self.sensor[0] - self.origin[0]) // self.tile[0],
            (self.sensor[1] - self.origin[1]) // self.tile[1],
        )

    @property
    def assembled_size(self) -> tuple[int, int]:
        """The width and height of the assembled left and right images."""
        column_count, row_count = self.tile_counts
        return column_count * self.pairs, row_count

    @property
    def offsets_tiles(self) -> tuple[tuple[float, float], ...]:
        """For each pair, the (x, y) offset of the right pixel from the left pixel, in tiles."""
        if self.shared_microlens:
            return ((0.0, 0.0),) * self.pairs
        return tuple(
            ((right[0] - left[0]) / self.tile[0], (right[1] - left[1]) / self.tile[1])
            for left, right in zip(self.left, self.right, strict=True)
        )

    def get_tile_slices(self, window: Window) -> tuple[slice, slice]:
        """Return the row and column slices of the tiles that cover `window`."""
        return window.get_cell_slices(*self.tile_counts, MIN_WINDOW_TILES)

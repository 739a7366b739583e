"""Reading a raw frame as a Bayer mosaic, and developing it into colour.

`develop` gives full quality through LibRaw. `develop_binned` is for video rate: it makes one pixel
from each 2x2 cell with lookup tables. Neither adjusts brightness, so frames stay comparable.
"""

import io
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.devices import Pixels
from pdaf_hw.layout import Layout
from pdaf_hw.sensor.raw_buffer import Lattice, RawFrame

Gains = tuple[float, float, float]
"""White-balance multipliers for red, green and blue."""
Region = tuple[int, int, int, int]
"""x, y, width and height in sensor pixels."""
RgbImage = NDArray[np.uint8]
"""sRGB, as [row, column, channel]."""
TiffTag = tuple[int, str, int, Any]
"""Code, `struct` type, count and value, as tifffile takes them."""

CELL_OFFSETS = ((0, 0), (1, 0), (0, 1), (1, 1))
"""The x and y of each letter of a Bayer pattern."""
NEIGHBOUR_OFFSETS = ((-2, 0), (2, 0), (0, -2), (0, 2))
GAIN_RANGE = (0.5, 3.0)
"""Bounds the error of the grey-world assumption on a scene of one colour."""
WHITE_BALANCE_SAMPLE_COUNT = 4096
SATURATION_FRACTION = 0.95
SRGB_GAMMA, SRGB_SLOPE = 2.4, 12.92
XYZ_TO_SRGB = np.array(
    [[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]]
)
RATIONAL_DENOMINATOR = 10_000
ORIENTATION_BY_ROTATION = {0: 1, 90: 6, 180: 3, 270: 8}
D65_ILLUMINANT = 21


@dataclass(frozen=True)
class BayerImage:
    """A mosaic of whole 2x2 cells, in digital numbers with the black level included."""

    pixels: Pixels
    pattern: str
    """The colours of one cell, row by row, such as RGGB."""
    black_level: int
    white_level: int

    def get_plane(self, index: int) -> Pixels:
        """Return a view of the pixels under letter `index` of the pattern."""
        x, y = CELL_OFFSETS[index]
        return self.pixels[y::2, x::2]

    def get_colour_planes(self) -> tuple[Pixels, Pixels, Pixels, Pixels]:
        """Return views of the red, first green, second green and blue planes."""
        pattern = self.pattern
        indices = pattern.index("R"), pattern.index("G"), pattern.rindex("G"), pattern.index("B")
        red, first_green, second_green, blue = map(self.get_plane, indices)
        return red, first_green, second_green, blue


def read_bayer(frame: RawFrame, region: Region | None = None, step: int = 1) -> BayerImage:
    """Copy every `step`th 2x2 cell of `region` (default: all), with the PD sites interpolated.

    The region's corner and size are rounded down to even numbers.
    """
    module = frame.module
    x, y, width, height = (value // 2 * 2 for value in region or (0, 0, *module.sensor))
    pitch = 2 * step
    cells = Lattice(x, y, pitch, pitch, -(-width // pitch), -(-height // pitch))
    planes = frame.read(
        [
            Lattice(x + offset_x, y + offset_y, pitch, pitch, cells.columns, cells.rows)
            for offset_x, offset_y in CELL_OFFSETS
        ]
    )
    pixels = np.empty((2 * cells.rows, 2 * cells.columns), np.uint16)
    image = BayerImage(pixels, frame.format.bayer, module.black_level, module.white_level)
    for index, plane in enumerate(planes):
        image.get_plane(index)[:] = plane
    if module.layout and not module.layout.shared_microlens:
        sites, neighbours, weights = _locate_pd_sites(module.layout, cells)
        flat = pixels.reshape(-1)
        flat[sites] = (flat[neighbours] * weights).sum(axis=0).round()
    return image


@lru_cache(maxsize=4)
def _locate_pd_sites(
    layout: Layout, cells: Lattice
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """Return the flat indices of the PD sites in the mosaic of `cells`, and their interpolation.

    That is, as [neighbour, site], the indices and weights of the imaging pixels of the same colour
    around each site. Sites that have no such neighbour are left out.
    """
    tile_mask = np.zeros(layout.tile[::-1], bool)
    for x, y in layout.left + layout.right:
        tile_mask[y, x] = True
    offsets_in_tile, is_tiled = [], []
    axes = (cells.x, cells.step_x, cells.columns), (cells.y, cells.step_y, cells.rows)
    for axis, (start, pitch, count) in enumerate(axes):
        positions = (start + pitch * np.arange(count)[:, None] + (0, 1)).ravel()
        tile_index, offset = np.divmod(positions - layout.origin[axis], layout.tile[axis])
        offsets_in_tile.append(offset)
        is_tiled.append((tile_index >= 0) & (tile_index < layout.tile_counts[axis]))
    is_site = tile_mask[offsets_in_tile[1]][:, offsets_in_tile[0]]
    is_site &= is_tiled[0]
    is_site &= is_tiled[1][:, None]

    rows, columns = np.nonzero(is_site)
    is_imaging = np.pad(~is_site, 2)
    is_usable = np.stack([is_imaging[rows + 2 + y, columns + 2 + x] for x, y in NEIGHBOUR_OFFSETS])
    row_length = is_site.shape[1]
    sites = rows * row_length + columns
    neighbours = sites + is_usable * np.array([[y * row_length + x] for x, y in NEIGHBOUR_OFFSETS])
    counts = is_usable.sum(axis=0)
    has_neighbour = counts > 0
    weights = (is_usable[:, has_neighbour] / counts[has_neighbour]).astype(np.float32)
    return sites[has_neighbour], neighbours[:, has_neighbour], weights


def estimate_white_balance(image: BayerImage) -> Gains:
    """Return the gains that make the mean of the unsaturated cells grey. Green's is 1."""
    step = max(round((image.pixels.size / 4 / WHITE_BALANCE_SAMPLE_COUNT) ** 0.5), 1)
    samples = np.stack([plane[::step, ::step].ravel() for plane in image.get_colour_planes()])
    signal = samples.astype(np.float64) - image.black_level
    is_unsaturated = signal.max(axis=0) < SATURATION_FRACTION * (
        image.white_level - image.black_level
    )
    red, first_green, second_green, blue = signal[:, is_unsaturated].sum(axis=1)
    green = (first_green + second_green) / 2
    if min(red, green, blue) <= 0:
        return 1.0, 1.0, 1.0
    red_gain, blue_gain = np.clip((green / red, green / blue), *GAIN_RANGE).tolist()
    return red_gain, 1.0, blue_gain


def _make_linear_table(image: BayerImage, gain: float) -> NDArray[np.float32]:
    """Return the linear intensity, 0 to 1, of each digital number up to the white level."""
    signal = np.arange(image.white_level + 1, dtype=np.float32) - image.black_level
    intensity = np.clip(signal * (gain / (image.white_level - image.black_level)), 0, 1)
    return intensity.astype(np.float32)


def _make_srgb_table(image: BayerImage, gain: float) -> NDArray[np.uint8]:
    linear = _make_linear_table(image, gain)
    encoded = np.where(
        linear < 0.0031308, SRGB_SLOPE * linear, 1.055 * linear ** (1 / SRGB_GAMMA) - 0.055
    )
    return np.rint(255 * encoded).astype(np.uint8)


def _bin_with_tables(image: BayerImage, tables: list[NDArray[Any]]) -> NDArray[Any]:
    red, first_green, second_green, blue = image.get_colour_planes()
    green_sum = first_green.astype(np.uint32) + second_green
    planes: list[NDArray[Any]] = [red, green_sum >> 1, blue]
    channels = zip(tables, planes, strict=True)
    return np.stack([table.take(plane, mode="clip") for table, plane in channels], axis=-1)


def bin_linear(image: BayerImage, gains: Gains | None = None) -> NDArray[np.float32]:
    """Return linear RGB from 0 to 1, one pixel for each cell. `gains` default to grey world."""
    gains = gains or estimate_white_balance(image)
    return _bin_with_tables(image, [_make_linear_table(image, gain) for gain in gains])


def develop_binned(image: BayerImage, gains: Gains | None = None) -> RgbImage:
    """Return sRGB, one pixel for each cell. `gains` default to grey world."""
    gains = gains or estimate_white_balance(image)
    return _bin_with_tables(image, [_make_srgb_table(image, gain) for gain in gains])


def convert_mosaic_to_srgb(image: BayerImage, gains: Gains) -> NDArray[np.uint8]:
    """Return the mosaic white-balanced and sRGB-encoded, for another program to demosaic."""
    mosaic = np.empty(image.pixels.shape, np.uint8)
    for index, (x, y) in enumerate(CELL_OFFSETS):
        table = _make_srgb_table(image, gains["RGB".index(image.pattern[index])])
        mosaic[y::2, x::2] = table.take(image.get_plane(index), mode="clip")
    return mosaic


def _to_rationals(values: Any) -> list[int]:
    numerators = np.rint(np.ravel(values) * RATIONAL_DENOMINATOR).astype(int).tolist()
    return [part for numerator in numerators for part in (numerator, RATIONAL_DENOMINATOR)]


def encode_dng(
    image: BayerImage,
    gains: Gains,
    model: str = "pdaf",
    rotation_degrees: int = 0,
    extra_tags: tuple[TiffTag, ...] = (),
) -> bytes:
    """Return an uncompressed DNG file. `rotation_degrees` (clockwise) sets its orientation tag.

    No colour calibration is known, so the matrix takes the white-balanced channels for sRGB's.
    """
    import tifffile

    neutral = 1 / np.array(gains)
    tags: list[TiffTag] = [
        (271, "s", 0, "pdaf"),  # Make
        (272, "s", 0, model),  # Model
        (274, "H", 1, ORIENTATION_BY_ROTATION[rotation_degrees]),  # Orientation
        (33421, "H", 2, (2, 2)),  # CFARepeatPatternDim
        (33422, "B", 4, ["RGB".index(letter) for letter in image.pattern]),  # CFAPattern
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50707, "B", 4, (1, 1, 0, 0)),  # DNGBackwardVersion
        (50708, "s", 0, f"pdaf {model}"),  # UniqueCameraModel
        (50714, "H", 1, image.black_level),  # BlackLevel
        (50717, "H", 1, image.white_level),  # WhiteLevel
        (50721, "2i", 9, _to_rationals(neutral[:, None] * XYZ_TO_SRGB)),  # ColorMatrix1
        (50728, "2I", 3, _to_rationals(neutral)),  # AsShotNeutral
        (50778, "H", 1, D65_ILLUMINANT),  # CalibrationIlluminant1
        *extra_tags,
    ]
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        image.pixels,
        photometric="cfa",
        subfiletype=0,
        software="pdaf",
        metadata=None,
        extratags=[(*tag, True) for tag in tags],
    )
    return file.getvalue()


def develop(image: BayerImage, gains: Gains | None = None, linear: bool = False) -> NDArray[Any]:
    """Return full-size RGB through LibRaw: 8-bit sRGB, or 16-bit linear if `linear`.

    `gains` default to grey world. LibRaw needs at least 22 pixels on each side.
    """
    import rawpy

    with rawpy.imread(io.BytesIO(encode_dng(image, gains or estimate_white_balance(image)))) as raw:
        rgb: NDArray[Any] = raw.postprocess(
            demosaic_algorithm=rawpy.DemosaicAlgorithm.PPG,
            use_camera_wb=True,
            no_auto_bright=True,
            adjust_maximum_thr=0,
            gamma=(1, 1) if linear else (SRGB_GAMMA, SRGB_SLOPE),
            output_bps=16 if linear else 8,
        )
    return rgb

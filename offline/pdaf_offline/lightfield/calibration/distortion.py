"""Radial lens distortion, measured from images of a flat chessboard.

An ideal point at radius r from the distortion centre is imaged at r * (1 + k1 r^2 + k2 r^4), with
r in half-diagonals. The fit makes the undistorted corners a homography of the board.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy.optimize import least_squares

from pdaf_hw.errors import InputError
from pdaf_hw.storage.image_io import IMAGE_SUFFIXES, convert_to_grey, read_image
from pdaf_offline.lightfield.light_field import MAX_VIEW_COUNT, Array, LightField
from pdaf_offline.lightfield.parallel import map_in_threads
from pdaf_offline.lightfield.storage.readers import MAX_IMAGE_PIXELS
from pdaf_offline.lightfield.storage.view_filenames import list_views

MIN_CHART_CORNERS = (4, 4)
MIN_CHART_RADIUS = 0.5
"""The radius, in half-diagonals, that the corners must reach."""
MAX_RESIDUAL_PX = 1.0
INVERSION_STEPS = 20
PRIOR_WEIGHTS = (0.01, 0.5, 1.0, 1.0)
"""Residual pixels for a unit of k1, k2 and the centre's offset, which bound unobservable terms."""


@dataclass(frozen=True)
class RadialDistortion:
    """Positions are complex numbers x + iy, in pixels."""

    k1: float
    k2: float
    centre_px: complex
    half_diagonal_px: float

    def distort_points(self, ideal: Array) -> Array:
        """Return where the lens images the points `ideal`."""
        return np.asarray(self.centre_px + (ideal - self.centre_px) * self._compute_factor(ideal))

    def undistort_points(self, imaged: Array) -> Array:
        """Invert `distort_points` by fixed-point iteration."""
        ideal = imaged
        for _ in range(INVERSION_STEPS):
            ideal = self.centre_px + (imaged - self.centre_px) * (1 / self._compute_factor(ideal))
        return ideal

    def _compute_factor(self, ideal: Array) -> Array:
        squared_radius = (np.abs(ideal - self.centre_px) / self.half_diagonal_px) ** 2
        return np.asarray(1 + squared_radius * (self.k1 + self.k2 * squared_radius))


def measure_chart_distortion(chart: Path, field: LightField) -> list[RadialDistortion]:
    """Return the distortion of each of `field`'s views, which are in the order of their files.

    A `chart` directory with one image for each view gives each camera its own distortion. Any
    other number of images gives one for all. Raises `InputError` if a chessboard is unusable.
    """
    size = field.bounds.width, field.bounds.height
    paths = [chart]
    if chart.is_dir():
        paths = [
            path
            for path in sorted(chart.iterdir())
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
        ]
    if not 0 < len(paths) <= MAX_VIEW_COUNT:
        raise InputError(f"{chart} must have 1 to {MAX_VIEW_COUNT} images, got {len(paths)}")
    is_per_view = len(paths) == len(field.views)
    if is_per_view:
        paths = list_views(chart)[0]
        if len(paths) != len(field.views):
            raise InputError(f"the images in {chart} must be named like the views")
    boards = map_in_threads(lambda path: _find_chessboard(path, size), paths)
    if is_per_view:
        return [
            _fit_distortion([board], size, path) for board, path in zip(boards, paths, strict=True)
        ]
    return [_fit_distortion(boards, size, chart)] * len(field.views)


def _find_chessboard(path: Path, size: tuple[int, int]) -> Array:
    """Return the inner corners as complex [row, column]."""
    grey = convert_to_grey(read_image(path, MAX_IMAGE_PIXELS)).astype(np.float32)
    if grey.shape[::-1] != size:
        raise InputError(
            f"{path} is {grey.shape[1]}x{grey.shape[0]}, but the views are {size[0]}x{size[1]}"
        )
    image = (grey * (255 / max(float(grey.max()), 1e-6))).astype(np.uint8)
    flags = cv2.CALIB_CB_LARGER | cv2.CALIB_CB_ACCURACY | cv2.CALIB_CB_EXHAUSTIVE
    is_found, corners, cells = cv2.findChessboardCornersSBWithMeta(image, MIN_CHART_CORNERS, flags)
    if not is_found:
        raise InputError(f"{path} shows no chessboard of at least 5x5 squares")
    return np.asarray(corners.reshape(*cells.shape, 2) @ (1, 1j))


def _fit_distortion(boards: Sequence[Array], size: tuple[int, int], path: Path) -> RadialDistortion:
    image_centre = complex(size[0] - 1, size[1] - 1) / 2
    radius_px = abs(image_centre)
    if max(np.abs(board - image_centre).max() for board in boards) < MIN_CHART_RADIUS * radius_px:
        raise InputError(f"the chessboard in {path} is too small", "make it fill the image")

    def make_distortion(parameters: Array) -> RadialDistortion:
        k1, k2, x, y = parameters.tolist()
        return RadialDistortion(k1, k2, image_centre + complex(x, y) * radius_px, radius_px)

    def compute_residuals(parameters: Array) -> Array:
        distortion, residuals = make_distortion(parameters), [parameters * PRIOR_WEIGHTS]
        for board in boards:
            ideal = distortion.undistort_points(board.ravel())
            errors = distortion.distort_points(_fit_homography(ideal, board.shape)) - board.ravel()
            residuals += [errors.real, errors.imag]
        return np.concatenate(residuals)

    solution = least_squares(compute_residuals, np.zeros(4), bounds=(-0.6, 0.6))
    residual_px = np.sqrt(np.mean(solution.fun[4:] ** 2))
    if residual_px > MAX_RESIDUAL_PX:
        raise InputError(
            f"the chessboard in {path} is {residual_px:.1f} px from a radial model",
            "use a flat chart, and a lens that is not a fisheye",
        )
    return make_distortion(solution.x)


def _fit_homography(points: Array, shape: tuple[int, ...]) -> Array:
    """Return the nearest projection of a regular grid of `shape` to the complex `points`."""
    rows, columns = np.indices(shape).reshape(2, -1)
    grid = np.stack([columns, rows, np.ones_like(rows)], axis=1)
    # points * (1 + g * column + h * row) = a * column + b * row + c, with g and h real.
    design = np.hstack([grid, 1j * grid, -points[:, None] * grid[:, :2]])
    targets = np.concatenate([points.real, points.imag])
    solution = np.linalg.lstsq(np.vstack([design.real, design.imag]), targets, rcond=None)[0]
    return np.asarray(design[:, :6] @ solution[:6] / (1 + grid[:, :2] @ solution[6:]))

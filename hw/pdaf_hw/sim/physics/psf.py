"""Thin-lens defocus blur.

A kernel is the pupil, weighted by a pixel's angular response, and scaled by the signed blur radius.
A texture is filtered once with the kernels of a fixed list of radii; any defocus, even one that
varies per pixel, is then an interpolation between two slices of that stack. Wide kernels use
coarser taps on a smoothed copy, and are shrunk to keep their true variance.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from threading import Lock

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

from pdaf_hw.sim.scene import Plane

HALF_TAPS = 6
TAPS = 2 * HALF_TAPS + 1
LEVEL_COUNT = 5
_FINE_RADII = (0.2, 0.4, 0.7, 1.0, 1.4, 1.9, 2.5, 3.2, 3.9, 4.5)
_SLICES = [(radius, 0) for radius in _FINE_RADII] + [
    (radius * 2**level, level) for level in range(1, LEVEL_COUNT) for radius in (2.8, 3.6, 4.5)
]
RADII = np.array([-r for r, _ in _SLICES[::-1]] + [0] + [r for r, _ in _SLICES])
"""The signed blur radius of each slice, in texels."""
SLICE_LEVELS = np.array([n for _, n in _SLICES[::-1]] + [0] + [n for _, n in _SLICES])
"""The pyramid level that each slice filters."""
_SLICE_INDICES = np.arange(len(RADII))

_SPIRAL = np.arange(300) + 0.5
_DISC = np.sqrt(_SPIRAL / len(_SPIRAL)) * np.exp(2.399963j * _SPIRAL)
DISC_POINTS = np.concatenate([_DISC, -_DISC])


@dataclass(frozen=True)
class Pupil:
    """A pixel's sensitivity over the aperture. With a `steepness` of 0, it is uniform."""

    aspect: float = 1.0
    steepness: float = 0.0
    split_offset: float = 0.0
    split_angle: float = 0.0

    @property
    def weights(self) -> NDArray[np.float64]:
        x = (DISC_POINTS * np.exp(-1j * self.split_angle)).real - self.split_offset
        sensitivity: NDArray[np.float64] = 1 / (1 + np.exp(-self.steepness * x))
        sensitivity /= sensitivity.sum()
        return sensitivity

    @property
    def points(self) -> NDArray[np.complex128]:
        points: NDArray[np.complex128] = DISC_POINTS.real + 1j * self.aspect * DISC_POINTS.imag
        return points

    @property
    def centroid(self) -> complex:
        return complex(self.weights @ self.points)

    @cached_property
    def edge_responses(self) -> list[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """For x and then y: sorted coordinates in radii, and the cumulative weight at each."""
        weights, axes = self.weights, (self.points.real, self.points.imag)
        return [(np.sort(axis), weights[np.argsort(axis)].cumsum()) for axis in axes]


@lru_cache(maxsize=64)
def make_split_pupils(
    separation: float, aspect: float, offset: float, angle: float
) -> tuple[Pupil, Pupil]:
    """Return left and right pupils whose centroids lie `separation` radii apart."""

    def make_pair(steepness: float) -> tuple[Pupil, Pupil]:
        return Pupil(aspect, -steepness, offset, angle), Pupil(aspect, steepness, offset, angle)

    steepnesses = np.geomspace(0.3, 30, 24)
    gaps = [(right.centroid - left.centroid).real for left, right in map(make_pair, steepnesses)]
    return make_pair(float(np.interp(separation, gaps, steepnesses)))


@lru_cache(maxsize=256)
def compute_kernels(pupil: Pupil, level: int, subtexel: complex) -> Plane:
    """Return the taps of each slice at `level`, for a pixel `subtexel` off the texel grid."""
    spacing = 2**level
    radii = RADII[level == SLICE_LEVELS, None]
    weights, offsets = pupil.weights, pupil.points - pupil.centroid
    # The spline's variance at level 0 models the lens at best focus; the excess is subtracted.
    excess = (spacing**2 - 1) * (1 / 4 + 1 / 6)
    variance = np.maximum(radii**2 * (weights @ np.abs(offsets) ** 2) / 2, 1e-9)
    points = radii * (pupil.centroid + offsets * np.sqrt(1 - excess / variance))
    points = (subtexel - points) / spacing

    def compute_spline_weights(positions: NDArray[np.float64]) -> Plane:
        gap = np.abs(positions[..., None] - np.arange(-HALF_TAPS, HALF_TAPS + 1)).astype(np.float32)
        return np.where(gap < 0.5, 0.75 - gap**2, np.maximum(1.5 - gap, 0) ** 2 / 2)

    vertical = compute_spline_weights(points.imag) * weights[:, None].astype(np.float32)
    taps = vertical.transpose(0, 2, 1) @ compute_spline_weights(points.real)
    taps = taps.reshape(len(radii), -1)
    normalised: Plane = taps / taps.sum(axis=1, keepdims=True)
    return normalised


def get_slice_position(radius_texels: ArrayLike) -> NDArray[np.float64]:
    """Return the fractional slice index of each radius."""
    position = np.interp(radius_texels, RADII, _SLICE_INDICES)  # type: ignore[arg-type]
    return np.minimum(position, len(RADII) - 1.001)


class Pyramid:
    """Successively smoothed copies of a plane at full resolution, mirrored at their edges."""

    def __init__(self, plane: Plane):
        self._levels = [plane]
        self._lock = Lock()

    def get_patches(self, level: int, rows: range, columns: range) -> Plane:
        """Return the taps around each texel, as [tap row, tap column, row, column]."""
        with self._lock:
            while len(self._levels) <= level:
                step = 2 ** (len(self._levels) - 1)
                plane = np.pad(self._levels[-1], step, mode="symmetric")
                plane = plane[: -2 * step] + plane[2 * step :] + 2 * plane[step:-step]
                plane = plane[:, : -2 * step] + plane[:, 2 * step :] + 2 * plane[:, step:-step]
                self._levels.append(plane / 16)
        spacing = 2**level
        area = slice_with_reflection(
            self._levels[level],
            range(rows[0] - HALF_TAPS * spacing, rows[-1] + HALF_TAPS * spacing + 1),
            range(columns[0] - HALF_TAPS * spacing, columns[-1] + HALF_TAPS * spacing + 1),
        )
        return as_strided(
            area,
            (TAPS, TAPS, len(rows), len(columns)),
            np.array(area.strides * 2) * [spacing, spacing, rows.step, columns.step],
        )


def slice_with_reflection(plane: Plane, rows: range, columns: range) -> Plane:
    """Return `plane[rows, columns]`, mirrored where the ranges exceed its edges."""
    height, width = plane.shape
    top, left = max(-rows[0], 0), max(-columns[0], 0)
    margins = (top, max(rows[-1] + 1 - height, 0)), (left, max(columns[-1] + 1 - width, 0))
    padded = np.pad(plane, margins, mode="symmetric") if np.any(margins) else plane
    return padded[
        rows[0] + top : rows[-1] + top + 1 : rows.step,
        columns[0] + left : columns[-1] + left + 1 : columns.step,
    ]


class BlurStack:
    """One plane's blur at a fixed lattice of texels. Slices are computed on demand."""

    def __init__(
        self, pyramid: Pyramid, pupil: Pupil, rows: range, columns: range, subtexel: complex
    ):
        self._pyramid, self._pupil, self._subtexel = pyramid, pupil, subtexel
        self._rows, self._columns = rows, columns
        self._slices = np.empty((len(RADII), len(rows), len(columns)), np.float32)
        self._computed_levels: set[int] = set()

    def interpolate(self, radius_texels: ArrayLike) -> Plane:
        """Return the blur at one radius, one for each row as [row, 1], or one for each pixel."""
        position = get_slice_position(radius_texels)
        index = position.astype(np.intp)
        levels = set(SLICE_LEVELS[index.min() : index.max() + 2].tolist())
        for level in levels - self._computed_levels:
            self._compute_level(level)
        if not index.ndim:
            low, high = self._slices[index], self._slices[index + 1]
        elif index.shape[1] == 1:
            rows = np.arange(len(index))
            low, high = self._slices[index[:, 0], rows], self._slices[index[:, 0] + 1, rows]
        else:
            flat_index = index * index.size + np.arange(index.size).reshape(index.shape)
            low, high = self._slices.take(flat_index), self._slices.take(flat_index + index.size)
        blend: Plane = low + (high - low) * (position - index).astype(np.float32)
        return blend

    def _compute_level(self, level: int) -> None:
        taps = compute_kernels(self._pupil, level, self._subtexel)
        patches = self._pyramid.get_patches(level, self._rows, self._columns)
        band = max(1024 // len(self._columns), 1)  # keeps each product in the cache
        indices = np.flatnonzero(level == SLICE_LEVELS)
        for top in range(0, len(self._rows), band):
            blurred = taps @ patches[:, :, top : top + band].reshape(TAPS * TAPS, -1)
            self._slices[indices, top : top + band] = blurred.reshape(
                len(taps), -1, len(self._columns)
            )
        self._computed_levels.add(level)


class PeriodicBlurStack:
    """A periodic texture's blur at every texel, so that it can be sampled at any shift and scale.

    It has the kernels of `BlurStack`. Each slice is computed on demand with one inverse FFT.
    """

    def __init__(
        self,
        spectrum: NDArray[np.complex64],
        shape: tuple[int, int],
        pupil: Pupil,
        subtexel: complex,
    ):
        self._spectrum, self._pupil, self._subtexel = spectrum, pupil, subtexel
        self._slices = np.empty((len(RADII), *shape), np.float32)
        self._computed_indices: set[int] = set()

    def sample_slices(
        self, indices: NDArray[np.intp], rows: NDArray[np.intp], columns: NDArray[np.intp]
    ) -> Plane:
        """Return `slices[indices[i], rows[i], columns[j]]` as [i, j]. Coordinates wrap around."""
        for index in set(indices.tolist()) - self._computed_indices:
            self._compute_slice(index)
        _, height, width = self._slices.shape
        row_starts = (indices * height + rows % height) * width
        samples: Plane = self._slices.take(row_starts[:, None] + columns % width)
        return samples

    def _compute_slice(self, index: int) -> None:
        level, (_, height, width) = int(SLICE_LEVELS[index]), self._slices.shape
        taps = compute_kernels(self._pupil, level, self._subtexel)
        kernel = taps[np.count_nonzero(SLICE_LEVELS[:index] == level)].reshape(TAPS, TAPS)

        def compute_tap_responses(frequencies: NDArray[np.floating]) -> NDArray[np.complex64]:
            angles: np.ndarray = np.pi * frequencies[:, None] * 2 ** np.arange(level)
            smoothing = np.cos(angles).prod(axis=1)
            offsets = np.arange(-HALF_TAPS, HALF_TAPS + 1) * 2**level
            responses = np.exp(2j * np.pi * frequencies[:, None] * offsets)
            return np.asarray(responses * smoothing[:, None] ** 2, np.complex64)

        transfer = (
            compute_tap_responses(np.fft.fftfreq(height))
            @ kernel
            @ compute_tap_responses(np.fft.rfftfreq(width)).T
        )
        self._slices[index] = np.fft.irfft2(self._spectrum * transfer, (height, width))
        self._computed_indices.add(index)

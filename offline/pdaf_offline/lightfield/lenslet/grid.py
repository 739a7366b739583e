"""The lattice of lenslet centres, measured from the image's spectrum.

A lattice gives spectral peaks at its reciprocal vectors. Two fundamental peaks give the pitch,
rotation and layout, and their phases give the position of the centres. Each frequency is refined
on successively larger crops, so its final precision is that of the whole image.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import scipy.fft

from pdaf_offline.lightfield.light_field import MIN_VIEW_SIDE, Array, Floats

MIN_PITCH_PX = 4.5
SEARCH_SIDE_PX = 1536
MIN_PROMINENCE = 10.0
"""The ratio of a lattice peak to the median amplitude around it."""
MIN_MODULATION = 0.02
"""A lattice peak's amplitude, as a fraction of the mean level."""
MIN_FUNDAMENTAL_RATIO = 0.4
MAX_PEAK_COUNT = 60
MAX_PITCH_ANISOTROPY = 0.04
MAX_ANGLE_ERROR_DEGREES = 3.0
MAX_BLOCK_DRIFT_PX = 0.3
MAX_BLOCK_OFFSET_PX = 0.75


@dataclass(frozen=True)
class LensletGrid:
    """Centres lie at `origin + i * first_step + j * second_step`, as x + iy in sensor pixels.

    `first_step` is the lattice vector nearest to an image axis. `second_step` is 90 degrees from
    it, or 60 degrees in a hexagonal lattice. `origin` is the centre nearest the image's middle.
    """

    origin: complex
    first_step: complex
    second_step: complex

    @property
    def pitch_px(self) -> float:
        return (abs(self.first_step) + abs(self.second_step)) / 2

    @property
    def is_hexagonal(self) -> bool:
        return (self.second_step / self.first_step).real > 0.25

    @property
    def is_transposed(self) -> bool:
        """The straight lines of lenslets are columns, not rows."""
        return abs(self.first_step.imag) > abs(self.first_step.real)

    @property
    def rotation_degrees(self) -> float:
        """Clockwise from the nearest image axis."""
        return float(np.angle(self.first_step / (1j if self.is_transposed else 1), deg=True))

    @property
    def matrix(self) -> Array:
        """The 2x3 affine map from lattice coordinates to pixels."""
        columns = np.array([self.first_step, self.second_step, self.origin])
        return np.stack([columns.real, columns.imag])

    def get_aligned_block(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """Return the block size if the lenslets tile an image of `shape` in whole pixels."""
        side = round(self.pitch_px)
        error_px = max(abs(self.first_step - side), abs(self.second_step - 1j * side))
        offsets_px = (np.array([self.origin.real, self.origin.imag]) + 0.5) % side - side / 2
        is_aligned = (
            shape[0] % side == shape[1] % side == 0
            and error_px * max(shape[:2]) / side / 2 < MAX_BLOCK_DRIFT_PX
            and np.abs(offsets_px).max() < MAX_BLOCK_OFFSET_PX
        )
        return (side, side) if is_aligned else None


def crop_centre(image: Array, side_px: int) -> tuple[Array, complex]:
    """Return the central square of at most `side_px`, and its corner as x + iy."""
    top, left = (max(length - side_px, 0) // 2 for length in image.shape[:2])
    return image[top : top + side_px, left : left + side_px], complex(left, top)


def estimate_lenslet_grid(image: Floats) -> LensletGrid | None:
    """Return the square or hexagonal lattice of bright micro-images in `image` [y, x], or None."""
    frequencies = _find_fundamental_frequencies(image)
    if frequencies is None:
        return None
    side_px = SEARCH_SIDE_PX // 2
    while True:
        side_px *= 2
        crop = crop_centre(image, side_px)[0]
        peaks = [_refine_frequency(crop, frequency) for frequency in frequencies]
        frequencies = [frequency for frequency, _ in peaks]
        if side_px >= max(image.shape):
            break
    reciprocal = np.array([[frequency.real, frequency.imag] for frequency in frequencies])
    first, second = np.array([1, 1j]) @ np.linalg.inv(reciprocal)
    middle = complex(image.shape[1] - 1, image.shape[0] - 1) / 2
    origin = middle - (peaks[0][1] * first + peaks[1][1] * second) / (2 * np.pi)
    vectors = [
        sign * step for step in (first, second, first + second, first - second) for sign in (1, -1)
    ]
    vectors = [step for step in vectors if abs(step) < 1.2 * abs(first)]
    first_step = max(vectors, key=lambda step: max(step.real, step.imag * 0.9999) / abs(step))
    if len(vectors) == 4:
        first_step = max(vectors, key=lambda step: step.real)
    # Columns of lenslets are handled as the transpose of rows, which reverses the angle's sign.
    sense = -1 if abs(first_step.imag) > abs(first_step.real) else 1
    target = first_step * np.exp(1j * sense * np.radians(75))
    second_step = min(vectors, key=lambda step: abs(step - target))
    return LensletGrid(complex(origin), complex(first_step), complex(second_step))


def _find_fundamental_frequencies(image: Floats) -> list[complex] | None:
    """Return the lowest strong pair of equal frequencies 60 or 90 degrees apart, in cycles/px."""
    crop = crop_centre(image, SEARCH_SIDE_PX)[0]
    height, width = crop.shape
    if min(height, width) < MIN_VIEW_SIDE * MIN_PITCH_PX or not crop.mean() > 0:
        return None
    window = np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)
    spectrum = np.abs(scipy.fft.fftshift(scipy.fft.fft2((crop - crop.mean()) * window)))
    spectrum /= (crop * window).sum() / 2
    rows, columns = np.nonzero(
        (spectrum == cv2.dilate(spectrum, np.ones((5, 5), np.uint8))) & (spectrum > MIN_MODULATION)
    )
    peaks = []
    for index in np.argsort(-spectrum[rows, columns])[: 10 * MAX_PEAK_COUNT]:
        row, column = rows[index], columns[index]
        frequency = complex((column - width // 2) / width, (row - height // 2) / height)
        # Each peak has a complex conjugate; a half-plane at an arbitrary angle keeps one of them.
        is_in_band = (MIN_VIEW_SIDE - 1) / min(image.shape) < abs(frequency) < 1.16 / MIN_PITCH_PX
        if is_in_band and (frequency * np.exp(0.3j)).imag > 0:
            background = np.median(
                spectrum[max(row - 8, 0) : row + 9, max(column - 8, 0) : column + 9]
            )
            if spectrum[row, column] > MIN_PROMINENCE * background:
                peaks.append((spectrum[row, column], frequency))
    strong = [
        frequency
        for amplitude, frequency in peaks[:MAX_PEAK_COUNT]
        if amplitude >= MIN_FUNDAMENTAL_RATIO * peaks[0][0]
    ]
    strong.sort(key=abs)
    for index, first in enumerate(strong):
        bin_error = 1 / (min(height, width) * abs(first))
        for second in strong[index + 1 :]:
            angle = abs(np.angle(second / first, deg=True))
            angle_error = min(abs(angle - expected) for expected in (60, 90, 120))
            if (
                abs(second / first) - 1 < MAX_PITCH_ANISOTROPY + bin_error
                and angle_error < MAX_ANGLE_ERROR_DEGREES + np.degrees(bin_error)
            ):
                return [first, second]
    return None


def _refine_frequency(image: Floats, frequency: complex) -> tuple[complex, float]:
    """Return the spectral peak near `frequency`, and its phase at the middle of the image."""
    height, width = image.shape

    def make_kernels(length: int, centre: float, spacing_bins: float) -> Array:
        positions = np.arange(length) - (length - 1) / 2
        frequencies = centre + np.array([-1, 0, 1]) * spacing_bins / length
        kernels = np.exp(-2j * np.pi * positions[:, None] * frequencies)
        return np.asarray(kernels * np.hanning(length)[:, None], np.complex64)

    def locate_vertex(amplitudes: Array) -> float:
        before, peak, after = np.log(np.abs(amplitudes) + 1e-20)
        return float(np.clip((after - before) / (2 * max(2 * peak - before - after, 1e-9)), -1, 1))

    for spacing_bins in (0.7, 0.5, 0.5, 0.0):
        # A real product with interleaved real and imaginary parts avoids a complex image copy.
        kernels = make_kernels(width, frequency.real, spacing_bins).view(np.float32)
        row_sums = (image @ kernels).view(np.complex64)
        amplitudes = make_kernels(height, frequency.imag, spacing_bins).T @ row_sums
        frequency += spacing_bins * complex(
            locate_vertex(amplitudes[1]) / width, locate_vertex(amplitudes[:, 1]) / height
        )
    return frequency, float(np.angle(amplitudes[1, 1]))

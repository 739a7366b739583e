"""Compiled: from PD pixels to the shift and the actor's features.

`estimator.py` states the method, and `tables.py` builds the constant tables. A *sample* is one
filtered row of one pair. Samples are the fastest axis of every array, padded with zeros to a
multiple of 8, so that the inner loops vectorise at any SIMD width.
"""

from typing import TYPE_CHECKING

import cython
import numpy as np

if TYPE_CHECKING:
    from pdaf_models.phase.tables import RowFilter, SegmentTransform, SpectralWeighting

if not cython.compiled:
    from math import atan2, cbrt, ceil, cos, erf, exp, fabs, floor, isfinite, log, sin, sqrt

    from pdaf_models.kernel_support import (
        Float32,
        FloatBlock,
        Floats,
        Index,
        Integers,
        Words,
        advance,
        allocate_floats,
        view_floats,
        view_integers,
        view_words,
    )

NOISE_COHERENCE_FACTOR = cython.declare(cython.double, 2)
"""Squared coherence up to this multiple of its mean for noise is not evidence."""
MAX_EVIDENCE = cython.declare(cython.double, 100)
EVIDENCE_SCALE = cython.declare(cython.double, 25)
"""The evidence at which the probability of a true peak is 1 - 1/e."""
MODEL_ERROR = cython.declare(cython.double, 0.05)
"""Bounds the weight of a noise-free frequency: the two PSFs differ by more than a shift."""
TOLERANCE_COLUMNS = cython.declare(cython.double, 0.25)
TOLERANCE_FRACTION = cython.declare(cython.double, 0.2)


@cython.final
@cython.cclass
class PixelRows:
    """A C-contiguous uint16 or float32 array, as rows of its last axis."""

    is_float: cython.bint
    floats: Floats
    words: Words
    width: Index
    plane_height: Index
    origin: Index
    """The index of the pixel at x = 0, y = 0."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_pixel(self, y: Index, x: Index) -> Float32:
        index: Index = self.origin + y * self.width + x
        return float(self.floats[index] if self.is_float else self.words[index])

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def add_row(self, sums: Floats, y: Index, weight: Float32, count: Index) -> cython.void:
        start: Index = self.origin + y * self.width
        if self.is_float:
            _add_scaled(sums, advance(self.floats, start), weight, count)
        else:
            words: Words = self.words
            for x in range(count):
                sums[x] += weight * words[start + x]


@cython.final
@cython.cclass
class PixelCorrection:
    """The black level, gain maps and dead pixels of a whole sensor, in tile coordinates.

    The gain of a side is the matrix product of `gain_row_weights`, as [tile row, map row], and
    `gain_rows`, as [side, map row, tile column]; with no map rows it is 1. `dead_pixels` has the
    rows (side, pair, tile column), and those of tile row y start at `dead_offsets[y]`.
    """

    arrays: object
    black_level: Float32
    signal_range: float
    row_count: Index
    column_count: Index
    map_row_count: Index
    gain_row_weights: Floats
    gain_rows: Floats
    dead_offsets: Integers
    dead_pixels: Integers

    def __init__(
        self,
        black_level: float,
        white_level: float,
        gain_row_weights: np.ndarray,
        gain_rows: np.ndarray,
        dead_offsets: np.ndarray,
        dead_pixels: np.ndarray,
    ):
        self.arrays = gain_row_weights, gain_rows, dead_offsets, dead_pixels
        self.black_level, self.signal_range = black_level, white_level - black_level
        self.row_count, self.map_row_count = gain_row_weights.shape
        self.column_count = gain_rows.shape[2]
        self.gain_row_weights = view_floats(gain_row_weights, self.row_count * self.map_row_count)
        self.gain_rows = view_floats(gain_rows, 2 * self.map_row_count * self.column_count)
        self.dead_offsets = view_integers(dead_offsets, self.row_count + 1)
        self.dead_pixels = view_integers(dead_pixels, 3 * dead_offsets.max())

    @cython.cfunc
    @cython.exceptval(check=False)
    def correct_row(
        self, side: Index, row: Index, column: Index, line: Floats, gains: Floats, count: Index
    ) -> float:
        """Subtract black from `line` and apply the gain map. Returns the sum of the gains."""
        black_level: Float32 = self.black_level
        if not self.map_row_count:
            for x in range(count):
                line[x] -= black_level
            return count
        _fill_zeros(gains, count)
        for map_row in range(self.map_row_count):
            weight: Float32 = self.gain_row_weights[row * self.map_row_count + map_row]
            if weight:
                start: Index = (side * self.map_row_count + map_row) * self.column_count + column
                _add_scaled(gains, advance(self.gain_rows, start), weight, count)
        for x in range(count):
            line[x] = (line[x] - black_level) * gains[x]
        return _compute_sum(gains, count)


@cython.final
@cython.cclass
class Spectrum:
    """The transformed segments of both sides, their totals, and the correlation's peak."""

    arena: list[object]
    real: Floats
    imaginary: Floats
    """As [side, frequency, segment, sample]."""
    frequency_step: Index
    side_step: Index
    cross_real: Floats
    cross_imaginary: Floats
    """Left times conjugate right, at each frequency."""
    power: Floats
    """The geometric mean of the powers of the two sides, at each frequency."""
    weights: Floats
    lag: float
    lag_error: float
    """In plane columns."""
    peak_probability: float
    """That the peak is not noise."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def sum_products(self, frequency: Index) -> cython.void:
        real: Floats = advance(self.real, frequency * self.frequency_step)
        imaginary: Floats = advance(self.imaginary, frequency * self.frequency_step)
        right: Index = self.side_step
        cross_real: Float32 = 0
        cross_imaginary: Float32 = 0
        left_power: Float32 = 0
        right_power: Float32 = 0
        for index in range(self.frequency_step):
            left_x, left_y = real[index], imaginary[index]
            right_x, right_y = real[right + index], imaginary[right + index]
            cross_real += left_x * right_x + left_y * right_y
            cross_imaginary += left_y * right_x - left_x * right_y
            left_power += left_x * left_x + left_y * left_y
            right_power += right_x * right_x + right_y * right_y
        self.cross_real[frequency], self.cross_imaginary[frequency] = cross_real, cross_imaginary
        self.power[frequency] = sqrt(left_power + 1e-18) * sqrt(right_power + 1e-18)


@cython.final
@cython.cclass
class PhaseKernel:
    """Measures windows of one size, at any position. It is immutable, so threads may share it."""

    tables: object
    input_row_count: Index
    column_count: Index
    pair_count: Index
    row_count: Index
    padded_count: Index
    first_row: Index
    row_step: Index
    tap_count: Index
    row_weights: Floats
    diagonal_gain: float
    segment_length: Index
    segment_count: Index
    segment_step: Index
    first_column: Index
    frequency_count: Index
    padded_frequency_count: Index
    half_length: Index
    folded_matrices: Floats
    has_column_offsets: cython.bint
    column_rotations: Floats
    radians: Floats
    priors: Floats
    evidence_weights: Floats
    lag_step: float
    lag_count: Index
    lag_waves: Floats
    lag_penalties: Floats
    band_weights: Floats
    band_radians: Floats
    independent_count: float

    def __init__(
        self, row_filter: "RowFilter", transform: "SegmentTransform", weighting: "SpectralWeighting"
    ):
        self.tables = row_filter, transform, weighting
        self.column_count, self.pair_count = transform.column_count, transform.pair_count
        self.input_row_count, self.row_count = row_filter.input_row_count, row_filter.row_count
        self.padded_count = (self.pair_count * self.row_count + 7) // 8 * 8
        self.first_row, self.row_step = row_filter.first_row, row_filter.row_step
        self.tap_count, self.diagonal_gain = row_filter.weights.shape[2], row_filter.diagonal_gain
        self.row_weights = view_floats(row_filter.weights, 2 * self.pair_count * self.tap_count)

        self.segment_length, self.segment_count = transform.length, transform.segment_count
        self.segment_step, self.first_column = transform.segment_step, transform.first_column
        matrices = transform.folded_matrices
        _, self.half_length, self.padded_frequency_count = matrices.shape
        self.folded_matrices = view_floats(matrices, matrices.size)
        count: Index = len(transform.radians)
        self.frequency_count, self.radians = count, view_floats(transform.radians, count)
        self.has_column_offsets = transform.has_column_offsets
        self.column_rotations = view_floats(transform.column_rotations, 2 * self.pair_count * count)

        self.priors = view_floats(weighting.priors, count)
        self.evidence_weights = view_floats(weighting.evidence_weights, count)
        self.lag_step, self.lag_count = weighting.lag_step, len(weighting.lag_penalties)
        self.lag_waves = view_floats(weighting.lag_waves, 2 * count * self.lag_count)
        self.lag_penalties = view_floats(weighting.lag_penalties, self.lag_count)
        self.band_weights = view_floats(weighting.band_weights, 4 * count)
        self.band_radians = view_floats(weighting.band_radians, 4)
        self.independent_count = (
            self.pair_count * row_filter.independent_row_count * transform.independent_segment_count
        )

    def measure_pair(
        self, left: np.ndarray, right: np.ndarray
    ) -> tuple[float, float, float] | None:
        """Return (shift, confidence, error) of assembled images, or None if they are not finite."""
        width: Index = self.column_count * self.pair_count
        side_step: Index = self.column_count * self.padded_count
        arena: list[object] = []
        samples: Floats = allocate_floats(arena, 2 * side_step)
        line: Floats = allocate_floats(arena, width)
        for side in range(2):
            rows: PixelRows = _view_rows(right if side else left, self.input_row_count, width)
            weights: Floats = advance(self.row_weights, side * self.pair_count * self.tap_count)
            for row in range(self.row_count):
                _fill_zeros(line, width)
                for tap in range(self.tap_count):
                    y: Index = self.first_row + row * self.row_step + tap
                    rows.add_row(line, y, weights[tap], width)
                for pair in range(self.pair_count):
                    start: Index = side * side_step + pair * self.row_count + row
                    # Without its first pixel, a flat row is exactly zero and not rounding error.
                    for x in range(self.column_count):
                        value: Float32 = line[x * self.pair_count + pair] - line[pair]
                        samples[start + x * self.padded_count] = value
        if not self.equalise_rows(samples):
            return None
        spectrum: Spectrum = self.estimate_lag(samples, width)
        return (
            spectrum.lag * self.pair_count,
            self.compute_confidence(spectrum),
            spectrum.lag_error * self.pair_count,
        )

    def measure_planes(
        self,
        planes: np.ndarray,
        first_y: Index,
        first_x: Index,
        correction: PixelCorrection,
        tile_row: Index,
        tile_column: Index,
        units_per_shift: float,
        shift_offset: float,
        is_calibrated: cython.bint,
        max_shift: float,
    ) -> tuple[float, tuple[float, ...]]:
        """Return the shift in columns and the features of one window of `planes`.

        `planes` is [side, pair, row, column]. The window starts at (`first_x`, `first_y`) in it,
        and at (`tile_column`, `tile_row`) in `correction`.
        """
        width: Index = self.column_count
        height: Index = self.input_row_count
        shape = planes.shape
        plane_height: Index = shape[2]
        if not (
            shape[:2] == (2, self.pair_count)
            and 0 <= first_y <= plane_height - height
            and 0 <= tile_row <= correction.row_count - height
            and 0 <= tile_column <= correction.column_count - width
            and first_x >= 0
        ):
            raise ValueError(
                f"planes of shape {shape} must hold {self.pair_count} pairs of {width}x{height} "
                f"at ({first_x}, {first_y}), inside the layout at ({tile_column}, {tile_row})"
            )
        rows: PixelRows = _view_rows(planes, 2 * self.pair_count * plane_height, first_x + width)
        rows.origin, rows.plane_height = first_y * rows.width + first_x, plane_height
        step: Index = self.padded_count
        arena: list[object] = []
        samples: Floats = allocate_floats(arena, 2 * width * step)
        line: Floats = allocate_floats(arena, width)
        scratch: Floats = allocate_floats(arena, width)
        level_sum: float = 0
        gain_sum: float = 0
        for side in range(2):
            for pair in range(self.pair_count):
                for row in range(self.row_count):
                    top: Index = self.first_row + row * self.row_step
                    self.filter_row(
                        rows, side, pair, top, correction, tile_row, tile_column, line, scratch
                    )
                    centre: Index = tile_row + top + self.tap_count // 2
                    gain_sum += correction.correct_row(
                        side, centre, tile_column, line, scratch, width
                    )
                    level_sum += _compute_sum(line, width)
                    start: Index = side * width * step + pair * self.row_count + row
                    for x in range(width):
                        samples[start + x * step] = line[x]
        spectrum: Spectrum = self.estimate_lag(samples, max_shift)
        # The features are those of gains that are normalised to a mean of 1 over the window.
        mean_gain: float = gain_sum / (2 * self.pair_count * self.row_count * width)
        brightness: float = max(level_sum / gain_sum, 1.0)
        features = self.compute_features(
            spectrum,
            units_per_shift,
            shift_offset,
            is_calibrated,
            brightness * mean_gain,
            brightness / correction.signal_range,
        )
        return spectrum.lag * self.pair_count, features

    @cython.cfunc
    @cython.exceptval(check=False)
    def filter_row(
        self,
        rows: PixelRows,
        side: Index,
        pair: Index,
        top: Index,
        correction: PixelCorrection,
        tile_row: Index,
        tile_column: Index,
        line: Floats,
        patched: Floats,
    ) -> cython.void:
        """Write to `line` the weighted sum of the rows from `top`, with dead pixels replaced."""
        width: Index = self.column_count
        plane: Index = side * self.pair_count + pair
        plane_row: Index = plane * rows.plane_height
        dead_pixels: Integers = correction.dead_pixels
        _fill_zeros(line, width)
        for tap in range(self.tap_count):
            y: Index = top + tap
            is_patched: cython.bint = False
            first_dead: Index = correction.dead_offsets[tile_row + y]
            end_dead: Index = correction.dead_offsets[tile_row + y + 1]
            for dead in range(first_dead, end_dead):
                x: Index = dead_pixels[3 * dead + 2] - tile_column
                is_in_plane = dead_pixels[3 * dead] == side and dead_pixels[3 * dead + 1] == pair
                if is_in_plane and 0 <= x < width:
                    if not is_patched:
                        _fill_zeros(patched, width)
                        rows.add_row(patched, plane_row + y, 1, width)
                        is_patched = True
                    # A vertical neighbour replaces it, because only columns carry the shift.
                    neighbour: Index = y - 1 if y else min(1, self.input_row_count - 1)
                    patched[x] = rows.get_pixel(plane_row + neighbour, x)
            weight: Float32 = self.row_weights[plane * self.tap_count + tap]
            if is_patched:
                _add_scaled(line, patched, weight, width)
            else:
                rows.add_row(line, plane_row + y, weight, width)

    @cython.cfunc
    def equalise_rows(self, samples: Floats) -> cython.bint:
        """Attenuate the rows of high gradient energy, so that one edge does not dominate.

        Returns False if a sample is not finite.
        """
        step: Index = self.padded_count
        row_count: Index = self.row_count
        arena: list[object] = []
        scales: Floats = allocate_floats(arena, step)
        for x in range(self.column_count - 2):
            for row in range(row_count):
                slope: Float32 = samples[(x + 2) * step + row] - samples[x * step + row]
                scales[row] += slope * slope
        mean_energy: float = _compute_sum(scales, row_count) / row_count
        square_sum: Float32 = 0
        for index in range(2 * self.column_count * step):
            square_sum += samples[index] * samples[index]
        if not isfinite(mean_energy + square_sum):
            return False
        if mean_energy > 0:
            for row in range(row_count):
                scales[row] = 1 / sqrt(scales[row] + 0.3 * mean_energy)
            for row in range(row_count, self.pair_count * row_count):
                scales[row] = scales[row - row_count]
            for x in range(2 * self.column_count):
                for row in range(step):
                    samples[x * step + row] *= scales[row]
        return True

    @cython.cfunc
    def estimate_lag(self, samples: Floats, max_shift: float) -> Spectrum:
        """Return the spectrum of `samples`, as [side, column, sample], with its peak set."""
        max_lag: float = min(self.segment_length / 3.0, max(max_shift / self.pair_count, 1.0))
        spectrum: Spectrum = self.transform(samples, 0, 0)
        self.find_peak(spectrum, max_lag)
        whole: Index = cython.cast(Index, floor(spectrum.lag + 0.5))
        if fabs(whole) > max(self.segment_length / 20.0, 1.0) and spectrum.peak_probability > 0.3:
            # The taper biases a long shift toward zero: align the sides and measure the residual.
            half: Index = cython.cast(Index, floor(whole / 2.0))
            aligned: Spectrum = self.transform(samples, -half, whole - half)
            self.find_peak(aligned, max_lag)
            if fabs(aligned.lag) < fabs(whole):
                spectrum.lag, spectrum.lag_error = whole + aligned.lag, aligned.lag_error
                spectrum.peak_probability = aligned.peak_probability
        return spectrum

    @cython.cfunc
    def transform(self, samples: Floats, left_shift: Index, right_shift: Index) -> Spectrum:
        """Return the spectrum of `samples`, with each side read at shifted columns."""
        step: Index = self.padded_count
        spectrum: Spectrum = Spectrum.__new__(Spectrum)
        arena: list[object] = []
        spectrum.arena = arena
        spectrum.frequency_step = self.segment_count * step
        spectrum.side_step = self.padded_frequency_count * spectrum.frequency_step
        spectrum.real = allocate_floats(arena, 2 * spectrum.side_step)
        spectrum.imaginary = allocate_floats(arena, 2 * spectrum.side_step)
        spectrum.cross_real = allocate_floats(arena, self.frequency_count)
        spectrum.cross_imaginary = allocate_floats(arena, self.frequency_count)
        spectrum.power = allocate_floats(arena, self.frequency_count)
        spectrum.weights = allocate_floats(arena, self.frequency_count)
        odd: Floats = allocate_floats(arena, self.half_length * step)
        even: Floats = allocate_floats(arena, self.half_length * step)

        last_column: Index = self.column_count - 1
        for side in range(2):
            columns: Floats = advance(samples, side * self.column_count * step)
            for segment in range(self.segment_count):
                start: Index = self.first_column + segment * self.segment_step
                start += right_shift if side else left_shift
                end: Index = start + self.segment_length - 1
                for index in range(self.half_length):
                    _fold_columns(
                        advance(columns, min(max(start + index, 0), last_column) * step),
                        advance(columns, min(max(end - index, 0), last_column) * step),
                        advance(columns, min(max(start, 0), last_column) * step),
                        advance(odd, index * step),
                        advance(even, index * step),
                        step,
                    )
                offset: Index = side * spectrum.side_step + segment * step
                self.multiply_folded(0, odd, advance(spectrum.real, offset))
                self.multiply_folded(1, even, advance(spectrum.imaginary, offset))
        for frequency in range(self.frequency_count):
            if self.has_column_offsets:
                self.rotate_right_side(spectrum, frequency)
            spectrum.sum_products(frequency)
        return spectrum

    @cython.cfunc
    @cython.exceptval(check=False)
    def multiply_folded(self, part: Index, folded: Floats, output: Floats) -> cython.void:
        """Multiply by the real or imaginary matrix, in blocks of 4 frequencies by 8 samples."""
        matrix_step: Index = self.padded_frequency_count
        matrix: Floats = advance(self.folded_matrices, part * self.half_length * matrix_step)
        step: Index = self.padded_count
        output_step: Index = self.segment_count * step
        for sample in range(0, step, 8):
            for frequency in range(0, matrix_step, 4):
                sums: FloatBlock = [0.0] * 32
                for index in range(self.half_length):
                    weights: Floats = advance(matrix, index * matrix_step + frequency)
                    values: Floats = advance(folded, index * step + sample)
                    for lane in range(8):
                        sums[lane] += weights[0] * values[lane]
                        sums[8 + lane] += weights[1] * values[lane]
                        sums[16 + lane] += weights[2] * values[lane]
                        sums[24 + lane] += weights[3] * values[lane]
                for index in range(4):
                    start: Index = (frequency + index) * output_step + sample
                    for lane in range(8):
                        output[start + lane] = sums[8 * index + lane]

    @cython.cfunc
    @cython.exceptval(check=False)
    def rotate_right_side(self, spectrum: Spectrum, frequency: Index) -> cython.void:
        """Remove the phase that the column offset between the two sites of each pair causes."""
        for pair in range(self.pair_count):
            index: Index = 2 * (pair * self.frequency_count + frequency)
            cosine, sine = self.column_rotations[index], self.column_rotations[index + 1]
            for segment in range(self.segment_count):
                start: Index = spectrum.side_step + frequency * spectrum.frequency_step
                start += segment * self.padded_count + pair * self.row_count
                real: Floats = advance(spectrum.real, start)
                imaginary: Floats = advance(spectrum.imaginary, start)
                for row in range(self.row_count):
                    x, y = real[row], imaginary[row]
                    real[row], imaginary[row] = x * cosine - y * sine, x * sine + y * cosine

    @cython.cfunc
    def compute_confidence(self, spectrum: Spectrum) -> float:
        tolerance: float = TOLERANCE_COLUMNS / self.pair_count
        tolerance += TOLERANCE_FRACTION * fabs(spectrum.lag)
        return spectrum.peak_probability * erf(tolerance / spectrum.lag_error / sqrt(2))

    @cython.cfunc
    def find_peak(self, spectrum: Spectrum, max_lag: float) -> cython.void:
        """Set the weights of `spectrum`, and the peak of its weighted correlation."""
        spectrum.lag, spectrum.lag_error, spectrum.peak_probability = 0, max_lag, 0
        noise_coherence: float = min(NOISE_COHERENCE_FACTOR / self.independent_count, 0.8)
        total: float = 0
        curvature: float = 0
        max_correlation: float = 0
        for index in range(self.frequency_count):
            magnitude: float = _compute_magnitude(
                spectrum.cross_real[index], spectrum.cross_imaginary[index]
            )
            coherence: float = magnitude / spectrum.power[index]
            coherence *= coherence
            odds: float = 1 / (1 + MODEL_ERROR - coherence)
            evidence: float = max(coherence - noise_coherence, 0.0) * odds
            evidence *= self.evidence_weights[index]
            total += evidence
            curvature += evidence * self.radians[index] * self.radians[index]
            spectrum.weights[index] = coherence * odds * self.priors[index]
            max_correlation += spectrum.weights[index] * magnitude
        if not (curvature > 0 and max_correlation > 0):
            return

        # The correlation at a lag of either sign is the sum or difference of these two parts.
        centre: Index = cython.cast(Index, ceil(max_lag / self.lag_step))
        centre = min(centre + 1, self.lag_count - 1)
        even: Floats = allocate_floats(spectrum.arena, centre + 1)
        odd: Floats = allocate_floats(spectrum.arena, centre + 1)
        correlation: Floats = allocate_floats(spectrum.arena, 2 * centre + 1)
        for index in range(self.frequency_count):
            weight: float = spectrum.weights[index] / max_correlation
            cosines: Floats = advance(self.lag_waves, 2 * index * self.lag_count)
            sines: Floats = advance(cosines, self.lag_count)
            _add_scaled(even, cosines, weight * spectrum.cross_real[index], centre + 1)
            _add_scaled(odd, sines, weight * spectrum.cross_imaginary[index], centre + 1)
        for index in range(centre + 1):
            correlation[centre + index] = even[index] + odd[index]
            correlation[centre - index] = even[index] - odd[index]

        evidence = total * self.independent_count
        best: Index = centre
        best_score: float = -1e30
        for index in range(1, 2 * centre):
            score: float = correlation[index] * min(evidence, MAX_EVIDENCE)
            score -= self.lag_penalties[max(index - centre, centre - index)]
            if score > best_score:
                best, best_score = index, score
        # The penalty only selects the peak: ascend to its maximum, so that it adds no bias.
        while max(correlation[best - 1], correlation[best + 1]) > correlation[best]:
            best += 1 if correlation[best + 1] > correlation[best - 1] else -1
            if not 0 < best < 2 * centre:
                return
        before: float = correlation[best - 1]
        top: float = correlation[best]
        after: float = correlation[best + 1]
        fraction: float = 0.5 * (before - after) / min(before - 2 * top + after, -1e-30)
        # Frequencies that are coherent but disagree on the lag lower the peak.
        fit: float = min(max(top - 0.25 * (before - after) * fraction, 0.0), 1.0)
        error: float = sqrt((1 / self.independent_count + (1 - fit) * total / 2) / curvature)
        evidence /= EVIDENCE_SCALE
        spectrum.lag = (best - centre + fraction) * self.lag_step
        spectrum.lag_error = min(error, max_lag)
        spectrum.peak_probability = fit * (1 - exp(-evidence * evidence))

    @cython.cfunc
    def compute_features(
        self,
        spectrum: Spectrum,
        units_per_shift: float,
        shift_offset: float,
        is_calibrated: cython.bint,
        brightness: float,
        relative_brightness: float,
    ) -> tuple[float, ...]:
        """Return the values that `pdaf_models.observation.FEATURES` names."""
        length: Index = spectrum.frequency_step
        # Complex arrays hold their real parts, then their imaginary parts.
        residuals: Floats = allocate_floats(spectrum.arena, 2 * length)
        adjacent_products: Floats = allocate_floats(spectrum.arena, 2 * length)
        bands: Floats = allocate_floats(spectrum.arena, 2 * 4)
        band_powers: Floats = allocate_floats(spectrum.arena, 4)
        weighted_power: float = 1e-30
        weighted_radians: float = 1e-30
        for frequency in range(self.frequency_count):
            # With the overall lag rotated out, the phase of each part is its residual shift.
            angle: float = -self.radians[frequency] * spectrum.lag
            cosine, sine = cos(angle), sin(angle)
            x, y = spectrum.cross_real[frequency], spectrum.cross_imaginary[frequency]
            for band in range(4):
                weight: float = self.band_weights[band * self.frequency_count + frequency]
                bands[band] += weight * (x * cosine - y * sine)
                bands[4 + band] += weight * (x * sine + y * cosine)
                band_powers[band] += weight * spectrum.power[frequency]
            weight = spectrum.weights[frequency]
            weighted_power += weight * spectrum.power[frequency]
            weighted_radians += weight * spectrum.power[frequency] * self.radians[frequency]
            real: Floats = advance(spectrum.real, frequency * length)
            imaginary: Floats = advance(spectrum.imaginary, frequency * length)
            _add_products(
                real,
                imaginary,
                spectrum.side_step,
                weight * cosine,
                weight * sine,
                residuals,
                length,
            )
            _add_products(real, imaginary, 1, weight, 0, adjacent_products, length)

        row_real: float = 0
        row_imaginary: float = 0
        sample_count: Index = self.pair_count * self.row_count
        for segment in range(self.segment_count):
            products: Floats = advance(adjacent_products, segment * self.padded_count)
            row_real += _compute_sum(products, sample_count - 1)
            row_imaginary -= _compute_sum(advance(products, length), sample_count - 1)

        units_per_column: float = units_per_shift * self.pair_count
        units_per_radian: float = units_per_column * weighted_power / weighted_radians
        regions: Floats = self.sum_regions(spectrum, residuals)
        total: float = 1e-30
        second_moment: float = 0
        third_moment: float = 0
        for region in range(6):
            weight = _compute_magnitude(regions[region], regions[6 + region])
            residual: float = atan2(regions[6 + region], regions[region]) * units_per_radian
            total += weight
            second_moment += weight * residual * residual
            third_moment += weight * residual * residual * residual

        defocus: float = units_per_shift * (spectrum.lag * self.pair_count - shift_offset)
        band_defocus: list[float] = []
        coherences: list[float] = []
        log_contrasts: list[float] = []
        for band in range(4):
            angle = atan2(bands[4 + band], bands[band])
            band_defocus.append(defocus + angle / self.band_radians[band] * units_per_column)
            power: float = band_powers[band]
            coherences.append(_compute_magnitude(bands[band], bands[4 + band]) / (power + 1e-30))
            power /= self.segment_count * sample_count * brightness * brightness
            log_contrasts.append(0.5 * log(power + 1e-9))
        return (
            defocus,
            *band_defocus,
            cbrt(third_moment / total),
            row_imaginary / weighted_power * units_per_radian * self.diagonal_gain,
            spectrum.lag_error * fabs(units_per_column),
            sqrt(second_moment / total),
            fabs(units_per_column),
            self.compute_confidence(spectrum),
            *coherences,
            *log_contrasts,
            row_real / weighted_power,
            log(relative_brightness),
            log(self.independent_count),
            0.0,
            1.0 if is_calibrated else 0.0,
        )

    @cython.cfunc
    def sum_regions(self, spectrum: Spectrum, residuals: Floats) -> Floats:
        """Sum complex `residuals` over up to 3x2 regions, which differ if the depth does."""
        regions: Floats = allocate_floats(spectrum.arena, 2 * 6)
        upper_count: Index = (self.row_count + 1) // 2
        for part in range(2):
            for segment in range(self.segment_count):
                region: Index = part * 6 + segment * 3 // self.segment_count * 2
                for pair in range(self.pair_count):
                    start: Index = part * spectrum.frequency_step + segment * self.padded_count
                    upper: Floats = advance(residuals, start + pair * self.row_count)
                    lower: Floats = advance(upper, upper_count)
                    regions[region] += _compute_sum(upper, upper_count)
                    regions[region + 1] += _compute_sum(lower, self.row_count - upper_count)
        return regions


@cython.cfunc
def _view_rows(array: np.ndarray, row_count: Index, min_width: Index) -> PixelRows:
    rows: PixelRows = PixelRows.__new__(PixelRows)
    rows.width, rows.origin = array.shape[array.ndim - 1], 0
    if rows.width < min_width:
        raise ValueError(f"expected at least {min_width} columns, got {rows.width}")
    rows.is_float = array.itemsize != 2
    if rows.is_float:
        rows.floats = view_floats(array, row_count * rows.width)
    else:
        rows.words = view_words(array, row_count * rows.width)
    return rows


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _fill_zeros(values: Floats, count: Index) -> cython.void:
    for index in range(count):
        values[index] = 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _add_scaled(sums: Floats, values: Floats, weight: Float32, count: Index) -> cython.void:
    for index in range(count):
        sums[index] += weight * values[index]


@cython.cfunc
@cython.exceptval(check=False)
def _compute_sum(values: Floats, count: Index) -> Float32:
    total: Float32 = 0
    for index in range(count):
        total += values[index]
    return total


@cython.cfunc
@cython.exceptval(check=False)
def _compute_magnitude(real: float, imaginary: float) -> float:
    return sqrt(real * real + imaginary * imaginary)


@cython.cfunc
@cython.exceptval(check=False)
def _fold_columns(
    first: Floats, last: Floats, reference: Floats, odd: Floats, even: Floats, count: Index
) -> cython.void:
    """Split two mirrored columns into odd and even parts, which halves the transform's work."""
    for index in range(count):
        odd[index] = first[index] - last[index]
    # The transform ignores a constant, and subtracting one first reduces its rounding error.
    for index in range(count):
        even[index] = (first[index] - reference[index]) + (last[index] - reference[index])


@cython.cfunc
@cython.exceptval(check=False)
def _add_products(
    real: Floats,
    imaginary: Floats,
    partner_offset: Index,
    cosine: Float32,
    sine: Float32,
    sums: Floats,
    count: Index,
) -> cython.void:
    """Add to complex `sums` each value times its partner's conjugate times (cosine + i sine)."""
    for index in range(count):
        x, y = real[index], imaginary[index]
        partner_x, partner_y = real[index + partner_offset], imaginary[index + partner_offset]
        product_x: Float32 = x * partner_x + y * partner_y
        product_y: Float32 = y * partner_x - x * partner_y
        sums[index] += product_x * cosine - product_y * sine
        sums[count + index] += product_x * sine + product_y * cosine

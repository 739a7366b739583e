"""The offset between the centroids of the left and right point-spread functions.

The run-time estimator uses every frequency that holds signal, so its gain depends on the scene:
it reads short on fine detail, which aliases, and on faint detail, where fixed-pattern noise common
to both sides correlates at zero shift. A DCC must not inherit that from the chart. This estimator
is slower and noisier, but unbiased in both cases:

- It uses only wavelengths well above the blur radius and the pixel pitch.
- It combines the pairs of a tile at their true positions, which cancels the first alias.
- It regresses on the gradient of neighbouring rows (an instrumental variable), whose noise is
  independent.
"""

import math

import numpy as np

from pdaf_hw.devices import Pixels
from pdaf_hw.layout import Layout
from pdaf_hw.window import DEFAULT_WINDOW

MIN_SIGMA_COLUMNS = 2.0
SIGMA_PER_SHIFT = 4.5
"""The width of the Gaussian filter, in assembled columns and as a multiple of the shift."""
MAX_SIGMA_FRACTION = 1 / 40
"""Of the image width. A wider filter responds to the shading and the image's edges."""
MIN_BAND_COUNT = 8
SHADING_DEGREE = 4
ITERATION_COUNT = 3


def measure_centroid_shift(
    planes: Pixels, layout: Layout, black_level: int, initial_shift: float
) -> float:
    """Return the shift in the default window, in columns, or NaN if there is no signal.

    `planes` cover the full frame. `initial_shift` selects the filter width and the starting point.
    """
    rows, tiles = layout.get_tile_slices(DEFAULT_WINDOW)
    max_sigma_columns = MAX_SIGMA_FRACTION * layout.assembled_size[0]
    sigma_columns = min(SIGMA_PER_SHIFT * abs(initial_shift), max_sigma_columns)
    sigma_tiles = max(sigma_columns, MIN_SIGMA_COLUMNS) / layout.pairs
    bands = _compute_relative_bands(
        planes[:, :, rows], black_level, sigma_tiles * layout.tile[0] / layout.tile[1]
    )
    if bands.shape[2] < 2:
        return math.nan
    length = bands.shape[3] + math.ceil(6 * sigma_tiles)
    bins = np.arange(math.ceil(4 / sigma_tiles * length / (2 * np.pi)))
    omega = 2 * np.pi * bins / length
    sites = np.array([layout.left, layout.left if layout.shared_microlens else layout.right])
    site_phases = np.exp(-1j * omega * sites[:, :, 0, None, None] / layout.tile[0])
    spectra = (np.fft.fft(bands, length)[..., bins % length] * site_phases).sum(axis=1)
    spectra *= 1j * omega * np.exp(-0.5 * (omega * sigma_tiles) ** 2)
    sample_count = 4 * len(bins)
    positions = np.arange(sample_count) * length / sample_count
    in_window = (positions >= tiles.start) & (positions < tiles.stop)

    shift_tiles = initial_shift / layout.pairs
    for _ in range(ITERATION_COUNT):
        alignment = np.exp(0.5j * omega * shift_tiles)
        left, right = spectra[0] / alignment, spectra[1] * alignment
        terms = np.stack([left - right, 0.5j * omega * (left + right)])
        difference, gradient = np.fft.irfft(terms, sample_count)[..., in_window]
        instrument = np.zeros_like(gradient)
        instrument[1:] += gradient[:-1]
        instrument[:-1] += gradient[1:]
        if not (energy := float(np.sum(gradient * instrument))) > 0:
            return math.nan
        shift_tiles += float(np.sum(difference * instrument)) / energy
    return shift_tiles * layout.pairs


def _compute_relative_bands(planes: Pixels, black_level: int, band_rows: float) -> np.ndarray:
    """Average bands of about `band_rows` rows, and return their deviation from the shading."""
    _, pair_count, row_count, column_count = planes.shape
    height = max(round(min(band_rows, row_count / MIN_BAND_COUNT)), 1)
    kept_rows = planes[:, :, : row_count - row_count % height]
    bands = kept_rows.reshape(2, pair_count, -1, height, column_count).mean(axis=3) - black_level
    bands /= np.maximum(bands.mean(axis=(1, 3), keepdims=True), 0.5)
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, column_count), SHADING_DEGREE + 1))[0]
    shading = bands.mean(axis=(1, 2), keepdims=True) @ basis @ basis.T
    return np.asarray(bands / np.maximum(shading, 0.05) - 1)

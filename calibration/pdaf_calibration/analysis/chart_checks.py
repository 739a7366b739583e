"""Whether a chart's pitch and contrast allow an accurate DCC."""

import numpy as np

from pdaf_calibration.analysis.exposure_checks import measure_texture, read_pixels
from pdaf_calibration.analysis.focus_curve import FAINT_CHART
from pdaf_calibration.reporting.checks import Check, Checklist
from pdaf_hw.devices import Frame
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module
from pdaf_hw.storage.sweep import assemble_planes
from pdaf_hw.window import DEFAULT_WINDOW

MAX_ALIASED_POWER_FRACTION = 0.6
MIN_CHART_CONTRAST = 0.15
"""RMS modulation. A fainter chart biases an on-chip estimator and the lens measurements."""
MIN_SWEEP_CONTRAST = 0.03
"""For a sweep of PD pixels, whose DCC has a reliable standard error."""
MIN_GRID_CHART_PERIOD = 1 / 40
"""Of the image width."""
MAX_GRID_FINE_POWER_FRACTION = 0.3
STANDARD_BAR_COUNT = 22
"""Light and dark bars over the image width, in the standard chart."""
GRID_CHART_SLOPE = 0.2
"""For a phase grid the bars are slanted, because a cell's gain depends on where edges cross it."""
MAX_COLUMN_COHERENCE = 0.9
"""The bars' amplitude in the mean row over that in each row: 1 for vertical bars."""
BAR_COUNT_TOLERANCE = 4
MIN_STANDARD_CONTRAST = 0.4


def is_sparse(layout: Layout | None) -> bool:
    return layout is not None and not layout.shared_microlens and layout.tile[0] > 2


def require_suitable_chart(
    first: Frame,
    second: Frame,
    module: Module,
    checks: Checklist,
    min_contrast: float = MIN_CHART_CONTRAST,
    is_standard_required: bool = False,
) -> None:
    """Check the contrast and the pitch of a chart in two frames near focus.

    For a phase grid, any but the standard chart fails if `is_standard_required`, and else warns.
    """
    images = read_pixels(first, DEFAULT_WINDOW), read_pixels(second, DEFAULT_WINDOW)
    assert images[0] is not None and images[1] is not None
    contrast = measure_texture(images[0], images[1], module.black_level)
    checks.require_limit(
        "chart contrast",
        contrast,
        f"modulation of {contrast:.1%}",
        FAINT_CHART,
        low=min_contrast,
        number_format=".1%",
    )
    if module.grid:
        power, cycles = _compute_row_spectrum(images[0])
        width = min(first.image_coverage.width, DEFAULT_WINDOW.width)
        is_fine = cycles * images[0].shape[1] / width > 1 / MIN_GRID_CHART_PERIOD
        fraction = float(power[is_fine].sum() / max(power[3:].sum(), 1e-9))
        is_suitable = fraction <= MAX_GRID_FINE_POWER_FRACTION
    elif module.layout and is_sparse(module.layout):
        # Regular bars under two tiles apart alias into a steady shift of the wrong size or sign.
        power, cycles = _compute_row_spectrum(assemble_planes(images[0])[0])
        aliased_power = power * (cycles * module.layout.pairs > 0.5)
        fraction = float(np.convolve(aliased_power, np.ones(5)).max() / max(power[3:].sum(), 1e-9))
        is_suitable = fraction <= MAX_ALIASED_POWER_FRACTION
    else:
        return
    summary = f"{fraction:.0%} of the detail is finer than the PD pixels resolve"
    hint = f"chart is too fine: use {STANDARD_BAR_COUNT} bars over the image width"
    checks.require_check("chart pitch", is_suitable, summary, fraction, hint)
    if module.grid:
        _check_standard_chart(images[0], width, contrast, checks, is_standard_required)


def _check_standard_chart(
    image: np.ndarray, width_fraction: float, contrast: float, checks: Checklist, is_required: bool
) -> None:
    """Report any other chart, because the gain of an on-chip estimator depends on texture."""
    rows = (image - image.mean(axis=1, keepdims=True)) * np.hanning(image.shape[1])
    spectra = np.fft.rfft(rows, 8 * image.shape[1])
    amplitudes: np.ndarray = abs(spectra).mean(axis=0)
    peak = int(amplitudes.argmax())
    bar_count = 2 * peak / 8 / width_fraction
    is_slanted = abs(spectra[:, peak].mean()) <= MAX_COLUMN_COHERENCE * amplitudes[peak]
    summary = f"about {bar_count:.0f} {'slanted' if is_slanted else 'vertical'} bars in the image"
    has_standard_pitch = abs(bar_count - STANDARD_BAR_COUNT) <= BAR_COUNT_TOLERANCE
    is_standard = has_standard_pitch and is_slanted and contrast >= MIN_STANDARD_CONTRAST
    hint = (
        "not the standard chart, so the DCC may be 10% off: fill the image with "
        f"{STANDARD_BAR_COUNT} black and white bars, 11 degrees from vertical"
    )
    if is_standard:
        checks.add_measurement("standard chart", summary, 1)
    elif is_required:
        checks.require_limit("standard chart", 0, f"{summary}, which scores 0", hint, low=1)
    else:
        checks.append(Check("standard chart", "warning", summary, hint, 0))


def _compute_row_spectrum(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' mean power spectrum, and its frequencies in cycles per column."""
    rows = image - image.mean(axis=1, keepdims=True)
    power = np.square(np.abs(np.fft.rfft(rows * np.hanning(rows.shape[1])))).mean(axis=0)
    return power, np.fft.rfftfreq(rows.shape[1])

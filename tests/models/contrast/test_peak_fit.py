import numpy as np
import pytest

from pdaf_models.contrast.gaussian_process import sample_peak_posterior
from pdaf_models.contrast.peak_fit import (
    CLEAR_SIGMAS,
    PositionHypotheses,
    build_sharpness_curve,
    find_peak,
)
from pdaf_models.observation import Contrast


def compute_peak(position, centre, width):
    return 1 / (1 + ((position - centre) / width) ** 2)


def make_samples(positions, get_fine, coarse=None, trimmed=None, clipped=False):
    def make_contrast(position):
        binned, rest = (coarse or get_fine)(position), (trimmed or get_fine)(position)
        return Contrast(
            get_fine(position), binned, binned, rest, get_fine(position), (), clipped, 80_000, 200
        )

    return [(float(position), make_contrast(position)) for position in positions]


def test_a_peak_between_samples_stays_probable_until_it_is_sampled():
    def get_fine(position):
        return 0.2 + 0.92 * compute_peak(position, 200, 28) + compute_peak(position, 420, 28)

    sweep = range(0, 601, 40)
    maxima = sample_peak_posterior(
        build_sharpness_curve(make_samples(sweep, get_fine)), 0, 600
    ).find_local_maxima(4)
    assert sorted(maxima) == pytest.approx([200, 420], abs=5)
    posterior = sample_peak_posterior(
        build_sharpness_curve(make_samples([*sweep, *maxima], get_fine)), 0, 600
    )
    assert posterior.get_fraction_near(420, 12) >= 0.98


def test_a_highlight_does_not_hand_focus_to_the_larger_surface():
    def get_fine(position):
        return 0.2 + compute_peak(position, 200, 30) + 0.4 * compute_peak(position, 420, 30)

    samples = make_samples(
        range(0, 601, 20),
        get_fine,
        trimmed=lambda position: 0.1 + compute_peak(position, 420, 30),
        clipped=True,
    )
    assert find_peak(samples).position == pytest.approx(200, abs=5)


def test_highlights_that_bloom_as_they_blur_are_excluded():
    def compute_blooming(position):
        return 0.2 + compute_peak(position, 220, 60) + compute_peak(position, 380, 60)

    samples = make_samples(
        range(0, 601, 20),
        compute_blooming,
        trimmed=lambda position: 0.1 + compute_peak(position, 300, 30),
        clipped=True,
    )
    assert find_peak(samples).position == pytest.approx(300, abs=5)


def test_hot_pixels_that_flicker_in_the_dark_are_no_peak():
    rng, positions = np.random.default_rng(0), range(0, 601, 40)
    for _ in range(200):
        get_fine = dict(zip(positions, rng.normal(1, 0.05, len(positions)), strict=True))
        coarse = {
            position: energy / 9 * rng.normal(1, 0.02) for position, energy in get_fine.items()
        }
        assert find_peak(make_samples(positions, get_fine.get, coarse.get)).sigmas < CLEAR_SIGMAS


@pytest.mark.parametrize("delay", [0, 1, 2])
def test_scans_in_both_directions_identify_the_delay_and_the_peak(delay):
    commands = [*range(0, 601, 40), *range(440, 150, -40)]
    positions = np.array(
        [[0] * late + commands[: len(commands) - late] for late in range(3)], float
    )
    samples = make_samples(positions[delay], lambda lens: 0.2 + compute_peak(lens, 300, 60))
    samples = [(lens, contrast) for lens, (_, contrast) in zip(commands, samples, strict=True)]
    hypotheses = PositionHypotheses(positions, np.log([0.8, 0.15, 0.05]), 0 * positions)
    peak = find_peak(samples, hypotheses=hypotheses)
    posterior = sample_peak_posterior(build_sharpness_curve(samples), 0, 600, hypotheses=hypotheses)
    assert peak.hypothesis_index == posterior.hypothesis_index == delay
    assert [peak.position, *posterior.find_local_maxima(1)] == pytest.approx([300, 300], abs=6)

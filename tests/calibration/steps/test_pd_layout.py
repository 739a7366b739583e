import numpy as np
import pytest
from support.small_rig import get_failure_messages

from pdaf_calibration.reporting.checks import Checklist
from pdaf_calibration.steps.pd_layout import find_layout
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import get_pd_lattices
from pdaf_hw.window import FULL_FRAME

SENSOR = (1024, 768)
LAYOUTS = {
    "staggered": {"tile": (16, 16), "left": ((0, 0), (8, 8)), "right": ((0, 2), (8, 10))},
    "with a margin": {
        "tile": (8, 32),
        "left": ((2, 5), (6, 21)),
        "right": ((2, 9), (6, 25)),
        "origin": (24, 24),
        "tiles": (122, 22),
    },
    "alternating sides": {
        "tile": (32, 16),
        "left": ((3, 2), (19, 6)),
        "right": ((3, 6), (19, 2)),
    },
    "side by side, on two colours": {"tile": (24, 12), "left": ((6, 3),), "right": ((7, 3),)},
}


def make_flat_field(layout, level=400, pd_gain=0.5, ramp=0.15):
    """A vignetted Bayer mosaic whose colours differ more than PD pixels do."""
    x, y = np.linspace(-1, 1, SENSOR[0]), np.linspace(-0.75, 0.75, SENSOR[1])[:, None]
    radiance = np.tile([[0.45, 1], [1, 0.6]], (SENSOR[1] // 2, SENSOR[0] // 2))
    radiance *= level / (1 + 0.5 * (x**2 + y**2)) ** 2
    for index, lattice in enumerate(get_pd_lattices(layout, FULL_FRAME) if layout else []):
        rows = slice(lattice.y, lattice.y + lattice.rows * lattice.step_y, lattice.step_y)
        columns = slice(lattice.x, lattice.x + lattice.columns * lattice.step_x, lattice.step_x)
        radiance[rows, columns] *= pd_gain * (
            1 + ramp * x[columns] * (1 if index < layout.pairs else -1)
        )
    return 64 + np.random.default_rng(0).poisson(4 * radiance) / 4


def search_layout(flat):
    checks, layout = Checklist(), None
    with checks.stop_on_failure():
        layout = find_layout(flat, Module(name="unknown", sensor=SENSOR), checks)
    return layout, get_failure_messages(checks)


@pytest.mark.parametrize("table", LAYOUTS.values(), ids=LAYOUTS)
def test_finds_the_layout_exactly(table):
    layout = Layout(sensor=SENSOR, **table)
    assert search_layout(make_flat_field(layout)) == (layout, [])


def test_finds_sites_that_are_brighter_than_their_neighbours():
    layout = Layout(sensor=SENSOR, **LAYOUTS["staggered"])
    assert search_layout(make_flat_field(layout, pd_gain=1.6)) == (layout, [])


def test_tiles_start_where_no_pair_is_cut():
    cut = Layout(sensor=SENSOR, tile=(16, 16), left=((4, 14),), right=((4, 0),))
    assert search_layout(make_flat_field(cut))[0].offsets_tiles == ((0, 2 / 16),)


@pytest.mark.parametrize(
    ("has_sites", "options", "message"),
    [
        (False, {}, "no PD sites stand out"),
        (True, {"level": 8}, "too dark"),
        (True, {"ramp": 0}, "cannot tell left from right"),
    ],
)
def test_does_not_guess(has_sites, options, message):
    layout = Layout(sensor=SENSOR, **LAYOUTS["staggered"]) if has_sites else None
    assert search_layout(make_flat_field(layout, **options)) == (None, [message])

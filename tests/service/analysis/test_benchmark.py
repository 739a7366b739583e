import json

import numpy as np
import pytest

from pdaf_hw.module import load_module
from pdaf_hw.sensor.raw_buffer import RawFormat, RawFrame, get_pd_lattices
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_service.analysis.benchmark.peer import read_lattice
from pdaf_service.analysis.benchmark.rows import ROWS


@pytest.mark.parametrize("name", ["chan2019", "dual-pixel"])
def test_the_peer_reads_the_same_pixels(name):
    module = load_module(name)
    raw_format = RawFormat.parse("SRGGB10_CSI2P", module)
    shape = raw_format.height, raw_format.stride
    raw = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    lattices = get_pd_lattices(module.layout, DEFAULT_WINDOW)
    expected = RawFrame(raw, raw_format, module).read(lattices)
    assert np.array_equal([read_lattice(raw, lattice) for lattice in lattices], expected)


def test_every_row_reports_its_ratio(run_cli):
    results = json.loads(run_cli("pdaf", "bench", "--frames", 10, "--json").stdout)
    assert list(results) == list(ROWS)
    for row in results.values():
        assert row["ratio"] == pytest.approx(row["peer_median_us"] / row["median_us"])
        assert 0 < row["median_us"] <= row["p99_us"]


def test_an_unknown_row_is_rejected(run_cli):
    result = run_cli("pdaf", "bench", "--row", "typo")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no row 'typo'" in result.stderr

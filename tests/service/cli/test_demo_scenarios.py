import json

import numpy as np
import pytest


def test_the_demo_follows_a_subject_that_walks_in(run_cli):
    result = json.loads(run_cli("pdaf", "demo", "--scenario", "walk-in", "--json").stdout)
    assert result["in_focus"] == 30 + 4 * 54  # 25 cm on chan2019
    assert (result["state"], result["lens"]) == ("focused", pytest.approx(246, abs=20))
    errors = [abs(row["error"]) for row in result["trace"] if 1.5 <= row["time_s"] <= 4.25]
    assert np.mean(np.less_equal(errors, 37.5)) > 0.8
    assert result["sharp_percent"] == round(100 * np.mean(np.less_equal(errors, 12.5)), 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [(("--electrons", "nan"), "got nan"), (("--depth", __file__), "--depth goes with --scene")],
)
def test_invalid_scene_options_are_refused(run_cli, options, expected):
    finished = run_cli("pdaf", "demo", *options)
    assert finished.returncode == 2
    assert expected in finished.stderr

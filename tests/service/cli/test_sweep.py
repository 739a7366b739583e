import json

import pytest
from support.cli_runner import invoke_command
from support.small_rig import DUAL, write_module

from pdaf_hw.errors import InputError


def test_a_recorded_sweep_is_not_overwritten(tmp_path):
    arguments = "sweep", "--sim", "--sim-chart", "--module", write_module(tmp_path, DUAL)
    arguments += (
        "--out",
        tmp_path / "sweep",
        "--first",
        200,
        "--last",
        410,
        "--step",
        25,
        "--json",
    )
    result = json.loads(invoke_command(*arguments).stdout)
    assert result["codes"] == [*range(200, 401, 25), 410]
    assert result["sharpest"] == pytest.approx(300, abs=6)
    with pytest.raises(InputError, match="not empty"):
        invoke_command(*arguments)

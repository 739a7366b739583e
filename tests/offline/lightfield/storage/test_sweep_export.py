import numpy as np
import pytest
from support.lightfields import FAR, NEAR, make_card_field

from pdaf_hw.errors import InputError
from pdaf_hw.storage.sweep import Sweep
from pdaf_models import measure_phase
from pdaf_offline.lightfield import Box, write_sweep

MOST_OF_THE_FRAME = Box(10, 10, 76, 60)


@pytest.mark.parametrize("grid", [(5, 5), (4, 3)])
def test_phase_times_dcc_leads_to_the_sharpest_frame(tmp_path, grid):
    write_sweep(make_card_field(*grid, MOST_OF_THE_FRAME), tmp_path, 21, (FAR, 2))
    sweep = Sweep(tmp_path)
    manifest, inside = sweep.manifest, MOST_OF_THE_FRAME.expand(-6).slices
    assert manifest.in_focus == pytest.approx(600 * (NEAR - FAR) / (2 - FAR), abs=8)
    for code in (150, 300, 570):
        left, right = (sweep.load_image(side, code)[inside] - 64.0 for side in ("left", "right"))
        move = manifest.dcc * measure_phase(left, right, interleave=1).shift
        assert move == pytest.approx(manifest.in_focus - code, rel=0.2)
    contrast = [np.diff(sweep.load_image("image", code)[inside] / 1).var() for code in sweep.codes]
    assert sweep.codes[np.argmax(contrast)] == pytest.approx(manifest.in_focus, abs=30)


def test_one_column_of_views_has_no_halves(tmp_path):
    with pytest.raises(InputError, match="no left and right halves"):
        write_sweep(make_card_field(1, 5), tmp_path)

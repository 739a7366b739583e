import pytest

from pdaf_hw.layout import Layout
from pdaf_hw.module import load_module


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left": [[0, 0]]}, "same number"),
        ({"right": [[0, 2], [16, 10]]}, "outside the tile"),
        ({"left": [[0, 0], [0, 0]]}, "twice"),
        ({"tiles": [206, 154]}, "do not fit"),
    ],
)
def test_an_invalid_layout_is_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        Layout(**load_module("chan2019").layout.model_dump() | change)

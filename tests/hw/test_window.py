import pytest

from pdaf_hw.errors import InputError
from pdaf_hw.window import Window


@pytest.mark.parametrize("sides", [(0.6, 0, 0.5, 1), (0, 0, 0, 1), (float("nan"), 0, 1, 1)])
def test_a_window_must_lie_inside_the_image(sides):
    with pytest.raises(InputError, match="inside"):
        Window(*sides)

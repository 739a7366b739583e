import pytest

from pdaf_service.analysis.focus_trial import count_reversals


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([0], 0),
        ([0, 200, 195, 300], 0),
        ([0, 200, 150], 1),
        ([0, 200, 192, 184, 176], 1),
        ([0, -5, 200], 0),
        ([300, 100, 200, 150, 150, 152], 2),
    ],
)
def test_a_reversal_is_a_visible_change_of_direction(positions, expected):
    assert count_reversals(positions) == expected

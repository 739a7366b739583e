from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from support.lightfields import CARD, FAR, NEAR, make_card_field

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield import focal_stack
from pdaf_offline.lightfield.refocus import focal_stack as refocus


@pytest.mark.parametrize("disparity", [0, -2, 0.37])
def test_a_layer_is_the_mean_of_the_views_shifted_back(disparity):
    field = make_card_field()
    shifted = [
        ndimage.shift(view / 255, (0, disparity * row, disparity * column), order=5, mode="nearest")
        for view, (column, row) in zip(field.views.numpy(), field.offsets, strict=True)
    ]
    difference = focal_stack(field, [disparity])[0] - np.mean(shifted, axis=0).transpose(1, 2, 0)
    assert np.abs(difference).mean() < (1e-3 if disparity % 1 else 1e-5)


def test_each_surface_matches_the_centre_view_at_its_own_disparity():
    field = make_card_field()
    near, far = np.abs(focal_stack(field, [NEAR, FAR]) - field.view())
    card, wall = CARD.expand(-3).slices, np.s_[4:12, 4:-4]
    assert near[card].mean() < far[card].mean() / 5
    assert far[wall].mean() < near[wall].mean() / 5


def test_missing_views_do_not_darken_the_image():
    field = make_card_field()
    kept = [0, 3, 7, 11, 12, 13, 19, 22]
    sparse = replace(field, views=field.views[kept], offsets=field.offsets[kept])
    assert focal_stack(sparse, [0.5]).mean() == pytest.approx(field.view().mean(), abs=0.005)


def test_sixteen_bit_views_give_the_same_stack():
    field = make_card_field()
    deep = replace(field, views=(field.views.int() * 257).to(torch.uint16))
    assert focal_stack(deep, [0.4]) == pytest.approx(focal_stack(field, [0.4]), abs=1e-5)


def test_batching_the_layers_does_not_change_them(monkeypatch):
    field, layers = make_card_field(), np.float32([-1, 0, 1])
    monkeypatch.setattr(refocus, "BATCH_PIXELS", 1)
    batched = np.stack(list(refocus.iterate_focal_slices(field, layers)))
    assert batched == pytest.approx(focal_stack(field, layers), abs=1e-4)


@pytest.mark.parametrize("disparity", [1e6, float("nan")])
def test_an_impossible_disparity_is_refused(disparity):
    with pytest.raises(InputError, match="out of the frame"):
        focal_stack(make_card_field(), [disparity])


@pytest.mark.parametrize("binning", [1, 2])
def test_integer_shifts_give_the_same_layers_as_phase_ramps(binning):
    field, disparities = make_card_field(), np.float32([-2, -1, 0, 1])
    layers = refocus.refocus_by_integer_shifts(field, list(range(25)), disparities, CARD, binning)
    expected = torch.nn.functional.avg_pool2d(
        refocus.refocus_plane(field, disparities, CARD), binning
    )
    assert layers.numpy() == pytest.approx(expected.numpy(), abs=2e-3)

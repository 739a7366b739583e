from dataclasses import replace

import numpy as np
import pytest
import torch
from support.lightfields import CARD, FAR, NEAR, make_card, make_card_field, make_star_field

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield import Box, estimate_depth, find_disparity_range
from pdaf_offline.lightfield.depth import stereo
from pdaf_offline.lightfield.sim import scenes
from pdaf_offline.lightfield.sim.renderer import LayeredScene


def assert_card_and_wall(disparity, tolerance=0.04):
    assert np.median(disparity[CARD.expand(-4).slices]) == pytest.approx(NEAR, abs=tolerance)
    assert np.median(disparity[4:12]) == pytest.approx(FAR, abs=tolerance)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (scenes.make_smooth_scene, 0.08),
        (scenes.make_cluttered_scene, 0.08),
        (scenes.make_patterned_scene, 0.06),
    ],
)
def test_few_pixels_are_bad(make, limit):
    # Outlines are a larger fraction of this small image than of the benchmark's.
    scene = make(7, 160)
    error = estimate_depth(make_star_field(scene)).disparity - scene.render_disparity()
    assert (np.abs(error) > 0.07)[15:-15, 15:-15].mean() < limit


@pytest.mark.parametrize("grid", [(2, 1), (1, 5), (2, 2), (3, 3), (4, 6), (17, 3)])
def test_any_grid_gives_the_same_depth(grid):
    assert_card_and_wall(estimate_depth(make_card_field(*grid)).disparity, tolerance=0.07)


def test_views_off_the_axes_are_enough():
    field = make_card_field()
    kept = np.flatnonzero(field.offsets.all(axis=1) | ~field.offsets.any(axis=1))
    sparse = replace(field, views=field.views[kept], offsets=field.offsets[kept])
    assert_card_and_wall(estimate_depth(sparse).disparity)


def test_wide_baselines_are_found_with_no_hint():
    rng, box = np.random.default_rng(0), Box(60, 50, 70, 60)
    layers = [
        scenes.make_backdrop(rng, Box(0, 0, 192, 160), 5.3, 0.06),
        make_card(rng, box, 17.6, 0.06),
    ]
    disparity = estimate_depth(LayeredScene(192, 160, layers).render_light_field(3, 3)).disparity
    assert np.median(disparity[box.slices]) == pytest.approx(17.6, abs=0.1)
    assert np.median(disparity[10:25]) == pytest.approx(5.3, abs=0.1)


@pytest.mark.parametrize("effort", ["quick", "normal"])
def test_the_range_holds_the_scene_and_little_more(effort):
    low, high = find_disparity_range(make_card_field(), effort)
    assert FAR - 1 < low < FAR
    assert NEAR < high < NEAR + 1


def test_tiles_join_without_a_seam(monkeypatch):
    whole = estimate_depth(make_card_field()).disparity
    monkeypatch.setattr(stereo, "TILE_SIDE", 48)
    assert (np.abs(estimate_depth(make_card_field()).disparity - whole) > 0.07).mean() < 0.01


def test_confidence_is_low_only_where_there_is_nothing_to_match():
    confidence = estimate_depth(make_card_field(card_contrast=0)).confidence
    assert np.median(confidence[CARD.expand(-8).slices]) < 0.4
    assert np.median(confidence[4:12]) > 0.9


def test_blank_views_are_refused_unless_a_range_is_given():
    field = make_card_field()
    blank = replace(field, views=torch.full_like(field.views, 90))
    with pytest.raises(InputError, match="no detail in common"):
        estimate_depth(blank)
    depth = estimate_depth(blank, (-1, 1))
    assert np.isfinite(depth.disparity).all()
    assert depth.confidence.max() == 0

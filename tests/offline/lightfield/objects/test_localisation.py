import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.lightfields import (
    CARD,
    FAR,
    NEAR,
    make_card,
    make_card_field,
    save_red_patch_detector,
)

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield import (
    Box,
    Detection,
    Geometry,
    OnnxDetector,
    fetch_default_detector,
    load_light_field,
    locate_objects,
)
from pdaf_offline.lightfield.sim import scenes
from pdaf_offline.lightfield.sim.renderer import LayeredScene

needs_download = pytest.mark.skipif(
    not os.environ.get("PDAF_TEST_DETECTOR"), reason="set PDAF_TEST_DETECTOR=1 to download 167 MB"
)


@pytest.mark.parametrize(("stereo", "method"), [(False, "defocus"), (True, "stereo")])
def test_a_box_gets_its_disparity_between_layers_and_its_distance(stereo, method):
    field = replace(make_card_field(), geometry=Geometry(focal_px=500, baseline_m=0.002))
    (located,) = locate_objects(field, boxes=[CARD], stereo=stereo)
    assert (located.method, located.found_on) == (method, "given")
    assert located.disparity == pytest.approx(NEAR, abs=0.02 if stereo else 0.05)
    assert located.distance_m == pytest.approx(1 / located.disparity)


def test_a_loose_box_ignores_a_higher_contrast_background():
    field = make_card_field(card_contrast=0.015, wall_contrast=0.12)
    (located,) = locate_objects(field, boxes=[CARD.expand(12)], stereo=False)
    assert located.defocus.layers[located.defocus.ssml.argmax()] == pytest.approx(FAR, abs=0.2)
    assert located.disparity == pytest.approx(NEAR, abs=0.07)


def test_a_box_on_the_background_gets_the_background():
    (located,) = locate_objects(make_card_field(), boxes=[Box(-10, -10, 32, 80)])
    assert located.box == Box(0, 0, 22, 70)
    assert located.disparity == pytest.approx(FAR, abs=0.03)


def test_a_featureless_box_gets_no_disparity():
    field = make_card_field()
    blank = replace(field, views=torch.full_like(field.views, 200))
    (located,) = locate_objects(blank, boxes=[CARD], disparity_range=(-1, 1))
    assert (located.disparity, located.note) == (None, "the box has no detail to focus on")


def test_a_box_outside_the_view_is_refused():
    with pytest.raises(InputError, match="of the 96x80 view"):
        locate_objects(make_card_field(), boxes=[Box(200, 0, 30, 30)])


def test_an_object_behind_a_fence_is_found_on_the_stack(tmp_path):
    rng, frame, box = np.random.default_rng(3), Box(0, 0, 128, 128), Box(44, 40, 40, 40)

    def apply_tint(layer, *colour):
        return replace(layer, rgba=layer.rgba * torch.tensor([*colour, 1]).view(4, 1, 1))

    layers = [
        apply_tint(scenes.make_backdrop(rng, frame, -1.5, 0.04), 0.6, 1, 1),
        apply_tint(make_card(rng, box, -0.6, 0.08), 1.8, 0.1, 1),
        apply_tint(scenes.make_fence(rng, frame, 2.2, 11, coverage=0.55), 0.7, 0.8, 1),
    ]
    field = LayeredScene(128, 128, layers).render_light_field(7, 7)
    detector = OnnxDetector(save_red_patch_detector(tmp_path / "red.onnx", window=28))
    assert locate_objects(field, detector, search_stack=False) == []
    (located,) = locate_objects(field, detector)
    assert (located.label, located.found_on) == ("red thing", "stack")
    assert located.box.intersect(box).area > 0.8 * box.area
    assert located.disparity == pytest.approx(-0.6, abs=0.07)


def test_where_stereo_is_unreliable_the_defocus_depth_is_kept():
    field = make_card_field(9, 9, card_contrast=0.03, wall_contrast=0.03)
    noise = np.random.default_rng(0).normal(0, 22, field.views.shape)
    noisy = replace(field, views=(field.views + torch.tensor(noise)).clamp(0, 255).byte())
    (located,) = locate_objects(noisy, boxes=[CARD.expand(4)], disparity_range=(-2, 2))
    assert located.method == "defocus"
    assert "stereo is unreliable" in located.note
    assert located.disparity == pytest.approx(NEAR, abs=0.15)


def test_an_object_that_is_not_occluded_is_reported_once():
    def detector(_):
        return [Detection("cat", 0.9, CARD), Detection("dog", 0.8, CARD.expand(2))]

    (located,) = locate_objects(make_card_field(), detector)
    assert (located.label, located.found_on) == ("cat", "all-in-focus")


@needs_download
def test_the_default_detector_locates_both_bears(shared_data):
    field = load_light_field(shared_data / "lightfield" / "dino")
    located = locate_objects(field, OnnxDetector(fetch_default_detector()))
    assert [(item.label, item.method) for item in located] == [("teddy bear", "stereo")] * 2


@needs_download
def test_the_default_detector_detects_behind_a_fence():
    field = scenes.make_fenced_scene(256).render_light_field()
    located = locate_objects(field, OnnxDetector(fetch_default_detector()))
    (sign,) = [item for item in located if item.label == "stop sign"]
    assert sign.found_on == "stack"
    assert sign.disparity == pytest.approx(-0.7, abs=0.07)


def test_a_small_near_object_is_not_lost_in_the_range_of_a_large_view():
    rng, box = np.random.default_rng(0), Box(201, 123, 20, 20)
    layers = [
        scenes.make_backdrop(rng, Box(0, 0, 400, 400), -1, 0.06),
        make_card(rng, box, 2.3, 0.06),
    ]
    (located,) = locate_objects(
        LayeredScene(400, 400, layers).render_light_field(5, 1), boxes=[box]
    )
    assert located.disparity == pytest.approx(2.3, abs=0.05)


@pytest.mark.parametrize(("side", "grid_side"), [(48, 3), (64, 9), (128, 5)])
@pytest.mark.parametrize("disparity", [0.0, 0.4])
def test_a_flat_textured_subject_in_small_views_has_a_disparity(side, grid_side, disparity):
    bounds = Box(0, 0, side, side)
    backdrop = scenes.make_backdrop(np.random.default_rng(0), bounds, disparity, 0.1)
    field = LayeredScene(side, side, [backdrop]).render_light_field(grid_side, grid_side)
    (located,) = locate_objects(field, boxes=[bounds.expand(-side // 8)])
    assert located.disparity == pytest.approx(disparity, abs=0.04)

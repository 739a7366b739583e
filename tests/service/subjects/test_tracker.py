import math

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from support.subject_scenes import make_texture, render_sprites

from pdaf_hw.window import Window
from pdaf_service.subjects.tracker import TemplateTracker

WIDTH, HEIGHT, SIDE = 320, 240, 60
WALL = make_texture(0, (WIDTH, HEIGHT))
SUBJECT = make_texture(1, (SIDE, SIDE), roughness=-0.6)
OCCLUDER = make_texture(2, (120, 200))


def make_window(x, y, side=SIDE):
    return Window(x / WIDTH, y / HEIGHT, side / WIDTH, side / HEIGHT)


def get_error_px(tracker, x, y, side=SIDE):
    centre = np.multiply(tracker.window.centre, (WIDTH, HEIGHT))
    return math.dist(centre, (x + side / 2, y + side / 2))


def run_tracker(tracker, sprite_lists, first_sequence=0):
    states = []
    for sequence, sprites in enumerate(sprite_lists, first_sequence):
        tracker.update(render_sprites(sequence, WALL, sprites), timeout_s=0.3)
        states.append(tracker.state)
    return states


def test_the_window_follows_its_subject_through_defocus_and_exposure_changes():
    tracker = TemplateTracker(make_window(20, 90), 64)
    for sequence in range(45):
        x, y = 20 + 5 * sequence, round(90 + 60 * math.sin(sequence / 6))
        subject = gaussian_filter(SUBJECT, max(3 - sequence / 3, 0) + 2 * (25 < sequence < 30))
        frame = render_sprites(sequence, WALL, [(subject, x, y)], level=(200, 80)[sequence % 2])
        tracker.update(frame, timeout_s=0.3)
        assert tracker.state == "tracking"
        assert get_error_px(tracker, x, y) < 4


def test_the_window_grows_with_an_approaching_subject():
    tracker = TemplateTracker(make_window(100, 60), 64)
    sides = range(SIDE, 101)
    resized = (np.asarray(Image.fromarray(SUBJECT).resize((side, side))) for side in sides)
    assert set(run_tracker(tracker, ([(item, 100, 60)] for item in resized))) == {"tracking"}
    assert tracker.window.width * WIDTH == pytest.approx(100, rel=0.12)
    assert get_error_px(tracker, 100, 60, 100) < 5


def test_a_brief_occluder_is_neither_followed_nor_reported():
    tracker, subject = TemplateTracker(make_window(130, 90), 64), (SUBJECT, 130, 90)
    crossing = [[subject, (OCCLUDER, x, 20)] for x in range(-40, 260, 25)]
    assert set(run_tracker(tracker, [[subject]] * 3 + crossing + [[subject]])) == {"tracking"}
    assert get_error_px(tracker, 130, 90) < 2


def test_a_missing_subject_is_lost_after_the_timeout_and_found_anywhere():
    tracker = TemplateTracker(make_window(30, 30), 64)
    states = run_tracker(tracker, [[(SUBJECT, 30, 30)]] * 3 + [[]] * 30)
    assert states == ["tracking"] * 12 + ["lost"] * 21
    assert get_error_px(tracker, 30, 30) < 2
    assert run_tracker(tracker, [[(SUBJECT, 220, 150)]] * 6, 33)[-1] == "tracking"
    assert get_error_px(tracker, 220, 150) < 2


def test_a_subject_that_leaves_the_image_is_lost():
    tracker = TemplateTracker(make_window(200, 90), 64)
    assert run_tracker(tracker, ([(SUBJECT, x, 90)] for x in range(200, 420, 6)))[-1] == "lost"


def test_a_shaded_blank_wall_cannot_be_tracked():
    tracker = TemplateTracker(make_window(20, 20), 64)
    y, x = np.mgrid[-0.6 : 0.6 : HEIGHT * 1j, -0.8 : 0.8 : WIDTH * 1j]
    for sequence in range(15):
        tracker.update(render_sprites(sequence, (1 + 0.7 * (x * x + y * y)) ** -2, []), 0.3)
    assert (tracker.state, tracker.window) == ("lost", make_window(20, 20))

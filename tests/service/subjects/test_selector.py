from functools import cache

import numpy as np
import pytest
from support.subject_scenes import SCENE_SIZE, make_card_scene, make_texture, render_sprites

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame
from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.window import DEFAULT_WINDOW, WeightedWindow, Window
from pdaf_service.subjects.selection import Priority, Selection
from pdaf_service.subjects.selector import SubjectSelector

WIDE = Window(0.0625, 1 / 6, 0.875, 2 / 3)
CENTRE_CARD = Window(0.375, 0.3, 0.25, 0.4)
NEAR_CARD = Window(0.68, 0.25, 0.2, 0.35)
THREE_DEPTHS = make_card_scene(0.05, [(CENTRE_CARD, 0.45), (NEAR_CARD, 0.85)])


def make_selector(module_name="chan2019", windows=(), priority=None, **profile_fields):
    module = load_module(module_name)
    profile = Profile.nominal(module).model_copy(update=profile_fields)
    selector = SubjectSelector(ObservationPipeline(module, profile))
    selector.set_windows([WeightedWindow(window) for window in windows])
    selector.set_priority(priority)
    return selector


@cache
def get_three_depth_rig(module_name):
    return SimRig(load_module(module_name), THREE_DEPTHS)


def capture_at(rig, code):
    rig.lens.move(code)
    for _ in range(4):
        rig.camera.capture().close()
    return rig.camera.capture()


def run_survey(selector, rig, start_code):
    """Return the final selection, and the lens codes that were requested."""
    selector.restart()
    codes = [start_code]
    while True:
        with capture_at(rig, codes[-1]) as frame:
            selection = selector.select(frame, codes[-1], is_scanning=True)
        if selection.probe_code is None:
            return selection, codes[1:]
        codes.append(selection.probe_code)


def get_coverage(window, card):
    return window.compute_overlap_area(card) / window.area


class UnreadableFrame(Frame):
    def __getattribute__(self, name):
        raise AssertionError(f"the selector read frame.{name}")


def test_one_window_without_a_priority_is_unchanged_and_reads_nothing():
    selector = make_selector()
    selector.restart()
    for is_scanning in (True, False):
        selection = selector.select(UnreadableFrame(), 300, is_scanning, is_continuous=True)
        assert selection == Selection(DEFAULT_WINDOW)


def test_a_window_that_moves_is_the_same_subject_but_one_that_jumps_is_not():
    selector = make_selector(windows=[Window(0, 0.4, 0.2, 0.2)])
    for x in np.arange(0.05, 0.8, 0.05):
        window = Window(x, 0.4, 0.2, 0.2)
        assert not selector.set_windows([WeightedWindow(window)])
        assert selector.select(UnreadableFrame(), 300, True) == Selection(window)
    assert selector.set_windows([WeightedWindow(Window(0, 0, 0.2, 0.2))])


@pytest.mark.parametrize(
    ("weights", "message"), [([1] * 11, "at most 10 windows"), ([0, 0], "weight above 0")]
)
def test_invalid_windows_change_nothing(weights, message):
    selector = make_selector(windows=[WIDE])
    with pytest.raises(InputError, match=message):
        selector.set_windows([WeightedWindow(NEAR_CARD, weight) for weight in weights])
    assert selector.windows == (WeightedWindow(WIDE),)


@pytest.mark.parametrize("module_name", ["chan2019", "imx708"])
@pytest.mark.parametrize("priority", Priority)
def test_each_priority_picks_its_subject_from_any_start(module_name, priority):
    rig, selector = get_three_depth_rig(module_name), make_selector(module_name, [WIDE], priority)
    for code in np.linspace(*selector.pipeline.profile.focus_range, 3):
        selection, _ = run_survey(selector, rig, round(code))
        centre, near = (get_coverage(selection.window, card) for card in (CENTRE_CARD, NEAR_CARD))
        coverage = {"nearest": near, "centre": centre, "largest": 1 - near - centre}[priority]
        assert selection.changed
        assert coverage > 0.6


def test_the_probes_correct_a_nominal_dcc_of_the_wrong_sign():
    selector = make_selector(windows=[WIDE], priority=Priority.NEAREST, dcc=((300.0,),))
    selection, _ = run_survey(selector, get_three_depth_rig("chan2019"), 300)
    assert get_coverage(selection.window, NEAR_CARD) > 0.6


@pytest.mark.parametrize("heavy_index", [0, 9])
def test_the_weights_decide_between_ten_windows(heavy_index):
    windows = [Window(0.03, 0.1 * row, 0.12, 0.1) for row in range(9)]
    windows.append(Window(0.72, 0.3, 0.12, 0.1))
    selector = make_selector()
    weights = [20 if index == heavy_index else 1 for index in range(10)]
    selector.set_windows(list(map(WeightedWindow, windows, weights)))
    selection, _ = run_survey(selector, get_three_depth_rig("chan2019"), 300)
    assert get_coverage(selection.window, windows[heavy_index]) == pytest.approx(1)


def test_a_fine_texture_that_defocus_hides_is_found_by_probing_inside_the_limits():
    noise = np.random.default_rng(0).normal(1, 0.25, SCENE_SIZE[::-1]).astype(np.float32)
    rig = SimRig(load_module("chan2019"), make_card_scene(0.0, [(NEAR_CARD, 0.85, noise)]))
    selector = make_selector(windows=[WIDE], priority=Priority.NEAREST)
    selector.set_limits(40, 560)
    selection, codes = run_survey(selector, rig, 40)
    assert get_coverage(selection.window, NEAR_CARD) > 0.6
    assert codes == [127, 300, 473]


def test_a_single_surface_needs_no_probe_and_keeps_the_whole_window():
    rig = SimRig(load_module("chan2019"), make_card_scene(0.4, []))
    selection, codes = run_survey(
        make_selector(priority=Priority.LARGEST, dcc_measured=True), rig, 200
    )
    assert (selection.window, codes) == (DEFAULT_WINDOW, [])


@pytest.mark.parametrize(("frame_count", "expected_change_count"), [(8, 0), (20, 1)])
def test_continuous_mode_switches_to_a_nearer_subject_only_after_the_hold_time(
    frame_count, expected_change_count
):
    rig = SimRig(load_module("chan2019"), make_card_scene(0.05, [(CENTRE_CARD, 0.45)]))
    selector = make_selector(windows=[WIDE], priority=Priority.NEAREST)
    run_survey(selector, rig, 273)
    capture_at(rig, 273).close()
    rig.set_scene(THREE_DEPTHS)
    selections = []
    for _ in range(frame_count):
        with rig.camera.capture() as frame:
            selections.append(selector.select(frame, 273, False, is_continuous=True))
    assert sum(selection.changed for selection in selections) == expected_change_count
    expected_card = NEAR_CARD if expected_change_count else CENTRE_CARD
    assert get_coverage(selections[-1].window, expected_card) > 0.6


def test_a_tracked_window_moves_without_a_change_of_subject_and_survives_a_trigger():
    selector = make_selector(windows=[Window(0.1, 0.375, 0.1875, 0.25)])
    selector.set_tracking(True)
    wall, subject = make_texture(0, (320, 240)), make_texture(1, (60, 60))
    for sequence in range(25):
        selector.restart()
        frame = render_sprites(sequence, wall, [(subject, 32 + 8 * sequence, 90)])
        selection = selector.select(frame, 300, False, is_continuous=True)
        assert (selection.changed, selection.tracking_state) == (False, "tracking")
    assert selection.window.x == pytest.approx(0.7, abs=0.02)
    selector.set_tracking(False)
    selection = selector.select(frame, 300, False, is_continuous=True)
    assert selection == Selection(Window(0.1, 0.375, 0.1875, 0.25), changed=True)

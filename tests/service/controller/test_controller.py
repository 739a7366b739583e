"""The controller's guarantees for any policy, and its saved state."""

import json
import math
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.focus_rig import FocusRig, make_flat_scene

from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_models.observation import MeasurementFlags, Observation
from pdaf_models.policies.base import Policy, PolicyOutput
from pdaf_models.policies.registry import CONTROLLERS
from pdaf_service.controller import Controller, FocusMode, FocusRange, make_controller

PROFILE = Profile.nominal(load_module("chan2019"))


@dataclass
class ScriptPosition:
    index: int = 0


class ScriptedPolicy(Policy):
    state_type = ScriptPosition

    def __init__(self, targets):
        self._targets = targets

    def start(self, position, limits):
        return ScriptPosition()

    def step(self, cycle, observation):
        cycle.index += 1
        target = self._targets[cycle.index % len(self._targets)]
        return PolicyOutput(target, MeasurementFlags.NOTHING)


@given(st.lists(st.floats(), min_size=1, max_size=5), st.integers(0, 600), st.integers(0, 600))
def test_no_target_exceeds_the_limits_and_every_cycle_ends(targets, first, second):
    low, high = sorted((first, second))
    profile = PROFILE.model_copy(update={"hysteresis_codes": 9})
    controller = Controller(ScriptedPolicy(targets), profile, 300)
    controller.set_limits(low, high)
    controller.trigger()
    decisions = [controller.step(Observation(0)) for _ in range(Policy.max_frames)]
    assert all(low <= decision.target <= high for decision in decisions)
    assert decisions[-1].state == "failed"


def test_a_manual_move_must_be_finite():
    with pytest.raises(InputError, match="finite"):
        make_controller("linear", PROFILE, 0).move_to(math.nan)


def test_cancel_stops_the_lens():
    rig = FocusRig(make_flat_scene(0.9), controller="contrast")
    rig.controller.trigger()
    rig.run_frames(4)
    rig.controller.cancel()
    assert {(result.moved, result.state) for result in rig.run_frames(5)} == {(False, "idle")}


@pytest.mark.parametrize(
    ("focus_range", "expected"),
    [
        (FocusRange.NORMAL, (418, 952)),
        (FocusRange.MACRO, (541, 952)),
        (FocusRange.FULL, (329, 1023)),
    ],
)
def test_the_range_bounds_a_contrast_scan(focus_range, expected):
    controller = make_controller("contrast", Profile.nominal(load_module("imx708")), 600)
    controller.set_range(focus_range)
    controller.trigger()
    codes = [controller.step(Observation(0)).target for _ in range(25)]
    assert (min(codes), max(codes)) == expected


@pytest.mark.parametrize("name", CONTROLLERS)
def test_a_state_restored_from_json_gives_the_same_decisions(name):
    rig = FocusRig(make_flat_scene(0.7, 60), controller=name)
    copy = make_controller(name, PROFILE, 0)
    rig.engine.set_mode(FocusMode.CONTINUOUS)
    for frame in range(40):
        if frame == 25:
            rig.rig.set_scene(make_flat_scene(0.2, 60))
        copy.set_state(json.loads(json.dumps(rig.controller.get_state(), allow_nan=False)))
        (result,) = rig.run_frames(1)
        assert copy.step(result.observation) == result.decision


@pytest.mark.parametrize("change", [{"limits": [0, 9999]}, {"mode": "sport"}])
def test_an_invalid_state_is_refused(change):
    controller = make_controller("linear", PROFILE, 100)
    state = controller.get_state()
    with pytest.raises(InputError):
        controller.set_state(state | change)
    assert controller.get_state() == state

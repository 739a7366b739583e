"""Continuous mode on validation scenes whose phase is weak, biased or sparse."""

import numpy as np
import pytest

from pdaf_models.observation import MISS_UNITS
from pdaf_offline.evaluation import motion
from pdaf_offline.evaluation.environment import PolicySpec, SimulatedEnvironment
from pdaf_offline.evaluation.suite import make_case_specs

ACTOR = PolicySpec("actor")


def load_scene(module, index):
    return SimulatedEnvironment(make_case_specs("validation", index + 1, module, None)[index])


def score_scenario(module, index, scenario):
    environment = motion.load_scenario(load_scene(module, index), scenario)
    records = motion.run_scenario(environment, ACTOR)
    return motion.score_run(environment, "actor", scenario, records)


@pytest.mark.parametrize(("module", "index"), [("imx708", 100), ("chan2019", 120)])
def test_a_constant_phase_bias_does_not_move_a_resting_lens(module, index):
    run = motion.start_continuous_run(load_scene(module, index), ACTOR)
    records = [run.step() for _ in range(160)][70:]
    assert np.ptp([record.resting_units for record in records]) == 0


@pytest.mark.parametrize(
    ("module", "index", "scenario"),
    [("chan2019", 114, "drift"), ("chan2019", 109, "walk-out"), ("imx708", 177, "hand-held")],
)
def test_focused_is_withdrawn_when_weak_phase_understates_the_defocus(module, index, scenario):
    assert score_scenario(module, index, scenario).false_lock_fraction <= 0.025


def test_following_ends_in_focus_despite_a_phase_bias():
    assert score_scenario("chan2019", 117, "pan").resting_focused_error_units <= MISS_UNITS


def test_the_lens_rests_while_auto_exposure_recovers():
    assert score_scenario("chan2019", 111, "exposure").lens_span_units == 0

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pdaf_models.observation import Observation
from pdaf_models.policies.base import State, TravelLimits
from pdaf_models.policies.libcamera import LibcameraPolicy, LibcameraTuning, Stage

UNITS_PER_DIOPTRE = 40
LIMITS = TravelLimits(0, 600)
TUNING = LibcameraTuning(gain=0.5)
POLICY = LibcameraPolicy(TUNING, UNITS_PER_DIOPTRE)


def make_observation(cells=((0, 0),), contrast=1.0):
    return Observation(0, grid_cells=cells, contrast=SimpleNamespace(coarse=contrast, brightness=1))


def compute_contrast(position, focus):
    return 1 + 4 / (1 + ((position - focus) / 60) ** 2)


def run_cycle(observe, policy=POLICY):
    cycle = policy.start(300, LIMITS)
    outputs = [policy.step(cycle, observe(cycle.position))]
    while outputs[-1].state == State.SCANNING and len(outputs) < policy.max_frames:
        outputs.append(policy.step(cycle, observe(cycle.position)))
    return outputs


def test_cells_are_gated_clipped_and_weighted():
    cells = (500, 15), (10, 2000), (100, 64)
    output = POLICY.step(POLICY.start(300, LIMITS), make_observation(cells))
    assert output.target == pytest.approx(300 + 0.5 * (10 * 504 + 100 * 56) / (504 + 56))


def test_continuous_moves_wait_for_four_equal_signs_and_are_damped():
    cycle = POLICY.start_continuous(300, LIMITS)
    targets = [POLICY.step(cycle, make_observation(((60, 24),))).target for _ in range(4)]
    assert targets == pytest.approx([300, 300, 300, 300 + 30 * 16 / (16 + 8)])


def test_the_phase_loop_stops_short_by_the_squelch():
    outputs = run_cycle(lambda position: make_observation(((100 - position, 100),)))
    assert (outputs[0].target, outputs[-1].state) == (300 - 2 * UNITS_PER_DIOPTRE, State.FOCUSED)
    assert 0 < outputs[-1].target - 100 < 0.125 * UNITS_PER_DIOPTRE
    assert len({output.target for output in outputs[-5:]}) == 1


@pytest.mark.parametrize("fine_step", [0, 0.25])
def test_without_phase_a_scan_finds_the_contrast_peak(fine_step):
    policy = LibcameraPolicy(replace(TUNING, fine_step=fine_step), UNITS_PER_DIOPTRE)
    outputs = run_cycle(lambda x: make_observation(contrast=compute_contrast(x, 235)), policy)
    assert min(output.target for output in outputs) == 0
    assert outputs[-1].state == State.FOCUSED
    assert outputs[-1].target == pytest.approx(235, abs=1 if fine_step else 6)


@pytest.mark.parametrize(
    ("confidence", "has_peak", "expected"),
    [
        (24, True, (State.FOCUSED, 120)),
        (24, False, (State.FAILED, 120)),
        (23, False, (State.FAILED, 0)),
    ],
)
def test_a_scan_ends_early_only_on_confident_phase_and_then_checks_contrast(
    confidence, has_peak, expected
):
    def observe(position):
        cells = ((120 - position, confidence if position <= 100 else 0),)
        if position == 0:
            cells = ((120, 0),)
        return make_observation(cells, compute_contrast(position, 120) if has_peak else 1)

    output = run_cycle(observe)[-1]
    assert (output.state, output.target) == pytest.approx(expected)


def test_a_continuous_scan_discards_its_samples_when_it_reverses():
    cycle = POLICY.start_continuous(300, LIMITS)
    stages = []
    for _ in range(150):
        POLICY.step(cycle, make_observation(contrast=compute_contrast(cycle.position, 380)))
        if not stages or stages[-1][0] != cycle.stage:
            stages.append((cycle.stage, len(cycle.samples)))
    order = Stage.PHASE_LOOP, Stage.REVERSIBLE_SCAN, Stage.COARSE_SCAN, Stage.SETTLING
    assert stages == [(stage, 0) for stage in (*order, Stage.PHASE_LOOP)]
    assert (cycle.state, cycle.position) == (State.FOCUSED, pytest.approx(380, abs=8))

import json
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from support.reference_frames import CASES, SMALL_WINDOW, make_case

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME, Window
from pdaf_models.observation import PHASE_AND_CONTRAST, MeasurementFlags
from pdaf_models.phase.tables import get_phase_kernel

# Measured by the NumPy implementation that format 1 actors were trained on (commit a8b3040).
REFERENCE = json.loads(Path(__file__).with_name("format_1_observations.json").read_text())


def make_pipeline(name, **module_changes):
    module, profile, frame, _ = make_case(name)
    return ObservationPipeline(module.model_copy(update=module_changes), profile), frame


@pytest.mark.parametrize("name", CASES)
def test_observations_equal_those_that_format_1_actors_were_trained_on(name):
    module, profile, frame, window = make_case(name)
    observation = ObservationPipeline(module, profile).observe(frame, window, 0, PHASE_AND_CONTRAST)
    expected, contrast = REFERENCE[name], astuple(observation.contrast)
    assert observation.shift == pytest.approx(expected["shift"], rel=1e-4)
    assert observation.features == pytest.approx(expected["features"], rel=1e-3, abs=1e-3)
    assert [*contrast[:5], *contrast[5], *contrast[6:]] == pytest.approx(expected["contrast"], 1e-4)


def test_listed_dead_pixels_do_not_affect_the_features():
    pipeline, frame = make_pipeline("sparse-calibrated")
    dead_sides = pipeline.profile.dead_left, pipeline.profile.dead_right
    expected = pipeline.observe(frame, DEFAULT_WINDOW, 0).features
    for planes, dead in zip(frame.planes, map(set, dead_sides), strict=True):
        for x, y in dead:
            if not dead & {(x, y - 1), (x, y + 1)}:
                planes[x % 2, y, x // 2] = 1023
    assert pipeline.observe(frame, DEFAULT_WINDOW, 0).features == expected


def test_a_saturated_window_has_no_confidence():
    pipeline, frame = make_pipeline("sparse")
    frame.planes[:] = 1023
    observation = pipeline.observe(frame, DEFAULT_WINDOW, 0)
    assert np.isfinite(observation.features).all()
    assert observation.confidence == 0


def test_a_moving_window_builds_no_tables():
    pipeline, frame = make_pipeline("sparse-calibrated")
    pipeline.observe(frame, Window(0, 0, 0.3, 0.3), 0)
    build_count = get_phase_kernel.cache_info().misses
    for start in np.linspace(0, 0.7, 40):
        assert pipeline.observe(frame, Window(start, 0.7 - start, 0.3, 0.3), 0).confidence > 0.5
    assert get_phase_kernel.cache_info().misses == build_count


@pytest.mark.parametrize("name", ["sparse-calibrated", "dense", "grid"])
def test_a_batch_of_windows_equals_each_window_alone(name):
    pipeline, frame = make_pipeline(name)
    corner = Window(0.999, 0.999, 0.001, 0.001)
    for windows in (SMALL_WINDOW, DEFAULT_WINDOW), (corner,), (corner, FULL_FRAME, SMALL_WINDOW):
        expected = [pipeline.observe(frame, window, 0).features for window in windows]
        assert pipeline.measure_windows(frame, windows) == expected


def test_the_phase_map_of_pd_pixels_shows_the_shift_in_every_cell():
    pipeline, frame = make_pipeline("dense")
    phase_map = pipeline.measure_phase_map(frame, 4, 3)
    assert phase_map.shift == pytest.approx(np.full((3, 4), 2.5), abs=0.1)
    assert phase_map.confidence.min() > 0.9


def test_the_phase_map_of_a_grid_gives_each_cell_its_own_confidence():
    pipeline, frame = make_pipeline("grid")
    frame.grid.confidence[0, :3] = 0, 16, 400
    phase_map = pipeline.measure_phase_map(frame, 16, 12)
    absent, weak, strong = phase_map.confidence[0, :3]
    assert absent == 0
    assert 0.4 < weak < 0.8
    assert strong > 0.99
    assert phase_map.shift[0, 2] == frame.grid.phase[0, 2]


@pytest.mark.parametrize(("min_confidence", "is_used"), [(12, True), (16, False)])
def test_the_module_sets_the_confidence_threshold_of_grid_cells(min_confidence, is_used):
    pipeline, frame = make_pipeline("grid", grid_min_confidence=min_confidence)
    frame.grid.confidence[:] = 14
    assert (pipeline.observe(frame, DEFAULT_WINDOW, 0).confidence > 0) == is_used


def test_grid_cells_are_listed_on_request():
    pipeline, frame = make_pipeline("grid")
    frame.grid.phase[:], frame.grid.confidence[:] = 100, 70
    observation = pipeline.observe(frame, DEFAULT_WINDOW, 0, MeasurementFlags.GRID_CELLS)
    assert np.allclose(observation.grid_cells, [(observation.defocus, 70)] * 32)


@pytest.mark.parametrize("first_row", [0, 3, 6])
def test_a_scrambled_grid_gives_no_phase(first_row):
    pipeline, frame = make_pipeline("grid")
    rng, shape = np.random.default_rng(0), (12 - first_row, 16)
    for _ in range(200):
        frame.grid.phase[first_row:] = rng.integers(-1024, 1024, shape)
        frame.grid.confidence[first_row:] = rng.integers(2048, size=shape)
        assert pipeline.observe(frame, DEFAULT_WINDOW, 0).features is None


def test_depth_edges_and_noisy_cells_are_not_a_scrambled_grid():
    pipeline, frame = make_pipeline("grid")
    frame.grid.confidence[:] = 900
    frame.grid.phase[:, 3:6] = frame.grid.phase[:, 9:12] = -800
    assert pipeline.observe(frame, DEFAULT_WINDOW, 0).features
    frame.grid.confidence[:] = 30
    frame.grid.phase[:, ::2] = 800
    assert pipeline.observe(frame, DEFAULT_WINDOW, 0).features

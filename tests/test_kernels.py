"""Each compiled kernel gives the results of its source run as ordinary Python.

The interpreted run also checks every index against the bounds of its array.
"""

import importlib
import importlib.util
import sys
import warnings
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from support.reference_frames import make_case, make_noise, make_texture

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_hw.sensor.raw_buffer import Lattice, RawFormat
from pdaf_models import measure_phase
from pdaf_models.contrast.metric import measure_contrast
from pdaf_models.observation import PHASE_AND_CONTRAST
from pdaf_models.phase.tables import get_phase_kernel

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT / directory).with_suffix("").parts): path
    for directory in ("hw", "models")
    for path in (ROOT / directory).rglob("*_kernels.py")
}


def load_interpreted(name):
    spec = importlib.util.spec_from_file_location(name, SOURCES[name])
    module = importlib.util.module_from_spec(spec)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        spec.loader.exec_module(module)
    return module


@pytest.fixture
def run_both(monkeypatch):
    """Returns the results of a function with the compiled kernels, then with their sources."""

    def run_function(function):
        compiled_result = function()
        for name in SOURCES:
            compiled, interpreted = importlib.import_module(name), load_interpreted(name)
            for key, value in list(vars(compiled).items()):
                if getattr(value, "__module__", None) == name and not key.startswith("_"):
                    for module_name, module in list(sys.modules.items()):
                        if module_name.startswith("pdaf") and vars(module).get(key) is value:
                            monkeypatch.setattr(module, key, getattr(interpreted, key))
        get_phase_kernel.cache_clear()
        return compiled_result, function()

    yield run_function
    get_phase_kernel.cache_clear()


@pytest.mark.parametrize("name", SOURCES)
def test_the_kernel_is_compiled(name):
    assert importlib.import_module(name).__file__.endswith(".abi3.so")


@pytest.mark.parametrize("name", ["sparse-small", "column-offsets", "dense-long-shift", "grid"])
def test_observations(run_both, name):
    module, profile, frame, window = make_case(name)
    compiled, interpreted = run_both(
        lambda: ObservationPipeline(module, profile).observe(frame, window, 0, PHASE_AND_CONTRAST)
    )
    assert compiled.features == pytest.approx(interpreted.features, rel=1e-3, abs=1e-3)
    assert compiled.contrast.features == pytest.approx(interpreted.contrast.features, rel=1e-4)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize(("shape", "interleave"), [((1, 8), 1), ((5, 17), 2), ((21, 40), 3)])
def test_phase_of_a_pair(run_both, shape, interleave, dtype):
    pair = [make_texture(*shape, shift, 1 + shift).astype(dtype) for shift in (0, 1)]
    compiled, interpreted = run_both(lambda: astuple(measure_phase(*pair, interleave, 0.125)))
    assert compiled == pytest.approx(interpreted, abs=1e-3)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (2, 2, 7, 2), (2, 14, 29)])
def test_contrast(run_both, shape, dtype):
    pixels = (1100 * make_noise(shape, 0)).astype(dtype)
    compiled, interpreted = run_both(lambda: measure_contrast(pixels, 64, 1023).features)
    assert compiled == pytest.approx(interpreted, rel=1e-4)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("is_uncached", [False, True])
def test_unpacking(run_both, is_packed, is_flipped, is_uncached):
    kernel = importlib.import_module("pdaf_hw.sensor.raw_kernels")
    stride = 30 if is_packed else 48
    raw_format = RawFormat(24, 6, stride, is_packed, 0, "RGGB", is_flipped, is_flipped, is_uncached)
    buffer = (256 * make_noise((6, stride), 0)).astype(np.uint8)
    requests = [
        (Lattice(0, 0, 1, 1, 24, 6), [(0, 0)]),
        (Lattice(0, 1, 4, 2, 6, 3), [(0, 0), (3, 0), (1, -1)]),
        (Lattice(5, 0, 6, 5, 4, 2), [(0, 0)]),
    ]
    assert np.array_equal(*run_both(lambda: kernel.unpack_lattices(buffer, raw_format, requests)))


def test_template_matching(run_both):
    kernel = importlib.import_module("pdaf_models.tracking.template_kernels")
    pixels, profile = make_texture(50, 70), np.full(32, 1 / 32, np.float32)

    def find_template():
        patch, mean = kernel.resample_image(pixels, 64, 30.2, 26.0, 2.1, 0.9, 37, 36)
        patch = (patch - patch.mean()) / patch.std()
        template = patch[1:33, 3:35] - patch[1:33, 3:35].mean()
        return *kernel.match_template(patch, template / template.std(), profile, 0.01), mean

    compiled, interpreted = run_both(find_template)
    assert compiled == pytest.approx(interpreted, rel=1e-3)
    assert compiled[:3] == pytest.approx((3, 1, 1), abs=0.05)


def test_lens_response(run_both):
    kernel = importlib.import_module("pdaf_models.tracking.response_kernels")
    gains, prior = np.array([-1, 0, 1], np.float32), np.ones((3, 3), np.float32)

    def compute_posterior():
        likelihood, moves = prior.copy(), [(100.0, 1.5, 100.0)]
        travels = kernel.compute_mean_positions(100, moves, 0.6, 0.4, (0, 1, 2))
        assert kernel.compute_motion_bound(moves, 0.6, 0.4, 2, 1) == pytest.approx(100)
        kernel.weigh_contrast_change(likelihood, travels, 0.2, 0.001)
        kernel.weigh_phase_change(likelihood, travels, gains, -50.0, 25.0, 80.0)
        return np.array([travels, *kernel.compute_marginals(likelihood, prior, 1e-6, 1)])

    compiled, interpreted = run_both(compute_posterior)
    assert compiled == pytest.approx(interpreted, abs=1e-5)
    assert compiled[0] == pytest.approx([100, 50, 0])
    assert compiled[1:].argmax(axis=1).tolist() == [1, 2]

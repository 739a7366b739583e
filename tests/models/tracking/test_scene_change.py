import numpy as np
import pytest

from pdaf_models.observation import Contrast, Observation
from pdaf_models.tracking.scene_change import SceneChangeDetector


def detect_changes(energies):
    detector = SceneChangeDetector()
    return [
        detector.update(Observation(300, contrast=Contrast(*[energy] * 5, (), False, 80_000, 200)))
        for energy in energies
    ]


def test_noise_raises_no_alarm():
    assert not any(detect_changes(np.random.default_rng(0).lognormal(0, 0.04, 500)))


@pytest.mark.parametrize("change", [[0.4], [0.75] * 8], ids=["large", "small but sustained"])
def test_a_drop_of_contrast_raises_an_alarm(change):
    alarms = detect_changes([1.0] * 40 + change)
    assert alarms[-1]
    assert not any(alarms[:40])


def test_a_slow_drift_from_the_first_frame_is_not_absorbed():
    assert detect_changes(0.99 ** np.arange(50))[-1]

import numpy as np
import pytest

from pdaf_calibration.analysis.focus_curve import fit_focus_curve
from pdaf_models.observation import Contrast


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("peak_code", [40, 50, 65])
def test_a_plateau_beside_the_peak_leaves_best_focus_among_the_sharpest_samples(
    peak_code, is_mirrored
):
    """Backlash at the end of the lens range holds the lens still for the first codes."""
    codes = np.r_[0:75:6, 75:601:25].astype(float)
    energies = 1 + 3 / (1 + ((codes.clip(min=peak_code - 13) - peak_code) / 48) ** 2)
    samples = [
        (600 - code if is_mirrored else code, Contrast(*[energy] * 5, (), False, 80_000, 200))
        for code, energy in zip(codes, energies, strict=True)
    ]
    best_code = fit_focus_curve(samples).best_code
    assert 0 <= (600 - best_code if is_mirrored else best_code) <= peak_code + 10

"""Recorded sweeps as ground truth."""

from pathlib import Path

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.storage.sweep import MANIFEST, Sweep
from pdaf_hw.window import DEFAULT_WINDOW
from pdaf_models.contrast.peak_fit import CLEAR_SIGMAS, find_peak
from pdaf_models.observation import MeasurementFlags


def find_sweeps(directories: tuple[Path, ...]) -> list[Path]:
    """Return the sweeps in or below sample directory. Raises `InputError` if one has none."""
    found = []
    for directory in directories:
        sweeps = sorted(
            path.parent for path in directory.rglob("*") if path.name.lower() == MANIFEST
        )
        if not sweeps:
            raise InputError(f"{directory} holds no sweep: there is no {MANIFEST} in it")
        found += sweeps
    return found


def get_true_focus(sweep: Sweep) -> float:
    """Return the sweep's `in_focus` code, or else its contrast peak."""
    if sweep.manifest.in_focus is not None:
        return sweep.manifest.in_focus
    pipeline = ObservationPipeline(sweep.module, Profile.nominal(sweep.module))
    observations = (
        pipeline.observe(sweep.get_frame(c), DEFAULT_WINDOW, c, MeasurementFlags.CONTRAST)
        for c in sweep.codes
    )
    peak = find_peak([(sample.lens, sample.contrast) for sample in observations if sample.contrast])
    if peak.sigmas < CLEAR_SIGMAS:
        raise InputError(
            f"{sweep.directory} has no clear contrast peak", f"state in_focus in {MANIFEST}"
        )
    return pipeline.lens_scale.to_code(peak.position)

"""Pure computation: phase, contrast, focus policies and the shipped actors."""

from pdaf_models.phase.estimator import Phase, measure_phase, measure_phase_grid

__all__ = ["Phase", "measure_phase", "measure_phase_grid"]

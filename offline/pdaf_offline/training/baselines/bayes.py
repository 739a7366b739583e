"""The Bayesian baseline's table: the mean and deviation of the shift at each defocus."""

import json
from pathlib import Path

import numpy as np

from pdaf_hw.storage.atomic_write import write_atomically
from pdaf_models.observation import TRAVEL_UNITS
from pdaf_offline.training.data.observation_dataset import ObservationDataset

DEVIATIONS_PER_MAD = 1.4826


def fit_bayes(dataset: ObservationDataset, path: Path) -> None:
    """Write the table to `path`, as JSON."""
    distances = np.arange(-TRAVEL_UNITS, TRAVEL_UNITS + 1, 4)
    moves = np.array(
        [
            np.interp(-distances, defocus, values[:, draw, 0])
            for defocus, values in zip(dataset.defocus, dataset.values, strict=True)
            for draw in range(dataset.draw_count)
        ]
    )
    # Medians, so that a few aliased scenes do not widen every Gaussian.
    mean = np.median(moves, axis=0)
    residuals: np.ndarray = np.abs(moves - mean)
    median_residual: np.ndarray = np.median(residuals, axis=0)
    deviation = np.maximum(median_residual * DEVIATIONS_PER_MAD, 1)
    columns = {"distance": distances, "mean": mean, "spread": deviation}
    table = {"format": 1} | {name: column.round(1).tolist() for name, column in columns.items()}
    write_atomically(path, json.dumps(table).encode() + b"\n")

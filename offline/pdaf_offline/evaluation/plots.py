"""Plots of an evaluation."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pdaf_models.observation import MISS_UNITS, SHARP_UNITS
from pdaf_offline.evaluation.metrics import group_by_controller
from pdaf_offline.evaluation.paper_experiment import (
    MOVE_COUNTS,
    START_RANGES,
    SceneResult,
    make_success_metric,
)
from pdaf_offline.evaluation.trials import EvaluationTrial

DPI = 80


def plot_live(trials: list[EvaluationTrial], path: Path) -> None:
    """Save the cumulative distributions of frames to lock, and of the final error."""
    figure = Figure((12, 4.2), layout="constrained")
    speed, accuracy = figure.subplots(1, 2)
    frames, errors = np.arange(61), np.arange(1, 101)
    for name, group in group_by_controller(trials).items():
        locks = np.array([trial.frame_count for trial in group if trial.is_success])
        speed.step(
            frames, 100 * (locks <= frames[:, None]).sum(1) / len(group), where="post", label=name
        )
        accuracy.plot(
            errors,
            100 * (np.array([abs(t.final_error_units) for t in group]) <= errors[:, None]).mean(1),
        )
    speed.set(xlabel="Frames", ylabel="Correct locks (%)", ylim=(0, 101))
    accuracy.set(
        xlabel="Final error (units of 600)", ylabel="Episodes within it (%)", ylim=(40, 101)
    )
    for tolerance in (SHARP_UNITS, MISS_UNITS):
        accuracy.axvline(tolerance, color="grey", linestyle=":")
    speed.legend(loc="lower right")
    figure.savefig(path, dpi=DPI)


def plot_profiles(scenes: list[SceneResult], path: Path) -> None:
    """Save each scene's phase shift against defocus."""
    figure = Figure((9, 5), layout="constrained")
    axes = figure.subplots()
    for scene in scenes:
        axes.plot(scene.distances_units, scene.shifts, linewidth=0.7)
    axes.set(
        xlabel="Lens position minus true focus (units)", ylabel="Shift, paper's estimator (columns)"
    )
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=DPI)


def plot_success(scenes: list[SceneResult], path: Path) -> None:
    """Save the paper's figures 6 and 7."""
    figure = Figure((13, 6), layout="constrained")
    for row, is_easy in zip(
        figure.subplots(2, 4, sharex=True, sharey=True), (True, False), strict=True
    ):
        selected = [scene for scene in scenes if scene.is_easy == is_easy]
        trials = [trial for scene in selected for trial in scene.trials]
        for axes, (near, far) in zip(row, START_RANGES, strict=True):
            inside = [trial for trial in trials if near <= abs(trial.start_error_units) < far]
            for name, group in group_by_controller(inside).items():
                percentages = [
                    100 * np.mean([bool(make_success_metric(n)[0](t)) for t in group])
                    for n in MOVE_COUNTS
                ]
                axes.plot(MOVE_COUNTS, percentages, marker="o", label=name)
            title = (
                f"{'Easy' if is_easy else 'Hard'} ({len(selected)} scenes), from {near} to {far}"
            )
            axes.set(title=title, ylim=(0, 102), xticks=MOVE_COUNTS)
            if inside and near == START_RANGES[0][0]:
                axes.legend(loc="lower right")
    figure.supxlabel("Moves")
    figure.supylabel("Within tolerance (%)")
    figure.savefig(path, dpi=DPI)


def plot_policies(scenes: list[SceneResult], path: Path) -> None:
    """Save the paper's figure 8: the mean move for each shift, at each step."""
    groups = group_by_controller([trial for scene in scenes for trial in scene.trials])
    figure = Figure((4.3 * len(groups), 4), layout="constrained")
    edges = np.linspace(-2.6, 2.6, 14)
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, (name, group) in zip(panels, groups.items(), strict=True):
        for step in range(3):
            long_enough = [trial for trial in group if len(trial.shifts) > step]
            shifts = [trial.shifts[step] for trial in long_enough]
            moves = [np.diff([t.start_error_units, *t.errors_units])[step] for t in long_enough]
            counts, totals = (np.histogram(shifts, edges, weights=w)[0] for w in (None, moves))
            centres = np.histogram(shifts, edges, weights=shifts)[0]
            is_plotted = counts >= 3
            axes.plot(
                centres[is_plotted] / counts[is_plotted],
                totals[is_plotted] / counts[is_plotted],
                ".-",
                label=f"move {step + 1}",
            )
        axes.set(title=name, xlabel="Shift (columns)")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.supylabel("Mean move (units)")
    figure.savefig(path, dpi=DPI)

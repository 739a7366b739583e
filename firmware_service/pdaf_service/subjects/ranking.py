"""Clusters cells by depth into subjects, and ranks the subjects by a priority."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.window import Window
from pdaf_service.subjects.depth_map import POSITIONS_UNITS, CellLayout, Values
from pdaf_service.subjects.selection import Priority

Mask = NDArray[np.bool_]

MIN_SUBJECT_EVIDENCE = 1.8
"""The log likelihood that one more depth must explain to count as a subject."""
MIN_CELL_EVIDENCE = 0.5
MAX_CLUSTER_COUNT = 8
EXCLUDED_RADIUS = 5
"""No second subject is sought within this many positions of another."""
MIN_CELL_COUNT = 2
"""A smaller cluster is an outlier, unless it covers half of a window."""
DOMINANT_FRACTION = 0.85
"""A cluster with this fraction of the cells' weight fills the windows."""
DECISIVE_GAP_UNITS = 120.0
"""`nearest` is decided once no subject can be nearer than the chosen one by this much."""
OUTSIDE_CELL_PENALTY = 3.0
UNASSIGNED_CELL_PENALTY = 0.1
"""Relative to the gain from a cell of the subject, when its rectangle is fitted."""


@dataclass(frozen=True)
class Cluster:
    cells: Mask
    position: float
    """The in-focus lens position, in normalised lens units."""
    score: float


@dataclass(frozen=True)
class Ranking:
    clusters: list[Cluster]
    """The best first."""
    window_index: int
    window: Window
    """The best cluster's rectangle inside that window."""
    is_decisive: bool
    """Measuring at another lens position would not change the best cluster."""


def rank_subjects(
    layout: CellLayout, evidence: Values, priority: Priority, near_direction: float
) -> Ranking | None:
    """Return the subjects in the order of `priority`, or None if no cell has a depth.

    `near_direction` is 1 if higher lens positions focus nearer, and -1 otherwise.
    """
    weights = layout.get_weights(priority)
    evidence = layout.smooth_values(evidence)
    clusters = _find_clusters(layout, evidence, weights)
    if not clusters:
        return None
    if priority == Priority.NEAREST:
        clusters.sort(key=lambda cluster: -near_direction * cluster.position)
    else:
        clusters.sort(key=lambda cluster: -cluster.score)
    is_decisive = bool(clusters[0].score >= DOMINANT_FRACTION * weights.sum())
    if priority == Priority.NEAREST:
        is_nearer = near_direction * (POSITIONS_UNITS - clusters[0].position) > DECISIVE_GAP_UNITS
        margins = evidence.max(axis=1) - evidence[:, is_nearer].max(axis=1, initial=-np.inf)
        is_decisive &= not _is_subject_sized(layout, margins < MIN_CELL_EVIDENCE)
    return Ranking(clusters, *_fit_rectangle(layout, clusters, weights), is_decisive)


def _is_subject_sized(layout: CellLayout, cells: Mask) -> bool:
    cell_count = np.count_nonzero(cells)
    return bool(cell_count >= MIN_CELL_COUNT or layout.window_fractions.dot(cells) >= 0.5)


def _find_clusters(layout: CellLayout, evidence: Values, weights: Values) -> list[Cluster]:
    """Add depths greedily while each explains enough, and give each cell to its best depth."""
    by_position = np.ascontiguousarray(evidence.T)
    indices: list[int] = []
    while len(indices) < MAX_CLUSTER_COUNT:
        index, gain = _find_next_position(by_position, indices)
        if gain < (MIN_SUBJECT_EVIDENCE if indices else MIN_CELL_EVIDENCE):
            break
        indices.append(index)
    if not indices:
        return []
    # An early depth may be a compromise between two subjects, so refit each given the others.
    for previous in list(indices) if len(indices) > 1 else ():
        indices.remove(previous)
        index, gain = _find_next_position(by_position, indices)
        if gain >= MIN_SUBJECT_EVIDENCE or not indices:
            indices.append(index)
    chosen = by_position.take(indices, axis=0)
    labels = np.where(chosen.max(axis=0) > MIN_CELL_EVIDENCE, chosen.argmax(axis=0), -1)
    return [
        Cluster(cells, float(POSITIONS_UNITS[index]), float(weights.dot(cells)))
        for label, index in enumerate(indices)
        if _is_subject_sized(layout, cells := labels == label)
    ]


def _find_next_position(by_position: Values, indices: list[int]) -> tuple[int, float]:
    """Return the position whose addition to `indices` gains most, and that log likelihood."""
    explained = by_position.take(indices, axis=0).max(axis=0, initial=0)
    totals = np.maximum(by_position, explained).dot(np.ones_like(explained))
    for index in indices:
        totals[max(index - EXCLUDED_RADIUS, 0) : index + EXCLUDED_RADIUS + 1] = 0
    best = int(totals.argmax())
    return best, float(totals[best] - explained.sum())


def _fit_rectangle(
    layout: CellLayout, clusters: list[Cluster], weights: Values
) -> tuple[int, Window]:
    """Return the rectangle with the most of the first cluster and the least of the others."""
    cells = clusters[0].cells
    is_only_surface = len(clusters) == 1 and layout.masses.dot(cells) > 0.5
    gains = np.where(cells, 1, UNASSIGNED_CELL_PENALTY * (1 if is_only_surface else -1))
    for other in clusters[1:]:
        gains[other.cells] = -OUTSIDE_CELL_PENALTY
    gains *= weights
    candidates = []
    for index in set(layout.window_indices[cells].tolist()):
        shape = layout.shapes[index]
        (row_spans, row_members), (column_spans, column_members) = map(_list_spans, shape)
        totals = row_members.dot(gains[layout.slices[index]].reshape(shape)).dot(column_members.T)
        row, column = divmod(int(totals.argmax()), len(column_spans))
        candidates.append((totals[row, column], index, row_spans[row], column_spans[column]))
    _, index, rows, columns = max(candidates, key=lambda candidate: candidate[0])
    return index, layout.get_window(index, rows, columns)


@cache
def _list_spans(cell_count: int) -> tuple[list[range], Values]:
    """Return every run of consecutive cells, and their membership matrix as [run, cell]."""
    spans = [range(*ends) for ends in itertools.combinations(range(cell_count + 1), 2)]
    return spans, np.array([[cell in span for cell in range(cell_count)] for span in spans], float)

"""Overlapping boxes in crowded images, without comparing each box with every other."""

import numpy as np

from fpn_det.geometry.boxes import Boxes
from fpn_det.geometry.pairs import Pairs, Rows, overlapping, places_in_runs

CELLS = 64  # along each side of the grid, at most
CROWDED = 64  # comparisons for each box, from which a grid pays


def overlapping_nearby(found: Boxes, found_keys: Rows, truth: Boxes, truth_keys: Rows, least: float) -> Pairs:
    """What `overlapping` gives for an IoU above 0, from only those boxes that share a cell of a grid."""
    comparisons = _count_pairs(found_keys, truth_keys)
    if comparisons <= CROWDED * (len(found) + len(truth)):
        return overlapping(found, found_keys, truth, truth_keys, least)
    sound = truth[np.isfinite(truth).all(1)]
    side = max(np.median(sound[:, 2:] - sound[:, :2]), sound.max() / CELLS, 1) if len(sound) else 1
    # From an IoU of a half, each box holds the other's centre.
    probes = np.tile((found[:, :2] + found[:, 2:]) / 2, 2) if least >= 0.5 else found
    ours, our_keys = _cells(probes, found_keys, side)
    theirs, their_keys = _cells(truth + np.array([-1, -1, 1, 1]) * side / 1000, truth_keys, side)  # room for rounding
    if _count_pairs(our_keys, their_keys) >= comparisons:
        return overlapping(found, found_keys, truth, truth_keys, least)
    pairs = overlapping(found[ours], our_keys, truth[theirs], their_keys, least)
    pairs = Pairs(ours[pairs.found], theirs[pairs.truth], pairs.iou)
    return pairs.take(np.unique(pairs.found * len(truth) + pairs.truth, return_index=True)[1])


def _cells(boxes: Boxes, keys: Rows, side: float) -> tuple[Rows, Rows]:
    """A row for each cell that each box touches: the box's index, and a key of both its own key and the cell."""
    left, top, right, bottom = np.nan_to_num(boxes / side).clip(0, CELLS - 1).astype(np.int64).T
    widths = (right - left + 1).clip(0)
    heights = (bottom - top + 1).clip(0)
    rows = np.arange(len(boxes)).repeat(widths * heights)
    down, across = np.divmod(places_in_runs(rows), widths[rows])
    return rows, (keys[rows] * CELLS + top[rows] + down) * CELLS + left[rows] + across


def _count_pairs(first: Rows, second: Rows) -> int:
    ordered = np.sort(second)
    return int((ordered.searchsorted(first, "right") - ordered.searchsorted(first, "left")).sum())

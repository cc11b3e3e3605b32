"""Overlapping boxes over a whole split at once, in memory that follows the number of overlaps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.geometry.boxes import Boxes, shared_area, to_xywh

Rows = NDArray[np.int64]
CHUNK = 2**16  # pairs at a time, so that they stay in the processor's cache


class Pairs(NamedTuple):
    found: Rows  # rising
    truth: Rows
    iou: NDArray[np.float64]

    def take(self, rows: Rows | NDArray[np.bool_]) -> "Pairs":
        return Pairs(self.found[rows], self.truth[rows], self.iou[rows])


def overlapping(
    found: Boxes, found_keys: Rows, truth: Boxes, truth_keys: Rows, least: float, crowd: NDArray[np.bool_] | None = None
) -> Pairs:
    """The pairs with equal keys and an IoU of `least` or more. Against a crowd, it is the share that lies inside."""
    order = truth_keys.argsort(kind="stable")
    firsts, ends = (truth_keys[order].searchsorted(found_keys, side) for side in ("left", "right"))  # type: ignore[call-overload]
    rows = np.flatnonzero(ends > firsts)
    firsts, counts = firsts[rows], (ends - firsts)[rows]
    found, found_areas = _as_scored(found[rows])
    truth, truth_areas = _as_scored(truth)
    parts = []
    for chunk in np.split(np.arange(len(rows)), run_starts(counts.cumsum() // CHUNK)[1:]):
        ours = chunk.repeat(counts[chunk])
        theirs = order[firsts[ours] + places_in_runs(ours)]
        shared = shared_area(found[ours], truth[theirs])
        whole = found_areas[ours] + truth_areas[theirs] - shared
        if crowd is not None:
            whole = np.where(crowd[theirs], found_areas[ours], whole)
        iou = np.divide(shared, whole, out=np.zeros_like(shared), where=(shared > 0) & (whole > 0))
        parts.append(Pairs(rows[ours], theirs, iou).take(iou >= least))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def run_starts(keys: Rows) -> Rows:
    """Where each run of equal keys begins. No key is negative."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def places_in_runs(keys: Rows) -> Rows:
    """[7, 7, 7, 9, 9] -> [0, 1, 2, 0, 1]."""
    starts = run_starts(keys)
    return np.arange(len(keys)) - starts.repeat(np.diff(starts, append=len(keys)))


def places(keys: Rows) -> Rows:
    """How many earlier rows have each row's key: [7, 9, 7] -> [0, 0, 1]."""
    order = keys.argsort(kind="stable")
    result = np.empty_like(keys)
    result[order] = places_in_runs(keys[order])
    return result


def _as_scored(boxes: Boxes) -> tuple[Boxes, NDArray[np.float64]]:
    """Corners and areas from x y w h, to the same last bit as COCO's scorers."""
    start, sides = np.hsplit(to_xywh(boxes), 2)
    return np.hstack([start, start + sides]), sides[:, 0] * sides[:, 1]

"""The Pascal VOC protocols, as the development kit defines them.

The kit adds 1 to every width. The VOC reader has already taken 1 from xmin and ymin, which is the same thing.
"""

import numpy as np
from numpy.typing import NDArray

from fpn_det.evaluation.metrics.federated import is_unverified
from fpn_det.evaluation.metrics.truth import count_objects
from fpn_det.geometry.boxes import Boxes, overlaps
from fpn_det.inference.instances import SplitInstances
from fpn_det.records import Objects, Split


def voc_ap(split: Split, predictions: SplitInstances, eleven_points: bool, iou: float = 0.5) -> NDArray[np.float64]:
    """AP of each class, with NaN where there is no ground truth."""
    ranked = predictions[np.lexsort((predictions.images, -predictions.scores))]
    claimed, ignored = match_voc(split, ranked, iou)
    totals = count_objects(split)
    ap = np.full(len(totals), np.nan)
    for label in np.flatnonzero(totals):
        ap[label] = _average_precision(claimed[(ranked.labels == label) & ~ignored] >= 0, totals[label], eleven_points)
    return ap


def match_voc(split: Split, ranked: SplitInstances, iou: float) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For detections that come best first in each class: the object that each finds or -1, and which are ignored."""
    claimed = np.full(len(ranked.scores), -1)
    ignored = np.zeros(len(ranked.scores), bool)
    ends = np.bincount(ranked.images, minlength=len(split)).cumsum()
    for image, rows in enumerate(np.split(ranked.images.argsort(kind="stable"), ends[:-1])):
        first, end = split.starts[image : image + 2]
        if len(rows) and first < end:
            own, ignored[rows] = _match(ranked.boxes[rows], ranked.labels[rows], split.objects[first:end], iou)
            claimed[rows] = np.where(own < 0, -1, first + own)
    return claimed, ignored | ((claimed < 0) & is_unverified(split, ranked))


def _match(
    boxes: Boxes, labels: NDArray[np.int64], objects: Objects, iou: float
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    same_class = labels[:, None] == objects.labels
    overlap = overlaps(boxes, objects.boxes) * (same_class & ~objects.crowd)
    nearest = overlap.argmax(1)
    close = overlap.max(1) >= iou
    ignored = close & objects.difficult[nearest]

    # An object is matched to its first detection. A later one gets no second choice, unlike in COCO.
    claims = np.flatnonzero(close & ~ignored)
    hit = np.zeros(len(boxes), bool)
    hit[claims[np.unique(nearest[claims], return_index=True)[1]]] = True

    # VOC has no crowds. As in COCO, false positives inside a crowd are ignored.
    in_crowd = (overlaps(boxes, objects.boxes[objects.crowd], crowd=True) >= iou) & same_class[:, objects.crowd]
    return np.where(hit, nearest, -1), ignored | (in_crowd.any(1) & ~hit)


def _average_precision(hit: NDArray[np.bool_], total: int, eleven_points: bool) -> float:
    hits = hit.cumsum()
    precision = hits / np.arange(1, len(hit) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    if not eleven_points:
        return float(best_from_here[hit].sum() / total)
    # In integers, so that a recall of exactly 3/10 reaches the point 0.3.
    points = np.searchsorted(hits * 10, np.arange(11) * total)
    return float(np.append(best_from_here, 0)[points].mean())

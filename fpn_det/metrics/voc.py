"""The Pascal VOC protocols, as the development kit defines them.

The kit adds 1 to every width. The VOC reader has already taken 1 from xmin and ymin, which is the same thing.
"""

import numpy as np
from numpy.typing import NDArray

from fpn_det.metrics.boxes import Boxes, overlaps
from fpn_det.metrics.truth import count_objects
from fpn_det.records import Objects, Predictions, Split


def voc_ap(split: Split, predictions: Predictions, eleven_points: bool, iou: float = 0.5) -> NDArray[np.float64]:
    """AP of each class, with NaN where there is no ground truth."""
    ranking = np.lexsort((predictions.images, -predictions.scores))
    images, boxes, labels = predictions.images[ranking], predictions.boxes[ranking], predictions.labels[ranking]
    hit, ignored = np.zeros((2, len(ranking)), bool)
    by_image = np.split(images.argsort(kind="stable"), np.bincount(images, minlength=len(split)).cumsum()[:-1])
    for record, rows in zip(split, by_image, strict=True):
        if len(rows) and len(record.objects):
            hit[rows], ignored[rows] = _match(boxes[rows], labels[rows], record.objects, iou)

    totals = count_objects(split)
    ap = np.full(len(totals), np.nan)
    for label in np.flatnonzero(totals):
        ap[label] = _average_precision(hit[(labels == label) & ~ignored], totals[label], eleven_points)
    return ap


def _match(
    boxes: Boxes, labels: NDArray[np.int64], objects: Objects, iou: float
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which of one image's detections, best first, are hits, and which count as nothing."""
    same_class = labels[:, None] == objects.labels
    overlap = overlaps(boxes, objects.boxes) * (same_class & ~objects.crowd)
    nearest, close = overlap.argmax(1), overlap.max(1) >= iou
    ignored = close & objects.difficult[nearest]

    # An object goes to its first claim. A later one has no second choice, unlike in COCO.
    claims = np.flatnonzero(close & ~ignored)
    hit = np.zeros(len(boxes), bool)
    hit[claims[np.unique(nearest[claims], return_index=True)[1]]] = True

    # VOC knows no crowds. As in COCO, they excuse the false alarms that lie inside them.
    in_crowd = (overlaps(boxes, objects.boxes[objects.crowd], crowd=True) >= iou) & same_class[:, objects.crowd]
    return hit, ignored | (in_crowd.any(1) & ~hit)


def _average_precision(hit: NDArray[np.bool_], total: int, eleven_points: bool) -> float:
    hits = hit.cumsum()
    precision = hits / np.arange(1, len(hit) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    if not eleven_points:
        return float(best_from_here[hit].sum() / total)
    # In integers, so that a recall of exactly 3/10 reaches the point 0.3.
    points = np.searchsorted(hits * 10, np.arange(11) * total)
    return float(np.append(best_from_here, 0)[points].mean())

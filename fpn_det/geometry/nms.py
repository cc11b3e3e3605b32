"""Non-maximum suppression without torch, for detections that have left the network."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpn_det.geometry.nearby import overlapping_nearby
from fpn_det.geometry.pairs import Rows


def nms(boxes: NDArray[Any], scores: NDArray[Any], groups: Rows, iou: float) -> Rows:
    """The rows that no better kept box of their group overlaps by more than `iou`, best first."""
    order = np.argsort(-scores, kind="stable")
    ranked = boxes[order].astype(np.float64)
    pairs = overlapping_nearby(ranked, groups[order], ranked, groups[order], max(iou, np.finfo(float).tiny))
    pairs = pairs.take((pairs.iou > iou) & (pairs.found < pairs.truth))
    suppressed = np.zeros(len(order), np.bool_)
    for better, worse in zip(pairs.found.tolist(), pairs.truth.tolist(), strict=True):
        if not suppressed[better]:
            suppressed[worse] = True
    return order[~suppressed]

"""Average recall of region proposals, whatever the class (FPN paper, table 1).

As in Detectron, proposals and objects are matched by descending IoU, and recall is averaged over IoU 0.5 to 0.95.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fpn_det.evaluation.metrics.truth import required
from fpn_det.geometry.boxes import Boxes, overlaps
from fpn_det.records import Objects

LIMITS = (100, 1000)
AREAS = {"": (0, np.inf), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, np.inf)}
THRESHOLDS = np.arange(50, 100, 5) / 100


@dataclass
class ProposalRecall:
    """Counts recall one image at a time, so that no proposals are kept.

    The counts of several processes can be added.
    """

    reached: Counter[str] = field(default_factory=Counter)  # pairs of an object and a threshold
    possible: Counter[str] = field(default_factory=Counter)

    def add(self, proposals: Boxes, objects: Objects) -> None:
        """Count one image. The proposals come best first."""
        objects = required(objects)
        iou = overlaps(proposals[: max(LIMITS)], objects.boxes)
        for limit in LIMITS:
            for size, (low, high) in AREAS.items():
                of_size = (low <= objects.areas) & (objects.areas <= high)
                self.reached[f"AR{limit}{size}"] += int((_pair_off(iou[:limit, of_size])[:, None] >= THRESHOLDS).sum())
                self.possible[f"AR{limit}{size}"] += int(of_size.sum()) * len(THRESHOLDS)

    def __add__(self, other: "ProposalRecall") -> "ProposalRecall":
        return ProposalRecall(self.reached + other.reached, self.possible + other.possible)

    def figures(self) -> dict[str, float | None]:
        """AR100 and AR1000, and each with s, m or l after it."""
        keys = [f"AR{limit}{size}" for limit in LIMITS for size in AREAS]
        return {key: self.reached[key] / self.possible[key] if self.possible[key] else None for key in keys}


def _pair_off(iou: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each object's IoU with its own proposal, or 0: [proposals, objects] -> [objects]."""
    pairs = np.argwhere(iou >= THRESHOLDS[0])
    best = np.zeros(iou.shape[1])
    used = set()
    for proposal, target in pairs[np.argsort(-iou[tuple(pairs.T)], kind="stable")].tolist():
        if proposal not in used and not best[target]:
            best[target] = iou[proposal, target]
            used.add(proposal)
    return best

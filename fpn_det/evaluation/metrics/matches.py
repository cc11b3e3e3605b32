"""Match detections to objects. The scoring libraries give only metrics, but the report needs the matches.

A detection's match depends only on better ones, so the matches hold at every score threshold.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fpn_det.evaluation.metrics.federated import is_among_best, is_unverified
from fpn_det.evaluation.metrics.truth import count_objects, is_required
from fpn_det.evaluation.metrics.voc import match_voc
from fpn_det.geometry.pairs import Rows, overlapping, places, run_starts
from fpn_det.inference.instances import SplitInstances
from fpn_det.records import Split

MATCH_IOU = 0.5
COCO_IOUS = np.linspace(MATCH_IOU, 0.95, 10)

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Matches:
    split: Split
    protocol: str
    found: SplitInstances  # class by class, and best first in each
    claimed: Rows  # [N] the object that each finds at IoU 0.5, or -1
    hit: Flags  # [IoUs, N]; the VOC protocols have one IoU
    excused: (
        Flags  # [IoUs, N] on a crowd or a difficult object, or of a class not fully labelled: neither right nor wrong
    )
    scored: Flags  # [N] within the protocol's cap, and so part of AP

    @cached_property
    def objects(self) -> Rows:
        """How many there are to find in each class."""
        return count_objects(self.split)

    @cached_property
    def classes(self) -> list[slice]:
        """The rows of each class."""
        return _runs(self.found.labels, len(self.split.classes))

    def curve(self, label: int, iou: int = 0) -> tuple[NDArray[np.float64], Rows]:
        """The descending scores of a class's detections that count, and the number of true positives down to each."""
        rows = self.classes[label]
        counts = ~self.excused[iou, rows]
        return self.found.scores[rows][counts], self.hit[iou, rows][counts].cumsum()


def match(split: Split, predictions: SplitInstances, protocol: str, cap: int | None) -> Matches:
    # Tied scores keep the protocol's order: by the image's id, or by its place in the split.
    image_order = split.ids.argsort().argsort() if protocol == "coco" else np.arange(len(split))
    order = (predictions.labels * len(split) + image_order[predictions.images]).argsort(kind="stable")
    for rows in _runs(predictions.labels[order], len(split.classes)):
        order[rows] = order[rows][(-predictions.scores[order[rows]]).argsort(kind="stable")]
    found = predictions[order]
    scored = np.ones(len(order), bool)
    if protocol != "coco":
        claimed, excused = match_voc(split, found, MATCH_IOU)
        return Matches(split, protocol, found, claimed, claimed[None] >= 0, excused[None], scored)

    groups = found.labels * len(split) + found.images
    if cap and split.is_lvis:
        scored = is_among_best(predictions, cap)[order]
    elif cap:
        crowded = np.bincount(found.images)[found.images] > cap
        scored[crowded] = places(groups[crowded]) < cap
    claimed, hit, excused = _match_coco(split, found, groups)
    excused |= ~hit & is_unverified(split, found)
    return Matches(split, protocol, found, claimed, hit, excused, scored)


def _runs(labels: Rows, classes: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(labels.searchsorted(np.arange(classes + 1)).tolist())]


def _match_coco(split: Split, found: SplitInstances, groups: Rows) -> tuple[Rows, Flags, Flags]:
    """In each image and class, the detections take turns at the best free object. All groups take a turn at once."""
    objects = split.objects
    wanted = is_required(split.objects)
    own_groups = objects.labels * len(split) + split.owners
    pairs = overlapping(found.boxes, groups, objects.boxes, own_groups, MATCH_IOU, objects.crowd)
    starts = run_starts(pairs.found)
    turns = places(groups[pairs.found[starts]]).repeat(np.diff(starts, append=len(pairs.found)))
    # A detection prefers an object that is to be found, then the higher IoU, then the later object.
    order = np.lexsort((-pairs.truth, -pairs.iou, ~wanted[pairs.truth], pairs.found, turns))

    claimed = np.full(len(groups), -1)
    taken = np.zeros((len(COCO_IOUS), len(objects)), bool)
    hit, excused = np.zeros((2, len(COCO_IOUS), len(groups)), bool)
    for turn in filter(len, np.split(order, run_starts(turns[order])[1:])):
        rows, targets, iou = pairs.take(turn)
        free = (iou >= COCO_IOUS[:, None]) & ~taken[:, targets]
        first = np.minimum.reduceat(np.where(free, np.arange(len(turn)), len(turn)), run_starts(rows), axis=1)
        level = (first < len(turn)).nonzero()[0]
        chosen = first[first < len(turn)]
        rows = rows[chosen]
        targets = targets[chosen]
        taken[level, targets] = ~objects.crowd[targets]
        hit[level, rows] = wanted[targets]
        excused[level, rows] = ~wanted[targets]
        loosest = (level == 0) & wanted[targets]
        claimed[rows[loosest]] = targets[loosest]
    return claimed, hit, excused

"""One outcome for every object and every detection at the chosen thresholds. All counts in the report come from these.

An object that is not found may be paired with one false positive, as a wrong class or a loose box. So
    objects    = correct + wrong class + loose box + missed
    detections = correct + wrong class + loose box + duplicate + background
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fpn_det.evaluation.metrics.matches import MATCH_IOU, Matches
from fpn_det.evaluation.metrics.truth import is_required
from fpn_det.geometry.nearby import overlapping_nearby
from fpn_det.geometry.pairs import Rows, run_starts

LOOSE_IOU = 0.1  # below it, a box has nothing to do with an object
NEAR_IOU = 0.25  # from here, a further box of the object's class is a duplicate; below, it may be on a neighbour
CONFIDENT = 0.8  # a false positive with this score, or a typical true positive's, may be a missing label
DOUBTFUL = 0.5  # but never one below this, however low the correct ones score
NONE = -1


class Outcome(IntEnum):
    CORRECT = 0
    MISSED = 1
    WRONG_CLASS = 2
    LOOSE_BOX = 3
    DUPLICATE = 4
    BACKGROUND = 5

    @property
    def key(self) -> str:
        return self.name.lower()


ERRORS = tuple(Outcome)[1:]


class Tally(NamedTuple):
    """Of one class, or of all. A wrong class counts under the object's class, and in `detections` under the other."""

    objects: int
    detections: int
    correct: int
    missed: int
    wrong_class: int
    loose_box: int
    duplicate: int
    background: int

    @property
    def precision(self) -> float | None:
        return self.correct / self.detections if self.detections else None

    @property
    def recall(self) -> float | None:
        return self.correct / self.objects if self.objects else None

    @property
    def f1(self) -> float | None:
        return 2 * self.correct / (self.objects + self.detections) if self.objects else None


@dataclass(frozen=True)
class Mistakes:
    """One row for each matched pair, and for each unmatched object or detection."""

    matches: Matches
    outcomes: Rows
    objects: Rows  # into the split's objects; NONE for a duplicate or background
    detections: Rows  # into the matches' detections; NONE for a miss
    suspects: Rows  # the rows that may be missing labels, most confident first
    excused: int  # detections on crowds and difficult objects, which have no row

    @cached_property
    def labels(self) -> tuple[Rows, Rows]:
        """The true and the detected class of each row, or NONE."""
        truth = self.matches.split.objects
        found = self.matches.found
        return np.append(truth.labels, NONE)[self.objects], np.append(found.labels, NONE)[self.detections]

    @cached_property
    def by_class(self) -> list[Tally]:
        true, detected = self.labels
        classes = len(self.matches.objects)
        owners = np.where(true == NONE, detected, true)
        columns = [true[true != NONE], detected[detected != NONE], *(owners[self.outcomes == o] for o in Outcome)]
        return list(map(Tally, *(np.bincount(column, minlength=classes).tolist() for column in columns)))

    @cached_property
    def total(self) -> Tally:
        return Tally(*(sum(getattr(tally, name) for tally in self.by_class) for name in Tally._fields))

    @cached_property
    def confusions(self) -> Counter[tuple[int, int]]:
        """How often an object of one class was taken for another."""
        wrong = self.outcomes == Outcome.WRONG_CLASS
        return Counter(zip(*(labels[wrong].tolist() for labels in self.labels), strict=True))

    @cached_property
    def second_classes(self) -> int:
        """The number of false positives that overlap a more confident, correct detection of another class.

        Class-agnostic NMS removes those.
        """
        found = self.matches.found
        correct = found[self.detections[self.outcomes == Outcome.CORRECT]]
        wrong = found[self.detections[(self.outcomes != Outcome.CORRECT) & (self.detections != NONE)]]
        pairs = overlapping_nearby(wrong.boxes, wrong.images, correct.boxes, correct.images, MATCH_IOU)
        differs = wrong.labels[pairs.found] != correct.labels[pairs.truth]
        return len(np.unique(pairs.found[differs & (wrong.scores[pairs.found] < correct.scores[pairs.truth])]))


def find_mistakes(matches: Matches, thresholds: Sequence[float] | np.ndarray) -> Mistakes:
    """`thresholds` has one for each class, or a row of those for each fold of a cross-validation."""
    split = matches.split
    found = matches.found
    truth = matches.split.objects
    by_fold = np.atleast_2d(thresholds)
    if found.scores.max(initial=0) <= 1:  # as in `predict`, a threshold of 1 keeps nothing
        by_fold = np.where(by_fold < 1, by_fold, np.inf)
    kept = found.scores >= by_fold[found.images % len(by_fold), found.labels]
    hits = np.flatnonzero(kept & matches.hit[0])
    alarms = np.flatnonzero(kept & ~matches.hit[0] & ~matches.excused[0])
    alarms = alarms[(-found.scores[alarms]).argsort(kind="stable")]
    unfound = is_required(truth)
    unfound[matches.claimed[hits]] = False

    pairs = overlapping_nearby(found.boxes[alarms], found.images[alarms], truth.boxes, split.owners, LOOSE_IOU)
    pairs = pairs.take(~truth.crowd[pairs.truth])
    alone = np.ones(len(alarms), bool)
    alone[pairs.found[pairs.iou >= NEAR_IOU]] = False

    # Each false positive belongs to at most one object: one that it matches with the wrong class, or else the one that
    # it overlaps most.
    same = found.labels[alarms[pairs.found]] == truth.labels[pairs.truth]
    fits = pairs.iou >= MATCH_IOU
    misnames = unfound[pairs.truth] & fits & ~same
    loose = unfound[pairs.truth] & ~fits & same
    order = np.lexsort((-pairs.iou, ~misnames, pairs.found))
    order = order[(same | fits)[order]]
    about = order[run_starts(pairs.found[order])]
    outcomes = np.full(len(alarms), Outcome.BACKGROUND)
    objects = np.full(len(alarms), NONE)
    outcomes[pairs.found[about[pairs.iou[about] >= NEAR_IOU]]] = Outcome.DUPLICATE
    for outcome, suits in (Outcome.WRONG_CLASS, misnames), (Outcome.LOOSE_BOX, loose):
        claims = pairs.take(about[suits[about] & unfound[pairs.truth[about]]])
        surest = claims.take(np.unique(claims.truth, return_index=True)[1])
        outcomes[surest.found] = outcome
        objects[surest.found] = surest.truth
        unfound[surest.truth] = False

    sure = found.scores[alarms] >= _typical_scores(matches, hits).clip(DOUBTFUL, CONFIDENT)[found.labels[alarms]]
    missed = np.flatnonzero(unfound)
    return Mistakes(
        matches,
        np.concatenate([outcomes, np.full(len(hits), Outcome.CORRECT), np.full(len(missed), Outcome.MISSED)]),
        np.concatenate([objects, matches.claimed[hits], missed]),
        np.concatenate([alarms, hits, np.full(len(missed), NONE)]),
        np.flatnonzero((outcomes == Outcome.BACKGROUND) & alone & sure),
        int((kept & matches.excused[0]).sum()),
    )


def _typical_scores(matches: Matches, hits: Rows) -> np.ndarray:
    """The median score of each class's correct detections. A class without any takes that of all classes."""
    scores = matches.found.scores[hits]
    labels = matches.found.labels[hits]
    typical = np.full(len(matches.objects), np.quantile(scores, 0.5, method="lower") if len(hits) else np.inf)
    starts = run_starts(labels)
    typical[labels[starts]] = scores[starts + np.diff(starts, append=len(hits)) // 2]
    return typical

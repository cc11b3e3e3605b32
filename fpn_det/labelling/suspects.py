"""Rank the report's errors by how likely it is that the label is wrong, and not the model."""

import numpy as np

from fpn_det.evaluation.analysis.mistakes import NONE, Mistakes, Outcome
from fpn_det.evaluation.metrics.matches import MATCH_IOU
from fpn_det.geometry.nearby import overlapping_nearby
from fpn_det.geometry.pairs import Rows

KINDS = {Outcome.BACKGROUND: "Missing label", Outcome.WRONG_CLASS: "Wrong class", Outcome.LOOSE_BOX: "Loose box"}
LOOSE_WEIGHT = 0.5  # people place boxes better than most models do


def rank_suspects(mistakes: Mistakes) -> Rows:
    """Sort rows of `mistakes` by the detection's score minus the best score, however low, that supports the label."""
    split = mistakes.matches.split
    found = mistakes.matches.found
    truth = split.objects
    pairs = overlapping_nearby(found.boxes, found.images, truth.boxes, split.owners, MATCH_IOU)
    pairs = pairs.take(found.labels[pairs.found] == truth.labels[pairs.truth])
    support = np.zeros(len(truth))
    np.maximum.at(support, pairs.truth, found.scores[pairs.found])

    disputed = np.flatnonzero(np.isin(mistakes.outcomes, [Outcome.WRONG_CLASS, Outcome.LOOSE_BOX]))
    rows = np.concatenate([mistakes.suspects, disputed])
    objects = mistakes.objects[rows]
    evidence = found.scores[mistakes.detections[rows]]
    evidence[objects != NONE] -= support[objects[objects != NONE]]
    evidence[mistakes.outcomes[rows] == Outcome.LOOSE_BOX] *= LOOSE_WEIGHT
    order = (-evidence).argsort(kind="stable")
    return rows[order[evidence[order] > 0]]

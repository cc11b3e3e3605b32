"""Choose each class's confidence threshold. A detection is kept when its score is at least the threshold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.evaluation.metrics.matches import Flags, Matches
from fpn_det.evaluation.metrics.truth import is_required
from fpn_det.schema.evaluation import EvalSettings

FALLBACK = 0.5
FOLDS = 10
NEAR_TIE = 1e-6  # scores this close may swap places in another batch, so no threshold separates them


class Threshold(NamedTuple):
    score: float
    note: str | None = None  # why it is not what was asked for


def choose_thresholds(matches: Matches, settings: EvalSettings, stored: Sequence[float] | None) -> list[Threshold]:
    """Return the model's stored thresholds, unless the settings ask for new ones."""
    if stored and not settings.chooses:
        return [Threshold(score) for score in stored]
    return _choose_on(np.ones(len(matches.split), bool), matches, settings, stored)


def cross_validate(matches: Matches, settings: EvalSettings, stored: Sequence[float] | None) -> NDArray[np.float64]:
    """[folds, classes] thresholds. Image `i` is in fold `i % folds`, whose thresholds are chosen on the others."""
    folds = min(FOLDS, max(len(matches.split), 1))
    own_fold = np.arange(len(matches.split)) % folds
    chosen = (_choose_on(own_fold != fold, matches, settings, stored) for fold in range(folds))
    return np.array([[threshold.score for threshold in thresholds] for thresholds in chosen])


def describe_goal(settings: EvalSettings, stored: Sequence[float] | None) -> str:
    if settings.target_recall:
        return f"for a recall of {settings.target_recall:g}"
    if settings.target_precision:
        return f"for a precision of {settings.target_precision:g}"
    return "stored with the model" if stored and not settings.chooses else "for the best F1"


def _choose_on(
    images: Flags, matches: Matches, settings: EvalSettings, stored: Sequence[float] | None
) -> list[Threshold]:
    split, found = matches.split, matches.found
    wanted = is_required(split.objects) & images[split.owners]
    objects = np.bincount(split.objects.labels[wanted], minlength=len(split.classes))
    counted = images[found.images] & ~matches.excused[0]
    thresholds = []
    for label, rows in enumerate(matches.classes):
        scores = found.scores[rows][counted[rows]]
        hits = matches.hit[0, rows][counted[rows]].cumsum()
        thresholds.append(_choose(scores, hits, objects[label], settings, stored[label] if stored else FALLBACK))
    return thresholds


def _choose(
    scores: NDArray[np.float64], hits: NDArray[np.int64], objects: int, settings: EvalSettings, fallback: float
) -> Threshold:
    """Choose from one class's scores in descending order, and the number of true positives down to each."""
    if not hits.any():
        lack = "none of its detections is correct" if objects else "it has no objects here"
        if settings.target_precision and len(scores) and (objects or scores[0] >= fallback):
            return _keep_quiet(scores, lack)
        return Threshold(fallback, f"{lack}, so its threshold is left at {fallback:g}")

    slack = np.abs(scores) * NEAR_TIE
    cuts = np.flatnonzero(np.append(scores[:-1] - slack[:-1] > scores[1:], True))
    right = hits[cuts]
    kept = cuts + 1
    precision = right / kept
    recall = right / objects
    note = None
    if target := settings.target_recall or settings.target_precision:
        name = "recall" if settings.target_recall else "precision"
        given, other = (recall, precision) if settings.target_recall else (precision, recall)
        if given.max() < target:
            note = (
                f"no threshold gives a {name} of {target:g}; the highest possible is "
                f"{np.floor(given.max() * 1000) / 1000:g}"
            )
            if settings.target_precision:
                return _keep_quiet(scores, note)
        objective = np.where(given >= min(target, given.max()), other, -1)
    else:
        objective = right / (kept + objects)  # half of F1
    best = np.flatnonzero(objective == objective.max())
    last = cuts[best[right[best].argmax()]]  # of equals: the most objects, with the fewest detections
    lowest = float(scores[last])
    below = float(scores[last + 1]) if last + 1 < len(scores) else lowest - abs(lowest) / 5
    return Threshold(_between(below, lowest), note)


def _keep_quiet(scores: NDArray[np.float64], reason: str) -> Threshold:
    """A threshold that keeps nothing, because any detection of the class would miss the target precision."""
    above_all = max(1.0, math.nextafter(float(scores[0]), math.inf))
    return Threshold(above_all, f"{reason}, so none of its detections is kept")


def _between(low: float, high: float) -> float:
    """The shortest number in the middle half of the gap, so that rounding in the scores cannot cross it."""
    middle, reach = low / 2 + high / 2, high / 4 - low / 4
    shortened = (float(f"{middle:.{digits}g}") for digits in range(2, 17))
    return next((number for number in shortened if abs(number - middle) <= reach), middle)

"""Choosing each class's score threshold. A detection is kept when its score is at least the threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fpn_det.metrics.matches import Matches
from fpn_det.schema.evaluation import EvalSettings

FALLBACK = 0.5
NEAR_TIE = 1e-6  # scores this close may swap places in another batch, so no threshold parts them


class Threshold(NamedTuple):
    score: float
    note: str | None = None  # why it is not what was asked for


def choose_thresholds(matches: Matches, settings: EvalSettings, stored: Sequence[float] | None) -> list[Threshold]:
    """Those that the model has, unless new ones are asked for."""
    if stored and not settings.chooses:
        return [Threshold(score) for score in stored]
    fallbacks = stored or [FALLBACK] * len(matches.objects)
    return [_choose(matches, label, settings, fallback) for label, fallback in enumerate(fallbacks)]


def describe_goal(settings: EvalSettings, stored: Sequence[float] | None) -> str:
    if settings.target_recall:
        return f"for a recall of {settings.target_recall:g}"
    if settings.target_precision:
        return f"for a precision of {settings.target_precision:g}"
    return "stored with the model" if stored and not settings.chooses else "for the best F1"


def _choose(matches: Matches, label: int, settings: EvalSettings, fallback: float) -> Threshold:
    objects, (scores, hits) = matches.objects[label], matches.curve(label)
    if not hits.any():
        lack = "no detection of it is right" if objects else "it has no objects here"
        return Threshold(fallback, f"{lack}, so its threshold is left at {fallback:g}")

    slack = np.abs(scores) * NEAR_TIE
    cuts = np.flatnonzero(np.append(scores[:-1] - slack[:-1] > scores[1:], True))
    right, kept = hits[cuts], cuts + 1
    precision, recall, note = right / kept, right / objects, None
    if target := settings.target_recall or settings.target_precision:
        name = "recall" if settings.target_recall else "precision"
        given, other = (recall, precision) if settings.target_recall else (precision, recall)
        if given.max() < target:
            note = f"no threshold gives a {name} of {target:g}; the most is {np.floor(given.max() * 1000) / 1000:g}"
        merit = np.where(given >= min(target, given.max()), other, -1)
    else:
        merit = right / (kept + objects)  # half of F1
    best = np.flatnonzero(merit == merit.max())
    last = cuts[best[right[best].argmax()]]  # of equals: the most objects, with the fewest detections
    lowest = float(scores[last])
    below = float(scores[last + 1]) if last + 1 < len(scores) else lowest - abs(lowest) / 5
    return Threshold(_between(below, lowest), note)


def _between(low: float, high: float) -> float:
    """The shortest number in the middle half of the gap, so that rounding in the scores cannot cross it."""
    middle, reach = low / 2 + high / 2, high / 4 - low / 4
    shortened = (float(f"{middle:.{digits}g}") for digits in range(2, 17))
    return next((number for number in shortened if abs(number - middle) <= reach), middle)

"""The content of the evaluation report, apart from its pictures, and its output as JSON and as text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpn_det.evaluation.analysis.mistakes import ERRORS, Mistakes, Tally, find_mistakes
from fpn_det.evaluation.analysis.stages import LostObjects, find_lost_objects
from fpn_det.evaluation.analysis.thresholds import Threshold, choose_thresholds, cross_validate, describe_goal
from fpn_det.evaluation.metrics.bootstrap import (
    Floats,
    Interval,
    draw_weights,
    interval,
    labelled_images,
    mean_over_classes,
    weighted_ap,
)
from fpn_det.evaluation.metrics.matches import Flags, Matches, match
from fpn_det.evaluation.metrics.scoring import Metrics, primary_metric
from fpn_det.evaluation.summary import figure, table
from fpn_det.geometry.boxes import to_xywh
from fpn_det.inference.instances import SplitInstances
from fpn_det.progress import printable
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.schema.input import InputSettings


@dataclass(frozen=True)
class Evaluation:
    """A detector's predictions on a split, and their metrics."""

    metrics: Metrics
    predictions: SplitInstances
    progress: np.ndarray | None = None  # a PROGRESS row for each of the split's objects, where the network was traced
    trained_on: Flags | None = None  # which of the split's images the model was trained on, themselves or as copies


def with_unseen_score(evaluation: Evaluation, split: Split, trained_on: Flags) -> Evaluation:
    """If the model was trained on some of the images, add the metric on the others, which is the reliable one."""
    metrics = evaluation.metrics
    if trained_on.any() and not trained_on.all():
        matches = match(split, evaluation.predictions, metrics["protocol"], metrics["max_detections"])
        score = float(_scores_on(matches, ~trained_on)[0])
        unseen = {"images": int((~trained_on).sum()), primary_metric(metrics): score if np.isfinite(score) else None}
        metrics = metrics | {"unseen": unseen}
    return replace(evaluation, metrics=metrics, trained_on=trained_on)


def _scores_on(matches: Matches, images: Flags) -> Floats:
    """The protocol's main metric on some of the images: overall, and by class."""
    ap = weighted_ap(matches, images.astype(np.uint8)[:, None])
    return np.r_[mean_over_classes(ap), ap[:, 0]]


class Intervals(NamedTuple):
    overall: Interval | None
    by_class: list[Interval | None]


class Comparison(NamedTuple):
    other: str
    metrics: Metrics
    gains: Intervals  # ours minus the other's
    left_out: int = 0  # images that either model trained on

    @property
    def verdict(self) -> str:
        if not self.left_out:
            return self._verdict()
        return (
            f"The difference leaves out {self.left_out:,} images that one of the two models was trained on. "
            f"{self._verdict()}"
        )

    def as_json(self, names: Sequence[str]) -> dict[str, Any]:
        return {"other": self.other, "left_out": self.left_out, "gain": _intervals_json(self.gains, names)}

    def _verdict(self) -> str:
        gain = self.gains.overall
        if gain is None:
            return "There are too few labelled images to tell which detector is better."
        if gain.low <= 0 <= gain.high:
            return "The difference is not statistically significant on these images."
        return (
            f"{'This' if gain.low > 0 else 'The other'} detector is better, and the difference is statistically "
            "significant."
        )


@dataclass(frozen=True)
class Report:
    source: Path
    metrics: Metrics
    intervals: Intervals
    resamples: int
    comparison: Comparison | None
    goal: str
    thresholds: list[Threshold]
    mistakes: Mistakes
    lost: LostObjects
    cross_validated: bool  # each image's mistakes are at thresholds that were chosen on other images
    expected: Tally | None  # the cross-validated totals, if the thresholds were chosen on these same images
    reading: InputSettings  # the bands and the range, for the pictures

    @property
    def split(self) -> Split:
        return self.mistakes.matches.split

    @property
    def key(self) -> str:
        return primary_metric(self.metrics)

    def as_json(self) -> dict[str, Any]:
        names = self.split.classes.names
        mistakes = self.mistakes
        found = self.mistakes.matches.found
        suspects = mistakes.detections[mistakes.suspects]
        columns = found.images[suspects], found.labels[suspects], to_xywh(found.boxes[suspects]), found.scores[suspects]
        ids = self.split.ids.tolist()
        paths = self.split.paths
        other = self.comparison
        return {
            "figure": self.key,
            "interval": _intervals_json(self.intervals, names) | {"resamples": self.resamples},
            "comparison": other and other.as_json(names),
            "goal": self.goal,
            "cross_validated": self.cross_validated,
            "expected": self.expected and _tally_json(self.expected),
            "overall": _tally_json(mistakes.total) | {"excused": mistakes.excused},
            "per_class": {
                name: {"threshold": threshold.score, "note": threshold.note} | _tally_json(tally)
                for name, threshold, tally in zip(names, self.thresholds, mistakes.by_class, strict=True)
            },
            "confusions": [
                {"label": names[true], "detected": names[detected], "count": count}
                for (true, detected), count in mistakes.confusions.most_common()
            ],
            "lost": {
                row.stage.name.lower(): {"all": row.total, **dict(zip(self.lost.groups, row.groups, strict=True))}
                for row in self.lost.rows
            },
            "likely_missing_labels": [
                {"image_id": ids[i], "file": os.fsdecode(paths[i]), "class": names[k], "bbox": box, "score": score}
                for i, k, box, score in zip(*(column.tolist() for column in columns), strict=True)
            ],
        }

    def as_text(self, by_class: bool) -> str:
        lines = []
        total = self.mistakes.total
        if "segm" in self.metrics:
            lines.append("The results below are about bounding boxes, not masks.")
        if spread := self.intervals.overall:
            lines.append(f"{self.key} {spread.value:.3f}, 95% interval {spread.low:.3f} to {spread.high:.3f}")
        if other := self.comparison:
            gain = other.gains.overall
            span = f": {gain.value:+.3f}, 95% interval {gain.low:+.3f} to {gain.high:+.3f}" if gain else ""
            theirs = f"{printable(other.other)} ({self.key} {figure(other.metrics[self.key])})"
            lines.append(f"Compared with {theirs}{span}. {other.verdict}")
        lines.append(f"At the confidence thresholds {self.goal}: {_precision_and_recall(total)}")
        if self.expected:
            lines.append(f"Expected on new images (cross-validated): {_precision_and_recall(self.expected)}")
        lines.append("Errors: " + ", ".join(f"{getattr(total, e.key):,} {e.key.replace('_', ' ')}" for e in ERRORS))
        if by_class:
            names = map(printable, self.split.classes.names)
            rows = list(zip(names, self.thresholds, self.mistakes.by_class, strict=True))
            cells = [[name, str(at.score), *map(figure, (t.precision, t.recall, t.f1))] for name, at, t in rows]
            lines += ["", table([["class", "threshold", "precision", "recall", "F1"], *cells])]
            lines += [f"{name}: {at.note}." for name, at, _ in rows if at.note]
        return "\n".join(["", *lines])


def analyse(
    source: Path,
    split: Split,
    ours: Evaluation,
    settings: Settings,
    stored: Sequence[float] | None = None,
    other: Evaluation | None = None,
    is_validation: bool = True,
) -> Report:
    """`stored` are the model's own thresholds, and `other` is the evaluation of `eval.compare`.

    Only a validation split is reported at thresholds that were chosen on it. Any other is cross-validated.
    """
    key = primary_metric(ours.metrics)
    weights = draw_weights(split, settings.seed)

    def resample(evaluation: Evaluation, among: Flags | None = None) -> tuple[Matches, Floats, Floats]:
        """The main metric overall and by class, and the same in each bootstrap resample."""
        metrics = evaluation.metrics
        matches = match(split, evaluation.predictions, metrics["protocol"], metrics["max_detections"])
        ap = weighted_ap(matches, weights if among is None else weights * among[:, None])
        scored = np.array([row[key] for row in (metrics, *metrics["per_class"].values())], float)
        return matches, scored if among is None else _scores_on(matches, among), np.vstack([mean_over_classes(ap), ap])

    def intervals(values: Floats, resampled: Floats, lowest: float, among: Flags | None = None) -> Intervals:
        images, images_by_class = labelled_images(split, among)
        rows = zip(values.tolist(), resampled, [images, *images_by_class.tolist()], strict=True)
        overall, *by_class = (interval(*row, lowest) for row in rows)
        return Intervals(overall, by_class)

    matches, values, resampled = resample(ours)
    comparison = None
    if other:  # in the same resamples, so that easy and hard images cancel
        seen = np.zeros(len(split), np.bool_)
        for evaluation in ours, other:
            seen |= False if evaluation.trained_on is None else evaluation.trained_on
        fair = ~seen if seen.any() else None
        _, own_values, own_resampled = (matches, values, resampled) if fair is None else resample(ours, fair)
        _, their_values, their_resampled = resample(other, fair)
        gains = intervals(own_values - their_values, own_resampled - their_resampled, -1, fair)
        comparison = Comparison(str(settings.eval.compare), other.metrics, gains, int(seen.sum()))

    thresholds = choose_thresholds(matches, settings.eval, stored)
    scores = [threshold.score for threshold in thresholds]
    goal = describe_goal(settings.eval, stored)
    chosen_here = settings.eval.chooses or not stored
    cross_validated = chosen_here and not is_validation
    expected = None
    if cross_validated:
        mistakes = find_mistakes(matches, cross_validate(matches, settings.eval, stored))
        goal += ", cross-validated"
    else:
        mistakes = find_mistakes(matches, scores)
        if chosen_here and len(split) > 1:
            expected = find_mistakes(matches, cross_validate(matches, settings.eval, stored)).total
    return Report(
        source=source,
        metrics=ours.metrics,
        intervals=intervals(values, resampled, 0),
        resamples=weights.shape[1],
        comparison=comparison,
        goal=goal,
        thresholds=thresholds,
        mistakes=mistakes,
        lost=find_lost_objects(mistakes, scores, ours.progress, settings),
        cross_validated=cross_validated,
        expected=expected,
        reading=settings.input,
    )


def _precision_and_recall(tally: Tally) -> str:
    return f"precision {figure(tally.precision)}, recall {figure(tally.recall)}"


def _tally_json(tally: Tally) -> dict[str, Any]:
    return {"precision": tally.precision, "recall": tally.recall, "F1": tally.f1} | tally._asdict()


def _intervals_json(intervals: Intervals, names: Sequence[str]) -> dict[str, Any]:
    overall, *by_class = (span and span._asdict() for span in (intervals.overall, *intervals.by_class))
    return {"overall": overall, "per_class": dict(zip(names, by_class, strict=True))}

from pathlib import Path

import numpy as np
import pytest

from fpn_det.evaluation.analysis.mistakes import find_mistakes
from fpn_det.evaluation.analysis.report import Evaluation, analyse
from fpn_det.evaluation.analysis.thresholds import choose_thresholds
from fpn_det.evaluation.metrics.matches import match
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.schema import Settings
from fpn_det.schema.evaluation import EvalSettings
from tests.evaluation.metrics.cases import make_predictions, make_split, random_case, thing


def ranking(*rows, objects=4):
    """One class's detections, as (score, whether it is right). A second class has no objects."""
    boxes = [(100 * k, 0, 100 * k + 50, 50) for k in range(objects)]
    free = iter(boxes)
    found = make_predictions(*((0, next(free) if right else (0, 500, 50, 550), score) for score, right in rows))
    return match(make_split(list(map(thing, boxes)), names="ab"), found, "coco", 100)


def chosen(matches, stored=None, **keys):
    thresholds = choose_thresholds(matches, EvalSettings(**keys), stored)
    return thresholds, find_mistakes(matches, [threshold.score for threshold in thresholds]).by_class


MIXED = (0.9, True), (0.8, False), (0.7, True), (0.6, True), (0.2, False), (0.1, False)


@pytest.mark.parametrize(
    ("keys", "threshold", "precision", "recall"),
    [({}, 0.4, 0.75, 0.75), ({"target_precision": 0.8}, 0.85, 1, 0.25), ({"target_recall": 0.5}, 0.4, 0.75, 0.75)],
)
def test_a_threshold_lies_between_two_scores(keys, threshold, precision, recall):
    (ours, _), (tally, _) = chosen(ranking(*MIXED), **keys)
    assert (*ours, tally.precision, tally.recall) == (threshold, None, precision, recall)


def test_a_target_out_of_reach_and_a_class_without_objects_are_named():
    (ours, empty), (tally, _) = chosen(ranking(*MIXED), target_recall=0.9)
    assert "recall of 0.9; the highest possible is 0.75" in ours.note
    assert (tally.precision, tally.recall) == (0.75, 0.75)
    assert empty == (0.5, "it has no objects here, so its threshold is left at 0.5")
    assert "the highest possible is 0.5" in chosen(ranking((0.9, False), (0.8, True)), target_precision=0.9)[0][0].note
    assert "none of its detections is correct" in chosen(ranking((0.9, False)))[0][0].note


def test_no_threshold_parts_scores_that_rounding_could_swap():
    (ours, _), (tally, _) = chosen(ranking((0.9, True), (0.6000001, True), (0.6, False)), target_precision=1)
    assert (ours.score, tally.detections) == (0.75, 1)


def test_stored_thresholds_stand_until_others_are_asked_for():
    assert [t.score for t in chosen(ranking(*MIXED), (0.15, 0.3))[0]] == [0.15, 0.3]
    assert [t.score for t in chosen(ranking(*MIXED), (0.15, 0.3), store_thresholds=True)[0]] == [0.4, 0.3]


@pytest.mark.parametrize("protocol", ["coco", "voc12"])
def test_no_other_threshold_does_better(protocol):
    for seed in range(25):
        matches = match(*random_case(seed, crowd=0.1, misnamed=0.2), protocol, 100)
        every = [find_mistakes(matches, [cut] * 2).by_class[0] for cut in np.arange(0.5, 8) / 8]
        if not (every := [tally for tally in every if tally.correct]):
            continue
        assert chosen(matches)[1][0].f1 == pytest.approx(max(tally.f1 for tally in every))
        for given, other in ("recall", "precision"), ("precision", "recall"):
            (threshold, _), (ours, _) = chosen(matches, **{f"target_{given}": 0.6})
            enough = [getattr(tally, other) for tally in every if getattr(tally, given) >= 0.6]
            assert ((getattr(ours, given) or 0) >= 0.6) == (threshold.note is None) == bool(enough)
            assert not enough or getattr(ours, other) == max(enough)


@pytest.mark.parametrize(
    "rows", [[(0.9, False), (0.1, True)], [(0.9, False)], [(1.0, False), (1.0, True)], [(70, False), (60, True)]]
)
def test_a_class_that_cannot_reach_the_precision_is_kept_quiet_and_named(rows):
    (ours, _), (tally, _) = chosen(ranking(*rows), target_precision=0.9)
    assert tally.detections == 0
    assert "none of its detections is kept" in ours.note


@pytest.mark.parametrize("target", [0.5, 0.9, 1])
def test_the_target_precision_holds_for_every_class(target):
    for seed in range(25):
        matches = match(*random_case(seed, crowd=0.1, misnamed=0.2), "coco", 100)
        assert all(t.precision is None or t.precision >= target for t in chosen(matches, target_precision=target)[1])


def test_a_low_score_is_no_sign_of_a_missing_label_however_low_the_right_ones_are():
    matches = ranking((0.6, False), (0.12, False), (0.1, True), (0.09, True))
    mistakes = find_mistakes(matches, [0.05, 0.05])
    assert matches.found.scores[mistakes.detections[mistakes.suspects]].tolist() == [0.6]


def test_only_a_validation_split_is_reported_at_thresholds_that_were_chosen_on_it():
    """Without the last image, the threshold is too high for it."""
    box = (0, 0, 50, 50)
    split = make_split(*[[thing(box)]] * 4, names="a")
    found = make_predictions(*((image, box, score) for image, score in enumerate([0.9, 0.9, 0.9, 0.2])))
    evaluation = Evaluation(score(split, found, EvalSettings()), found)
    val, test = (analyse(Path("a.json"), split, evaluation, Settings(), is_validation=flag) for flag in (True, False))
    assert (val.mistakes.total.recall, val.expected.recall) == (1, 0.75)
    assert (test.mistakes.total.recall, test.goal) == (0.75, "for the best F1, cross-validated")
    stored = analyse(Path("a.json"), split, evaluation, Settings(), stored=[0.1], is_validation=False)
    assert (stored.mistakes.total.recall, stored.cross_validated) == (1, False)

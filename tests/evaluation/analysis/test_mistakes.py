import numpy as np
import pytest

from fpn_det.evaluation.analysis.mistakes import NONE, Outcome, Tally, find_mistakes
from fpn_det.evaluation.metrics.matches import match
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.evaluation.metrics.truth import is_required
from fpn_det.schema.evaluation import EvalSettings
from tests.evaluation.metrics.cases import make_predictions, make_split, random_case, thing


def at(x, width=50):
    return x, 0, x + width, 50


@pytest.mark.parametrize("protocol", ["coco", "voc07"])
def test_one_of_each(protocol):
    objects = [thing(at(0)), thing(at(100)), thing(at(200)), thing(at(300))]
    split = make_split([*objects, thing(at(400), crowd=True), thing(at(500), difficult=True)], names="ab")
    found = make_predictions(
        (0, at(0), 0.8),
        (0, at(2), 0.7),  # a duplicate
        (0, at(100), 0.9, 1),  # the wrong class
        (0, at(200, 20), 0.9),  # loose
        (0, at(300), 0.4),  # below the threshold, and so missed
        (0, at(410, 10), 0.9),  # in the crowd
        (0, at(500), 0.9),  # on the difficult object
        (0, at(700), 0.6),  # background
        (0, at(800), 0.95),  # background, and sure of it
    )
    mistakes = find_mistakes(match(split, found, protocol, 100), [0.5, 0.5])
    assert mistakes.by_class == [Tally(4, 5, 1, 1, 1, 1, 1, 2), Tally(0, 1, 0, 0, 0, 0, 0, 0)]
    assert (mistakes.confusions, mistakes.excused) == ({(0, 1): 1}, 2)
    assert mistakes.matches.found.boxes[mistakes.detections[mistakes.suspects]].tolist() == [list(at(800))]


def test_an_object_under_several_false_alarms_counts_once():
    found = make_predictions((0, at(0, 20), 0.9), (0, at(0), 0.8, 1), (0, at(0), 0.7, 2))
    mistakes = find_mistakes(match(make_split([thing(at(0))], names="abc"), found, "coco", 100), [0] * 3)
    assert mistakes.total == Tally(1, 3, 0, 0, 1, 0, 2, 0)
    assert mistakes.confusions == {(0, 1): 1}


@pytest.mark.parametrize("protocol", ["coco", "voc12"])
def test_every_object_and_every_kept_detection_has_one_outcome(protocol):
    seen = set()
    for seed in range(60):
        split, found = random_case(seed, crowd=0.15, misnamed=0.3)
        thresholds = np.array([0.3, 0.55])
        mistakes = find_mistakes(match(split, found, protocol, 100), thresholds)
        kept = found[found.scores >= thresholds[found.labels]]
        objects, detections = (rows[rows != NONE].tolist() for rows in (mistakes.objects, mistakes.detections))
        assert sorted(objects) == np.flatnonzero(is_required(split.objects)).tolist()
        assert len(set(detections)) == len(detections) == len(kept.scores) - mistakes.excused
        # Dropping the others before matching changes nothing.
        assert find_mistakes(match(split, kept, protocol, 100), [0, 0]).by_class == mistakes.by_class

        per_class = score(split, found, EvalSettings(protocol))["per_class"].values()
        for label, (tally, row) in enumerate(zip(mistakes.by_class, per_class, strict=True)):
            taken_for = mistakes.confusions[1 - label, label]
            assert tally.wrong_class == mistakes.confusions[label, 1 - label]
            assert row["objects"] == tally.objects == tally.correct + tally.wrong_class + tally.loose_box + tally.missed
            assert tally.detections == tally.correct + taken_for + tally.loose_box + tally.duplicate + tally.background
        seen |= set(mistakes.outcomes.tolist())
    assert seen == set(Outcome)


def test_a_second_class_counts_only_under_a_surer_correct_detection():
    split = make_split([thing(at(0)), thing(at(100)), thing(at(200)), thing(at(200), 1)], names="ab")
    rows = [(0, at(0), 0.9), (0, at(1), 0.8, 1), (0, at(2), 0.7)]  # a second class, and a plain duplicate
    rows += [(0, at(100), 0.6), (0, at(100), 0.9, 1)]  # NMS would keep the wrong one
    rows += [(0, at(200), 0.9), (0, at(200), 0.8, 1)]  # both are right
    assert find_mistakes(match(split, make_predictions(*rows), "coco", 100), [0.5, 0.5]).second_classes == 1


def test_a_threshold_of_one_keeps_nothing_as_in_predict():
    matches = match(make_split([thing(at(0))]), make_predictions((0, at(0), 1.0)), "coco", 100)
    assert find_mistakes(matches, [1.0] * len(matches.objects)).total.detections == 0

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.evaluation.metrics.scoring import primary_metric, score
from fpn_det.evaluation.metrics.voc import voc_ap
from fpn_det.geometry.boxes import overlaps
from fpn_det.schema.evaluation import EvalSettings
from tests.evaluation.metrics.cases import make_predictions, make_split, random_case, thing

BOX, ELSEWHERE = (10, 10, 110, 110), (300, 300, 400, 400)


def voc(split, found, protocol="voc12"):
    metrics = score(split, found, EvalSettings(protocol))
    return metrics[primary_metric(metrics)]


def test_one_of_two_objects_found():
    split, found = make_split([thing(BOX), thing(ELSEWHERE)]), make_predictions((0, BOX, 0.9))
    assert voc(split, found, "voc07") == pytest.approx(6 / 11)
    assert voc(split, found, "voc12") == 0.5


def test_a_recall_of_exactly_three_tenths_reaches_its_point():
    split = make_split(*[[thing(BOX)]] * 10)
    assert voc(split, make_predictions(*[(i, BOX, 0.9) for i in range(3)]), "voc07") == pytest.approx(4 / 11)


def test_an_iou_of_exactly_one_half_is_a_hit():
    assert voc(make_split([thing((0, 0, 10, 10))]), make_predictions((0, (0, 0, 10, 5), 0.9))) == 1


def test_a_detection_has_no_second_choice():
    split = make_split([thing(BOX), thing((15, 15, 115, 115))])
    assert voc(split, make_predictions((0, BOX, 0.9), (0, BOX, 0.8))) == 0.5


def test_a_difficult_object_excuses_any_number_of_detections():
    split = make_split([thing(BOX, difficult=True), thing(ELSEWHERE)])
    assert voc(split, make_predictions((0, BOX, 0.9), (0, BOX, 0.8), (0, ELSEWHERE, 0.1))) == 1


def test_a_crowd_excuses_false_alarms_of_its_class_but_steals_no_hit():
    split = make_split([thing(BOX, crowd=True), thing((20, 20, 40, 40)), thing(ELSEWHERE, 1)], names="ab")
    inside = (60, 60, 80, 80)
    found = make_predictions((0, inside, 0.9), (0, (20, 20, 40, 38), 0.8), (0, inside, 0.9, 1), (0, ELSEWHERE, 0.8, 1))
    assert voc_ap(split, found, eleven_points=False).tolist() == [1, 0.5]


@pytest.mark.parametrize("protocol", ["voc07", "voc12"])
def test_no_detections_score_zero_and_no_objects_have_no_figure(protocol):
    assert voc(make_split([thing(BOX)]), make_predictions(), protocol) == 0
    assert voc(make_split([]), make_predictions((0, BOX, 0.9)), protocol) is None


def one_at_a_time(split, found, label):
    """The development kit's procedure, step by step: AP at 11 points and at all points."""
    total = int(((split.objects.labels == label) & ~split.objects.difficult).sum())
    if not total:
        return np.nan, np.nan
    taken, tried, curve = set(), 0, []
    for row in sorted(np.flatnonzero(found.labels == label), key=lambda row: -found.scores[row]):
        objects = split[found.images[row]].objects
        objects = objects[objects.labels == label]
        iou = overlaps(found.boxes[[row]], objects.boxes)[0]
        if len(iou) and iou.max() >= 0.5:
            if objects.difficult[iou.argmax()]:
                continue
            taken.add((found.images[row], iou.argmax()))
        tried += 1
        curve.append((Fraction(len(taken), total), len(taken) / tried))

    def best(recall):
        return max((precision for reached, precision in curve if reached >= recall), default=0)

    eleven = np.mean([best(Fraction(point, 10)) for point in range(11)])
    return eleven, np.mean([best(Fraction(count, total)) for count in range(1, total + 1)])


@given(st.integers(0, 10**6))
def test_equals_the_procedure_taken_one_detection_at_a_time(seed):
    split, found = random_case(seed)
    ours = [voc_ap(split, found, eleven_points) for eleven_points in (True, False)]
    np.testing.assert_allclose(np.transpose(ours), [one_at_a_time(split, found, label) for label in (0, 1)])


def test_published_figures_of_a_worked_example(real_data):
    def read(folder):
        files = sorted((real_data / "scores/person7" / folder).iterdir())
        return [[list(map(float, line.split()[1:])) for line in f.read_text().splitlines() if line] for f in files]

    def corners(x, y, w, h):
        return x - 1, y - 1, x + w, y + h  # both ends are inclusive there

    split = make_split(*[[thing(corners(*row)) for row in rows] for rows in read("groundtruths")])
    found = make_predictions(*[(i, corners(*r[1:]), r[0]) for i, rows in enumerate(read("detections")) for r in rows])
    assert [f"{100 * voc_ap(split, found, eleven, iou=0.3)[0]:.2f}" for eleven in (False, True)] == ["24.57", "26.84"]

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpn_det.evaluation.metrics.scoring import primary_metric, score
from fpn_det.schema.evaluation import EvalSettings
from tests.evaluation.metrics.cases import make_predictions, make_split, perfect, random_case, thing

BOX, ELSEWHERE = (10, 10, 110, 110), (300, 300, 400, 400)


@pytest.fixture(params=["hotcoco", "pycocotools"])
def coco(request):
    return lambda split, found, **keys: score(split, found, EvalSettings(scorer=request.param, **keys))


def test_a_false_alarm_on_an_empty_image_counts(coco):
    metrics = coco(make_split([thing(BOX)], []), make_predictions((0, BOX, 0.8), (1, BOX, 0.9)))
    assert metrics[primary_metric(metrics)] == pytest.approx(0.5)


def test_no_detections_score_zero(coco):
    metrics = coco(make_split([thing(BOX)]), make_predictions())
    assert (metrics["AP"], metrics["AR100"], metrics["per_class"]["a"]["AP50"]) == (0, 0, 0)


def test_sizes_and_classes_without_objects_have_no_figure(coco):
    metrics = coco(make_split([thing(BOX)], names="ab"), make_predictions((0, BOX, 0.5, 0), (0, BOX, 0.9, 1)))
    assert [metrics[key] for key in ("APs", "APm", "ARs", "ARm")] == [None] * 4
    assert metrics["per_class"]["b"]["AP"] is None
    assert metrics["AP"] == metrics["APl"] == pytest.approx(1)


def test_a_split_without_objects_has_no_figure(coco):
    assert coco(make_split([], []), make_predictions((0, BOX, 0.5)))["AP"] is None


def test_the_cap_follows_the_data(coco):
    split = make_split([thing((i * 6, 0, i * 6 + 5, 5)) for i in range(150)])
    metrics = coco(split, perfect(split))
    assert (metrics["AP"], metrics["AR100"], metrics["max_detections"]) == pytest.approx((1, 1, 300))
    assert coco(split, perfect(split), max_detections=100)["AP"] == pytest.approx(67 / 101)


def test_a_crowd_is_not_missed_and_excuses_what_lies_inside_it(coco):
    split = make_split([thing(ELSEWHERE), thing(BOX, crowd=True)])
    inside = [(0, (20, 20, 40, 40), 0.9), (0, (50, 50, 70, 70), 0.8)]
    metrics = coco(split, make_predictions(*inside, (0, ELSEWHERE, 0.5)))
    assert (metrics["AP"], metrics["per_class"]["a"]["objects"]) == pytest.approx((1, 1))


@pytest.mark.parametrize(
    ("extra", "expected"),
    [([], 1), ([(0, BOX, 0.9)], 1), ([(0, (20, 20, 40, 40), 0.9)], 0.5)],
    ids=["missed", "found", "only a small part of it found"],
)
def test_a_difficult_object_is_neither_missed_nor_a_crowd(coco, extra, expected):
    split = make_split([thing(ELSEWHERE), thing(BOX, difficult=True)])
    assert coco(split, make_predictions((0, ELSEWHERE, 0.5), *extra))["AP"] == pytest.approx(expected)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_both_scorers_give_the_same_figures(seed):
    split, found = random_case(seed)
    fast, reference = (score(split, found, EvalSettings(scorer=name)) for name in ("hotcoco", "pycocotools"))
    assert fast == reference


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from(["coco", "voc07", "voc12"]))
def test_the_order_in_which_images_were_detected_does_not_matter(seed, protocol):
    split, found = random_case(seed)
    order = (-found.images).argsort(kind="stable")
    reordered = found[order]
    assert score(split, found, EvalSettings(protocol)) == score(split, reordered, EvalSettings(protocol))

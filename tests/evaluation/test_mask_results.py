"""Scoring masks, from the two files to the table."""

from pathlib import Path

import pytest

import fpn_det
from fpn_det.errors import UserError
from fpn_det.evaluation.metrics.scoring import flatten_metrics
from fpn_det.evaluation.summary import format_headline, format_scores
from fpn_det.training.run.state import RunState
from tests.evaluation.test_results_file import ELSEWHERE, evaluate, found, truth, written

UPPER, LOWER = [[10, 10, 110, 10, 10, 110]], [[110, 10, 110, 110, 10, 110]]
FAR = [[300, 300, 400, 300, 300, 400]]


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize(("mask", "ap"), [(UPPER, 1), (LOWER, 0)])
def test_masks_are_scored_apart_from_boxes_and_written_again(scorer, mask, ap):
    metrics = evaluate([truth(segmentation=UPPER)], [found(segmentation=mask)], f"eval.scorer={scorer}")
    assert (metrics["AP"], metrics["segm"]["AP"], metrics["segm"]["per_class"]["a"]["AP"]) == (1, ap, ap)
    assert f"mask AP {ap}.000" in format_headline(metrics)
    assert f"Masks\nAP    {ap}.000" in format_scores(metrics)
    assert (len(flatten_metrics(metrics)), flatten_metrics(metrics)["segm_AP"]) == (24, ap)
    assert written()[0]["segmentation"]["size"] == [480, 640]
    assert fpn_det.evaluate(Path("out/predictions.json"), ["data.root=val.json", "output=again"]) == metrics


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_no_detection_of_a_kept_class_scores_zero(scorer):
    results, keys = [found(segmentation=UPPER, category_id=2)], [f"eval.scorer={scorer}", "data.classes=[a]"]
    assert evaluate([truth(segmentation=UPPER)], results, *keys, categories={1: "a", 2: "b"})["segm"]["AP"] == 0


def test_an_object_without_a_mask_is_neither_missed_nor_held_against_its_detection():
    labels = [truth(segmentation=UPPER), truth(id=2, bbox=ELSEWHERE, segmentation=[])]
    metrics = evaluate(labels, [found(segmentation=UPPER), found(bbox=ELSEWHERE, segmentation=FAR, score=1)])
    assert (metrics["segm"]["AP"], metrics["segm"]["objects_without_masks"]) == (1, 1)
    assert "left out of the mask metrics: 1" in format_scores(metrics)


def test_a_detection_without_a_mask_is_a_false_alarm():
    results = [found(segmentation=UPPER), found(segmentation=[], score=1)]
    assert evaluate([truth(segmentation=UPPER)], results)["segm"]["AP"] == 0.5


@pytest.mark.parametrize(("labelled", "protocol", "why"), [([], "coco", "no object in val"), (UPPER, "voc12", "VOC")])
def test_boxes_are_scored_where_masks_cannot_be(labelled, protocol, why):
    metrics = evaluate([truth(segmentation=labelled)], [found(segmentation=UPPER)], f"eval.protocol={protocol}")
    assert (metrics["AP50"], "segm" in metrics) == (1, False)
    assert why in format_scores(metrics).partition("Masks are not scored: ")[2]


def test_empty_segmentations_make_a_file_of_boxes():
    assert not {"segm", "segm_skipped"} & set(evaluate([truth(segmentation=UPPER)], [found(segmentation=[])]))


def test_a_mask_at_another_size_is_refused():
    with pytest.raises(UserError, match=r"index 0 .* size \[28, 28\]"):
        evaluate([truth(segmentation=UPPER)], [found(segmentation={"size": [28, 28], "counts": [0, 784]})])


def test_the_best_checkpoint_is_chosen_by_boxes_and_masks_together():
    state = RunState()
    scores = [(0.5, 0.2), (0.45, 0.4), (0.6, 0.1)]
    best = [state.record_evaluation({"protocol": "coco", "AP": box, "segm": {"AP": mask}}) for box, mask in scores]
    assert best == [True, True, False]

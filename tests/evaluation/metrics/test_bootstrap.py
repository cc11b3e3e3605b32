"""The report's own matches must give the scorers' figures, and a weight must act as that many copies of an image."""

from dataclasses import replace

import numpy as np
import pytest

from fpn_det.evaluation.metrics import bootstrap
from fpn_det.evaluation.metrics.bootstrap import draw_weights, interval, mean_over_classes, weighted_ap
from fpn_det.evaluation.metrics.matches import match
from fpn_det.evaluation.metrics.scoring import primary_metric, score
from fpn_det.geometry import pairs
from fpn_det.inference.instances import SplitInstances
from fpn_det.schema.evaluation import EvalSettings
from tests.evaluation.metrics.cases import make_predictions, make_split, random_case, thing

PROTOCOLS = ["coco", "voc07", "voc12"]


def scored(split, found, settings):
    metrics = score(split, found, settings)
    return np.array([row[primary_metric(metrics)] for row in metrics["per_class"].values()], float)


def weighted(split, found, settings, weights):
    matches = match(split, found, settings.protocol, settings.max_detections or split.detection_cap)
    return weighted_ap(matches, np.array(weights, np.uint8).reshape(len(split), -1))


def copies(split, found, images):
    things = [
        [thing(*row) for row in zip(o.boxes, o.labels, o.crowd, o.difficult, strict=True)]
        for o in (split[i].objects for i in images)
    ]
    rows = [np.flatnonzero(found.images == image) for image in images]
    repeated = found[np.concatenate(rows)]
    owners = np.repeat(np.arange(len(images)), list(map(len, rows)))
    return make_split(*things, names=split.classes.names), replace(repeated, images=owners)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_at_weight_one_it_is_the_scorers_figure(protocol, monkeypatch):
    monkeypatch.setattr(pairs, "CHUNK", 7)
    for seed in range(80):
        split, found = random_case(seed, crowd=0.15, misnamed=0.2)
        split = replace(split, ids=np.random.default_rng(seed).permutation(len(split)))  # they order tied scores
        settings = EvalSettings(protocol, scorer="pycocotools" if seed % 4 == 0 else "hotcoco")
        ours = weighted(split, found, settings, np.ones(len(split)))[:, 0]
        np.testing.assert_allclose(ours, scored(split, found, settings), atol=1e-12, err_msg=f"seed {seed}")


def test_detections_past_the_cap_and_overlaps_exactly_on_a_threshold_count_as_in_the_scorer():
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 9000, (300, 2)) / 10
    boxes = np.hstack([starts, starts + np.array([20, 10.1])])
    narrower = np.hstack([starts, starts + np.column_stack([rng.integers(10, 20, 300), np.full(300, 10.1)])])
    split = make_split([thing(box) for box in boxes])
    found = make_predictions(*((0, box, rng.random()) for box in narrower))
    for cap in 50, 300:
        settings = EvalSettings(max_detections=cap)
        np.testing.assert_allclose(weighted(split, found, settings, [1])[:, 0], scored(split, found, settings))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_weights_act_as_copies_of_images(protocol, monkeypatch):
    monkeypatch.setattr(bootstrap, "BLOCK", 20)
    for seed in range(25):
        (split, found), rng = random_case(seed, crowd=0.15), np.random.default_rng(seed)
        found = replace(found, scores=rng.random(len(found.scores)))
        weights = draw_weights(split, seed)[:, :3]
        ours = weighted(split, found, EvalSettings(protocol), weights)
        for column, counts in zip(ours.T, weights.T, strict=True):
            resample = copies(split, found, np.repeat(np.arange(len(split)), counts))
            np.testing.assert_allclose(column, scored(*resample, EvalSettings(protocol)), atol=1e-12)


def simulated(images, rng):
    """Three objects an image, found or not together, and two false alarms."""
    boxes = np.array([[100.0 * k, 0, 100 * k + 50, 50] for k in range(5)])
    split = make_split(*[[thing(box) for box in boxes[:3]]] * images)
    scores = rng.normal(size=(images, 5)) + (1.5 + rng.normal(size=(images, 1))) * [1, 1, 1, 0, 0]
    owners = np.repeat(np.arange(images), 5)
    return split, SplitInstances(np.tile(boxes, (images, 1)), scores.ravel(), np.zeros(5 * images, int), images=owners)


def test_the_interval_holds_the_true_figure_about_19_times_in_20():
    rng, settings = np.random.default_rng(0), EvalSettings("voc12")
    truth = weighted(*simulated(5000, rng), settings, np.ones(5000)).item()
    weights = np.column_stack([np.ones(40), draw_weights(simulated(40, rng)[0], 0)[:, :200]])
    held = 0
    for _ in range(200):
        ap = mean_over_classes(weighted(*simulated(40, rng), settings, weights))
        _, low, high = interval(ap[0], ap[1:], 40, 0)
        held += low <= truth <= high
    assert 176 <= held <= 198


def test_a_few_images_get_no_interval():
    assert interval(0.5, np.array([0.4, 0.6]), 4, 0) is None

import numpy as np
import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.evaluation.metrics.matches import match
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.evaluation.results_file import encode_results, read_results
from fpn_det.evaluation.summary import format_scores
from fpn_det.inference.instances import SplitInstances
from fpn_det.records import Classes
from fpn_det.schema.data import DataSettings
from fpn_det.schema.evaluation import EvalSettings
from tests.data.exports import write, write_coco

FOXES = {"train": {"f": [("fox", 2, 2, 10, 10)]}, "val": {"g": [("fox", 4, 4, 30, 30)]}}
# Image, class, score and box. Only the first fox is on an image that does not label foxes.
FOUND = [
    (0, "fox", 0.9, 40, 30, 60, 46),
    (2, "cat", 0.8, 40, 30, 60, 46),
    (0, "cat", 0.7, 8, 8, 24, 24),
    (2, "fox", 0.6, 4, 4, 30, 30),
]


@pytest.fixture
def roots(tmp_path):
    return [str(write_coco(tmp_path / "pets")), str(write_coco(tmp_path / "wild", FOXES, ["fox", "cat"]))]


def scored(roots, classes=None, **settings):
    split = open_dataset(DataSettings(root=roots, **settings), ["val"], classes=classes).splits["val"]
    images, names, scores, *corners = zip(*FOUND, strict=True)
    labels = np.array(list(map(split.classes.names.index, names)))
    return split, SplitInstances(np.array(corners, float).T, np.array(scores), labels, images=np.array(images))


def ap50(metrics):
    return {name: row["AP50"] for name, row in metrics["per_class"].items()}


@pytest.mark.parametrize("settings", [EvalSettings(), EvalSettings(scorer="pycocotools"), EvalSettings("voc12")])
def test_a_class_is_scored_only_where_it_is_labelled(roots, settings):
    metrics = score(*scored(roots), settings)
    assert ap50(metrics) == {"cat": 0.5, "dog": 0, "fox": 1}
    assert {name: ap50(own) for name, own in metrics["per_set"].items()} == {
        "pets": {"cat": 1, "dog": 0},
        "wild": {"fox": 1},
    }
    assert ap50(score(*scored(roots, fully_labelled=True), settings))["fox"] == 0.5


def test_the_cap_is_cocos_and_the_table_has_a_row_for_each_set(roots):
    split, found = scored(roots)
    assert ap50(score(split, found, EvalSettings(max_detections=1)))["cat"] == 0.5  # the cap is for each class
    matches = match(split, found, "coco", 1)
    assert matches.scored.all()
    assert matches.found.scores[matches.excused[0]].tolist() == [0.9]
    text = format_scores(score(split, found, EvalSettings()))
    assert "up to 100 detections" in text
    assert "LVIS" not in text
    assert ["pets", "2", "2", "0.500"] in [line.split()[:4] for line in text.splitlines()]


def test_results_under_clashing_ids_read_back_the_same(roots, tmp_path):
    split, found = scored(roots, Classes(("fox", "dog", "cat"), (7, 8, 9)))
    file = write(tmp_path / "predictions.json", encode_results(found, split))
    other = open_dataset(DataSettings(root=roots), ["val"], need_images=False).splits["val"]
    assert score(other, read_results(file, other), EvalSettings()) == score(split, found, EvalSettings())

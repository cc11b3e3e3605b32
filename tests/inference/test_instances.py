"""A result: selecting, joining and moving its rows, and handing it on."""

import json
import pickle
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from fpn_det.errors import UserError
from fpn_det.inference.instances import MOST_SHOWN, Instances
from tests.inference.blobs import blob_detector, paint
from tests.inference.test_sources import film

BOXES = [[0, 0, 9, 12], [20, 5, 31, 40], [50, 30, 64, 48]]
IMAGE = paint(48, 64, BOXES, labels=[0, 1, 0], scores=[90, 70, 30])


@pytest.fixture
def found():
    return blob_detector(masks=True)(IMAGE)[0]


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]),
        (-1, [2]),
        (np.int64(0), [0]),
        (slice(1, None), [1, 2]),
        ([2, 0], [2, 0]),
        ([], []),
        (np.array([True, False, True]), [0, 2]),
        (torch.tensor([False, True, False]), [1]),
    ],
)
def test_an_index_selects_from_every_field(found, index, rows):
    masks = found.masks
    chosen = found[index]
    assert chosen.boxes.shape == (len(rows), 4)
    assert chosen.boxes.tolist() == [BOXES[row] for row in rows]
    assert chosen.names == ["aba"[row] for row in rows]
    assert chosen.scores.tolist() == found.scores[rows].tolist()
    np.testing.assert_array_equal(chosen.masks, masks[rows])


def test_rows_can_be_looped_over_joined_and_pickled(found):
    joined = pickle.loads(pickle.dumps(Instances.concatenate(list(found))))
    assert joined.to_dict() == found.to_dict()
    assert len(found[0][torch.tensor([False])]) == 0
    for wrong in 3, np.array([True]):
        with pytest.raises(IndexError):
            found[wrong]


def test_keypoints_would_be_one_more_field():
    @dataclass(frozen=True)
    class Posed(Instances):
        keypoints: np.ndarray = field(default=None, metadata={"column": True, "move": lambda xy, to: to.points(xy)})

    boxes = np.array(BOXES, np.float32)
    posed = Posed(boxes, np.ones(3), np.zeros(3, int), size=(48, 64), keypoints=boxes[:, None, :2], class_names="a")
    moved = Posed.concatenate([posed[2], posed[0]]).mirrored().resized(96, 128).shifted(1000, 100)
    assert moved.boxes.tolist() == [[1000, 160, 1028, 196], [1110, 100, 1128, 124]]
    assert moved.to_dict()["keypoints"] == [[[1028, 160]], [[1128, 100]]]


def test_the_dict_is_json_with_cocos_masks(found):
    plain = json.loads(json.dumps(found[found.scores > 0.5].to_dict()))
    assert (plain["boxes"], plain["labels"], plain["names"]) == (BOXES[:2], [0, 1], ["a", "b"])
    np.testing.assert_array_equal(coco_mask.decode(plain["masks"]).transpose(2, 0, 1), found.masks[:2])
    Image.fromarray(IMAGE * 0).save("a.png")
    empty = json.loads(json.dumps(blob_detector()("a.png")[0].to_dict()))
    assert (empty["source"], empty["height"], empty["boxes"], "masks" in empty) == ("a.png", 48, [], False)


def test_a_list_of_results_shows_as_pictures_and_names_stay_text(monkeypatch):
    Image.fromarray(IMAGE).save("a&b.png")
    assert blob_detector()("a&b.png")._repr_html_() is None
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=object))
    results = blob_detector()(["a&b.png"] * (MOST_SHOWN + 2))
    assert results._repr_html_().count("<img") == MOST_SHOWN
    assert "2 more" in results._repr_html_()
    assert results[:2]._repr_html_().count("a&amp;b.png, 3 found") == 2


def test_only_a_result_that_keeps_its_image_draws_without_one(found):
    with pytest.raises(UserError, match="keep_images"):
        found.draw()
    [kept] = blob_detector(masks=True)(IMAGE, keep_images=True)
    np.testing.assert_array_equal(kept.draw(), found.draw(IMAGE))


def test_supervision_annotates_and_counts(found):
    sv = pytest.importorskip("supervision")
    theirs = found.to_supervision()
    assert (theirs.xyxy.tolist(), theirs["class_name"].tolist()) == (BOXES, found.names)
    assert theirs.area.tolist() == found.masks.sum((1, 2)).tolist()
    for annotator in sv.BoxAnnotator(), sv.MaskAnnotator(), sv.LabelAnnotator():
        assert (annotator.annotate(IMAGE.copy(), theirs) != IMAGE).any()
        assert (annotator.annotate(IMAGE.copy(), found[:0].to_supervision()) == IMAGE).all()
    zone = sv.PolygonZone(np.array([[0, 0], [40, 0], [40, 47], [0, 47]]))
    assert zone.trigger(theirs).tolist() == [True, True, False]
    theirs.xyxy += 1
    assert found.boxes.tolist() == BOXES


def test_the_manuals_tracking_example_counts_a_crossing():
    pytest.importorskip("supervision")
    pytest.importorskip("trackers")
    manual = (Path(__file__).parents[2] / "docs" / "predict.md").read_text("utf-8")
    [example] = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "Tracker" in code]
    film("clip.mp4", [paint(64, 400, [[x, 10, x + 40, 50]]) for x in range(250, 350, 5)] + [paint(64, 400, [])])
    names = {"detector": blob_detector()}
    exec(example, names)
    assert names["line"].in_count + names["line"].out_count == 1


def test_without_supervision_the_cure_is_named(found, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(UserError, match="pip install supervision"):
        found.to_supervision()

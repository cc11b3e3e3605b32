"""Masks, from the network to the user."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import fpn_det
from fpn_det.commands.predict import predict_files
from fpn_det.data.dataset import open_dataset
from fpn_det.data.generated import write_shapes
from fpn_det.drawing import from_jpeg
from fpn_det.masks.rle import Patch, decode
from fpn_det.schema.data import DataSettings
from fpn_det.schema.prediction import PredictSettings
from tests.evaluation.labelled import edit_val
from tests.inference.blobs import blob_detector, paint


def scene():
    """A triangle, and a ring that no tile of 100 px holds."""
    image = np.zeros((200, 250, 3), np.uint8)
    cv2.fillPoly(image, [np.array([[10, 10], [60, 10], [10, 50]])], (1, 0, 90))
    cv2.circle(image, (150, 110), 70, (2, 1, 80), 24)
    return image, np.stack([image[..., 0] == 1, image[..., 0] == 2])


def iou(ours, theirs):
    return (ours & theirs).sum((-2, -1)) / (ours | theirs).sum((-2, -1))


def whole(patch: Patch, height, width):
    x1, y1, x2, y2 = patch.window
    return np.pad(patch.pixels, [(y1, height - y2), (x1, width - x2)]).astype(bool)


@pytest.mark.parametrize("sizes", [{}, {"tile": 100}, {"tile": 100, "tile_overlap": 0.05, "test_flip": True}])
def test_each_object_has_one_whole_mask(sizes):
    image, wanted = scene()
    [found] = blob_detector(masks=True, **sizes)(image)
    assert (found.masks.dtype, found.masks.shape) == (bool, wanted.shape)
    assert iou(found.masks, wanted).min() > 0.95


def test_a_mask_that_only_the_mirror_finds_is_turned_back():
    (image, wanted), detector = scene(), blob_detector(masks=True, test_flip=True)
    run = detector.network.run
    detector.network.run = lambda views: (replace(a, scores=a.scores + i / 100) for i, a in enumerate(run(views)))
    [found] = detector(image)
    assert found.scores.tolist() == pytest.approx([0.91, 0.81])
    assert iou(found.masks, wanted).min() > 0.95


def test_a_thin_object_over_many_tiles_keeps_its_detail():
    image = cv2.line(np.zeros((600, 600, 3), np.uint8), (5, 5), (590, 590), (1, 0, 90), 8)
    [found] = blob_detector(masks=True, tile=100)(image)
    assert iou(found.masks, image[..., 0] > 0).tolist() == pytest.approx([1], abs=0.15)


def test_masks_follow_the_threshold_and_are_none_without_a_mask_head():
    image, wanted = scene()
    detector = blob_detector(masks=True, tile=100)
    assert iou(detector(image, threshold=[0.95, 0.5])[0].masks, wanted[1]).tolist() == pytest.approx([1], abs=0.05)
    assert detector(image, threshold=1)[0].masks.shape == detector(image * 0)[0].masks.shape == (0, 200, 250)
    assert blob_detector()(image)[0].masks is None


def test_memory_follows_the_objects_and_not_the_image():
    boxes = [[x, y, x + 20, y + 20] for x in range(0, 1000, 100) for y in range(0, 1000, 100)]
    Image.fromarray(paint(1000, 1000, boxes)).save("large.png")
    tracemalloc.start()
    outcome = predict_files(blob_detector(masks=True, tile=400), [Path("large.png")], PredictSettings(), Path("out"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcome.detections.total() == len(boxes)
    assert peak < len(boxes) * 1000 * 1000 / 4


@pytest.mark.parametrize(
    ("settings", "least"), [({}, 0.96), ({"masks": "rle"}, 1), ({"format": "yolo"}, 0.96)], ids=["coco", "rle", "yolo"]
)
def test_the_output_reads_back_as_masks_to_train_on(settings, least):
    image, detector = scene()[0], blob_detector(masks=True)
    Image.fromarray(image).save("a.png")
    predict_files(detector, [Path("a.png")], PredictSettings(**settings), Path("out"))
    dataset = open_dataset(DataSettings("out"), ["train"], masks=True, training=True)
    dataset.raise_if_unusable()
    masks = np.stack([whole(decode(rle, 200), 200, 250) for rle in dataset.splits["train"].objects.masks])
    assert iou(masks, detector(image)[0].masks).min() >= least


def test_a_detection_with_an_empty_mask_is_still_written():
    detector = blob_detector(masks=True)
    run = detector.network.run
    detector.network.run = lambda views: (replace(a, maps=np.array(a.maps) * 0) for a in run(views))
    Image.fromarray(paint(40, 80, [[20, 10, 40, 30]])).save("a.png")
    for form in "coco", "yolo":
        predict_files(detector, [Path("a.png")], PredictSettings(format=form), Path(form))
    [row] = json.loads(Path("coco/predictions.json").read_text())["annotations"]
    assert (row["segmentation"], row["area"]) == ([], 400)
    assert np.loadtxt("yolo/labels/train/a.txt").tolist() == [0, 0.25, 0.25, 0.5, 0.25, 0.5, 0.75, 0.25, 0.75]


def test_pictures_tint_the_mask_and_not_its_hole():
    image = np.repeat(np.repeat(scene()[0], 4, 0), 4, 1)
    [found] = blob_detector(masks=True).stream([image], previews=True)
    for picture in found.draw(image), found.draw(image, 250), found.draw(image, 1500), from_jpeg(found._repr_jpeg_()):
        ring, hole = (picture[round(110 / 200 * len(picture)), round(x / 200 * len(picture))] for x in (220, 150))
        assert ring[:2].min() > 35 > hole.max()


def test_eval_scores_the_masks_that_the_detector_gives(tiny_mask_rcnn):
    root = write_shapes(Path("shapes"), {"train": 1, "val": 3})
    fpn_det.predict(tiny_mask_rcnn, root / "val", ["output=own", "predict.threshold=0.05", "predict.masks=rle"])
    own = json.loads(Path("own/predictions.json").read_text())
    edit_val(root, lambda labels: labels.update(own, annotations=[r for r in own["annotations"] if r["segmentation"]]))
    metrics = fpn_det.evaluate(tiny_mask_rcnn, [f"data.root={root}", "output=out"])
    assert metrics["segm"]["AR100"] == 1
    assert fpn_det.evaluate("out/predictions.json", [f"data.root={root}", "output=again"])["segm"] == metrics["segm"]

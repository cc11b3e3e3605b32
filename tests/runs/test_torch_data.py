import json
import random
import signal
from functools import partial
from itertools import islice

import albumentations as A
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import datasets, tv_tensors

import fpn_det
from fpn_det.config.settings import Overrides, compose
from fpn_det.data.generated import SHAPES
from fpn_det.data.load.batches import unpack
from fpn_det.data.load.loader import TrainingData
from fpn_det.data.torch_datasets.item import Item
from fpn_det.data.torch_datasets.reader import ItemReader
from fpn_det.data.torch_datasets.sets import ItemSets
from fpn_det.schema.input import InputSettings
from fpn_det.training.run.data import open_data
from tests.runs.harness import OTHER_DETECTORS, STEP, TINY, assert_same_run, before_call, load, rows
from tests.runs.torch_sets import Changed, Pedestrians, dimmed_at_random, tutorial_transforms, with_target

PERSON = {1: "person"}
TRAIN = Changed(Pedestrians(7, tutorial_transforms(train=True)), dimmed_at_random)
VAL = Subset(Pedestrians(9, tutorial_transforms(train=False), seed=1), [8, 2, 5])


def train(output, *overrides, data=(TRAIN, VAL), classes=PERSON):
    return fpn_det.train("laptop", [*TINY, f"output={output}", *overrides], data=data, classes=classes)


def stop(output, *overrides, **data):
    with before_call(STEP, 5, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        train(output, *overrides, **data)


def opened(data, classes, *overrides):
    settings = compose("laptop", Overrides.read([*TINY, *overrides]))
    return open_data(settings, ItemSets.for_training(data, classes, settings)), settings


def test_the_tutorials_data_set_trains_masks_resumes_exactly_and_gets_a_report(tmp_path):
    masks = OTHER_DETECTORS["mask_rcnn"]
    run = train(tmp_path / "whole", *masks, classes=["__background__", "person"])
    assert load(run.best)["classes"] == {"names": ["person"], "ids": [1]}
    assert rows(run.output)[0]["mask"] > 0
    assert run.metrics["segm"]["objects_without_masks"] == 0

    stop(tmp_path / "broken", *masks)
    train(tmp_path / "broken", *masks, "data.workers=2")
    assert_same_run(tmp_path / "broken", run.output)

    assert fpn_det.evaluate(run.best, {"output": tmp_path / "eval"}, data=VAL, classes=PERSON) == run.metrics
    assert "data:image/jpeg" in (tmp_path / "eval/report.html").read_text()
    found = json.loads((tmp_path / "eval/predictions.json").read_text())
    assert {(row["image_id"], row["category_id"]) for row in found} == {(108, 1), (102, 1), (105, 1)}
    with pytest.raises(fpn_det.UserError, match="has the label 1"):
        fpn_det.evaluate(run.best, {"output": tmp_path / "eval"}, data=VAL)
    with pytest.raises(fpn_det.UserError, match=r"the data .* has changed"):
        train(run.output, *masks, data=(Subset(TRAIN, range(6)), VAL))


@pytest.mark.parametrize("tiles", [[], ["input.tile=64"]])
def test_each_draw_is_a_new_view_whose_masks_lie_on_its_objects(tiles):
    plain = "augment=none", "input.short_sides=[64]", "train.batch_size=1", *OTHER_DETECTORS["mask_rcnn"]
    dataset, settings = opened((Subset(TRAIN, [0]), VAL), PERSON, *plain, *tiles)
    views = set()
    for [batch] in islice(TrainingData(dataset.splits["train"], settings, torch.device("cpu")).stream(), 12):
        bright = batch.images.pixels[0, ..., 0].numpy() > 150
        masked = np.zeros_like(bright)
        for patch in unpack(batch.targets.masks, 0):
            x1, y1, x2, y2 = patch.window
            masked[y1:y2, x1:x2] |= patch.pixels > 0
        assert (masked <= bright).all()
        assert masked.sum() > 0.9 * bright.sum()
        views.add(bright.tobytes())
    assert len(views) >= 2


def test_a_wrapped_coco_set_gives_the_run_that_its_folder_gives(shapes, unbroken, tmp_path):
    def wrapped(split):
        coco = datasets.CocoDetection(shapes / split, shapes / f"annotations/instances_{split}.json")
        return datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "labels", "image_id", "area", "iscrowd"])

    run = train(tmp_path, data=(wrapped("train"), wrapped("val")), classes=dict(enumerate(SHAPES, 1)))
    assert_same_run(run.output, unbroken)


def test_without_a_validation_set_a_part_is_held_out_and_kept_on_resuming(tmp_path):
    stop(tmp_path, data=TRAIN)
    held_out = (tmp_path / "val_images.txt").read_text().split()
    assert train(tmp_path, data=(TRAIN, None)).metrics["images"] == len(held_out) > 0
    trained = opened(TRAIN, PERSON)[0].splits["train"]
    assert sorted([*held_out, *(str(record.path) for record in trained)]) == [f"train_set[{i}]" for i in range(7)]


def test_randomness_that_no_seed_reaches_is_named_and_the_run_still_resumes(tmp_path, messages):
    unseeded = Changed(TRAIN, lambda image, target: (image * np.random.default_rng().uniform(0.5, 1), target))
    stop(tmp_path, data=(unseeded, VAL))
    assert "will not be exactly reproducible" in messages.text
    assert load(train(tmp_path, data=(unseeded, VAL)).last)["step"] == 10
    with pytest.raises(fpn_det.UserError, match="validation set without randomness"):
        opened((TRAIN, unseeded), PERSON)


def test_reading_seeds_albumentations_and_leaves_the_callers_generators_alone():
    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.pipeline = A.Compose([A.GaussNoise(p=1)])

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.pipeline(image=np.full((8, 8, 3), 99, np.uint8))["image"], {}

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    reader = ItemReader(Subset(ConcatDataset([Noisy()]), [0]), "set", InputSettings(), masks=False)
    before = states()
    first, again, other = (reader.read(0, np.random.default_rng(seed)).pixels for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert states() == before


def test_the_keys_for_classes_and_crowds_apply_to_each_draw():
    boxes = [[0, 0, 9, 9], [10, 10, 30, 30], [40, 5, 60, 50]]
    target = {"boxes": boxes, "labels": [0, 1, 1], "iscrowd": [0, 1, 0]}
    data = Changed(TRAIN, lambda image, _: (image, target))
    for crowds, kept in ("false", boxes[2:]), ("true", boxes[1:]):
        keys = "data.classes=[b]", f"data.crowds_as_objects={crowds}"
        split = opened((data, data), ["a", "b"], *keys)[0].splits["train"]
        sample = split.source.draw(0, np.random.default_rng(0))
        assert (sample.boxes.tolist(), sample.labels.tolist()) == (kept, [0] * len(kept))


def test_boxes_that_state_their_format_are_converted():
    boxes = tv_tensors.BoundingBoxes([[2, 3, 10, 20]], format="XYWH", canvas_size=(64, 96))
    item = Item((VAL[0][0], {"boxes": boxes, "labels": [0]}), "item")
    assert item.objects.boxes.tolist() == [[2, 3, 12, 23]]


@pytest.mark.parametrize(
    ("data", "classes", "words"),
    [
        (VAL, ["person"], r"train_set\[0\] has the label 1.*classes=\{1: 'cat'"),
        (VAL, ["person", "bicycle"], "No object has the label 0"),
        (VAL, None, "Give the class names"),
        (VAL, "person", "Give the class names"),
        (Changed(VAL, lambda image, target: ((image - 0.45) / 0.22, target)), PERSON, "Do not normalise"),
        (Changed(VAL, lambda image, target: (image, [target])), PERSON, "wrap_dataset_for_transforms_v2"),
        (Changed(VAL, lambda image, target: (image, {"bboxes": []})), PERSON, "has the keys bboxes"),
        (Changed(VAL, lambda image, target: image), PERSON, "a pair"),
        (Changed(VAL, with_target(boxes=[[30, 30, 9, 9]] * 2)), PERSON, "not x y w h"),
        (Changed(VAL, with_target(boxes=[[0.1, 0.1, 0.5, 0.5]] * 2)), PERSON, "normalised"),
        (Changed(VAL, with_target(labels=[1])), PERSON, "one integer for each box"),
        (Changed(VAL, with_target(labels=["a", "b"])), PERSON, "not an array of numbers"),
        (Changed(VAL, with_target(iscrowd=[1, 0, 0])), PERSON, "3 values in `iscrowd`"),
        (Changed(VAL, with_target(masks=np.ones((2, 9, 9)))), PERSON, "`masks` has the shape"),
        (Changed(Pedestrians(3), lambda image, target: (image[:, :40], target)), PERSON, "together"),
        (DataLoader(VAL), PERSON, "give its `dataset`"),
        ("cells", PERSON, "data.root"),
        ([], PERSON, "empty"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, data, classes, words):
    with pytest.raises(fpn_det.UserError, match=words):
        train(tmp_path / "run", *OTHER_DETECTORS["mask_rcnn"], data=data, classes=classes)
    assert not (tmp_path / "run").exists()

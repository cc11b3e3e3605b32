"""Only some classes, and one class for each object."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import nms

import fpn_det
from fpn_det.errors import UserError
from fpn_det.inference.detector import Detector
from fpn_det.inference.instances import Instances
from fpn_det.inference.loading import open_detector, read_model
from tests.inference import serving
from tests.inference.blobs import blob_detector, paint

IMAGE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


def with_cap(path, cap):
    saved = read_model(path)
    detect = replace(saved.model_settings.detect, max_detections=cap)
    return replace(saved, model_settings=replace(saved.model_settings, detect=detect))


@pytest.mark.parametrize("model", ["tiny_checkpoint", "tiny_retinanet", "tiny_mask_rcnn"])
def test_other_classes_take_no_room_under_the_cap(model, request):
    path = request.getfixturevalue(model)
    [everything] = open_detector(with_cap(path, 1000), "cpu")(IMAGE)
    name = next(name for name in everything.names if name != everything.names[0])
    wanted = everything[np.array(everything.names) == name][:3]
    assert everything[:3].names != wanted.names
    detector = open_detector(with_cap(path, 3), "cpu", classes=[name])
    [found] = detector(IMAGE)
    assert (found.boxes.tolist(), found.labels.tolist()) == (wanted.boxes.tolist(), wanted.labels.tolist())


def test_agnostic_nms_fills_the_cap_with_distinct_objects(tiny_checkpoint):
    [everything] = open_detector(with_cap(tiny_checkpoint, 1000), "cpu")(IMAGE)
    kept = nms(torch.from_numpy(everything.boxes), torch.from_numpy(everything.scores), 0.5)
    cap = int((kept == torch.arange(len(kept))).sum()) + 1  # the first detection to be suppressed lies under it
    assert cap <= len(kept)
    [found] = open_detector(with_cap(tiny_checkpoint, cap), "cpu", agnostic_nms=True)(IMAGE)
    assert found.boxes.tolist() == everything[kept[:cap]].boxes.tolist()


def in_two_minds(wanted=None, agnostic_nms=False, cap=100, **sizes):
    """Each object is also found as class b, at 0.6 of its score."""
    plain = blob_detector(cap=cap, **sizes)
    run = plain.network.run
    plain.network.run = lambda inputs: (
        Instances.concatenate([own, replace(own, labels=own.labels + 1, scores=own.scores * 0.6)])
        for own in run(inputs)
    )
    return Detector(
        plain.network, plain.input_settings, plain.model_settings, plain.classes, None, wanted, agnostic_nms
    )


@pytest.mark.parametrize("sizes", [{}, {"tile": 100}, {"test_flip": True}])
def test_both_hold_over_tiles_and_flips_and_follow_the_thresholds(sizes):
    boxes = [[10, 10, 40, 30], [70, 40, 130, 60]]
    image = paint(100, 170, boxes)
    assert in_two_minds(**sizes)(image)[0].names == ["a", "a", "b", "b"]
    for name, [found] in (
        ("a", in_two_minds(agnostic_nms=True, **sizes)(image)),
        ("b", in_two_minds(agnostic_nms=True, **sizes)(image, threshold=[0.95, 0.5])),
        ("b", in_two_minds(np.array([False, True]), agnostic_nms=True, **sizes)(image)),
    ):
        assert (sorted(found.boxes.tolist()), found.names) == (boxes, [name] * 2)


def test_a_warning_says_where_other_classes_have_filled_the_cap(caplog):
    in_two_minds(np.array([False, True]), cap=2)(paint(50, 50, [[10, 10, 40, 30]]))
    assert "max_detections" in caplog.text


def test_the_command_takes_both_keys_and_names_an_unknown_class(tiny_checkpoint):
    Image.fromarray(IMAGE).save("a.png")
    names = sorted(set(fpn_det.load(tiny_checkpoint)(IMAGE)[0].names))[:2]
    keys = [f"predict.classes=[{','.join(names)}]", "predict.agnostic_nms=true", "predict.threshold=0.05", "output=out"]
    fpn_det.predict(tiny_checkpoint, "a.png", keys)
    detector = fpn_det.load(tiny_checkpoint, classes=names, agnostic_nms=True)
    written = json.loads(Path("out/predictions.json").read_text())["annotations"]
    assert [row["score"] for row in written] == detector(IMAGE)[0].scores.tolist()
    serving.assert_survives_pickling(detector)
    with pytest.raises(UserError, match=f"no class 'yeti'.*{names[0]}"):
        fpn_det.predict(tiny_checkpoint, "a.png", ["predict.classes=[yeti]"])
    with pytest.raises(UserError, match="empty"):
        fpn_det.load(tiny_checkpoint, classes=[])


def test_a_threshold_of_one_keeps_out_a_score_of_one():
    image = paint(48, 64, [[0, 0, 9, 12], [20, 5, 31, 40]], labels=[0, 1], scores=[100, 100])
    assert blob_detector()(image, threshold=[1, 0.999])[0].names == ["b"]

"""Other libraries' files as users really have them. tests/parity/test_conversion.py checks the detections."""

import argparse
import collections
import os
import pickle
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torchvision.models import detection

from fpn_det import api, cli
from fpn_det.errors import UserError
from fpn_det.schema import Settings
from fpn_det.schema.conversion import ConvertSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.weights.checkpoint import read_checkpoint
from fpn_det.weights.importers.reading import read_weights
from fpn_det.weights.importers.unpickling import as_tensor, load_inert
from tests.weights import peers

MM3 = """
model = dict(
    type='FasterRCNN',
    data_preprocessor=dict(type='DetDataPreprocessor', mean=[1.0, 2.0, 3.0], std=[4.0, 5.0, 6.0], bgr_to_rgb=False),
    backbone=dict(type='mmdet.ResNet', style='pytorch', init_cfg=dict(type='Pretrained')),
    rpn_head=dict(anchor_generator=dict(type='AnchorGenerator', scales=[4], ratios=[0.25, 1.0, 4.0])),
    roi_head=dict(
        bbox_roi_extractor=dict(roi_layer=dict(type='RoIAlign', sampling_ratio=2), finest_scale=28),
        bbox_head=dict(bbox_coder=dict(target_stds=[0.1, 0.1, 0.2, 0.2]))),
    test_cfg=dict(rcnn=dict(score_thr=0.1, nms=dict(type='nms', iou_threshold=0.6), max_per_img=300)))
test_dataloader = dict(dataset=dict(pipeline=[dict(type='Load'), dict(scale=(1000, 600), keep_ratio=True)]))
"""
MM2 = """/home/a user/configs/base.py
model = dict(type='FasterRCNN', backbone=dict(type='ResNet', style='pytorch'))
img_norm_cfg = dict(mean=[9, 9, 9], std=[9, 9, 9], to_rgb=True)
/home/a user/configs/child.py
model = dict(backbone=dict(style='caffe'))
img_norm_cfg = dict(mean=[1.0, 2.0, 3.0], std=[4.0, 5.0, 6.0], to_rgb=False)
test_pipeline = [dict(type='Load'), dict(img_scale=(1000, 600), transforms=[dict(type='Normalize', **img_norm_cfg)])]
"""


class ConfigDict(dict):
    pass


class Program:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@cache
def torchvision(classes=3, backbone="resnet18", masks=False):
    return peers.blank(peers.small_peer(backbone, classes, masks=masks))


@cache
def retinanet(outputs=3):
    return peers.blank(peers.retinanet(outputs=outputs))


def detectron2(classes=3, backbone="resnet18", masks=False):
    weights = torchvision(classes, backbone, masks)
    return peers.renamed(peers.background_last(weights), peers.TO_DETECTRON2)


def mmdetection(classes=3, masks=False, **meta):
    return {
        "meta": meta,
        "state_dict": peers.renamed(peers.background_last(torchvision(classes, masks=masks)), peers.TO_MMDETECTION),
    }


@pytest.fixture
def read(tmp_path):
    def read(content, zipped=True, kind="faster_rcnn", **keys):
        torch.save(content, tmp_path / "theirs.pth", _use_new_zipfile_serialization=zipped)
        settings = Settings(model=ModelSettings(kind), convert=ConvertSettings(**keys))
        return read_weights(tmp_path / "theirs.pth", settings, ())

    return read


@pytest.mark.parametrize("zipped", [True, False])
def test_wrappers_and_prefixes_are_seen_through(read, zipped):
    bare = torchvision()
    extras = {
        "args": argparse.Namespace(lr=0.02, folder=Path("a")),
        "history": [np.arange(3), np.float64(1), collections.defaultdict(list, a=[1]), ConfigDict(a=1), getattr],
    }
    expected = read(bare).model
    for content in (
        {"model": bare, "optimizer": {}, **extras},
        {"epoch": 3, "model_state_dict": {f"module.{key}": weight for key, weight in bare.items()}},
        {"state_dict": {f"net.{key}": weight for key, weight in bare.items()} | {"metric.total": torch.ones(1)}},
    ):
        assert all(torch.equal(weight, expected[key]) for key, weight in read(content, zipped).model.items())


@given(
    st.sampled_from(["<f2", "<f4", ">f4", "<f8", "<i8"]).flatmap(
        lambda dtype: arrays(dtype, array_shapes(min_dims=0), elements=st.integers(-99, 99))
    ),
    st.integers(0, 5),
    st.booleans(),
)
def test_pickled_arrays_are_read_without_numpys_help(tmp_path_factory, array, protocol, transposed):
    array, path = array.T if transposed else array, tmp_path_factory.getbasetemp() / "array.pkl"
    path.write_bytes(pickle.dumps(collections.OrderedDict(a=array, b=np.array([None])), protocol))
    content = load_inert(path)
    assert as_tensor(content["a"]).tolist() == array.tolist()
    assert as_tensor(content["b"]) is None


@pytest.mark.parametrize("form", ["zip", "old", "pickle"])
def test_no_program_in_a_file_runs(tmp_path, form):
    ran, path = str(tmp_path / "ran"), tmp_path / "theirs"
    code = f"__import__('os').mkdir({ran!r})"
    for program, harmless in [
        (Program(os.mkdir, (ran,)), form == "pickle"),  # torch refuses the module `os` outright
        (Program(eval, (code,)), True),
        (Program(subprocess.call, (["mkdir", ran],)), True),
        ({"_target_": "os.mkdir", "path": ran}, True),
    ]:
        content = mmdetection(cfg=f"model = dict(type='FasterRCNN', a={code})\n{code}") | {"extra": program}
        if form == "pickle":
            path.write_bytes(pickle.dumps(content | {"state_dict": None}))
            assert load_inert(path)["extra"] is not None
            continue
        torch.save(content, path, _use_new_zipfile_serialization=form == "zip")
        if harmless:
            assert len(read_weights(path, Settings(), ()).classes) == 3
        else:
            with pytest.raises(UserError, match="could run a program"):
                read_weights(path, Settings(), ())
    assert not (tmp_path / "ran").exists()


def test_class_names(read, caplog):
    coco = read(torchvision(90))
    assert (len(coco.classes), coco.model_settings.roi.unused_classes) == (80, 10)
    assert [(coco.classes.names[i], coco.classes.ids[i]) for i in (0, 11, 79)] == [
        ("person", 1),
        ("stop sign", 13),
        ("toothbrush", 90),
    ]
    underscored = [name.replace(" ", "_") for name in coco.classes.names]
    assert read(detectron2(80)).classes == read(mmdetection(80, CLASSES=underscored)).classes == coco.classes

    for content, names, expected, ids in [
        (torchvision(), None, "1 2 3", (1, 2, 3)),
        (detectron2(), None, "0 1 2", (0, 1, 2)),
        (torchvision(), ["__background__", "a ", "010", "${x}"], "a 010 ${x}", (1, 2, 3)),
        (torchvision(), ["a", "N/A", "c"], "a c", (1, 3)),
        (mmdetection(dataset_meta=ConfigDict(classes=("a", "b", "c"))), None, "a b c", (0, 1, 2)),
        (mmdetection(CLASSES=("a", "b", "c")), ["x", "y", "z"], "x y z", (0, 1, 2)),
        (mmdetection(1, CLASSES="cat"), None, "cat", (0,)),
        (mmdetection(CLASSES=underscored), None, "0 1 2", (0, 1, 2)),
    ]:
        classes = read(content, classes=names).classes
        assert (" ".join(classes.names), classes.ids) == (expected, ids)
    assert "80 class names" in caplog.text
    for names in ["a", "b"], ["a", "b", "a "]:
        with pytest.raises(UserError, match=r"convert.classes has \d names.* has 3 classes"):
            read(torchvision(), classes=names)


def test_a_retinanets_first_output_is_never_guessed(read):
    weights = retinanet() | {"head.classification_head.cls_logits.bias": torch.arange(3.0).repeat(9)}
    for names, expected, ids in [
        (None, "0 1 2", (0, 1, 2)),
        (["background noise", "b", "c"], "background noise b c", (0, 1, 2)),
        (["__background__", "b", "c"], "b c", (1, 2)),
        (["a", "b", "N/A"], "a b", (0, 1)),
    ]:
        found = read(weights, classes=names)
        assert (" ".join(found.classes.names), found.classes.ids) == (expected, ids)
        assert found.model["head.classes.bias"].tolist() == list(ids) * 9
    with pytest.raises(UserError, match=r"2 names.*3 outputs.*\[N/A,cat,dog\]"):
        read(weights, classes=["a", "b"])
    listed = detection.RetinaNet_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    assert read(retinanet(91)).classes == read(retinanet(91), classes=listed).classes == read(torchvision(90)).classes


@pytest.mark.parametrize("key", ["cfg", "config"])
def test_mmdetections_config_is_followed(read, key):
    found = read(mmdetection(**{key: MM3 if key == "cfg" else MM2}))
    model = found.model_settings
    assert (found.model["backbone.mean"].tolist(), found.model["backbone.std"].tolist()) == ([3, 2, 1], [6, 5, 4])
    assert (found.input_settings.inference_side, found.input_settings.max_side) == (600, 1000)
    assert model.backbone.stride_in_1x1 == (key == "config")
    if key == "cfg":
        assert (model.anchors.sizes, model.anchors.ratios) == ([[16], [32], [64], [128], [256]], [0.25, 1, 4])
        roi, detect = model.roi, model.detect
        assert (roi.sampling_ratio, roi.canonical_side, detect.nms_iou, detect.max_detections) == (2, 112, 0.6, 300)


def test_the_style_of_a_file_that_does_not_state_it(read, caplog):
    def style(content, **keys):
        found = read(content, **keys)
        return found.model_settings.backbone.stride_in_1x1, round(found.model["backbone.std"][0].item())

    caplog.set_level("INFO")
    assert style(detectron2(), classes=list("abc")) == (True, 1)
    assert "convert.style changes it" in caplog.text
    assert "convert.style=pytorch" not in caplog.text and "WARNING" not in caplog.text
    # No statistic shows the style: a backbone that never trained has these means too.
    untrained = mmdetection()
    untrained["state_dict"]["backbone.bn1.running_mean"] = torch.zeros(64)
    assert style(mmdetection()) == style(untrained) == (False, 58)
    assert "`pytorch` is assumed" in caplog.text and "convert.style=caffe" in caplog.text
    assert style(mmdetection(), style="caffe") == (True, 1)
    assert style(detectron2(), style="pytorch") == style(detectron2(backbone="resnext50_32x4d")) == (False, 58)
    saved = {"pixel_mean": torch.tensor([124.0, 116, 104]), "pixel_std": torch.tensor([7.0, 8, 9])}
    assert style(detectron2() | saved) == (False, 7)
    assert style(detectron2(), std=[2, 3, 4]) == (True, 4)


def test_anchors_that_detectron2_saved_are_used(read):
    halves = torch.tensor([[ratio**-0.5, ratio**0.5] for ratio in (0.33, 1, 3)]) / 2
    cells = {
        f"proposal_generator.anchor_generator.cell_anchors.{k}": torch.cat([-halves, halves], 1) * 10 * 2**k
        for k in range(5)
    }
    anchors = read(detectron2() | cells).model_settings.anchors
    assert (anchors.sizes, anchors.ratios) == ([[10], [20], [40], [80], [160]], [0.33, 1, 3])


def test_the_epsilon_is_zero_only_for_torchvisions_published_weights(read):
    def scale(content, **keys):
        return read(content, **keys).model["backbone.body.bn1.weight"][0].item() / 0.01

    weights, folded = torchvision(90, "resnet50"), pytest.approx(1.001**0.5, abs=1e-6)
    assert scale(weights) == scale(torchvision(), norm_eps=0) == folded
    assert scale({"model": weights, "optimizer": {}}) == scale(torchvision()) == pytest.approx(1, abs=1e-6)


def test_a_mask_head_is_left_out_and_one_box_serves_all_classes(read):
    box = torch.tensor([1.0, 2, 3, 4])
    shared = {
        "roi_heads.box_predictor.bbox_pred.weight": torch.ones(4, 16),
        "roi_heads.box_predictor.bbox_pred.bias": box,
    }
    found = read({"model": detectron2() | shared | {"roi_heads.mask_head.deconv.weight": torch.ones(1)}})
    assert torch.equal(found.build().roi_head.head.deltas.bias, box.repeat(3))


def test_mask_heads_of_other_shapes(read, caplog):
    one_for_all = {
        "roi_heads.mask_head.predictor.weight": torch.ones(1, 8, 1, 1),
        "roi_heads.mask_head.predictor.bias": torch.tensor([7.0]),
    }
    found = read(detectron2(masks=True) | one_for_all, kind="mask_rcnn")
    assert (found.model["mask_head.masks.bias"].tolist(), found.model_settings.mask.paste) == ([7] * 3, "exact")

    pooling = "mask_roi_extractor=dict(roi_layer=dict(output_size=28, sampling_ratio=0)), bbox_head="
    found = read(mmdetection(masks=True, cfg=MM3.replace("bbox_head=", pooling)), kind="mask_rcnn")
    assert found.model_settings.mask.pool_size == 28 and "sampling_ratio=0, which is not followed" in caplog.text

    with pytest.raises(UserError, match=r"has no roi_heads\.mask_head\.mask_fcn1.*model\.kind=faster_rcnn"):
        read(detectron2() | {"roi_heads.mask_head.coarse_head.fc1.weight": torch.ones(1)}, kind="mask_rcnn")


def fcos():
    with torch.device("meta"):
        return peers.blank(detection.fcos_resnet50_fpn(weights_backbone=None))


def mobilenet():
    with torch.device("meta"):
        return peers.blank(detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"fc.weight": torch.ones(1)}, "holds no Faster R-CNN"),
        (lambda: torch.nn.Linear(1, 1), "whole pickled model.*state_dict"),
        (fcos, "unknown layers"),
        (lambda: {"model": {"head.cls_subnet.0.weight": torch.ones(1)}}, "one-stage detectron2 model"),
        (lambda: {"state_dict": {"bbox_head.retina_cls.weight": torch.ones(1)}}, "one-stage mmdetection model"),
        (mobilenet, "backbone is of another kind"),
        (lambda: {f"{who}.{k}": w for who in "ab" for k, w in torchvision().items()}, "several models"),
        (lambda: torchvision() | {"backbone.body.layer1.0.se.weight": torch.ones(1)}, "unknown layers.*se.weight"),
        (lambda: {k: w for k, w in torchvision().items() if "fc7.bias" not in k}, "has no roi_heads.box_head.fc7.bias"),
        (lambda: torchvision() | {"rpn.head.conv.0.0.weight": torch.ones(256, 256, 1, 1)}, "conv.0.0.weight has the"),
        (lambda: torchvision() | {"roi_heads.box_predictor.bbox_pred.bias": torch.ones(8)}, "bbox_pred.bias has the"),
        (lambda: torchvision() | {"rpn.head.cls_logits.weight": torch.ones(9, 256, 1, 1)}, "9 anchors.*anchors.sizes"),
        (lambda: torchvision() | {"rpn.head.cls_logits.bias": torch.full([3], torch.nan)}, "not finite"),
        (lambda: mmdetection(cfg=MM3.replace("0.1, 0.1, 0.2", "0.05, 0.05, 0.1")), "config has .*target_stds"),
        (lambda: mmdetection(cfg=MM3.replace("FasterRCNN", "GridRCNN")), "config has model.type='GridRCNN'"),
    ],
)
def test_what_cannot_be_read_is_named(read, make, words):
    with pytest.raises(UserError, match=f"theirs.pth .*{words}"):
        read(make())


def test_a_damaged_or_missing_file_is_named(tmp_path):
    torch.save({"a": torch.arange(1000.0)}, path := tmp_path / "theirs.pth")
    whole = path.read_bytes()
    for content in b"", b"<html>Not found</html>", whole[:-100], whole[:2000] + b"\xff" + whole[2001:]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"theirs\.pth is damaged"):
            load_inert(path)
    with pytest.raises(UserError, match="Cannot read"):
        load_inert(tmp_path / "absent.pth")


def test_the_command_replaces_only_its_own_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torchvision(), "theirs.pth")
    output = api.convert("theirs.pth")
    assert cli.main(["convert", "theirs.pth", "convert.classes=[a,no,010]", "input.test_side=320"]) == 0
    again = read_checkpoint(output)
    assert (again.classes.names, again.input_settings.inference_side) == (("a", "no", "010"), 320)

    torch.save(torch.load(output, weights_only=True) | {"step": 5}, "trained.pt")
    for source, override, words in [
        ("theirs.pth", "output=theirs.pth", "exists"),
        ("theirs.pth", "output=trained.pt", "exists"),
        ("theirs.pth", "output=model.onnx", r"ends in \.pt"),
        ("theirs.pth", "model.neck.channels=64", "channels=64 does not fit.*256"),
        ("theirs.pth", "model.kind=mask_rcnn", "kind=mask_rcnn does not fit.*faster_rcnn"),
        ("trained.pt", "output=new.pt", "already an fpn_det checkpoint"),
    ]:
        with pytest.raises(UserError, match=words):
            api.convert(source, [override])

"""A part with arguments, a backbone and a whole RoI head from outside the package, and what they declare."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import fpn_det
from fpn_det.cli import main
from fpn_det.config.settings import Overrides, compose
from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate
from fpn_det.models.box_head import BoxHead
from fpn_det.models.build import build_model
from fpn_det.models.dense import DenseHead
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.outputs import ClassOutput, Output, output_weights
from fpn_det.models.roi_head import Regions, RoIHead
from fpn_det.models.spec import DetectorSpec
from fpn_det.ops.boxes import clip_boxes, take
from fpn_det.ops.matching import Matcher
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.input import InputSettings
from fpn_det.training.optim.muon import muon_weights
from fpn_det.training.run.initialise import follow_init, initial_weights
from fpn_det.weights.checkpoint import Checkpoint
from fpn_det.weights.imagenet import load_imagenet_weights
from tests.models.small import CLASSES, losses_and_gradients, random_batch, small_settings, with_masks


@fpn_det.part
class Patches(nn.Module):
    """Each stage cuts the last one's map into patches."""

    def __init__(self, strides=(4, 8, 16, 32), size_multiple=32, declared=None):
        super().__init__()
        self.strides = declared or strides
        self.channels = [8] * len(strides)
        self.size_multiple = size_multiple
        steps = [strides[0], *[2] * len(strides[1:])]
        self.stages = nn.ModuleList(nn.Conv2d(8 if place else 3, 8, step, step) for place, step in enumerate(steps))

    def forward(self, x):
        assert x.shape[2] % self.size_multiple == x.shape[3] % self.size_multiple == 0
        maps = []
        for stage in self.stages:
            maps.append(x := stage(x).tanh())
        return maps


@fpn_det.part
class TwoStages(RoIHead):
    """As in Cascade R-CNN, a second head takes the first one's boxes, and matches them anew at a higher IoU."""

    def __init__(self, pool, channels, num_classes, settings, second_iou=0.6):
        shared_box = replace(settings, class_agnostic=True)
        super().__init__(pool, BoxHead(channels, num_classes, shared_box), shared_box)
        self.second = RoIHead(pool, BoxHead(channels, num_classes, settings), settings)
        self.second.matcher = Matcher(second_iou, second_iou)

    def refine(self, pyramid, boxes, images):
        _, deltas = self.head(self.pool(pyramid, boxes))
        return clip_boxes(self.coder.decode(deltas[:, :, 0], boxes), images.sizes).detach()

    def forward(self, pyramid, regions, batch):
        boxes = self.refine(pyramid, regions.boxes, batch.images)
        target, positive, _ = self.second.matcher(boxes, batch.targets)
        sample = regions.sample._replace(target=target, positive=positive & regions.sample.valid)
        refined = Regions(boxes, take(batch.targets.boxes, target), take(batch.targets.labels, target), sample)
        later = {f"{name}_2": loss for name, loss in self.second(pyramid, refined, batch).items()}
        return super().forward(pyramid, regions, batch) | later

    def candidates(self, pyramid, proposals, images):
        refined = proposals._replace(boxes=self.refine(pyramid, proposals.boxes, images))
        return self.second.candidates(pyramid, refined, images)


@fpn_det.part
class Undeclared(DenseHead):
    def __init__(self, channels, anchors_per_position, num_classes, settings, listed=None):
        super().__init__()
        self.num_classes = num_classes
        self.classes = nn.Conv2d(channels, anchors_per_position * num_classes, 1)
        self.boxes = nn.Conv2d(channels, anchors_per_position * 4, 1)
        if listed:
            self.output_layers = {listed: Output()}

    def guess(self, level, features):
        logits, deltas = (layer(features).permute(0, 2, 3, 1) for layer in (self.classes, self.boxes))
        return logits.reshape(len(features), -1, self.num_classes), deltas.reshape(len(features), -1, 4)


@fpn_det.part
class WithoutSpec(PyramidDetector):
    def __init__(self, *shared, **given):
        super().__init__(*shared)


@fpn_det.part
class WithoutOutputs(WithoutSpec):
    @classmethod
    def spec(cls, settings):
        return DetectorSpec(settings.neck.levels, anchors=settings.anchors)


PATCHES = "model.custom.backbone=Patches model.backbone.pretrained=false"
GIVE = "model.custom.arguments"


def settings_with(overrides, kind="faster_rcnn"):
    base = Settings(model=small_settings("test_resnet", kind), input=InputSettings([97], 200))
    return compose(None, Overrides.read(overrides.split()), base)


def build(overrides, kind="faster_rcnn"):
    torch.manual_seed(0)
    return build_model(settings_with(overrides, kind).model, CLASSES)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("mask_rcnn", f"{PATCHES} model.custom.roi_head=TwoStages"),
        ("faster_rcnn", f"{PATCHES} {GIVE}.backbone.strides=[4,8,16]"),
        ("faster_rcnn", f"{PATCHES} {GIVE}.backbone.size_multiple=64 model.anchors.convention=torchvision"),
        ("retinanet", f"{PATCHES} {GIVE}.backbone.strides=[8,16,32]"),
    ],
)
def test_the_pyramid_follows_the_backbones_strides_and_the_fast_path_agrees(kind, overrides):
    model = build(overrides, kind).double()
    batch, _ = with_masks(random_batch())
    sides = [list(features.shape[2:]) for features in model.pyramid(batch.images)]
    assert sides == [[(side + stride - 1) // stride for side in (128, 160)] for stride in model.strides]
    plain = losses_and_gradients(model, batch)
    assert all(gradient is not None for gradient in plain[1].values())
    torch.testing.assert_close(losses_and_gradients(accelerate(model), batch), plain)
    assert model.detect(batch.images).boxes.isfinite().all()


def test_a_backbones_stages_are_frozen_by_their_depth():
    backbone = build(f"{PATCHES} model.backbone.frozen_stages=3").backbone
    assert [backbone.depths[f"network.stages.{place}.weight"] for place in range(4)] == [1, 2, 3, 4]
    assert [stage.weight.requires_grad for stage in backbone.body.network.stages] == [False, False, True, True]


def test_a_backbone_starts_from_its_own_weights_or_a_file_and_never_silently_from_none(tmp_path, monkeypatch):
    settings = settings_with("model.custom.backbone=Patches").model
    backbone = build_model(settings, 1).backbone
    with pytest.raises(UserError, match="pretrained=false"):
        load_imagenet_weights(backbone, settings.backbone)
    own, stored = Patches().state_dict(), Patches().state_dict()
    monkeypatch.setattr(Patches, "pretrained_weights", lambda self: own, raising=False)
    load_imagenet_weights(backbone, settings.backbone)
    torch.testing.assert_close(backbone.body.network.state_dict(), own)
    torch.save(stored, tmp_path / "mine.pth")
    load_imagenet_weights(backbone, replace(settings.backbone, weights=str(tmp_path / "mine.pth")))
    torch.testing.assert_close(backbone.body.network.state_dict(), stored)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"{PATCHES} {GIVE}.backbone.width=3", r"arguments\.backbone holds.*'width'"),
        (f"{PATCHES} {GIVE}.backbone.strides=[8,16,32]", r"needs \[4, 8, 16\].*first_level"),
        (f"{PATCHES} {GIVE}.backbone.strides=[4,8]", r"needs \[4, 8, 16\]"),
        (f"{PATCHES} {GIVE}.backbone.strides=[4,8,16,32,64]", "consecutive"),
        (f"{PATCHES} {GIVE}.backbone={{strides:[2,4,8],declared:[4,8,16],size_multiple:64}}", "misplaced"),
        (f"{GIVE}.neck.depth=2", r"Name one in model\.custom\.neck"),
        ("model.custom.roi_head=Patches", r"derive from .*RoIHead"),
        ("model.custom.roi_head=TwoStages model.custom.box_head=Mine", "would not be used"),
        (f"model.kind=retinanet model.custom.retina_head=Undeclared {GIVE}.retina_head.listed=box", "its own layers"),
        ("model.custom.detector=WithoutSpec", "class method `spec`"),
        ("model.custom.detector=WithoutOutputs", "output_layers"),
        ("model.custom.detector=WithoutOutputs model.kind=mask_rcnn", "Leave one out"),
    ],
)
def test_a_mistake_is_named(overrides, words):
    with pytest.raises(UserError, match=words):
        build(overrides)


def test_in_a_head_that_declares_nothing_our_names_keep_their_roles():
    model = build("model.custom.retina_head=Undeclared", "retinanet")
    assert output_weights(model) == dict.fromkeys(["head.classes.weight", "head.classes.bias"], ClassOutput(anchors=9))


def test_every_stage_of_a_roi_head_keeps_its_classes_and_its_arguments(tmp_path):
    ours = settings_with(f"{PATCHES} model.custom.roi_head=TwoStages init={tmp_path / 'old.pt'}")
    theirs = settings_with(f"{PATCHES} model.custom.roi_head=TwoStages {GIVE}.roi_head.second_iou=0.7")
    trained = build_model(theirs.model, 2).state_dict()
    Checkpoint(Path(ours.init), trained, theirs.model, theirs.input, Classes(("a", "b"), (1, 2))).write()
    settings, source = follow_init(ours, ["model.custom.roi_head"], None)
    model = build_model(settings.model, 3)
    weights = initial_weights(model, settings, Classes(("b", "c", "d"), (1, 2, 3)), source)

    assert model.roi_head.second.matcher.positive_iou == 0.7
    kept_rows = {
        "head.classes": ([0, 3], [1, 2]),
        "head.deltas": ([0, 1, 2, 3], [0, 1, 2, 3]),
        "second.head.classes": ([0, 3], [1, 2]),
        "second.head.deltas": ([0, 1, 2, 3], [4, 5, 6, 7]),
    }
    hidden = muon_weights(model, set())
    assert model.roi_head.second.head.fc1.weight in hidden
    for layer, (new, old) in kept_rows.items():
        name = f"roi_head.{layer}.weight"
        assert torch.equal(weights[name][new], trained[name][old])
        assert model.get_parameter(name) not in hidden


@pytest.mark.parametrize("chosen", [False, True])
def test_arguments_stay_with_their_class_and_the_users_come_first(tmp_path, chosen):
    theirs = settings_with(f"{PATCHES} {GIVE}.backbone={{strides:[4,8,16],size_multiple:64}}")
    path = tmp_path / "old.pt"
    Checkpoint(path, {}, theirs.model, theirs.input, Classes(("a",), (1,))).write()
    asked = settings_with(f"init={path} {PATCHES} {GIVE}.backbone.size_multiple=8" if chosen else f"init={path}")
    keys = ["model.custom.backbone", f"{GIVE}.backbone.size_multiple"] if chosen else []
    custom = follow_init(asked, keys, None)[0].model.custom
    assert custom.backbone == "Patches"
    assert custom.arguments.backbone == {"strides": [4, 8, 16], "size_multiple": 8 if chosen else 64}


@pytest.mark.long
def test_a_padded_backbone_and_a_roi_head_of_two_stages_are_exported(tmp_path):
    pytest.importorskip("onnxscript")
    overrides = f"{PATCHES} {GIVE}.backbone={{strides:[4,8,16],size_multiple:64}} model.custom.roi_head=TwoStages"
    settings = settings_with(overrides)
    classes = Classes(tuple("abcd"), (1, 2, 3, 4))
    Checkpoint(tmp_path / "mine.pt", build(overrides).state_dict(), settings.model, settings.input, classes).write()
    # The command checks the file against the checkpoint.
    assert main(["export", str(tmp_path / "mine.pt"), f"output={tmp_path / 'mine.onnx'}"]) == 0

"""The ablations and the larger heads: each is what it says, learns in every weight, and is the same when fast."""

import copy
from functools import partial

import pytest
import timm
import torch
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou_loss

from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate
from fpn_det.models.build import build_model, build_neck
from fpn_det.models.losses import generalised_iou
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.pyramid import NeckSettings
from fpn_det.weights.imagenet import load_imagenet_weights
from tests.models.small import CLASSES, lively_model, losses_and_gradients, random_batch, small_settings

close = partial(assert_close, rtol=1e-8, atol=1e-10)

VARIANTS = [
    {"neck.kind": "c4", "roi.head": "conv5"},
    {"neck.kind": "c4"},
    {"neck.kind": "c5", "roi.class_agnostic": True, "roi.box_loss": "giou"},
    {"neck.kind": "no_top_down", "neck.norm": "frozen", "rpn.shared": False},
    {"neck.kind": "no_lateral", "neck.upsample": "bilinear", "neck.p6": "conv"},
    {"neck.kind": "finest", "neck.norm": "group", "rpn.convs": 3},
    {"neck.norm": "batch", "rpn.convs": 2, "roi.convs": 2, "roi.norm": "batch", "roi.fcs": 1},
    {"roi.sampling_ratio": 0, "backbone.stride_in_1x1": True, "roi.unused_classes": 2},
]


def settings_with(changes):
    settings = small_settings("test_resnet")
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(getattr(settings, section), name, value)
    return settings


@pytest.mark.parametrize("changes", VARIANTS, ids=lambda changes: ",".join(map(str, changes.values())))
def test_every_weight_has_a_gradient_and_the_fast_path_agrees(changes):
    plain, batch = lively_model(settings_with(changes)), random_batch()
    fast = accelerate(copy.deepcopy(plain))
    losses, gradients = losses_and_gradients(plain, batch)
    assert None not in gradients.values()  # which DistributedDataParallel would wait for
    close(losses_and_gradients(fast, batch), (losses, gradients))
    found = plain.eval().detect(batch.images)
    assert found.valid.any() and found.labels.max() < CLASSES
    close(fast.eval().detect(batch.images), found)


@pytest.mark.parametrize(
    ("kind", "sources"),
    [
        ("fpn", ["2345", "345", "45", "5", "5"]),
        ("no_top_down", ["2", "3", "4", "5", "5"]),
        ("no_lateral", ["5", "5", "5", "5", "5"]),
        ("finest", ["2345"]),
        ("c5", ["5"]),
    ],
)
def test_each_level_reads_the_stages_that_the_paper_draws(kind, sources):
    settings = NeckSettings(kind=kind, channels=8)
    neck, width = build_neck(ModelSettings(neck=settings), [3, 4, 5, 6], [4, 8, 16, 32])
    maps = [torch.randn(1, k + 1, 128 >> k, 128 >> k, requires_grad=True) for k in (2, 3, 4, 5)]
    for level, k, wanted in zip(neck(maps), settings.levels, sources, strict=True):
        assert level.shape[1:] == (width, 128 >> k, 128 >> k)
        used = torch.autograd.grad(level.sum(), maps, retain_graph=True, allow_unused=True)
        assert "".join(stage for stage, gradient in zip("2345", used, strict=True) if gradient is not None) == wanted


@pytest.mark.parametrize(("kind", "thousands"), [("c4", 47), ("c5", 12), ("fpn", 200), ("finest", 750)])
def test_the_numbers_of_anchors_are_those_of_table_1(kind, thousands):
    settings = ModelSettings()
    settings.backbone.name, settings.neck.kind = "test_resnet", kind
    anchors = build_model(settings, 1).rpn.anchors((800, 1000))
    assert sum(map(len, anchors)) / 1000 == pytest.approx(thousands, abs=0.5)


def test_the_conv5_head_is_the_backbones_own_last_stage_with_its_weights(tmp_path):
    classifier, settings = timm.create_model("test_resnet"), settings_with(VARIANTS[0])
    settings.backbone.weights = str(tmp_path / "imagenet.pth")
    torch.save(classifier.state_dict(), settings.backbone.weights)
    model = build_model(settings, CLASSES)
    load_imagenet_weights(model.backbone, settings.backbone)
    images = random_batch().images
    [c4] = model.pyramid(images)
    expected = classifier.eval().forward_features(model.backbone.normalise(images)).mean((2, 3))
    assert_close(model.roi_head.head.describe(c4), expected)


def test_the_giou_loss_and_its_gradient_are_torchvisions_and_padding_adds_nothing():
    torch.manual_seed(0)
    boxes, objects = (torch.rand(2, 2, 50, 2, 2, dtype=torch.float64) * 40).cumsum(3).flatten(3)
    positive, valid = torch.rand(2, 50) < 0.5, torch.arange(50).expand(2, -1) < 45
    boxes, objects, positive = (boxes * valid[..., None]).requires_grad_(), objects * valid[..., None], positive & valid
    ours = (positive * (1 - generalised_iou(boxes, objects))).sum() / 90
    theirs = generalized_box_iou_loss(boxes[positive], objects[positive], "sum") / 90
    assert_close([ours, *torch.autograd.grad(ours, boxes)], [theirs, *torch.autograd.grad(theirs, boxes)])


def test_c4_refuses_a_backbone_that_cannot_be_cut():
    with pytest.raises(UserError, match="Try a ResNet"):
        build_model(settings_with({"neck.kind": "c4", "backbone.name": "mobilenetv3_small_050"}), 1)


def test_the_rpn_alone_has_two_losses_and_detects_its_proposals():
    settings, batch = settings_with({}), random_batch(dtype=torch.float32)
    settings.kind = "rpn"
    model = build_model(settings, 1)
    losses, gradients = losses_and_gradients(model, batch)
    assert list(losses) == ["rpn_class", "rpn_box"] and None not in gradients.values()
    proposals, found = model.propose_and_detect(batch.images)
    assert_close(found.scores[:, 0], proposals.scores[:, 0].sigmoid())
    assert all((box == proposals.boxes[0]).all(1).any() for box in found.boxes[0, found.valid[0]])
    with pytest.raises(UserError, match=r"data\.one_class"):
        build_model(settings, 2)

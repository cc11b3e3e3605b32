"""A converted file detects what its own library does, through `fpn_det.load` on the fast path."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import poolers

import fpn_det
from fpn_det import api
from fpn_det.data.images import read_image
from fpn_det.ops.resize import resized_shape
from fpn_det.weights.importers.naming import coco_ids
from tests.data.exports import picture
from tests.weights import peers

FEW_PROPOSALS = {"rpn_pre_nms_top_n_test": 100, "rpn_post_nms_top_n_test": 40}
FEW_KEYS = ["model.rpn.test_candidates=100", "model.rpn.test_proposals=40"]
SMALL = {"min_size": 128, "max_size": 200, **FEW_PROPOSALS}
SMALL_KEYS = ["input.short_sides=[128]", "input.max_side=200", *FEW_KEYS]


def converted(source, *overrides):
    return fpn_det.load(api.convert(source, [f"output={source.with_name('converted.pt')}", *overrides]), "cpu")


def as_published(model):
    """The model as torchvision sets it up for a v1 COCO file, and that file's content."""
    overwrite_eps(peers.enliven(model), 0.0)
    model.backbone.body.bn1.running_var[:8] *= 1e-12  # as in ImageNet weights, where the epsilon decides such channels
    model.backbone.body.bn1.weight[:8] *= 1e-6
    return model, peers.renamed(model.state_dict(), peers.TO_OLD_TORCHVISION)


def as_trained(model):
    return peers.enliven(model), model.state_dict()


def published_v1(kind=detection.FasterRCNN, **arguments):
    body = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=5)
    return as_published(kind(body, 91, **arguments))


def trained_v2(**arguments):
    return as_trained(detection.fasterrcnn_resnet50_fpn_v2(num_classes=6, **arguments))


def published_retinanet(**arguments):
    model, weights = as_published(peers.retinanet("resnet50", 91, **arguments))
    kernels = weights["head.classification_head.cls_logits.weight"]
    kernels -= kernels.mean((2, 3), keepdim=True)  # so that no one class takes all
    skipped = [id for id in range(91) if id not in coco_ids().values()]
    weights["head.classification_head.cls_logits.bias"].view(9, 91)[:, skipped] = -20  # as training leaves them
    return model, weights


def published_masks():
    return published_v1(detection.MaskRCNN)


def trained_retinanet_v2():
    return as_trained(detection.retinanet_resnet50_fpn_v2(num_classes=6))


def trained_masks_v2():
    return as_trained(detection.maskrcnn_resnet50_fpn_v2(num_classes=6))


def small_masks(**arguments):
    model, weights = as_trained(peers.small_peer(masks=True, **arguments))
    weights["roi_heads.box_predictor.cls_score.weight"] *= 0.2  # so that no one class takes all
    return model, peers.renamed(weights, peers.TO_OLD_TORCHVISION)


def assert_like_torchvision(model, detector, images):
    for pixels in images:
        [found], expected = detector([pixels]), peers.detect(model, pixels)
        # Untrained weights also detect the ids that COCO skips, and its RetinaNet reports boxes of no area.
        boxes, ids = expected["boxes"], detector.classes.ids
        real = np.isin(expected["labels"], ids) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        peers.assert_same_detections(found, ids, {name: column[real] for name, column in expected.items()})
        assert abs((found.scores > expected["scores"].min() - 1e-6).sum() - real.sum()) <= 2


@pytest.mark.parametrize("build", [published_v1, trained_v2, published_retinanet, small_masks])
def test_torchvisions_detections(build, tmp_path):
    model, weights = build(**SMALL)
    torch.save(weights, tmp_path / "theirs.pth")
    assert resized_shape(98, 131, 128, 200, "torchvision")[0] == 127
    images = [picture("a", 131, 98), picture("b", 150, 400)]
    assert_like_torchvision(model, converted(tmp_path / "theirs.pth", *SMALL_KEYS), images)


@pytest.mark.long
@pytest.mark.parametrize(
    "build", [published_v1, trained_v2, published_retinanet, trained_retinanet_v2, published_masks, trained_masks_v2]
)
def test_torchvisions_detections_in_real_images_at_full_size(build, real_data, tmp_path):
    model, weights = build()
    torch.save(weights, tmp_path / "theirs.pth")
    images = map(read_image, sorted((real_data / "coco" / "val2017").glob("*.jpg"))[:2])
    assert_like_torchvision(model, converted(tmp_path / "theirs.pth"), images)


class UnroundedAnchors(AnchorGenerator):
    def generate_anchors(self, scales, aspect_ratios, *_, **__):
        """In detectron2's order, which is also mmdetection's while a level has one size."""
        halves = (
            torch.tensor([[size / ratio**0.5, size * ratio**0.5] for size in scales for ratio in aspect_ratios]) / 2
        )
        return torch.cat([-halves, halves], 1)


def imitation(monkeypatch, caffe, sizes):
    """torchvision's model, bent to the conventions that detectron2 and mmdetection share."""
    anchors = UnroundedAnchors(sizes, [[0.5, 1, 2]] * 5)
    model = peers.enliven(peers.small_peer("resnet50", anchors=anchors, masks=True, **SMALL))
    monkeypatch.setattr(poolers, "roi_align", partial(poolers.roi_align, aligned=True))
    model.roi_heads.box_roi_pool.sampling_ratio = model.roi_heads.mask_roi_pool.sampling_ratio = 0
    model.roi_heads.box_predictor.cls_score.weight.data *= 0.2  # so that no one class takes all
    if caffe:
        body = model.backbone.body
        for block in body.layer2[0], body.layer3[0], body.layer4[0]:
            block.conv1.stride, block.conv2.stride = (2, 2), (1, 1)
        body.conv1.weight.data /= 57
        mean = torch.tensor([103.53, 116.28, 123.675])[:, None, None]
        model.transform.normalize = lambda image: 255 * image.flip(0) - mean
    return model


@pytest.mark.parametrize("kind", ["detectron2", "mmdetection pytorch", "mmdetection caffe"])
def test_the_other_libraries_conventions(kind, tmp_path, monkeypatch):
    scales, keys = ([8, 5] if kind == "detectron2" else [6]), SMALL_KEYS
    sizes = [[scale * stride for scale in scales] for stride in (4, 8, 16, 32, 64)]
    model, path = imitation(monkeypatch, not kind.endswith("pytorch"), sizes), tmp_path / "theirs"
    weights = peers.background_last(model.state_dict())
    if kind == "detectron2":
        arrays = {key: weight.numpy() for key, weight in peers.renamed(weights, peers.TO_DETECTRON2).items()}
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
        keys = [*keys, f"model.anchors.sizes={sizes}"]
    else:
        config = (
            f"model = dict(type='MaskRCNN', backbone=dict(style='{kind.split()[1]}'),"
            f"rpn_head=dict(anchor_generator=dict(scales={scales})))"
        )
        torch.save({"state_dict": peers.renamed(weights, peers.TO_MMDETECTION), "meta": {"cfg": config}}, path)
    pixels = picture("a", 192, 128)  # not resized, and its sides divide by every stride
    [found] = converted(path, *keys, "model.mask.paste=torchvision")([pixels])
    peers.assert_same_detections(found, [1, 2, 3], peers.detect(model, pixels))


@given(st.integers(20, 5000), st.integers(20, 5000))
@example(97, 97)
def test_each_librarys_resized_shape(height, width):
    transform = GeneralizedRCNNTransform(800, 1333, [0], [1]).eval()
    resized, _ = transform.resize(torch.empty(1, height, width, device="meta"))
    assert resized_shape(height, width, 800, 1333, "torchvision") == resized.shape[1:]
    scale = min(800 / min(height, width), 1333 / max(height, width))
    for side, nearest in zip((height, width), resized_shape(height, width, 800, 1333, "nearest"), strict=True):
        assert abs(nearest - side * scale) <= 0.5 + 1e-9

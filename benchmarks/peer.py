"""torchvision's detector as the twin of one of ours: the same architecture, weights and numbers of boxes."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from fpn_det.models.layers import normalisation
from fpn_det.schema import Settings
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.pyramid import BACKBONE_LEVELS, Norm
from fpn_det.weights.importers.class_layers import BOXES, MASKS, SCORES, by_class, layer_of
from fpn_det.weights.importers.conventions import TORCHVISION_KEYS, TORCHVISION_RETINANET_KEYS
from fpn_det.weights.importers.layouts import FIRST_FC, STATISTICS, TORCHVISION
from fpn_det.weights.transfer import with_values

# What the presets may choose, and torchvision cannot.
PLAIN_HEADS = {
    "model.rpn.box_weight": 1,
    "model.roi.box_weight": 1,
    "model.roi.box_loss": "l1",
    "model.roi.cascade_ious": [],
    "model.roi.class_agnostic": False,
    "model.mask.class_agnostic": False,
    "model.retina.box_weight": 1,
}


def with_peer_conventions(settings: ModelSettings) -> ModelSettings:
    """Our settings, changed in what torchvision has no argument for."""
    conventions = TORCHVISION_KEYS if settings.has_rpn else TORCHVISION_RETINANET_KEYS
    return with_values(Settings(model=settings), conventions | PLAIN_HEADS, Path("torchvision")).model


def first_label(settings: ModelSettings) -> int:
    """The twin's label for our class 0. Its RetinaNet gets no output for background, so that both do the same work."""
    return int(settings.has_box_head)


def build_peer(settings: ModelSettings, sizes: InputSettings, num_classes: int) -> Any:
    """With its stem and first stage frozen, and frozen BatchNorm."""
    build = _two_stages if settings.has_rpn else _retinanet
    anchors = AnchorGenerator(settings.anchors.sizes, [settings.anchors.ratios] * 5)
    shared = {"backbone": _backbone(settings), "min_size": tuple(sizes.short_sides), "max_size": sizes.max_side}
    return build(settings, first_label(settings) + num_classes, anchors, **shared)


class TimmWithFPN(nn.Module):
    """timm's own ConvNeXt under torchvision's pyramid. Each map is normalised first, as ours is."""

    def __init__(self, settings: ModelSettings) -> None:
        import timm  # slow, and the other rows time their start

        super().__init__()
        body: Any = timm.create_model(settings.backbone.name, features_only=True)
        for name, parameter in body.named_parameters():
            parameter.requires_grad_(not name.startswith(("stem", "stages_0")))
        self.body = body
        self.out_channels = settings.neck.channels
        channels = body.feature_info.channels()
        self.fpn = FeaturePyramidNetwork(channels, self.out_channels, LastLevelMaxPool(), _norm(settings.neck.norm))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = (F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2) for x in self.body(images))
        return self.fpn(dict(zip(map(str, BACKBONE_LEVELS), maps, strict=True)))


def _backbone(settings: ModelSettings) -> Any:
    if settings.backbone.name.startswith("convnext"):
        return TimmWithFPN(settings)
    body = torchvision.models.get_model(settings.backbone.name.split(".")[0], norm_layer=FrozenBatchNorm2d)
    for name, parameter in body.named_parameters():
        parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    neck = settings.neck
    levels = settings.neck.pooled_levels
    channels = [body.fc.in_features >> (BACKBONE_LEVELS[-1] - level) for level in levels]
    stages = {f"layer{level - 1}": str(level) for level in levels}
    extra = (
        LastLevelP6P7(channels[-1] if neck.p6 == "c5" else neck.channels, neck.channels) if 7 in neck.levels else None
    )
    return BackboneWithFPN(body, stages, channels, neck.channels, extra, _norm(neck.norm))


def _two_stages(settings: ModelSettings, outputs: int, anchors: Any, **arguments: Any) -> Any:
    rpn = settings.rpn
    roi = settings.roi
    mask = settings.mask
    width = settings.neck.channels
    maps = list(map(str, settings.neck.pooled_levels))
    pool = partial(MultiScaleRoIAlign, maps, sampling_ratio=roi.sampling_ratio, canonical_scale=int(roi.canonical_side))
    if settings.has_masks:
        arguments |= {
            "mask_roi_pool": pool(mask.pool_size),
            "mask_head": MaskRCNNHeads(width, [mask.channels] * mask.convs, 1, _norm(mask.norm)),
            "mask_predictor": MaskRCNNPredictor(mask.channels, mask.channels, outputs),
        }
    return (detection.MaskRCNN if settings.has_masks else detection.FasterRCNN)(
        rpn_anchor_generator=anchors,
        rpn_pre_nms_top_n_train=rpn.train_candidates,
        rpn_pre_nms_top_n_test=rpn.test_candidates,
        rpn_post_nms_top_n_train=rpn.train_proposals,
        rpn_post_nms_top_n_test=rpn.test_proposals,
        rpn_batch_size_per_image=rpn.samples,
        box_roi_pool=pool(roi.pool_size),
        box_head=TwoMLPHead(width * roi.pool_size**2, roi.hidden),
        box_predictor=FastRCNNPredictor(roi.hidden, outputs),
        box_fg_iou_thresh=roi.positive_iou,
        box_bg_iou_thresh=roi.positive_iou,
        box_batch_size_per_image=roi.samples,
        box_score_thresh=settings.detect.score_threshold,
        box_detections_per_img=settings.detect.max_detections,
        **arguments,
    )


def _retinanet(settings: ModelSettings, outputs: int, anchors: Any, **arguments: Any) -> Any:
    retina = settings.retina
    head = RetinaNetHead(settings.neck.channels, anchors.num_anchors_per_location()[0], outputs, _norm(retina.norm))
    for tower in head.classification_head, head.regression_head:
        tower.conv = tower.conv[: retina.convs]
    head.regression_head._loss_type = retina.box_loss  # as its own v2 model does
    return detection.RetinaNet(
        num_classes=outputs,
        anchor_generator=anchors,
        head=head,
        topk_candidates=retina.candidates,
        score_thresh=settings.detect.score_threshold,
        detections_per_img=settings.detect.max_detections,
        **arguments,
    )


def _norm(kind: Norm | None) -> Any:
    return partial(normalisation, kind) if kind else None


def to_peer(tensors: dict[str, Tensor], settings: ModelSettings) -> dict[str, Tensor]:
    """Our weights, or their gradients, under torchvision's names and in its layout."""
    converted = {}
    for name, tensor in tensors.items():
        if name in STATISTICS:
            continue
        if name == FIRST_FC:  # it flattens a RoI channel by channel
            tensor = tensor.unflatten(1, (-1, settings.neck.channels)).mT.flatten(1)
        elif layer_of(name) == SCORES:  # its background comes first
            tensor = tensor.roll(1, 0)
        elif layer_of(name) in (BOXES, MASKS):  # and has a box and a mask, which nothing reads
            tensor = torch.cat([torch.zeros_like(by_class(name, tensor, 1)[0, 0]), tensor])
        converted[name if name.startswith("backbone.") else TORCHVISION.key(name)] = tensor
    return converted

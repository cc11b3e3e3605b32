"""torchvision's Faster R-CNN as the twin of one of ours: the same architecture, weights and numbers of boxes."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from fpn_det.models.layers import normalisation
from fpn_det.schema import Settings
from fpn_det.schema.model import InputSettings, ModelSettings
from fpn_det.weights.adoption import with_values
from fpn_det.weights.conventions import TORCHVISION_KEYS
from fpn_det.weights.layouts import FIRST_FC, STATISTICS, TORCHVISION

# What the presets may choose, and torchvision cannot.
PLAIN_HEADS = {
    "model.rpn.box_weight": 1,
    "model.roi.box_weight": 1,
    "model.roi.box_loss": "l1",
    "model.roi.class_agnostic": False,
}


def with_peer_conventions(settings: ModelSettings) -> ModelSettings:
    """Our settings, changed in what torchvision has no argument for."""
    return with_values(Settings(model=settings), TORCHVISION_KEYS | PLAIN_HEADS, Path("torchvision")).model


def build_peer(settings: ModelSettings, sizes: InputSettings, num_classes: int) -> Any:
    """With its stem and first stage frozen, and frozen BatchNorm."""
    rpn, roi, width = settings.rpn, settings.roi, settings.neck.channels
    body = torchvision.models.get_model(settings.backbone.name.split(".")[0], norm_layer=FrozenBatchNorm2d)
    for name, parameter in body.named_parameters():
        parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    channels = [body.fc.in_features >> halvings for halvings in (3, 2, 1, 0)]
    stages = {f"layer{stage + 1}": str(stage) for stage in range(4)}
    norm = partial(normalisation, settings.neck.norm) if settings.neck.norm else None
    return detection.FasterRCNN(
        BackboneWithFPN(body, stages, channels, width, norm_layer=norm),
        min_size=tuple(sizes.short_sides),
        max_size=sizes.max_side,
        rpn_anchor_generator=AnchorGenerator(settings.anchors.sizes, [settings.anchors.ratios] * 5),
        rpn_pre_nms_top_n_train=rpn.train_candidates,
        rpn_pre_nms_top_n_test=rpn.test_candidates,
        rpn_post_nms_top_n_train=rpn.train_proposals,
        rpn_post_nms_top_n_test=rpn.test_proposals,
        rpn_batch_size_per_image=rpn.samples,
        box_roi_pool=MultiScaleRoIAlign(
            list(stages.values()), roi.pool_size, roi.sampling_ratio, canonical_scale=int(roi.canonical_side)
        ),
        box_head=TwoMLPHead(width * roi.pool_size**2, roi.hidden),
        box_predictor=FastRCNNPredictor(roi.hidden, num_classes + 1),
        box_batch_size_per_image=roi.samples,
        box_score_thresh=settings.detect.score_threshold,
        box_detections_per_img=settings.detect.max_detections,
    )


def to_peer(tensors: dict[str, Tensor], settings: ModelSettings) -> dict[str, Tensor]:
    """Our weights, or their gradients, under torchvision's names and in its layout."""
    converted = {}
    for name, tensor in tensors.items():
        if name in STATISTICS:
            continue
        if name == FIRST_FC:  # it flattens a RoI channel by channel
            tensor = tensor.unflatten(1, (-1, settings.neck.channels)).mT.flatten(1)
        elif ".classes." in name:  # its background comes first
            tensor = tensor.roll(1, 0)
        elif name.startswith("roi_head.head.deltas"):  # and has a box, which nothing reads
            tensor = torch.cat([torch.zeros_like(tensor[:4]), tensor])
        converted[TORCHVISION.key(name)] = tensor
    return converted

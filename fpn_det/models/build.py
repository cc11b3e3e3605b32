"""Put a model together from its settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.models.backbone import Backbone
from fpn_det.models.box_head import BoxHead, Conv5Head
from fpn_det.models.detector import PyramidDetector, Selection
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.fpn import FPN, LastMap
from fpn_det.models.mask_head import MaskHead
from fpn_det.models.mask_rcnn import MaskRCNN
from fpn_det.models.parts import chosen
from fpn_det.models.retinanet import RetinaHead, RetinaNet
from fpn_det.models.roi_head import ProposalsOnly, RoIHead
from fpn_det.models.rpn import RPN, RPNHead, SeparateHeads
from fpn_det.ops.anchors import Anchors
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.records import COCO_DETECTION_CAP
from fpn_det.schema.model import BACKBONE_LEVELS, PYRAMID_LEVELS, AnchorSettings, BackboneSettings, ModelSettings

PROPOSALS_PER_DETECTION = 10  # as in the paper: 1,000 proposals for 100 detections


def build_model(settings: ModelSettings, num_classes: int) -> PyramidDetector:
    """A model with random weights. Nothing is downloaded."""
    backbone, custom = build_backbone(settings.backbone), settings.custom
    if settings.neck.kind == "c4":
        backbone.end_at_c4(keep_last_stage=settings.roi.head == "conv5" and settings.has_box_head)
    neck, width = build_neck(settings, backbone.channels)
    shared = backbone, neck, settings.neck.first_level, Selection(settings.detect)
    anchors = build_anchors(settings.anchors, settings.neck.levels)
    if not settings.has_rpn:
        build = chosen(custom.retina_head, RetinaHead, [_trial_map(width)] * len(settings.neck.levels))
        head = build(width, anchors.per_position, num_classes, settings.retina)
        return RetinaNet(*shared, head=head, anchors=anchors, settings=settings.retina)
    rpn, roi_head = build_rpn(settings, anchors, width), build_roi_head(settings, backbone, width, num_classes)
    if not settings.has_masks:
        return FasterRCNN(*shared, rpn=rpn, roi_head=roi_head)
    pool = build_pool(settings, settings.mask.pool_size)
    trial = torch.zeros(3, pool.size, pool.size, width), torch.zeros(3, dtype=torch.int64)
    head = chosen(custom.mask_head, MaskHead, *trial)(width, num_classes, settings.mask)
    return MaskRCNN(*shared, rpn=rpn, roi_head=roi_head, mask_pool=pool, mask_head=head)


def build_backbone(settings: BackboneSettings) -> Backbone:
    # Freezing suits trained weights only: random layers have to learn.
    stages, norm = (2, "frozen") if settings.pretrained else (0, "batch")
    frozen_stages = stages if settings.frozen_stages is None else settings.frozen_stages
    return Backbone(settings.name, frozen_stages, (settings.norm or norm) == "frozen", settings.stride_in_1x1)


def build_neck(settings: ModelSettings, channels: Sequence[int]) -> tuple[nn.Module, int]:
    """The neck, and the width of its maps."""
    neck, kind = settings.neck, settings.neck.kind
    if kind in ("c4", "c5"):
        return LastMap(), channels[-1]
    inputs = channels[BACKBONE_LEVELS.index(neck.first_level) :]
    parts = {"top_down": kind != "no_top_down", "lateral": kind != "no_lateral", "finest_only": kind == "finest"}
    p6, p7 = neck.p6 if 6 in neck.levels else None, 7 in neck.levels
    trial = [_trial_map(width, 2 ** (len(inputs) - place - 1)) for place, width in enumerate(inputs)]
    build = chosen(settings.custom.neck, FPN, trial)
    return build(inputs, neck.channels, neck.upsample, p6, neck.norm, p7=p7, **parts), neck.channels


def build_anchors(settings: AnchorSettings, levels: Sequence[int] = PYRAMID_LEVELS) -> Anchors:
    """A single map holds the anchors of all five levels."""
    sizes = settings.sizes if len(levels) > 1 else [[size for level in settings.sizes for size in level]]
    return Anchors(sizes, settings.ratios, [2**k for k in levels], settings.convention == "torchvision")


def build_rpn(settings: ModelSettings, anchors: Anchors, width: int) -> RPN:
    rpn, levels = settings.rpn, settings.neck.levels
    head = chosen(settings.custom.rpn_head, RPNHead, [_trial_map(width)] * (len(levels) if rpn.shared else 1))
    heads = [head(width, anchors.per_position, rpn.convs) for _ in range(1 if rpn.shared else len(levels))]
    share = len(PYRAMID_LEVELS) // len(levels)  # so a single map also offers the candidates of all five
    rpn = replace(rpn, train_candidates=share * rpn.train_candidates, test_candidates=share * rpn.test_candidates)
    return RPN(heads[0] if len(heads) == 1 else SeparateHeads(heads), anchors, rpn)


def build_pool(settings: ModelSettings, size: int) -> PyramidRoIAlign:
    roi = settings.roi
    return PyramidRoIAlign(size, roi.sampling_ratio, roi.aligned, roi.canonical_side, settings.neck.levels[0])


def build_roi_head(settings: ModelSettings, backbone: Backbone, width: int, num_classes: int) -> RoIHead:
    roi, pool = settings.roi, build_pool(settings, settings.roi.pool_size)
    if settings.proposals_only:
        if num_classes > 1:
            raise UserError("model.kind=rpn finds objects but cannot name them. Add data.one_class=true.")
        return ProposalsOnly(pool, nn.Identity(), roi)
    if roi.head == "conv5":
        return RoIHead(pool, Conv5Head(backbone.run_last_stage, backbone.last_stage_channels, num_classes, roi), roi)
    head = chosen(settings.custom.box_head, BoxHead, torch.zeros(2, 3, pool.size, pool.size, width))
    return RoIHead(pool, head(width, num_classes, roi), roi)


def _trial_map(width: int, scale: int = 1) -> Tensor:
    """For a part from outside to be tried on."""
    return torch.zeros(1, width, 2 * scale, 3 * scale)


def with_detection_cap(settings: ModelSettings, cap: int) -> ModelSettings:
    """Make room in every stage for data whose images need more than COCO's 100 detections."""
    if cap <= COCO_DETECTION_CAP:
        return settings

    def raised(section: Any, least: int, *caps: str) -> Any:
        return replace(section, **{name: max(getattr(section, name), least) for name in caps})

    boxes = PROPOSALS_PER_DETECTION * cap
    return replace(
        settings,
        rpn=raised(settings.rpn, boxes, "train_candidates", "train_proposals", "test_candidates", "test_proposals"),
        retina=raised(settings.retina, boxes, "candidates"),
        detect=raised(settings.detect, cap, "max_detections"),
    )

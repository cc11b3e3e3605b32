"""Put a model together from its settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from fpn_det.errors import UserError
from fpn_det.models.backbone import Backbone
from fpn_det.models.box_head import BoxHead, BoxPredictor, Conv5Head
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.fpn import FPN, LastMap
from fpn_det.models.roi_head import ProposalsOnly, RoIHead
from fpn_det.models.rpn import RPN, RPNHead, SeparateHeads
from fpn_det.ops.anchors import Anchors
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.records import COCO_DETECTION_CAP
from fpn_det.schema.model import PYRAMID_LEVELS, AnchorSettings, BackboneSettings, ModelSettings, NeckSettings

PROPOSALS_PER_DETECTION = 10  # as in the paper: 1,000 proposals for 100 detections


def build_model(settings: ModelSettings, num_classes: int) -> FasterRCNN:
    """A model with random weights. Nothing is downloaded."""
    backbone = build_backbone(settings.backbone)
    if settings.neck.kind == "c4":
        backbone.end_at_c4(keep_last_stage=settings.roi.head == "conv5" and not settings.proposals_only)
    neck, width = build_neck(settings.neck, backbone.channels)
    return FasterRCNN(
        backbone, neck, build_rpn(settings, width), build_roi_head(settings, backbone, width, num_classes)
    )


def build_backbone(settings: BackboneSettings) -> Backbone:
    # Freezing suits trained weights only: random layers have to learn.
    stages, norm = (2, "frozen") if settings.pretrained else (0, "batch")
    frozen_stages = stages if settings.frozen_stages is None else settings.frozen_stages
    return Backbone(settings.name, frozen_stages, (settings.norm or norm) == "frozen", settings.stride_in_1x1)


def build_neck(settings: NeckSettings, channels: Sequence[int]) -> tuple[nn.Module, int]:
    """The neck, and the width of its maps."""
    kind = settings.kind
    if kind in ("c4", "c5"):
        return LastMap(), channels[-1]
    parts = {"top_down": kind != "no_top_down", "lateral": kind != "no_lateral", "finest_only": kind == "finest"}
    p6 = None if kind == "finest" else settings.p6
    return FPN(channels, settings.channels, settings.upsample, p6, settings.norm, **parts), settings.channels


def build_anchors(settings: AnchorSettings, levels: Sequence[int] = PYRAMID_LEVELS) -> Anchors:
    """A single map holds the anchors of all five levels."""
    sizes = settings.sizes if len(levels) > 1 else [[size for level in settings.sizes for size in level]]
    return Anchors(sizes, settings.ratios, [2**k for k in levels], settings.convention == "torchvision")


def build_rpn(settings: ModelSettings, width: int) -> RPN:
    rpn, levels = settings.rpn, settings.neck.levels
    anchors = build_anchors(settings.anchors, levels)
    heads = [RPNHead(width, anchors.per_position, rpn.convs) for _ in range(1 if rpn.shared else len(levels))]
    share = len(PYRAMID_LEVELS) // len(levels)  # so a single map also offers the candidates of all five
    rpn = replace(rpn, train_candidates=share * rpn.train_candidates, test_candidates=share * rpn.test_candidates)
    return RPN(heads[0] if len(heads) == 1 else SeparateHeads(heads), anchors, rpn)


def build_roi_head(settings: ModelSettings, backbone: Backbone, width: int, num_classes: int) -> RoIHead:
    roi = settings.roi
    pool = PyramidRoIAlign(roi.pool_size, roi.sampling_ratio, roi.aligned, roi.canonical_side, settings.neck.levels[0])
    if settings.proposals_only:
        if num_classes > 1:
            raise UserError("model.proposals_only finds objects but cannot name them. Add data.one_class=true.")
        return ProposalsOnly(pool, nn.Identity(), roi)
    head: BoxPredictor
    if roi.head == "conv5":
        head = Conv5Head(backbone.run_last_stage, backbone.last_stage_channels, num_classes, roi)
    else:
        head = BoxHead(width, num_classes, roi)
    return RoIHead(pool, head, roi)


def with_detection_cap(settings: ModelSettings, cap: int) -> ModelSettings:
    """Make room in every stage for data whose images need more than COCO's 100 detections."""
    if cap <= COCO_DETECTION_CAP:
        return settings
    caps = "train_candidates", "train_proposals", "test_candidates", "test_proposals"
    raised: dict[str, Any] = {name: max(getattr(settings.rpn, name), PROPOSALS_PER_DETECTION * cap) for name in caps}
    roi = replace(settings.roi, max_detections=max(settings.roi.max_detections, cap))
    return replace(settings, rpn=replace(settings.rpn, **raised), roi=roi)

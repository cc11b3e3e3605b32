"""Put a model together from its settings."""

from dataclasses import replace

from fpn_det.models.backbone import Backbone
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.fpn import FPN
from fpn_det.models.roi_head import BoxHead, RoIHead
from fpn_det.models.rpn import RPN, RPNHead
from fpn_det.ops.anchors import Anchors
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.records import COCO_DETECTION_CAP
from fpn_det.schema.model import AnchorSettings, BackboneSettings, ModelSettings

PROPOSALS_PER_DETECTION = 10  # as in the paper: 1,000 proposals for 100 detections


def build_model(settings: ModelSettings, num_classes: int) -> FasterRCNN:
    """A model with random weights. Nothing is downloaded."""
    neck, roi = settings.neck, settings.roi
    backbone = build_backbone(settings.backbone)
    anchors = build_anchors(settings.anchors)
    return FasterRCNN(
        backbone,
        FPN(backbone.channels, neck.channels, neck.upsample, neck.p6),
        RPN(RPNHead(neck.channels, anchors.per_position), anchors, settings.rpn),
        RoIHead(
            PyramidRoIAlign(roi.pool_size, roi.sampling_ratio, roi.aligned, roi.canonical_side),
            BoxHead(roi.pool_size**2 * neck.channels, roi.hidden, num_classes),
            roi,
        ),
    )


def build_backbone(settings: BackboneSettings) -> Backbone:
    # Freezing suits trained weights only: random layers have to learn.
    stages, norm = (2, "frozen") if settings.pretrained else (0, "batch")
    frozen_stages = stages if settings.frozen_stages is None else settings.frozen_stages
    return Backbone(settings.name, frozen_stages, frozen_norm=(settings.norm or norm) == "frozen")


def build_anchors(settings: AnchorSettings) -> Anchors:
    return Anchors(settings.sizes, settings.ratios, like_torchvision=settings.convention == "torchvision")


def with_detection_cap(settings: ModelSettings, cap: int) -> ModelSettings:
    """Make room in every stage for data whose images need more than COCO's 100 detections."""
    if cap <= COCO_DETECTION_CAP:
        return settings
    caps = "train_candidates", "train_proposals", "test_candidates", "test_proposals"
    raised = {name: max(getattr(settings.rpn, name), PROPOSALS_PER_DETECTION * cap) for name in caps}
    roi = replace(settings.roi, max_detections=max(settings.roi.max_detections, cap))
    return replace(settings, rpn=replace(settings.rpn, **raised), roi=roi)

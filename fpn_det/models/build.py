"""Put a model together from its settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.models.backbone import Backbone
from fpn_det.models.box_head import BoxHead, Conv5Head
from fpn_det.models.cascade import CascadeRoIHead
from fpn_det.models.custom_body import custom_body
from fpn_det.models.dense import TopCandidates
from fpn_det.models.detector import PyramidDetector, Selection
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.fpn import FPN, LastMap
from fpn_det.models.mask_head import MaskHead
from fpn_det.models.mask_rcnn import MaskRCNN
from fpn_det.models.outputs import output_weights
from fpn_det.models.parts import Custom, chosen
from fpn_det.models.retinanet import RetinaHead, RetinaNet
from fpn_det.models.roi_head import ProposalsOnly, RoIHead
from fpn_det.models.rpn import RPN, RPNHead, SeparateHeads
from fpn_det.models.spec import DetectorSpec
from fpn_det.ops.anchors import Anchors
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.records import COCO_DETECTION_CAP
from fpn_det.schema.anchors import AnchorSettings
from fpn_det.schema.model import CustomSettings, ModelSettings
from fpn_det.schema.pyramid import PYRAMID_LEVELS, BackboneSettings

PROPOSALS_PER_DETECTION = 10  # as in the paper: 1,000 proposals for 100 detections
MOST_EXTRA_LEVELS = 2  # that the FPN adds above the backbone's last map


def build_model(settings: ModelSettings, num_classes: int) -> PyramidDetector:
    """A model with random weights. Nothing is downloaded."""
    custom = settings.custom
    levels = settings.neck.levels
    backbone = build_backbone(settings.backbone, custom)
    if settings.neck.kind == "c4":
        backbone.end_at_c4(keep_last_stage=settings.roi.head == "conv5" and settings.has_box_head)
    neck, width = build_neck(settings, backbone.channels, backbone.strides)
    shared = backbone, neck, levels, Selection(settings.detect)
    if custom.detector:
        return build_custom_detector(settings, shared, width, num_classes)
    anchors = build_anchors(settings.anchors, levels)
    if not settings.has_rpn:
        build = chosen(custom, "retina_head", RetinaHead, [_trial_map(width)] * len(levels))
        head = build(width, anchors.per_position, num_classes, settings.retina)
        return RetinaNet(*shared, head=head, anchors=anchors, num_classes=num_classes, settings=settings.retina)
    rpn = build_rpn(settings, anchors, width)
    roi_head = build_roi_head(settings, backbone, width, num_classes)
    if not settings.has_masks:
        return FasterRCNN(*shared, rpn=rpn, roi_head=roi_head)
    pool = build_pool(settings, settings.mask.pool_size)
    trial = torch.zeros(3, pool.size, pool.size, width), torch.zeros(3, dtype=torch.int64)
    head = chosen(custom, "mask_head", MaskHead, *trial)(width, num_classes, settings.mask)
    return MaskRCNN(*shared, rpn=rpn, roi_head=roi_head, mask_pool=pool, mask_head=head)


def spec_of(settings: ModelSettings) -> DetectorSpec:
    """The stages and caps of the detector that these settings would build."""
    if not settings.custom.detector:
        return (FasterRCNN if settings.has_rpn else RetinaNet).spec(settings)
    custom = Custom(settings.custom, "detector")
    try:
        return custom.subclass_of(PyramidDetector).spec(settings)
    except NotImplementedError:
        raise custom.refusal("declare its stages in the class method `spec`") from None


def build_custom_detector(settings: ModelSettings, shared: Sequence[Any], width: int, num_classes: int) -> Any:
    custom = Custom(settings.custom, "detector")
    given = {"channels": width, "num_classes": num_classes, "settings": settings}
    model = custom.create(PyramidDetector, *shared, takes=", ".join(["*shared", *given]), **given)
    spec = spec_of(settings)
    declared = bool(spec.proposals), bool(spec.candidates)
    if declared != (isinstance(model.first_stage, NMS), isinstance(model.first_stage, TopCandidates)):
        raise custom.refusal(
            "declare `candidates` in its spec exactly if it has a TopCandidates, and `proposals` exactly if its "
            "`first_stage` is an NMS"
        )
    return _with_declared_outputs(model, custom)


def _with_declared_outputs(module: Any, custom: Custom) -> Any:
    if not output_weights(module):
        raise custom.refusal("list the layers that give its predictions in `output_layers`")
    return module


def build_backbone(settings: BackboneSettings, custom: CustomSettings | None = None) -> Backbone:
    # Freezing suits trained weights only: random layers have to learn.
    stages, norm = (2, "frozen") if settings.pretrained else (0, "batch")
    frozen_stages = stages if settings.frozen_stages is None else settings.frozen_stages
    frozen_norm = (settings.norm or norm) == "frozen"
    if custom and custom.backbone:
        return Backbone(custom_body(Custom(custom, "backbone")), frozen_stages, frozen_norm)
    return Backbone(settings.name, frozen_stages, frozen_norm, settings.stride_in_1x1, settings.drop_path)


def build_neck(settings: ModelSettings, channels: Sequence[int], strides: Sequence[int]) -> tuple[nn.Module, int]:
    """The neck for a backbone whose maps have these channels and strides, and the width of its own maps."""
    neck = settings.neck
    finest = 2 ** neck.levels[0]
    inputs = [width for width, stride in zip(channels, strides, strict=True) if stride >= finest]
    extra_levels = len(neck.levels) - len(inputs)
    if finest not in strides or extra_levels > MOST_EXTRA_LEVELS:
        needed = [2**level for level in neck.levels[:-MOST_EXTRA_LEVELS] or neck.levels]
        raise UserError(
            f"The backbone has maps at strides {list(strides)}, and this neck needs {needed}. "
            "Give the backbone those maps, or change model.neck.first_level or model.neck.kind."
        )
    if neck.kind in ("c4", "c5"):
        return LastMap(), channels[-1]
    options = {
        "p7": extra_levels > 1,
        "top_down": neck.kind != "no_top_down",
        "lateral": neck.kind != "no_lateral",
        "finest_only": neck.kind == "finest",
    }
    p6 = neck.p6 if extra_levels > 0 else None
    trial = [_trial_map(width, 2 ** (len(inputs) - place - 1)) for place, width in enumerate(inputs)]
    build = chosen(settings.custom, "neck", FPN, trial)
    return build(inputs, neck.channels, neck.upsample, p6, neck.norm, **options), neck.channels


def build_anchors(settings: AnchorSettings, levels: Sequence[int] = PYRAMID_LEVELS) -> Anchors:
    """A single map holds the anchors of all five levels."""
    sizes = settings.sizes if len(levels) > 1 else [[size for level in settings.sizes for size in level]]
    return Anchors(sizes, settings.ratios, [2**k for k in levels], settings.convention == "torchvision")


def build_rpn(settings: ModelSettings, anchors: Anchors, width: int) -> RPN:
    rpn = settings.rpn
    levels = settings.neck.levels
    head = chosen(settings.custom, "rpn_head", RPNHead, [_trial_map(width)] * (len(levels) if rpn.shared else 1))
    heads = [head(width, anchors.per_position, rpn.convs) for _ in range(1 if rpn.shared else len(levels))]
    share = len(PYRAMID_LEVELS) // len(levels)  # so a single map also offers the candidates of all five
    rpn = replace(rpn, train_candidates=share * rpn.train_candidates, test_candidates=share * rpn.test_candidates)
    return RPN(heads[0] if len(heads) == 1 else SeparateHeads(heads), anchors, rpn)


def build_pool(settings: ModelSettings, size: int) -> PyramidRoIAlign:
    roi = settings.roi
    return PyramidRoIAlign(size, roi.sampling_ratio, roi.aligned, roi.canonical_side, settings.neck.levels[0])


def build_roi_head(settings: ModelSettings, backbone: Backbone, width: int, num_classes: int) -> RoIHead:
    roi = settings.roi
    pool = build_pool(settings, roi.pool_size)
    if settings.proposals_only:
        if num_classes > 1:
            raise UserError("model.kind=rpn finds objects but does not classify them. Add data.one_class=true.")
        return ProposalsOnly(pool, nn.Identity(), roi)
    if settings.custom.roi_head:
        custom = Custom(settings.custom, "roi_head")
        own = custom.create(RoIHead, pool, width, num_classes, roi, takes="pool, channels, num_classes, settings")
        return _with_declared_outputs(own, custom)
    heads = [build_box_head(settings, backbone, width, num_classes) for _ in range(settings.box_stages)]
    return CascadeRoIHead(pool, heads, roi) if settings.is_cascade else RoIHead(pool, heads[0], roi)


def build_box_head(settings: ModelSettings, backbone: Backbone, width: int, num_classes: int) -> nn.Module:
    roi = settings.roi
    if roi.head == "conv5":
        return Conv5Head(backbone.run_last_stage, backbone.last_stage_channels, num_classes, roi)
    head = chosen(settings.custom, "box_head", BoxHead, torch.zeros(2, 3, roi.pool_size, roi.pool_size, width))
    return head(width, num_classes, roi)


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

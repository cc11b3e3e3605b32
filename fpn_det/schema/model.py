"""Settings of the whole network: all that a checkpoint needs to rebuild it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fpn_det.schema.anchors import AnchorSettings, RetinaSettings, RPNSettings
from fpn_det.schema.pyramid import BackboneSettings, NeckSettings
from fpn_det.schema.roi import MaskSettings, RoISettings
from fpn_det.schema.section import Count, Fraction, NonNegative, Section

DETECTOR_KEYS = "model.kind", "model.custom.detector"  # those that choose the detector
TITLES = {"faster_rcnn": "Faster R-CNN", "mask_rcnn": "Mask R-CNN", "retinanet": "RetinaNet", "rpn": "lone RPN"}


@dataclass
class DetectSettings(Section):
    score_threshold: Fraction = 0.05
    """The minimum confidence of a detection, also when computing mAP. To filter results, use `predict.threshold`."""
    nms_iou: Fraction = 0.5
    """The IoU threshold of non-maximum suppression (NMS) among the detections of one class."""
    min_side: NonNegative = 0.0
    """A detection is kept only if its width and height exceed this many pixels."""
    max_detections: Count = 100
    """The most detections per image. For crowded data, this and the limits on proposals are raised automatically."""


@dataclass
class ArgumentSettings(Section):
    backbone: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.backbone` names."""
    neck: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.neck` names."""
    rpn_head: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.rpn_head` names."""
    box_head: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.box_head` names."""
    roi_head: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.roi_head` names."""
    mask_head: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.mask_head` names."""
    retina_head: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.retina_head` names."""
    detector: dict[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the class that `model.custom.detector` names."""


@dataclass
class CustomSettings(Section):
    backbone: str | None = None
    """The name of your own class, marked with `@fpn_det.part`, to use instead of `model.backbone.name`."""
    neck: str | None = None
    """The name of your own class to use instead of `FPN`."""
    rpn_head: str | None = None
    """The name of your own class to use instead of `RPNHead`."""
    box_head: str | None = None
    """The name of your own class to use instead of `BoxHead`."""
    roi_head: str | None = None
    """The name of your own class to use instead of `RoIHead`: the whole second stage, with its sampling and losses."""
    mask_head: str | None = None
    """The name of your own class to use instead of `MaskHead`."""
    retina_head: str | None = None
    """The name of your own class to use instead of `RetinaHead`."""
    detector: str | None = None
    """The name of your own detector class, which replaces `model.kind`: everything after the pyramid."""
    arguments: ArgumentSettings = field(default_factory=ArgumentSettings)

    def __post_init__(self) -> None:
        for part, arguments in vars(self.arguments).items():
            if arguments and not getattr(self, part):
                raise ValueError(f"arguments.{part} is for a class of yours. Name one in model.custom.{part}")


@dataclass
class ModelSettings(Section):
    kind: Literal["faster_rcnn", "mask_rcnn", "retinanet", "rpn"] = "faster_rcnn"
    """The kind of detector. `mask_rcnn` does instance segmentation. `rpn` is the first stage alone, for one class."""
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    neck: NeckSettings = field(default_factory=NeckSettings)
    anchors: AnchorSettings = field(default_factory=AnchorSettings)
    rpn: RPNSettings = field(default_factory=RPNSettings)
    roi: RoISettings = field(default_factory=RoISettings)
    mask: MaskSettings = field(default_factory=MaskSettings)
    retina: RetinaSettings = field(default_factory=RetinaSettings)
    detect: DetectSettings = field(default_factory=DetectSettings)
    custom: CustomSettings = field(default_factory=CustomSettings)

    def __post_init__(self) -> None:
        if self.roi.head == "conv5" and self.neck.kind != "c4":
            raise ValueError("roi.head=conv5 continues from C4, so it needs neck.kind=c4")
        if self.custom.detector and self.kind in ("mask_rcnn", "rpn"):
            raise ValueError(f"custom.detector takes the place of kind={self.kind}, and finds boxes. Leave one out")
        for part in vars(self.custom.arguments):
            if (name := getattr(self.custom, part)) and (choice := self.why_unused(f"custom.{part}")):
                raise ValueError(f"custom.{part}={name} would not be used, as {choice} has no such part. Leave it out")

    def why_unused(self, key: str) -> str | None:
        """The choice that leaves one of this section's keys, such as `rpn.nms_iou`, without effect, if any does."""
        custom = self.custom
        built_in = not custom.detector  # a detector from outside may read any section
        neck = f"model.neck.kind={self.neck.kind}"
        conv5_lacks = "roi.convs roi.norm roi.fcs roi.hidden custom.box_head custom.roi_head"
        own_backbone_lacks = "backbone.name backbone.stride_in_1x1 backbone.drop_path"
        rules = [
            (self.choice, built_in and not self.has_rpn, "rpn. custom.rpn_head"),
            (self.choice, built_in and not self.has_box_head, "roi. custom.box_head custom.roi_head"),
            (self.choice, not self.has_masks, "mask. custom.mask_head"),
            (self.choice, self.has_rpn, "retina. custom.retina_head"),
            (self.choice, not built_in, "custom.rpn_head custom.box_head custom.roi_head custom.retina_head"),
            (f"model.custom.backbone={custom.backbone}", custom.backbone, own_backbone_lacks),
            (f"model.custom.roi_head={custom.roi_head}", custom.roi_head, "custom.box_head roi.cascade_"),
            ("model.roi.cascade_ious=[]", not self.is_cascade, "roi.cascade_loss_weights roi.cascade_average"),
            ("model.roi.cascade_ious", self.is_cascade, "roi.positive_iou"),
            (neck, self.neck.kind in ("c4", "c5"), "neck.channels neck.upsample neck.p6 neck.norm custom.neck"),
            ("model.roi.head=conv5", self.roi.head == "conv5", conv5_lacks),
        ]
        return next((choice for choice, holds, keys in rules if holds and key.startswith(tuple(keys.split()))), None)

    @property
    def choice(self) -> str:
        """The override that chooses this detector, for messages."""
        return f"model.custom.detector={self.custom.detector}" if self.custom.detector else f"model.kind={self.kind}"

    @property
    def title(self) -> str:
        if self.is_cascade:
            return "Cascade Mask R-CNN" if self.has_masks else "Cascade R-CNN"
        return self.custom.detector or TITLES[self.kind]

    @property
    def has_rpn(self) -> bool:
        return self.kind != "retinanet" and not self.custom.detector

    @property
    def has_box_head(self) -> bool:
        return self.has_rpn and not self.proposals_only

    @property
    def is_cascade(self) -> bool:
        return self.has_box_head and bool(self.roi.cascade_ious) and not self.custom.roi_head

    @property
    def box_stages(self) -> int:
        """How many box heads follow each other, in a detector that has any."""
        return len(self.roi.cascade_ious) if self.is_cascade else 1

    # What follows is for code that must also serve an exported file, and so cannot ask the detector's class.

    @property
    def has_masks(self) -> bool:
        return self.kind == "mask_rcnn"

    @property
    def proposals_only(self) -> bool:
        """Whether the detections are proposals, which are judged by their recall."""
        return self.kind == "rpn"

    @property
    def max_proposals(self) -> int | None:
        return self.rpn.test_proposals if self.has_rpn else None

    @property
    def merging_nms(self) -> tuple[float, int]:
        """The IoU and the cap of an NMS that joins the detections of several passes over one image."""
        if self.proposals_only:
            return self.rpn.nms_iou, self.rpn.test_proposals
        return self.detect.nms_iou, self.detect.max_detections

    @property
    def usual_threshold(self) -> float:
        """The score from which a detection is shown, until others are chosen. The focal loss keeps scores low."""
        return 0.4 if self.kind == "retinanet" else 0.5

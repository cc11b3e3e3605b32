"""Settings of the network and of its input: all that a checkpoint needs to rebuild it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Len, MinLen

from fpn_det.schema.section import Count, Fraction, Natural, NonNegative, Positive, Section

LARGEST_SIDE = 8192

Side = Annotated[int, Ge(32), Le(LARGEST_SIDE)]
Norm = Literal["frozen", "batch", "group"]

BACKBONE_LEVELS = (2, 3, 4, 5)  # the k of each Ck, whose stride is 2 ** k
PYRAMID_LEVELS = (2, 3, 4, 5, 6)
DETECTOR_KEYS = "model.kind", "model.custom.detector"  # those that choose the detector
TITLES = {"faster_rcnn": "Faster R-CNN", "mask_rcnn": "Mask R-CNN", "retinanet": "RetinaNet", "rpn": "lone RPN"}


@dataclass
class InputSettings(Section):
    short_sides: Annotated[list[Side], MinLen(1)] = field(default_factory=lambda: [640, 672, 704, 736, 768, 800])
    """Each training image is resized so that its short side is one of these."""
    max_side: Side = 1333
    """An image is made smaller still when its long side would exceed this."""
    test_side: Side | None = None
    """The short side in evaluation and prediction. Unset: the largest of `short_sides`."""
    extra_test_sides: list[Side] = field(default_factory=list)
    """Also detect at these short sides and merge the results: an image pyramid."""
    test_flip: bool = False
    """Also detect in the mirror image and merge the results."""
    tile: Annotated[int, Ge(32)] | None = None
    """Cut larger images into tiles of this many of their own pixels a side. Each is resized as an image would be."""
    tile_overlap: Annotated[float, Gt(0), Le(0.5)] = 0.2
    """The least share of a tile's side that its neighbour also sees."""
    rounding: Literal["down", "nearest", "torchvision"] = "down"
    """How a resized side becomes whole pixels at inference. Imported weights bring their library's rule."""
    antialias: bool = False
    """Smooth an image while shrinking it at inference, as detectron2 does."""
    bands: Annotated[list[Count], MinLen(1)] | None = None
    """The bands of a file that become R, G and B, counted from 1, or one band for grey. Unset: the first three."""
    pixel_range: Annotated[list[float], Len(2, 2)] | None = None
    """The values of black and white in images of more than 8 bits. Unset: training takes them from its images."""

    def __post_init__(self) -> None:
        if self.bands and len(self.bands) not in (1, 3):
            raise ValueError("bands needs three numbers, for R, G and B, or one for grey")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("pixel_range needs the value of black first, and then a higher one for white")

    @property
    def inference_side(self) -> int:
        return self.test_side or max(self.short_sides)


@dataclass
class BackboneSettings(Section):
    name: str = "resnet50.tv_in1k"
    """A timm model with features at strides 4 to 32. The part after the dot picks its ImageNet weights."""
    pretrained: bool = True
    """Start from ImageNet weights, not from random ones."""
    weights: str | None = None
    """A local file of those weights (.safetensors or .pth), in place of the download."""
    frozen_stages: Annotated[int, Ge(0), Le(5)] | None = None
    """Early stages that do not train: 1 is the stem, 2 the stem and C2. Unset: 2 when pretrained, else 0."""
    norm: Literal["frozen", "batch"] | None = None
    """BatchNorm keeps its statistics and scales (`frozen`) or trains (`batch`). Unset: frozen when pretrained."""
    stride_in_1x1: bool = False
    """A ResNet bottleneck strides in its first convolution, as detectron2's weights expect, not in its second."""


@dataclass
class NeckSettings(Section):
    kind: Literal["fpn", "no_top_down", "no_lateral", "finest", "c4", "c5"] = "fpn"
    """The pyramid, or one of the paper's ablations: without a part, P2 alone, or the backbone's C4 or C5 alone."""
    channels: Count = 256
    """The width of every pyramid level."""
    upsample: Literal["nearest", "bilinear"] = "nearest"
    """How the top-down path enlarges a map."""
    first_level: Literal[2, 3] = 2
    """The pyramid is P2 to P6, or P3 to P7 as in RetinaNet."""
    p6: Literal["subsample", "conv", "c5"] = "subsample"
    """P6 is every second pixel of P5, or a 3x3 convolution with stride 2 of P5 (`conv`) or of C5. P7 follows suit."""
    norm: Norm | None = None
    """Follow each convolution with BatchNorm that is `frozen` or trains (`batch`), or with `group` normalisation."""

    @property
    def levels(self) -> tuple[int, ...]:
        pyramid = tuple(range(self.first_level, self.first_level + len(PYRAMID_LEVELS)))
        return {"finest": pyramid[:1], "c4": (4,), "c5": (5,)}.get(self.kind, pyramid)

    @property
    def pooled_levels(self) -> tuple[int, ...]:
        """RoIs are pooled from P5 at the coarsest."""
        return tuple(level for level in self.levels if level in BACKBONE_LEVELS)


@dataclass
class AnchorSettings(Section):
    sizes: Annotated[list[Annotated[list[Positive], MinLen(1)]], Len(5, 5)] = field(
        default_factory=lambda: [[32.0], [64.0], [128.0], [256.0], [512.0]]
    )
    """Square roots of the anchors' areas, in input pixels: one list for each of the five levels, all of one length."""
    ratios: Annotated[list[Positive], MinLen(1)] = field(default_factory=lambda: [0.5, 1.0, 2.0])
    """Height over width."""
    convention: Literal["exact", "torchvision"] = "exact"
    """`torchvision` rounds anchors to whole pixels and takes strides from the padded size, as its weights expect."""

    def __post_init__(self) -> None:
        if len({len(level) for level in self.sizes}) > 1:
            raise ValueError("every level needs the same number of sizes, because one head serves them all")


def _check_iou_order(negative: float, positive: float) -> None:
    if negative > positive:
        raise ValueError("negative_iou must not exceed positive_iou")


@dataclass
class RPNSettings(Section):
    convs: Annotated[int, Ge(1), Le(4)] = 1
    """3x3 convolutions in the head."""
    shared: bool = True
    """One head serves all levels. `false` gives each its own."""
    positive_iou: Fraction = 0.7
    """An anchor is an object from this IoU up, or when it is an object's best."""
    negative_iou: Fraction = 0.3
    """An anchor is background below this IoU."""
    samples: Count = 256
    """Anchors per image in the loss."""
    positive_fraction: Fraction = 0.5
    """The most of those that may be objects."""
    train_candidates: Count = 2000
    """Boxes per level that enter NMS in training."""
    train_proposals: Count = 1000
    """Proposals per image after NMS in training."""
    test_candidates: Count = 1000
    """Boxes per level that enter NMS at inference."""
    test_proposals: Count = 1000
    """Proposals per image after NMS at inference."""
    nms_iou: Fraction = 0.7
    """NMS threshold among the proposals of one level."""
    min_side: NonNegative = 0.0
    """A proposal's sides must exceed this."""
    smooth_l1_beta: NonNegative = 0.0
    """Where the box loss turns from quadratic to linear; 0 is plain L1."""
    box_weight: NonNegative = 1.0
    """The weight of the box loss."""

    def __post_init__(self) -> None:
        _check_iou_order(self.negative_iou, self.positive_iou)


@dataclass
class RoISettings(Section):
    pool_size: Count = 7
    """RoIAlign's output is this many bins a side."""
    sampling_ratio: Natural = 2
    """RoIAlign averages this many points a side in each bin. 0, for imported weights, takes one for each pixel."""
    aligned: bool = True
    """Pixel centres lie at half-integers. `false` is the older RoIAlign that torchvision's weights expect."""
    canonical_side: Positive = 224.0
    """A box of this side is pooled from P4; half of it from P3, and so on."""
    head: Literal["fc", "conv5"] = "fc"
    """Fully connected layers, or the backbone's last stage, which needs `model.neck.kind=c4`."""
    convs: Annotated[int, Ge(0), Le(8)] = 0
    """3x3 convolutions before the fully connected layers."""
    norm: Norm | None = None
    """The normalisation after each of those."""
    fcs: Annotated[int, Ge(1), Le(2)] = 2
    """Fully connected layers."""
    hidden: Count = 1024
    """Their width."""
    class_agnostic: bool = False
    """One box for all classes, so that a rare class learns it from the others."""
    unused_classes: Natural = 0
    """Further outputs that take part in the softmax and are never reported, as in torchvision's COCO weights."""
    positive_iou: Fraction = 0.5
    """A RoI is an object from this IoU up, and background below."""
    samples: Count = 512
    """RoIs per image in the loss."""
    positive_fraction: Fraction = 0.25
    """The most of those that may be objects."""
    box_loss: Literal["l1", "giou"] = "l1"
    """L1 on the deltas, or the generalised IoU of the boxes, which suits a `box_weight` of about 10."""
    smooth_l1_beta: NonNegative = 0.0
    """Where the L1 loss turns from quadratic to linear; 0 is plain L1."""
    box_weight: NonNegative = 1.0
    """The weight of the box loss."""


@dataclass
class MaskSettings(Section):
    pool_size: Count = 14
    """RoIAlign's output for the mask head. A mask is twice as many pixels a side."""
    convs: Annotated[int, Ge(1), Le(8)] = 4
    """3x3 convolutions in the head."""
    channels: Count = 256
    """Their width."""
    norm: Norm | None = None
    """The normalisation after each of those."""
    class_agnostic: bool = False
    """One mask for all classes, so that a rare class learns it from the others."""
    predictor_std: Positive | None = None
    """The deviation of the last layer's first weights. Unset: 1 / sqrt(`channels`), which suits short runs."""
    paste: Literal["exact", "torchvision"] = "exact"
    """How a mask is laid over the image. `torchvision` first cuts its box to whole pixels."""


@dataclass
class RetinaSettings(Section):
    convs: Annotated[int, Ge(0), Le(8)] = 4
    """3x3 convolutions in each of the head's two towers."""
    norm: Literal["group"] | None = None
    """The normalisation after each of those."""
    positive_iou: Fraction = 0.5
    """An anchor is an object from this IoU up, or when it is an object's best."""
    negative_iou: Fraction = 0.4
    """An anchor is background below this IoU."""
    focal_alpha: Fraction = 0.25
    """The weight of objects in the focal loss. Background has the rest."""
    focal_gamma: NonNegative = 2.0
    """How strongly the focal loss discounts easy anchors."""
    box_loss: Literal["l1", "giou"] = "l1"
    """L1 on the deltas, or the generalised IoU of the boxes."""
    smooth_l1_beta: NonNegative = 0.0
    """Where the L1 loss turns from quadratic to linear; 0 is plain L1."""
    box_weight: NonNegative = 1.0
    """The weight of the box loss."""
    candidates: Count = 1000
    """Boxes per level that enter NMS."""

    def __post_init__(self) -> None:
        _check_iou_order(self.negative_iou, self.positive_iou)


@dataclass
class DetectSettings(Section):
    score_threshold: Fraction = 0.05
    """A detection's score must exceed this."""
    nms_iou: Fraction = 0.5
    """NMS threshold among the detections of one class."""
    min_side: NonNegative = 0.0
    """A detection's sides must exceed this."""
    max_detections: Count = 100
    """Detections per image. This cap and those before it rise by themselves for data with more objects."""


@dataclass
class ArgumentSettings(Section):
    backbone: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for the class that `model.custom.backbone` names."""
    neck: dict[str, Any] = field(default_factory=dict)
    """The same for `model.custom.neck`."""
    rpn_head: dict[str, Any] = field(default_factory=dict)
    """The same for `model.custom.rpn_head`."""
    box_head: dict[str, Any] = field(default_factory=dict)
    """The same for `model.custom.box_head`."""
    roi_head: dict[str, Any] = field(default_factory=dict)
    """The same for `model.custom.roi_head`."""
    mask_head: dict[str, Any] = field(default_factory=dict)
    """The same for `model.custom.mask_head`."""
    retina_head: dict[str, Any] = field(default_factory=dict)
    """The same for `model.custom.retina_head`."""
    detector: dict[str, Any] = field(default_factory=dict)
    """The same for `model.custom.detector`."""


@dataclass
class CustomSettings(Section):
    backbone: str | None = None
    """The name of a class of yours, marked with `@fpn_det.part`, to stand in for `model.backbone.name`."""
    neck: str | None = None
    """The same for `FPN`."""
    rpn_head: str | None = None
    """The same for `RPNHead`."""
    box_head: str | None = None
    """The same for `BoxHead`."""
    roi_head: str | None = None
    """The same for `RoIHead`: the whole second stage, with its sampling and its losses."""
    mask_head: str | None = None
    """The same for `MaskHead`."""
    retina_head: str | None = None
    """The same for `RetinaHead`."""
    detector: str | None = None
    """The same for `model.kind`: all that comes after the pyramid."""
    arguments: ArgumentSettings = field(default_factory=ArgumentSettings)

    def __post_init__(self) -> None:
        for part, arguments in vars(self.arguments).items():
            if arguments and not getattr(self, part):
                raise ValueError(f"arguments.{part} is for a class of yours. Name one in model.custom.{part}")


@dataclass
class ModelSettings(Section):
    kind: Literal["faster_rcnn", "mask_rcnn", "retinanet", "rpn"] = "faster_rcnn"
    """The detector; the presets choose a pyramid and anchors to suit. `rpn` is the first stage alone, for one class."""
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
        rules = [
            (self.choice, built_in and not self.has_rpn, "rpn. custom.rpn_head"),
            (self.choice, built_in and not self.has_box_head, "roi. custom.box_head custom.roi_head"),
            (self.choice, not self.has_masks, "mask. custom.mask_head"),
            (self.choice, self.has_rpn, "retina. custom.retina_head"),
            (self.choice, not built_in, "custom.rpn_head custom.box_head custom.roi_head custom.retina_head"),
            (f"model.custom.backbone={custom.backbone}", custom.backbone, "backbone.name backbone.stride_in_1x1"),
            (f"model.custom.roi_head={custom.roi_head}", custom.roi_head, "custom.box_head"),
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
        return self.custom.detector or TITLES[self.kind]

    @property
    def has_rpn(self) -> bool:
        return self.kind != "retinanet" and not self.custom.detector

    @property
    def has_box_head(self) -> bool:
        return self.has_rpn and not self.proposals_only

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

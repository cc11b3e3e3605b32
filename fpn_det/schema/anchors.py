"""Settings of the anchors and of the heads that score them: the RPN and RetinaNet's."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le, Len, MinLen

from fpn_det.schema.section import Count, Fraction, NonNegative, Positive, Section

NearestCount = Annotated[int, Ge(0), Le(9)]


@dataclass
class AnchorSettings(Section):
    sizes: Annotated[list[Annotated[list[Positive], MinLen(1)]], Len(5, 5)] = field(
        default_factory=lambda: [[32.0], [64.0], [128.0], [256.0], [512.0]]
    )
    """Square roots of the anchors' areas, in input pixels: one list for each of the five levels, all of one length."""
    ratios: Annotated[list[Positive], MinLen(1)] = field(default_factory=lambda: [0.5, 1.0, 2.0])
    """The anchors' aspect ratios, as height divided by width."""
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
    """The number of 3x3 convolutions in the head of the region proposal network (RPN)."""
    shared: bool = True
    """Share one head between all pyramid levels. `false` gives each level its own."""
    positive_iou: Fraction = 0.7
    """An anchor is positive if its IoU with an object is at least this, or if it is an object's best anchor."""
    negative_iou: Fraction = 0.3
    """An anchor is negative (background) if its IoU with every object is below this."""
    nearest_anchors: NearestCount = 0
    """For tiny objects: each object gets this many anchors by distance (RFLA), in place of its best by IoU. 0: off."""
    samples: Count = 256
    """The number of anchors per image that are sampled for the loss."""
    positive_fraction: Fraction = 0.5
    """The largest fraction of the sampled anchors that may be positive."""
    train_candidates: Count = 2000
    """The number of boxes per pyramid level that are kept before NMS, in training."""
    train_proposals: Count = 1000
    """The number of proposals per image that are kept after NMS, in training."""
    test_candidates: Count = 1000
    """The number of boxes per pyramid level that are kept before NMS, at inference."""
    test_proposals: Count = 1000
    """The number of proposals per image that are kept after NMS, at inference."""
    nms_iou: Fraction = 0.7
    """The IoU threshold of non-maximum suppression (NMS) among the proposals of one pyramid level."""
    min_side: NonNegative = 0.0
    """A proposal is kept only if its width and height exceed this many pixels."""
    box_loss: Literal["l1", "giou"] = "l1"
    """L1 on the deltas, or the generalised IoU, which measures an error against the object and not the anchor."""
    smooth_l1_beta: NonNegative = 0.0
    """The beta of the smooth L1 box loss, where it changes from quadratic to linear. 0 gives plain L1."""
    box_weight: NonNegative = 1.0
    """The weight of the box loss."""

    def __post_init__(self) -> None:
        _check_iou_order(self.negative_iou, self.positive_iou)


@dataclass
class RetinaSettings(Section):
    convs: Annotated[int, Ge(0), Le(8)] = 4
    """The number of 3x3 convolutions in each of the head's two branches, for classes and for boxes."""
    norm: Literal["group"] | None = None
    """The normalisation after each of the head's convolutions."""
    positive_iou: Fraction = 0.5
    """An anchor is positive if its IoU with an object is at least this, or if it is an object's best anchor."""
    negative_iou: Fraction = 0.4
    """An anchor is negative (background) if its IoU with every object is below this."""
    nearest_anchors: NearestCount = 0
    """For tiny objects: each object gets this many anchors by distance (RFLA), in place of its best by IoU. 0: off."""
    focal_alpha: Fraction = 0.25
    """The weight of positive anchors in the focal loss. Negative ones get 1 minus this."""
    focal_gamma: NonNegative = 2.0
    """How strongly the focal loss reduces the weight of easy anchors."""
    box_loss: Literal["l1", "giou"] = "l1"
    """The box regression loss: L1 on the box deltas, or generalised IoU (GIoU) on the boxes."""
    smooth_l1_beta: NonNegative = 0.0
    """The beta of the smooth L1 box loss, where it changes from quadratic to linear. 0 gives plain L1."""
    box_weight: NonNegative = 1.0
    """The weight of the box loss."""
    candidates: Count = 1000
    """The number of boxes per pyramid level that are kept before NMS."""

    def __post_init__(self) -> None:
        _check_iou_order(self.negative_iou, self.positive_iou)

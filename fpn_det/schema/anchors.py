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
    nearest_anchors: NearestCount = 0
    """For tiny objects: each object gets this many anchors by distance (RFLA), in place of its best by IoU. 0: off."""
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
    box_loss: Literal["l1", "giou"] = "l1"
    """L1 on the deltas, or the generalised IoU, which measures an error against the object and not the anchor."""
    smooth_l1_beta: NonNegative = 0.0
    """Where the box loss turns from quadratic to linear; 0 is plain L1."""
    box_weight: NonNegative = 1.0
    """The weight of the box loss."""

    def __post_init__(self) -> None:
        _check_iou_order(self.negative_iou, self.positive_iou)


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
    nearest_anchors: NearestCount = 0
    """For tiny objects: each object gets this many anchors by distance (RFLA), in place of its best by IoU. 0: off."""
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

"""Settings of the second stage: the box head and the mask head."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le, MaxLen

from fpn_det.schema.pyramid import Norm
from fpn_det.schema.section import Count, Fraction, Natural, NonNegative, Positive, Section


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
    cascade_ious: Annotated[list[Fraction], MaxLen(5)] = field(default_factory=list)
    """Cascade R-CNN: a box head for each IoU, which is its `positive_iou`. The paper has `[0.5,0.6,0.7]`."""
    cascade_loss_weights: list[Positive] | None = None
    """One for each stage; mmdetection has `[1,0.5,0.25]`. Unset: 1 each, and the pyramid gets their mean gradient."""
    cascade_average: Literal["scores", "logits"] = "scores"
    """What is averaged over the stages. mmdetection's weights expect `logits`."""

    def __post_init__(self) -> None:
        ious = self.cascade_ious
        weights = self.cascade_loss_weights
        if len(ious) == 1 or ious != sorted(ious):
            raise ValueError("cascade_ious needs two or more IoUs that never fall, as in [0.5,0.6,0.7], or [] for none")
        if ious and weights is not None and len(weights) != len(ious):
            raise ValueError(f"cascade_loss_weights needs a weight for each of the {len(ious)} cascade_ious")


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

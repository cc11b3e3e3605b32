"""Settings of the second stage: the box head and the mask head."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le, MaxLen

from fpn_det.schema.pyramid import Norm
from fpn_det.schema.section import Count, Fraction, Natural, NonNegative, Positive, Section


@dataclass
class RoISettings(Section):
    pool_size: Count = 7
    """The height and width of RoIAlign's output for each region of interest (RoI)."""
    sampling_ratio: Natural = 2
    """RoIAlign's sampling points per bin, along each side. 0 adapts to the RoI's size, for imported weights."""
    aligned: bool = True
    """Put pixel centres at half-integers. `false` is the older RoIAlign that torchvision's weights expect."""
    canonical_side: Positive = 224.0
    """A box of this size in pixels is pooled from P4, one of half this size from P3, and so on."""
    head: Literal["fc", "conv5"] = "fc"
    """The box head: fully connected layers, or the backbone's last stage, which needs `model.neck.kind=c4`."""
    convs: Annotated[int, Ge(0), Le(8)] = 0
    """The number of 3x3 convolutions before the fully connected layers."""
    norm: Norm | None = None
    """The normalisation after each of the head's convolutions."""
    fcs: Annotated[int, Ge(1), Le(2)] = 2
    """The number of fully connected layers."""
    hidden: Count = 1024
    """The number of units in each fully connected layer."""
    class_agnostic: bool = False
    """Predict one box for all classes, so that rare classes share the box regression of the others."""
    unused_classes: Natural = 0
    """Further outputs that take part in the softmax and are never reported, as in torchvision's COCO weights."""
    positive_iou: Fraction = 0.5
    """A RoI is positive if its IoU with an object is at least this, and is background otherwise."""
    samples: Count = 512
    """The number of RoIs per image that are sampled for the loss."""
    positive_fraction: Fraction = 0.25
    """The largest fraction of the sampled RoIs that may be positive."""
    box_loss: Literal["l1", "giou"] = "l1"
    """The box regression loss: L1 on the deltas, or generalised IoU (GIoU), which suits a `box_weight` of about 10."""
    smooth_l1_beta: NonNegative = 0.0
    """The beta of the smooth L1 box loss, where it changes from quadratic to linear. 0 gives plain L1."""
    box_weight: NonNegative = 1.0
    """The weight of the box loss."""
    cascade_ious: Annotated[list[Fraction], MaxLen(5)] = field(default_factory=list)
    """Cascade R-CNN: a box head for each IoU, which is its `positive_iou`. The paper has `[0.5,0.6,0.7]`."""
    cascade_loss_weights: list[Positive] | None = None
    """The loss weight of each cascade stage. mmdetection uses `[1,0.5,0.25]`.

    By default each is 1, and the pyramid gets the mean of the stages' gradients.
    """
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
    """The height and width of RoIAlign's output for the mask head. A predicted mask is twice that size."""
    convs: Annotated[int, Ge(1), Le(8)] = 4
    """The number of 3x3 convolutions in the mask head."""
    channels: Count = 256
    """The number of channels of the mask head's convolutions."""
    norm: Norm | None = None
    """The normalisation after each of the mask head's convolutions."""
    class_agnostic: bool = False
    """Predict one mask for all classes, so that rare classes share what is learned from the others."""
    predictor_std: Positive | None = None
    """The standard deviation of the last layer's initial weights.

    The default is 1 / sqrt(`channels`), for short runs.
    """
    paste: Literal["exact", "torchvision"] = "exact"
    """How a mask is pasted into the image. `torchvision` first truncates its box to whole pixels."""

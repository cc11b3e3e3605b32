"""Settings of the backbone and of the feature pyramid on it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le, Lt

from fpn_det.schema.section import Count, Section

Norm = Literal["frozen", "batch", "group"]

BACKBONE_LEVELS = (2, 3, 4, 5)  # the k of each Ck, whose stride is 2 ** k
PYRAMID_LEVELS = (2, 3, 4, 5, 6)


@dataclass
class BackboneSettings(Section):
    name: str = "resnet50.tv_in1k"
    """A timm model with features at strides 4 to 32. The part after the dot picks its ImageNet weights."""
    pretrained: bool = True
    """Start the backbone from weights pretrained on ImageNet, instead of random weights."""
    weights: str | None = None
    """A local file of the pretrained weights (.safetensors or .pth), to use instead of downloading them."""
    frozen_stages: Annotated[int, Ge(0), Le(5)] | None = None
    """How many early stages to freeze: 1 is the stem, 2 the stem and C2. The default is 2 if pretrained, else 0."""
    norm: Literal["frozen", "batch"] | None = None
    """Whether the backbone's BatchNorm is `frozen` or is trained (`batch`). By default it is frozen if pretrained."""
    stride_in_1x1: bool = False
    """Put the stride of a ResNet bottleneck in its 1x1 convolution, as detectron2's weights expect, not in its 3x3."""
    drop_path: Annotated[float, Ge(0), Lt(1)] | None = None
    """Stochastic depth: the probability that an image skips the last block. It is lower for earlier blocks.

    By default it is 0.1 for Swin, and else 0.
    """


@dataclass
class NeckSettings(Section):
    kind: Literal["fpn", "no_top_down", "no_lateral", "finest", "c4", "c5"] = "fpn"
    """The feature pyramid (`fpn`), or one of the paper's ablations: without one path, or only P2, C4 or C5."""
    channels: Count = 256
    """The number of channels of every pyramid level."""
    upsample: Literal["nearest", "bilinear"] = "nearest"
    """The interpolation with which the top-down path upsamples a feature map."""
    first_level: Literal[2, 3] = 2
    """The first pyramid level: 2 gives P2 to P6, and 3 gives P3 to P7, as in RetinaNet."""
    p6: Literal["subsample", "conv", "c5"] = "subsample"
    """How P6 and P7 are made: by subsampling P5, or by a 3x3 convolution with stride 2 of P5 (`conv`) or of C5."""
    norm: Norm | None = None
    """The normalisation after each convolution: `frozen` BatchNorm, trained BatchNorm (`batch`) or `group`."""

    @property
    def levels(self) -> tuple[int, ...]:
        pyramid = tuple(range(self.first_level, self.first_level + len(PYRAMID_LEVELS)))
        return {"finest": pyramid[:1], "c4": (4,), "c5": (5,)}.get(self.kind, pyramid)

    @property
    def pooled_levels(self) -> tuple[int, ...]:
        """RoIs are pooled from P5 at the coarsest."""
        return tuple(level for level in self.levels if level in BACKBONE_LEVELS)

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
    """Start from ImageNet weights, not from random ones."""
    weights: str | None = None
    """A local file of those weights (.safetensors or .pth), in place of the download."""
    frozen_stages: Annotated[int, Ge(0), Le(5)] | None = None
    """Early stages that do not train: 1 is the stem, 2 the stem and C2. Unset: 2 when pretrained, else 0."""
    norm: Literal["frozen", "batch"] | None = None
    """BatchNorm keeps its statistics and scales (`frozen`) or trains (`batch`). Unset: frozen when pretrained."""
    stride_in_1x1: bool = False
    """A ResNet bottleneck strides in its first convolution, as detectron2's weights expect, not in its second."""
    drop_path: Annotated[float, Ge(0), Lt(1)] | None = None
    """Stochastic depth: how often an image skips the last block; earlier ones less. Unset: 0.1 for Swin, else 0."""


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

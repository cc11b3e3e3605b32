"""A convolution with an optional normalisation, for the neck and the heads."""

import math

from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from fpn_det.schema.model import Norm

GROUPS = 32  # as in Wu and He, 2018


class ConvNorm(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int, norm: nn.Module) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        self.norm = norm

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(super().forward(input))


def convolution(inputs: int, outputs: int, kernel: int, norm: Norm | None = None) -> nn.Conv2d:
    """A layer that keeps the map's size."""
    if norm is None:
        return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    return ConvNorm(inputs, outputs, kernel, normalisation(norm, outputs))


def normalisation(kind: Norm, channels: int) -> nn.Module:
    if kind == "group":
        # At least two channels each, or a map of one pixel would have no variance.
        return nn.GroupNorm(max(math.gcd(2 * GROUPS, channels) // 2, 1), channels)
    return nn.BatchNorm2d(channels) if kind == "batch" else FrozenBatchNorm2d(channels)

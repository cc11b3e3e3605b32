"""Frozen BatchNorm, and a convolution with an optional normalisation."""

import math

import torch
from torch import Tensor, nn

from fpn_det.schema.pyramid import Norm

GROUPS = 32  # as in Wu and He, 2018


class FrozenBatchNorm2d(nn.Module):
    """BatchNorm whose statistics, scale and shift stay as they are: a detector's batches are small."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        for name, value in ("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0):
            self.register_buffer(name, torch.full([channels], value))

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.scale_and_shift()
        return x * scale[:, None, None] + shift[:, None, None]

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale


def frozen(norm: nn.BatchNorm2d) -> nn.Module:
    if type(norm) is not nn.BatchNorm2d:  # timm's, with an activation inside
        from timm.layers import freeze_batch_norm_2d

        return freeze_batch_norm_2d(norm).requires_grad_(False)
    result = FrozenBatchNorm2d(norm.num_features, norm.eps)
    for name, _ in result.named_buffers():
        if (value := getattr(norm, name)) is not None:
            result.register_buffer(name, value.detach())
    return result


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

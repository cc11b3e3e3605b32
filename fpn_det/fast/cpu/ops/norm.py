"""GroupNorm's gradient for channels-last maps. On the CPU torch's takes three times as long for narrow groups."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.pool import empty_planes
from fpn_det.fast.layout import pixels

NARROW = 8  # channels in a group


def has_narrow_groups(layer: nn.GroupNorm) -> bool:
    return layer.bias is not None and layer.num_channels <= NARROW * layer.num_groups


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        count, channels, height, width = x.shape
        y, mean, rstd = torch.native_group_norm(x, weight, bias, count, channels, height * width, groups, eps)
        ctx.save_for_backward(x, weight.view(groups, -1), mean[..., None], rstd[..., None])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """dx is a * dy + b * x + c, with one a, b and c for each image and channel."""
        x, weight, mean, rstd = ctx.saved_tensors
        dx = empty_planes(x, *x.shape)
        shape = (len(x), *weight.shape)
        area = x.shape[2] * x.shape[3]
        x, dy, out = pixels(x), pixels(dy), pixels(dx)
        dbias = dy.sum((1, 2)).view(shape)
        dweight = (torch.mul(dy, x, out=out).sum((1, 2)).view(shape) - mean * dbias) * rstd
        b = (weight * dweight).mean(2, keepdim=True) * rstd * rstd / -area
        c = (weight * dbias).mean(2, keepdim=True) * rstd / -area - b * mean
        a, b, c = (part.expand(shape).reshape(len(x), 1, 1, -1).contiguous() for part in (weight * rstd, b, c))
        torch.addcmul(c, x, b, out=out).addcmul_(dy, a)
        return dx, dweight.sum(0).flatten(), dbias.sum(0).flatten(), None, None

"""Nearest upsampling by two, into pooled memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpn_det.fast.cpu.layout import empty_planes, pixels


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        y = empty_planes(x, count, channels, 2 * height, 2 * width)
        pixels(y).view(count, height, 2, width, 2, channels).copy_(pixels(x)[:, :, None, :, None])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return F.avg_pool2d(dy, 2, divisor_override=1)

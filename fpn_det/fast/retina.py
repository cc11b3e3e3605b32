"""Fast forms of RetinaNet's head and loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.support import kernels_suit
from fpn_det.fast.layers import conv_relu, widened_conv
from fpn_det.models.losses import FocalLoss
from fpn_det.models.retinanet import RetinaHead

PIECE = 2**16  # logits whose temporaries stay in the cache


class FastRetinaHead(RetinaHead):
    def tower(self, features: Tensor, convs: nn.ModuleList, output: nn.Conv2d) -> Tensor:
        for layer in convs:
            features = conv_relu(features, layer)
        return widened_conv(features, output).permute(0, 2, 3, 1)


class FastFocalLoss(FocalLoss):
    def background(self, logits: Tensor, weights: Tensor) -> Tensor:
        if not (kernels_suit(logits) and logits.requires_grad):
            return super().background(logits, weights)
        return _Background.apply(logits.flatten(0, -2), weights.flatten(), self.gamma)


class _Background(torch.autograd.Function):
    """An image has millions of logits. The gradient is taken piece by piece with the loss, so nothing else is kept."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, weights: Tensor, gamma: float) -> Tensor:
        gradient, total, rows = empty(logits, *logits.shape), logits.new_zeros(()), max(PIECE // logits.shape[1], 1)
        for x, weight, slot in zip(logits.split(rows), weights.split(rows), gradient.split(rows), strict=True):
            score = x.sigmoid()
            factor = (score**gamma).mul_(weight[:, None])
            cost = F.softplus(x).mul_(factor)
            total += cost.sum()
            torch.lerp(cost.mul_(gamma), factor, score, out=slot)
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * scale, None, None

"""The focal loss. An image has millions of logits, so its gradient is taken with it, and nothing else is kept."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpn_det.fast.cpu.pool import empty

PIECE = 2**16  # logits whose temporaries stay in the cache


class Focal(torch.autograd.Function):
    """`FocalLoss` of [A, K] logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, alpha: float, gamma: float) -> Tensor:
        gradient = empty(logits, *logits.shape)
        rows = max(PIECE // logits.shape[1], 1)
        background = (1 - alpha) * weights[:, None]
        total = logits.new_zeros(())
        for x, weight, slot in zip(logits.split(rows), background.split(rows), gradient.split(rows), strict=True):
            total += _cost(x, weight, gamma, slot)
        # Every logit has counted as background. Now an object's own class changes sides.
        [objects] = (labels >= 0).nonzero(as_tuple=True)
        own = logits[objects, labels[objects]]
        weight = weights[objects]
        slope = torch.empty_like(own)
        total -= _cost(own, (1 - alpha) * weight, gamma, slope)
        total += _cost(-own, alpha * weight, gamma, slope)
        gradient[objects, labels[objects]] = -slope
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * scale, None, None, None, None


def _cost(logits: Tensor, weights: Tensor, gamma: float, gradient: Tensor) -> Tensor:
    """The weighted sum of `FocalLoss.cost`. Writes its gradient."""
    score = logits.sigmoid()
    factor = (score**gamma).mul_(weights)
    cost = F.softplus(logits).mul_(factor)
    total = cost.sum()
    torch.lerp(cost.mul_(gamma), factor, score, out=gradient)
    return total

"""The focal loss, and its gradient, each in one pass over the logits as the head gave them."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.gpu.launch import blocks, kernel

BLOCK = 2048  # logits


class Focal(torch.autograd.Function):
    """`FocalLoss` of dense [A, K] logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, alpha: float, gamma: float) -> Tensor:
        ctx.save_for_backward(logits, labels, weights)
        ctx.constants = logits.numel(), logits.shape[1], float(alpha), float(gamma), BLOCK
        sums = weights.new_empty(blocks(logits.numel(), BLOCK))
        _focal((len(sums),), sums, None, logits, labels, weights, *ctx.constants)
        return sums.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradient = torch.empty_like(inputs[0])
        _focal((blocks(gradient.numel(), BLOCK),), gradient, scale, *inputs, *ctx.constants)
        return gradient, None, None, None, None


@kernel()
def _focal(
    out: tl.tensor,
    scale: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    classes: tl.tensor,
    alpha: tl.tensor,
    gamma: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write each block's sum or, given the `scale` of the loss's gradient, each logit's gradient."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    index = first + tl.arange(0, BLOCK)
    real = index < total
    place = (first % classes).to(tl.int32) + tl.arange(0, BLOCK)  # 64-bit division is slow, so it is done once
    anchor = first // classes + place // classes
    own = tl.load(labels + anchor, real, -1) == place % classes
    weight = tl.load(weights + anchor, real, 0) * tl.where(own, alpha, 1 - alpha)
    x = tl.load(logits + index, real, 0).to(tl.float32)
    x = tl.where(own, -x, x)  # every score should now be 0
    small = tl.exp(-tl.abs(x))
    tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))  # log1p
    softplus = tl.where(x < 0, 0, x) + tail
    factor = weight * tl.exp(gamma * (tl.where(x < 0, x, 0) - tail))  # the score to the power of gamma
    if scale is None:
        tl.store(out + tl.program_id(0), tl.sum(factor * softplus))
    else:
        score = tl.where(x < 0, small, 1) / (1 + small)
        slope = factor * (score + gamma * (1 - score) * softplus) * tl.load(scale)
        tl.store(out + index, tl.where(own, -slope, slope).to(out.dtype.element_ty), real)

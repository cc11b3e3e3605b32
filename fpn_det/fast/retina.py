"""Fast forms of RetinaNet's head and loss."""

from typing import Any

import torch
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
    """An image has millions of logits. Taking the gradient piece by piece keeps none of their temporaries."""

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        if not (kernels_suit(logits) and logits.requires_grad):
            return super().forward(logits, labels, weights)
        return _InPieces.apply(super().forward, logits.flatten(0, -2), labels.flatten(), weights.flatten())


class _InPieces(torch.autograd.Function):
    """A loss that is a sum over the rows of its arguments, with a gradient for the first."""

    @staticmethod
    def forward(ctx: Any, loss: Any, rows: Tensor, *others: Tensor) -> Tensor:
        gradient, total, step = empty(rows, *rows.shape), rows.new_zeros(()), max(PIECE // rows.shape[1], 1)
        for slot, piece, *rest in zip(*(part.split(step) for part in (gradient, rows.detach(), *others)), strict=True):
            with torch.enable_grad():
                value = loss(piece.requires_grad_(), *rest)
            slot.copy_(torch.autograd.grad(value, piece)[0])
            total += value
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        [gradient] = ctx.saved_tensors
        return None, gradient if scale == 1 else gradient * scale, None, None

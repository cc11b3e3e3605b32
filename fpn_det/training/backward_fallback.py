"""Falling back to torch's operators when a kernel fails in a `backward()` that somebody else calls.

Our own step starts again after such a failure. Another's loop cannot be asked to, so the whole model becomes one node
of their graph, and starts again inside it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpn_det.fast.gpu.graphs import with_fallback

Losses = dict[str, Tensor]


def with_backward_fallback(compute: Callable[[], Losses], weights: Sequence[Tensor]) -> Losses:
    """`compute()`, whose gradients reach `weights`. It must give the same losses when it is called again."""
    losses = with_fallback(compute)
    return dict(zip(losses, _Repeatable.apply(compute, losses, *weights), strict=True))


class _Repeatable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compute: Callable[[], Losses], losses: Losses, *weights: Tensor) -> tuple[Tensor, ...]:
        context.compute = compute
        context.unused = [losses]  # a backward pass uses their graph up
        context.save_for_backward(*weights)
        return tuple(loss.detach().clone() for loss in losses.values())

    @staticmethod
    def backward(context: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        @torch.enable_grad()
        def gradients() -> Sequence[Tensor | None]:
            losses = context.unused.pop() if context.unused else context.compute()
            total = sum(loss * factor for loss, factor in zip(losses.values(), factors, strict=True))
            assert isinstance(total, Tensor)
            return torch.autograd.grad(total, context.saved_tensors, allow_unused=True)

        return None, None, *with_fallback(gradients)

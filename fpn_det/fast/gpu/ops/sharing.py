"""One gradient for a map that has several readers.

Autograd would have each reader write a whole gradient, and then add those up. Here a reader's kernel adds to what the
readers before it have left.
"""

from typing import Any

import torch
from torch import Tensor


class Share(torch.autograd.Function):
    """The identity. Our kernels leave their gradients in its `total`, and any other reader's arrives as usual."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.is_share = True
        ctx.total = None
        ctx.rectifier = rectifier_of(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        total = collected(ctx)
        if total is None or gradient is None:
            return gradient if total is None else total
        return total + gradient


def share_of(x: Tensor | None) -> Any:
    """The `Share` that `x` came from, or None."""
    node = None if x is None else x.grad_fn
    return node if getattr(node, "is_share", False) else None


def rectifier_of(x: Tensor) -> Any:
    """The convolution whose ReLU `x` came from, or None. Also None if somebody has asked to see its gradient."""
    node = None if x.retains_grad or x._backward_hooks else x.grad_fn
    return node if getattr(node, "is_rectifier", False) else getattr(node, "rectifier", None) if share_of(x) else None


def collected(share: Any) -> Tensor | None:
    """Take what the earlier readers have left."""
    if share is None:
        return None
    total = share.total
    share.total = None
    return total


def hand_over(share: Any, gradient: Tensor) -> Tensor | None:
    """Leave a gradient that includes `collected(share)`. Returns what is to be given to autograd."""
    if share is None:
        return gradient
    share.total = gradient
    return None

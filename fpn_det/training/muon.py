"""Muon (Jordan et al., 2024): momentum whose singular values are all set to about one.

It moves a layer along its weak directions as fast as along its strong ones, which is what layers that start at random
lack. torch's own takes no convolutions and computes in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.92
ITERATIONS = 5
POLYNOMIAL = 3.4445, -4.7750, 2.0315  # of s, s³ and s⁵
ADAMW_RMS = 0.2  # updates are scaled to this, so that one learning rate serves both (Liu et al., 2025)
OUTPUT_LAYERS = "objectness", "deltas", "classes"

Product = Callable[[Tensor, Tensor], Tensor]


def is_new_hidden_layer(name: str, weight: Tensor) -> bool:
    return weight.ndim > 1 and not name.startswith("backbone.") and name.split(".")[-2] not in OUTPUT_LAYERS


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], weight_decay: float, product: Product = torch.matmul) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})
        self.product = product

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                ahead = weight.grad.lerp(state["momentum_buffer"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                # Channels last, so that on the fast path no filter is copied.
                filters, rows = weight.movedim(1, -1), ahead.movedim(1, -1).flatten(1)
                update = orthogonalise(rows, self.product).reshape(filters.shape)
                filters.mul_(1 - group["lr"] * group["weight_decay"])
                filters.add_(update, alpha=-group["lr"] * ADAMW_RMS * max(rows.shape) ** 0.5)


def orthogonalise(x: Tensor, product: Product = torch.matmul) -> Tensor:
    """U S Vᵀ -> about U Vᵀ, by Newton-Schulz iterations."""
    if len(x) > x.shape[1]:
        return orthogonalise(x.T.contiguous(), product).T
    x = x / (x.norm() + 1e-12)
    if x.is_cpu:
        return _iterate(x, ITERATIONS, product)
    # A GPU may round products to fewer bits. One iteration at a time stands that, and several do not.
    x = x.bfloat16() if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else x
    for _ in range(ITERATIONS):
        x = _iterate(x, 1, product)
    return x


def _iterate(x: Tensor, count: int, product: Product) -> Tensor:
    """Each iteration multiplies x by a polynomial in x xᵀ. That matrix is small, so they are all made on it."""
    a, b, c = POLYNOMIAL
    gram, total = product(x, x.T), None
    for left in reversed(range(count)):
        factor = product(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        total = factor if total is None else product(factor, total)
        if left:
            gram = product(product(factor, gram), factor)
    assert total is not None
    return product(total, x)

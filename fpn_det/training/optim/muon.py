"""Muon (Jordan et al., 2024): momentum whose singular values are all set to about one.

A layer then moves along its weak directions as fast as along its strong ones. torch's own takes no convolutions, and
works on whole matrices in bfloat16, which most CPUs only emulate. This one works on blocks of rows.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fpn_det.models.outputs import output_weights

MOMENTUM = 0.92
ITERATIONS = 5
POLYNOMIAL = 3.4445, -4.7750, 2.0315  # of s, s³ and s⁵
RMS = 0.6  # of an update, in learning rates. AdamW's is about 0.2
BLOCK_ROWS = 64  # the cost for each weight grows with this
LARGE_LAYER = 10**6  # in a backbone these few hold most of the weights, and AdamW is cheaper for them

Product = Callable[[Tensor, Tensor], Tensor]


def muon_weights(model: nn.Module, backbone: set[nn.Parameter]) -> set[nn.Parameter]:
    """The matrices and filters of the hidden layers. AdamW takes the rest."""
    outputs = output_weights(model)
    large = {weight for weight in backbone if weight.numel() >= LARGE_LAYER}
    return {
        weight
        for name, weight in model.named_parameters()
        if _is_matrix(name, weight) and name not in outputs and weight not in large
    }


def _is_matrix(name: str, weight: Tensor) -> bool:
    """Not a depthwise filter, nor a table, which torch would not call a layer's `weight`."""
    return weight.ndim >= 2 and weight.shape[1] > 1 and name.endswith(".weight")


def muon(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    momenta: Sequence[Tensor],
    lr: Tensor | float,
    weight_decay: float,
    product: Product = torch.matmul,
) -> None:
    """One step, in place. It overwrites the gradients with Nesterov's look ahead.

    `product` must keep all of float32's digits, or the iterations diverge.
    """
    torch._foreach_lerp_(list(momenta), list(gradients), 1 - MOMENTUM)
    torch._foreach_lerp_(list(gradients), list(momenta), MOMENTUM)
    torch._foreach_mul_(list(weights), 1 - lr * weight_decay)
    alike: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for weight, gradient in zip(weights, gradients, strict=True):
        blocks = _in_blocks(gradient)
        # A GPU takes all blocks of one shape as one batch. On a CPU, joining them costs more than it saves.
        alike[blocks.shape[1:] if blocks.is_cuda else torch.Size([len(alike)])].append((weight.movedim(1, -1), blocks))
    batches = [torch.cat([own for _, own in pairs]) if pairs[1:] else pairs[0][1] for pairs in alike.values()]
    for pairs, rows, whitener in zip(alike.values(), batches, whiteners(batches, product), strict=True):
        updates = product(whitener * (lr * (RMS * max(rows.shape[1:]) ** 0.5)), rows).split([len(b) for _, b in pairs])
        filters = [own for own, _ in pairs]
        torch._foreach_sub_(filters, [update.view(own.shape) for own, update in zip(filters, updates, strict=True)])


def _in_blocks(filters: Tensor) -> Tensor:
    """[outputs, inputs, ...] -> [blocks, rows, columns]. Channels go last, so that the fast path copies nothing."""
    rows = max(count for count in range(1, BLOCK_ROWS + 1) if len(filters) % count == 0)
    return filters.movedim(1, -1).reshape(len(filters) // rows, rows, -1)


def whiteners(blocks: Sequence[Tensor], product: Product = torch.matmul) -> list[Tensor]:
    """For each batch of matrices U S Vᵀ, the square matrices whose product with them is about U Vᵀ."""
    alike: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for index, x in enumerate(blocks):
        alike[x.shape[1]][index] = product(x, x.mT)
    found: dict[int, Tensor] = {}
    for grams in alike.values():  # as one batch, because they are small
        roots = _inverse_root(torch.cat(list(grams.values())), product)
        found.update(zip(grams, roots.split([len(gram) for gram in grams.values()]), strict=True))
    return [found[index] for index in range(len(blocks))]


def _inverse_root(gram: Tensor, product: Product) -> Tensor:
    """Newton-Schulz. Each iteration multiplies x by a polynomial in x xᵀ, so all can be made on that alone."""
    a, b, c = POLYNOMIAL
    squared_norm = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-24
    gram, total = gram / squared_norm, torch.eye(gram.shape[1], device=gram.device) * squared_norm.rsqrt()
    for left in reversed(range(ITERATIONS)):
        factor = product(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal(0, 1, 2).add_(a)
        total = product(factor, total)
        if left:
            gram = product(product(factor, gram), factor)
    return total

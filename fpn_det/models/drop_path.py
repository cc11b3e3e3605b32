"""Stochastic depth (Huang et al., 2016): in training, each image skips some of the residual branches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, nn

from fpn_det.ops.sampling import KEY_LIMIT, random_keys

SEED_OFFSET = 2**48  # gives other random keys than the samplers draw

T = TypeVar("T")


class DropPath(nn.Module):
    """It ends a residual branch, and passes it on unchanged except inside `with_dropping`."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self.scales: Tensor | None = None  # [B]: 0 where the image skips the branch

    def forward(self, x: Tensor) -> Tensor:
        if self.scales is None:
            return x
        return x * self.scales.to(x.dtype).view(-1, *[1] * (x.ndim - 1))

    def extra_repr(self) -> str:
        return f"probability={self.probability:.3f}"


def with_dropping(layers: Sequence[DropPath], seeds: Tensor, work: Callable[[], T]) -> T:
    """What an image skips follows from its seed alone, and so is the same in any batch and in a CUDA graph."""
    if any(layer.training for layer in layers):
        draws = random_keys(seeds + SEED_OFFSET, len(layers)).T / KEY_LIMIT
        for layer, draw in zip(layers, draws, strict=True):
            if layer.training:
                layer.scales = (draw >= layer.probability) / (1 - layer.probability)
    try:
        return work()
    finally:
        for layer in layers:
            layer.scales = None

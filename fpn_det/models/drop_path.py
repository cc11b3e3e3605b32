"""Stochastic depth (Huang et al., 2016): in training, each image skips some of the residual branches."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from fpn_det.ops.sampling import KEY_LIMIT, random_keys

SEED_OFFSET = 2**48  # gives other random keys than the samplers draw


class DropPath(nn.Module):
    """It ends a residual branch, and passes it on unchanged until `with_dropping` gives it scales."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self.scales: Tensor | None = None  # [B]: 0 where the image skips the branch

    def forward(self, x: Tensor) -> Tensor:
        if self.scales is None:
            return x
        return x * self.scales.to(x.dtype).view(-1, *[1] * (x.ndim - 1))

    def train(self, mode: bool = True) -> "DropPath":
        self.scales = None
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"probability={self.probability:.3f}"


def with_dropping(layers: Sequence[DropPath], seeds: Tensor, work: Callable[[], list[Tensor]]) -> list[Tensor]:
    """What an image skips follows from its seed alone, and so is the same in any batch and in a CUDA graph."""
    if not any(layer.training for layer in layers):
        return work()
    draws = random_keys(seeds + SEED_OFFSET, len(layers)).T / KEY_LIMIT
    scales = {
        layer: (draw >= layer.probability) / (1 - layer.probability)
        for layer, draw in zip(layers, draws, strict=True)
        if layer.training
    }

    def set_scales(_: object = None) -> None:
        for layer, scale in scales.items():
            layer.scales = scale

    set_scales()
    try:
        maps = work()
    finally:
        for layer in layers:
            layer.scales = None
    for features in maps:
        if features.requires_grad:  # `torch.utils.checkpoint` runs layers again in the backward pass
            features.register_hook(set_scales)
    return maps

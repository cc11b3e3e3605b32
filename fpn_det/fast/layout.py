"""The model's maps are [B, C, H, W] and channels-last. Kernels see the same memory as [B, H, W, C]."""

from torch import Tensor

MULTIPLE = 16  # what the length of an axis must divide by, to be read in vectors of any width
DEPTHWISE_SIDE = 7  # of the depthwise filters that have kernels


def pixels(x: Tensor) -> Tensor:
    """[B, C, H, W] -> dense [B, H, W, C]; a view of a channels-last tensor, and a copy of any other."""
    return x.permute(0, 2, 3, 1).contiguous()


def rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])

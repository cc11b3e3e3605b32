"""The model's maps are [B, C, H, W] and channels-last. Kernels see the same memory as [B, H, W, C]."""

import torch
from torch import Tensor


def pixels(x: Tensor) -> Tensor:
    """[B, C, H, W] -> dense [B, H, W, C]; a view of a channels-last tensor, and a copy of any other."""
    return x.permute(0, 2, 3, 1).contiguous()


def empty_planes(like: Tensor, *shape: int) -> Tensor:
    """Not a permuted view, because autograd adds gradients in place only to a tensor that owns its memory."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)

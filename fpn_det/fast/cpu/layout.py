"""The model's maps are [B, C, H, W] and channels-last. Kernels see the same memory as [B, H, W, C]."""

from torch import Tensor

from fpn_det.fast.cpu.pool import empty


def pixels(x: Tensor) -> Tensor:
    """[B, C, H, W] -> dense [B, H, W, C]; a view of a channels-last tensor, and a copy of any other."""
    return x.permute(0, 2, 3, 1).contiguous()


def rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def empty_planes(like: Tensor, *shape: int) -> Tensor:
    return empty(like, *shape, channels_last=True)

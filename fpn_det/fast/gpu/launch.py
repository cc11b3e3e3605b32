"""Calling a Triton kernel."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from fpn_det.errors import in_brief
from fpn_det.fast.gpu.support import give_up
from fpn_det.fast.kernels import KernelError


class Kernel:
    """`kernel(grid, *arguments)` runs on the device of its first argument, which is a tensor."""

    def __init__(self, function: Callable[..., None], varying: tuple[str, ...]) -> None:
        self.name = function.__name__
        self.function = triton.jit(function, do_not_specialize=varying)

    def __call__(self, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
        try:
            with torch.cuda.device_of(first):
                self.function[grid](first, *arguments, **options)
        except Exception as error:  # the compiler, the assembler and the driver each have their own
            give_up(reason := f"the kernel {self.name} failed ({in_brief(error)})")
            raise KernelError(reason) from error


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """Triton compiles anew when an integer turns 1 or a multiple of 16, except for the `varying` ones."""
    return lambda function: Kernel(function, varying)


def blocks(length: int, block: int) -> int:
    return (length + block - 1) // block


def new_maps(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """[B, C, H, W], channels last."""
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def as_maps(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Dense and channels last, with one copy at most."""
    return x.to(dtype, memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)

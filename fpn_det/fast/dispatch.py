"""Which kernels serve a tensor. Each set is imported at its first use, so neither needs the other's compiler."""

from functools import cache

import torch
from torch import Tensor

from fpn_det.fast.cpu import support as cpu
from fpn_det.fast.gpu import support as gpu
from fpn_det.fast.kernels import TORCH, Kernels


def kernels_for(tensor: Tensor, always_float32: bool = False) -> Kernels:
    """`always_float32` marks work, as on boxes, that the model's precision has no part in."""
    # A fake or traced tensor has no memory to hand over.
    if type(tensor) is not Tensor or not tensor.numel() or torch.compiler.is_compiling():
        return TORCH
    if gpu.runs_on(tensor.device):
        return _gpu_kernels() if gpu.kernels_suit(tensor, always_float32) else TORCH
    return _cpu_kernels() if tensor.is_cpu and cpu.kernels_suit(tensor) else TORCH


@cache
def _cpu_kernels() -> Kernels:
    from fpn_det.fast.cpu.kernels import CpuKernels

    return CpuKernels()


@cache
def _gpu_kernels() -> Kernels:
    from fpn_det.fast.gpu.kernels import GpuKernels

    return GpuKernels()

"""What a precision's name means on each device."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from fpn_det.fast.accelerate import is_accelerated
from fpn_det.fast.cpu import support as cpu
from fpn_det.fast.gpu import support as gpu

AUTO_ON_CPU = torch.bfloat16  # what `auto` means in training, where the CPU kernels have it


def has_bfloat16_kernels(model: nn.Module, device: torch.device) -> bool:
    return device.type == "cpu" and not gpu.runs_on(device) and is_accelerated(model) and cpu.has_bfloat16()


def pick_precision(name: str, device: torch.device, bfloat16_kernels: bool = False) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return AUTO_ON_CPU if bfloat16_kernels else torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def computing_in(precision: torch.dtype, device: torch.device, bfloat16_kernels: bool) -> AbstractContextManager[Any]:
    """For a forward pass in this thread. Autocast would turn the CPU kernels off, so they do their own rounding."""
    if precision == torch.bfloat16 and bfloat16_kernels:
        return cpu.in_bfloat16()
    return torch.autocast(device.type, precision, precision != torch.float32, cache_enabled=False)

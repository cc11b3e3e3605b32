"""Where the CPU kernels are used."""

import platform
import sys

import torch
from torch import Tensor

from fpn_det.fast.cpu import host
from fpn_det.fast.cpu.jit import IN_PARALLEL

# Only where they were measured. Elsewhere the library's kernels may well be the faster ones.
ENABLED = sys.platform == "linux" and platform.machine() == "x86_64" and host.has("avx2") and bool(IN_PARALLEL)


def kernels_suit(tensor: Tensor) -> bool:
    return (
        ENABLED
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and type(tensor) is Tensor  # a fake or traced tensor has no memory to hand over
        and tensor.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )

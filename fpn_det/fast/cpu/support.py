"""Where the CPU kernels are used."""

import platform
import sys
from functools import cache

import torch
from torch import Tensor


@cache
def is_enabled() -> bool:
    """Only where they were measured. Elsewhere the library's kernels may well be the faster ones."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return False
    from fpn_det.fast.cpu import host, jit  # these load LLVM, which a GPU does without

    return host.has("avx2") and bool(jit.IN_PARALLEL)


def kernels_suit(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu") and is_enabled()

"""Where the CPU kernels are used."""

import logging
import platform
import sys
from functools import cache

import torch
from torch import Tensor

from fpn_det.errors import in_brief

log = logging.getLogger(__name__)

_failures: list[str] = []


@cache
def is_enabled() -> bool:
    """Only where they were measured. Elsewhere the library's kernels may well be the faster ones."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return False
    try:
        from fpn_det.fast.cpu import host, jit  # these load LLVM, which a GPU does without
    except (ImportError, OSError) as error:
        give_up(f"llvmlite cannot be loaded ({in_brief(error)})")
        return False
    return host.has("avx2") and bool(jit.IN_PARALLEL)


def kernels_suit(tensor: Tensor) -> bool:
    exact = tensor.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    return exact and is_enabled() and not _failures


def give_up(reason: str) -> None:
    """Use torch's own operators for the rest of this process."""
    if not _failures:
        log.warning(f"Using torch's own operators, which is slower: {reason}.")
    _failures.append(reason)

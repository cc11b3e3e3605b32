"""Where the CPU kernels are used."""

import logging
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from fpn_det.errors import in_brief

log = logging.getLogger(__name__)

_failures: list[str] = []
_bfloat16 = ContextVar("bfloat16", default=False)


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


@cache
def has_bfloat16() -> bool:
    """Whether the processor multiplies pairs of bfloat16, and of 16-bit integers."""
    if not is_enabled():
        return False
    from fpn_det.fast.cpu import host

    return host.has("avx512bf16") and host.has("avx512vnni")


@contextmanager
def in_bfloat16() -> Iterator[None]:
    """Layers that this thread runs meanwhile round their operands to 16 bits, and so do their backward passes."""
    token = _bfloat16.set(True)
    try:
        yield
    finally:
        _bfloat16.reset(token)


def rounds(tensor: Tensor) -> bool:
    return _bfloat16.get() and tensor.dtype == torch.float32


def kernels_suit(tensor: Tensor) -> bool:
    exact = tensor.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    return exact and is_enabled() and not _failures


def give_up(reason: str) -> None:
    """Use torch's own operators for the rest of this process."""
    if not _failures:
        log.warning(f"Using torch's own operators, which is slower: {reason}.")
    _failures.append(reason)

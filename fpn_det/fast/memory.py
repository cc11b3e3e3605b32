"""Keeping freed memory in a process of our own, and handing it back in another's. Nothing here imports torch."""

import ctypes
import platform
import sys

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, which then faults it in again, page by page.

    It cannot be undone, so it is for the commands alone.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def release_pool() -> None:
    """The CPU kernels keep memory from one step to the next, which is of no use once the work is done."""
    if pool := sys.modules.get("fpn_det.fast.cpu.pool"):
        pool.trim()

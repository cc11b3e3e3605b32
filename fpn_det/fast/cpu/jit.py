"""Run a compiled function over a grid of tasks, on torch's own threads.

Numba's `prange` starts a second pool of threads, and two pools that spin while they wait halve each other's speed.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fpn_det.errors import in_brief
from fpn_det.fast.cpu.store import Kind, load_or_compile
from fpn_det.fast.cpu.support import give_up
from fpn_det.fast.kernels import KernelError

Numbers = NDArray[Any]  # a tensor, as a kernel sees it

# GOMP_parallel(worker, job, threads, flags) of the OpenMP runtime that torch is linked to
IN_PARALLEL: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if IN_PARALLEL:
    IN_PARALLEL.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    IN_PARALLEL.restype = None


class Kernel:
    """`kernel(tasks, *arguments)` calls `function(task, thread, *arguments)` for each task, in any order.

    The arguments are tensors and Python numbers. The function is compiled once for their kinds, whatever the strides,
    and kept on disk. It may not allocate: give it scratch space with one part for each thread.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.workers: dict[tuple[Kind, ...], tuple[int, struct.Struct]] = {}

    def __call__(self, tasks: int, *arguments: Any) -> None:
        job: list[Any] = [0, 0, tasks]  # as `compiler` lays it out
        kinds: list[Kind] = []
        for value in arguments:
            if not isinstance(value, Tensor):
                kinds.append(type(value))
                job.append(value)
            elif value.is_cpu:
                kinds.append((value.dtype, value.ndim))
                job += value.data_ptr(), *value.shape, *value.stride()
            else:
                raise TypeError(f"a CPU kernel was given a tensor on {value.device}")
        if (key := tuple(kinds)) not in self.workers:
            layout = struct.Struct("".join("d" if isinstance(word, float) else "q" for word in job))
            try:
                self.workers[key] = load_or_compile(self.function, key), layout
            except Exception as error:  # Numba may be missing, or not suit this NumPy
                give_up(reason := f"Numba cannot compile the kernels ({in_brief(error)})")
                raise KernelError(reason) from error
        worker, layout = self.workers[key]
        IN_PARALLEL(worker, ctypes.create_string_buffer(layout.pack(*job)), min(tasks, torch.get_num_threads()) or 1, 0)


def scratch(dtype: torch.dtype, *shape: int) -> Tensor:
    """Space for the length of one kernel's call. The same caller gets the same space for the same shape."""
    return _scratch(threading.get_ident(), dtype, shape)


@functools.lru_cache(maxsize=64)
def _scratch(caller: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")

"""Run a Numba function over a grid of tasks, on torch's own threads.

Numba's `prange` starts a second pool of threads, and two pools that spin while they wait halve each other's speed.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from fpn_det.fast.cpu.store import load_or_compile

Numbers = NDArray[Any]  # a tensor, as a kernel sees it


class Kernel:
    """`kernel(tasks, *arguments)` calls `function(task, thread, *arguments)` for each task, in any order.

    The function is compiled once for each dtype of its first tensor, whatever the strides,
    and kept on disk. It may not allocate: give it scratch space with one part for each thread.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.launchers: dict[torch.dtype, Callable[..., None]] = {}
        self.compiled: list[Any] = []  # keeps the machine code alive

    def __call__(self, tasks: int, first: Tensor, *rest: Any) -> None:
        arguments = tuple(
            value.numpy(force=value.requires_grad) if isinstance(value, Tensor) else value for value in (first, *rest)
        )
        if first.dtype not in self.launchers:
            self.launchers[first.dtype] = self._compile(arguments)
        self.launchers[first.dtype](max(min(tasks, torch.get_num_threads()), 1), tasks, arguments)

    def _compile(self, arguments: tuple[Any, ...]) -> Callable[..., None]:
        kinds = [numba.typeof(a).copy(layout="A") if isinstance(a, np.ndarray) else numba.typeof(a) for a in arguments]
        # Without Numba's runtime there are no reference counts for the threads to contend over.
        body = load_or_compile(self.function, (numba.intp, numba.intp, *kinds), error_model="numpy", _nrt=False)
        launch = load_or_compile(_launch, (*[numba.intp] * 4, numba.types.Tuple(kinds)), nogil=True)
        self.compiled += body, launch
        address = body.library.get_pointer_to_function(body.fndesc.llvm_func_name)
        return functools.partial(launch.entry_point, openmp_entry(), address)


def openmp_entry() -> int:
    """The address of GOMP_parallel in the OpenMP runtime that torch is linked to, or 0."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(entry or 0, ctypes.c_void_p).value or 0


def _launch(openmp: int, body: int, threads: int, tasks: int, arguments: tuple[Any, ...]) -> None:
    _in_parallel(openmp, threads, (body, tasks, arguments))


@intrinsic
def _in_parallel(_: Any, *kinds: Any) -> Any:
    """Emit `worker(shared)`, which takes tasks off a counter until none is left, and hand it to OpenMP."""
    job_kind, word = kinds[2], ir.IntType(32)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
        openmp, threads, job = cgutils.unpack_tuple(builder, packed[0])
        zero, one = cgutils.intp_t(0), cgutils.intp_t(1)
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [zero, zero, job]))

        worker = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "worker")
        worker.linkage = "internal"
        start, check, run, end = (worker.append_basic_block() for _ in range(4))
        inner = ir.IRBuilder(start)
        next_thread, next_task, job_slot = (cgutils.gep_inbounds(inner, worker.args[0], 0, i) for i in range(3))
        body, tasks, arguments = cgutils.unpack_tuple(inner, inner.load(job_slot), 3)
        thread = inner.atomic_rmw("add", next_thread, one, "monotonic")
        inner.branch(check)
        inner.position_at_end(check)
        task = inner.atomic_rmw("add", next_task, one, "monotonic")
        inner.cbranch(inner.icmp_signed("<", task, tasks), run, end)
        inner.position_at_end(run)
        body_kinds = [numba.intp, numba.intp, *job_kind[2]]
        function = inner.inttoptr(body, context.call_conv.get_function_type(numba.none, body_kinds).as_pointer())
        values = [task, thread, *cgutils.unpack_tuple(inner, arguments, len(job_kind[2]))]
        context.call_conv.call_function(inner, function, numba.none, body_kinds, values)
        inner.branch(check)
        ir.IRBuilder(end).ret_void()

        entry = ir.FunctionType(ir.VoidType(), [worker.type, shared.type, word, word]).as_pointer()
        builder.call(builder.inttoptr(openmp, entry), [worker, shared, builder.trunc(threads, word), word(0)])
        return context.get_dummy_value()

    return numba.void(numba.types.StarArgTuple.from_types(kinds)), emit

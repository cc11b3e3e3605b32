"""From a kernel in Python to an object file, by Numba.

The file exports `worker(job)`, which each thread runs. A job is 64-bit words: the next thread's number, the next task,
the number of tasks, and then the arguments. A tensor is its address, its shape and its strides.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import count
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fpn_det.fast.cpu import host
from fpn_det.fast.cpu.simd import WORD, Array, Value

SCALARS = {bool: types.boolean, int: types.int64, float: types.float64}


def compile_worker(function: Callable[..., None], kinds: tuple[Any, ...]) -> bytes:
    signature: Any = (types.intp, types.intp, *map(_numba_type, kinds))
    # Without Numba's runtime there are no reference counts for the threads to contend over.
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    body = numba.njit(signature, error_model="numpy", **options)(_with_helpers(function)).overloads[signature]
    module = llvm.parse_assembly(body.library.get_llvm_str())
    module.link_in(llvm.parse_assembly(str(_worker(body.target_context, body.fndesc.llvm_func_name, signature))))
    return host.target_machine().emit_object(module)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, type):
        return SCALARS[kind]
    dtype, dimensions = kind
    return types.Array(getattr(types, str(dtype).removeprefix("torch.")), dimensions, "A")


def _with_helpers(function: Any) -> Any:
    """A copy of `function` that sees the Python functions of its module in their compiled form."""
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    helpers = {name: _helper(value) for name, value in used.items() if isinstance(value, FunctionType)}
    return FunctionType(function.__code__, function.__globals__ | helpers)


@functools.cache
def _helper(function: Any) -> Any:
    if not getattr(function, "is_unrolled", False):
        return numba.njit(inline="always", error_model="numpy")(_with_helpers(function))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
        def stand_in(kind: Any, raw: Any) -> Any:
            if hasattr(kind, "types"):  # a tuple
                return tuple(map(stand_in, kind.types, cgutils.unpack_tuple(builder, raw)))
            if not isinstance(kind, types.Array):
                return Value(builder, raw)
            array = context.make_array(kind)(context, builder, raw)
            shape, strides = (cgutils.unpack_tuple(builder, part) for part in (array.shape, array.strides))
            dtype = getattr(torch, str(kind.dtype))
            return Array(builder, array.data, dtype, context.get_data_type(kind.dtype), shape, strides)

        condition = function(*stand_in(signature.args[0], packed[0]))
        return cgutils.false_bit if condition is None else condition.raw

    def typing(_: Any, *kinds: Any) -> Any:
        return types.boolean(types.StarArgTuple.from_types(kinds)), emit

    return intrinsic(typing)


def _worker(context: Any, name: str, signature: tuple[Any, ...]) -> ir.Module:
    """Take tasks off the job's counter until none is left, and call the function `name` for each."""
    module = context.create_module("worker")
    body = ir.Function(module, context.call_conv.get_function_type(types.none, signature), name)
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD.as_pointer()]), "worker")
    start, check, run, end = (worker.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(start)
    words = (builder.gep(worker.args[0], [WORD(place)]) for place in count())
    next_thread = next(words)
    next_task = next(words)
    tasks = builder.load(next(words))
    arguments = [_argument(context, builder, kind, words) for kind in signature[2:]]
    thread = builder.atomic_rmw("add", next_thread, WORD(1), "monotonic")
    builder.branch(check)
    builder.position_at_end(check)
    task = builder.atomic_rmw("add", next_task, WORD(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task, tasks), run, end)
    builder.position_at_end(run)
    context.call_conv.call_function(builder, body, types.none, signature, [task, thread, *arguments])
    builder.branch(check)
    ir.IRBuilder(end).ret_void()
    return module


def _argument(context: Any, builder: ir.IRBuilder, kind: Any, words: Iterator[Any]) -> Any:
    if not isinstance(kind, types.Array):
        return context.unpack_value(
            builder, kind, builder.bitcast(next(words), context.get_data_type(kind).as_pointer())
        )
    item = context.get_data_type(kind.dtype)
    array = context.make_array(kind)(context, builder)
    size = WORD(context.get_abi_sizeof(item))
    data = builder.inttoptr(builder.load(next(words)), item.as_pointer())
    shape = [builder.load(next(words)) for _ in range(kind.ndim)]
    strides = [builder.mul(builder.load(next(words)), size) for _ in range(kind.ndim)]
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()

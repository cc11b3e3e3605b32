"""What follows a product or a convolution, done in the pass that writes its result."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpn_det.fast.cpu.jit import Kernel, Numbers
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Index, Value, unrolled

TASK_ROWS = 64

EpilogueParts = tuple[Array, Array, Array, Value]  # an `Epilogue` in vector code


class Epilogue(NamedTuple):
    """relu(scale * result + bias + addend), with one scale and one bias for each place on the last axis."""

    scale: Tensor | None = None
    bias: Tensor | None = None
    addend: Tensor | None = None
    relu: bool = False

    def filled(self, out: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
        """With neutral values for what is absent, which spares the kernels their branches."""
        return (
            constant(1, out.shape[-1:], out.dtype) if self.scale is None else self.scale,
            constant(0, out.shape[-1:], out.dtype) if self.bias is None else self.bias,
            constant(0, out.shape, out.dtype) if self.addend is None else self.addend.view(out.shape),
            self.relu,
        )


@functools.lru_cache(maxsize=1024)
def constant(value: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """One dense row, repeated."""
    return torch.full(shape[-1:], value, dtype=dtype, device="cpu").expand(shape)


def finish(result: Value, epilogue: EpilogueParts, place: Index) -> Value:
    scale, bias, addend, relu = epilogue
    return (result * scale[place[-1:]] + bias[place[-1:]] + addend[place]).rectified(relu)


def pass_back(dy: Tensor, y: Tensor | None, scale: Tensor | None, dsum: Tensor | None) -> Tensor:
    """The gradient of an epilogue's result, from that of its [rows, C] output. `y` is that output, if it was rectified.

    `dsum`, if given, receives the gradient of the addend.
    """
    dresult = empty(dy, *dy.shape)
    scale = constant(1, dy.shape[1:], dy.dtype) if scale is None else scale
    gate = constant(1, dy.shape, dy.dtype) if y is None else y
    _gate(math.ceil(dy.shape[0] / TASK_ROWS), dy, gate, scale, dresult if dsum is None else dsum, dresult)
    return dresult


@Kernel
def _gate(task: int, thread: int, dy: Numbers, y: Numbers, scale: Numbers, dsum: Numbers, dresult: Numbers) -> None:
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(dy))):
        for c in range(0, dy.shape[1], VECTOR_BYTES // dy.itemsize):
            _gate_vector(dy, y, scale, dsum, dresult, row, c)


@unrolled
def _gate_vector(dy: Array, y: Array, scale: Array, dsum: Array, dresult: Array, row: Value, c: Value) -> None:
    passed = dy[row, c].zero_where_zero(y[row, c])
    dsum[row, c] = passed  # first, since the two may be one array
    dresult[row, c] = passed * scale[c,]

"""GELU of a sum with a bias, in float32. Each direction is one pass over the widest map of the block."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.jit import Kernel, Numbers
from fpn_det.fast.cpu.ops.convnext.vectors import below, exp2, polynomial, reciprocal
from fpn_det.fast.cpu.ops.epilogue import TASK_ROWS
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Value, unrolled
from fpn_det.fast.layout import rows

# The normal distribution's tail, to within 7.5e-8 (Abramowitz and Stegun, 26.2.17).
SPREAD = 0.2316419
TAIL = 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429
FARTHEST = 6.5  # the tail is far below float32's rounding here, and smaller numbers would turn subnormal, and slow


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, bias)
        return gelu(x, bias, empty(x, *x.shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = ctx.saved_tensors
        dx = empty(x, *x.shape)
        sums = x.new_zeros(math.ceil(len(rows(x)) / TASK_ROWS), len(bias))
        _backward(len(sums), rows(x), bias, rows(dy.contiguous()), rows(dx), sums)
        return dx, sums.sum(0)


def gelu(x: Tensor, bias: Tensor, out: Tensor) -> Tensor:
    """`out` may be `x`."""
    _forward(math.ceil(len(rows(x)) / TASK_ROWS), rows(x), bias, rows(out))
    return out


@Kernel
def _forward(task: int, thread: int, x: Numbers, bias: Numbers, y: Numbers) -> None:
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(x))):
        for c in range(0, x.shape[1], VECTOR_BYTES // x.itemsize):
            _activate(x, bias, y, row, c)


@Kernel
def _backward(task: int, thread: int, x: Numbers, bias: Numbers, dy: Numbers, dx: Numbers, sums: Numbers) -> None:
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(x))):
        for c in range(0, x.shape[1], VECTOR_BYTES // x.itemsize):
            _pass_back(x, bias, dy, dx, sums, task, row, c)


@unrolled
def _activate(x: Array, bias: Array, y: Array, row: Value, c: Value) -> None:
    value = x[row, c] + bias[c,]
    distance, density, ratio = _normal(value)
    y[row, c] = below(value, 0, value.constant(0), value) - distance * density * ratio


@unrolled
def _pass_back(x: Array, bias: Array, dy: Array, dx: Array, sums: Array, task: Value, row: Value, c: Value) -> None:
    value = x[row, c] + bias[c,]
    distance, density, ratio = _normal(value)
    on_the_left = density * (ratio - distance)
    gradient = dy[row, c] * below(value, 0, on_the_left, value.constant(1) - on_the_left)
    dx[row, c] = gradient
    sums[task, c] = sums[task, c] + gradient


def _normal(x: Value) -> tuple[Value, Value, Value]:
    """|x|, the normal density there, and the tail beyond it as a multiple of that density."""
    distance = below(x, 0, x * -1, x)
    distance = below(distance, FARTHEST, distance, x.constant(FARTHEST))
    density = exp2(distance * distance * (-math.log2(math.e) / 2) - math.log2(math.tau) / 2)
    t = reciprocal(distance * SPREAD + 1)
    return distance, density, t * polynomial(t, TAIL)

"""LayerNorm over the last axis. A row stays in the cache, so the backward pass finds its moments again."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.jit import Kernel, Numbers
from fpn_det.fast.cpu.ops.convnext.vectors import reciprocal
from fpn_det.fast.cpu.ops.epilogue import TASK_ROWS
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Register, Value, unrolled
from fpn_det.fast.layout import rows

Width = tuple[Value, Array]  # how many vectors a row has; and [2] constants: one over its length, and epsilon


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        constants = x.new_tensor([1 / len(weight), eps])
        ctx.save_for_backward(x, weight, constants)
        y = empty(x, *x.shape)
        _forward(math.ceil(len(rows(x)) / TASK_ROWS), rows(x), weight, bias, rows(y), constants)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, constants = ctx.saved_tensors
        dx = empty(x, *x.shape)
        sums = x.new_zeros(math.ceil(len(rows(x)) / TASK_ROWS), 2, len(weight))
        _backward(len(sums), rows(x), weight, rows(dy.contiguous()), rows(dx), sums, constants)
        return dx, *sums.sum(0), None


@Kernel
def _forward(task: int, thread: int, x: Numbers, weight: Numbers, bias: Numbers, y: Numbers, numbers: Numbers) -> None:
    width = x.shape[1] * x.itemsize // VECTOR_BYTES, numbers
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(x))):
        _normalise(x, weight, bias, y, row, width)


@Kernel
def _backward(
    task: int, thread: int, x: Numbers, weight: Numbers, dy: Numbers, dx: Numbers, sums: Numbers, numbers: Numbers
) -> None:
    width = x.shape[1] * x.itemsize // VECTOR_BYTES, numbers
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(x))):
        _pass_back(x, weight, dy, dx, sums, task, row, width)


@unrolled
def _normalise(x: Array, weight: Array, bias: Array, y: Array, row: Value, width: Width) -> None:
    mean, scale = _moments(x, row, width)
    with _channels(width) as c:
        y[row, c] = (x[row, c] - mean) * scale * weight[c,] + bias[c,]


@unrolled
def _pass_back(
    x: Array, weight: Array, dy: Array, dx: Array, sums: Array, task: Value, row: Value, width: Width
) -> None:
    mean, scale = _moments(x, row, width)
    shift = _mean(lambda c: dy[row, c] * weight[c,], width)
    stretch = _mean(lambda c: dy[row, c] * weight[c,] * (x[row, c] - mean), width) * scale
    with _channels(width) as c:
        normal = (x[row, c] - mean) * scale
        gradient = dy[row, c]
        dx[row, c] = (gradient * weight[c,] - shift - normal * stretch) * scale
        sums[task, 0, c] = sums[task, 0, c] + gradient * normal
        sums[task, 1, c] = sums[task, 1, c] + gradient


def _moments(x: Array, row: Value, width: Width) -> tuple[Value, Value]:
    """The row's mean, and one over its standard deviation."""
    _, constants = width
    mean = _mean(lambda c: x[row, c], width)
    variance = _mean(lambda c: (x[row, c] - mean) * (x[row, c] - mean), width)
    return mean, reciprocal((variance + constants.element(1).in_every_lane(x.lanes)).sqrt())


def _mean(term: Callable[[Value], Value], width: Width) -> Value:
    _, constants = width
    total = Register(constants)
    with _channels(width) as c:
        total.set(total.get() + term(c))
    return (total.get().over_lanes(Value.__add__) * constants.element(0)).in_every_lane(constants.lanes)


@contextmanager
def _channels(width: Width) -> Iterator[Value]:
    """A run-time loop over the first channel of each vector."""
    vectors, constants = width
    with vectors.times() as index:
        yield index * constants.lanes

"""The end of a residual branch in one pass: its bias, the layer scale, stochastic depth and the sum."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.jit import Kernel, Numbers
from fpn_det.fast.cpu.ops.epilogue import TASK_ROWS
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Value, unrolled
from fpn_det.fast.layout import rows


class AddBranch(torch.autograd.Function):
    """`Kernels.add_branch`, of dense maps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, bias: Tensor, gamma: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(y, bias, gamma, scales)
        out = empty(x, *x.shape)
        _forward(math.ceil(len(rows(x)) / TASK_ROWS), rows(x), rows(y), bias, gamma, scales, rows(out))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        y, bias, gamma, scales = ctx.saved_tensors
        dout = dout.contiguous()
        dy = empty(y, *y.shape)
        sums = y.new_zeros(math.ceil(len(rows(y)) / TASK_ROWS), 2, len(bias))
        _backward(len(sums), rows(dout), rows(y), bias, gamma, scales, rows(dy), sums)
        return dout, dy, *sums.sum(0), None


@Kernel
def _forward(
    task: int, thread: int, x: Numbers, y: Numbers, bias: Numbers, gamma: Numbers, scales: Numbers, out: Numbers
) -> None:
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(y))):
        image = row * len(scales) // len(y)
        for c in range(0, y.shape[1], VECTOR_BYTES // y.itemsize):
            _add(x, (y, bias, gamma, scales), out, image, row, c)


@Kernel
def _backward(
    task: int,
    thread: int,
    dout: Numbers,
    y: Numbers,
    bias: Numbers,
    gamma: Numbers,
    scales: Numbers,
    dy: Numbers,
    sums: Numbers,
) -> None:
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(y))):
        image = row * len(scales) // len(y)
        for c in range(0, y.shape[1], VECTOR_BYTES // y.itemsize):
            _pass_back(dout, (y, bias, gamma, scales), dy, sums, task, image, row, c)


@unrolled
def _add(x: Array, branch: tuple[Array, ...], out: Array, image: Value, row: Value, c: Value) -> None:
    y, bias, gamma, scales = branch
    out[row, c] = x[row, c] + (y[row, c] + bias[c,]) * gamma[c,] * scales.element(image).in_every_lane(y.lanes)


@unrolled
def _pass_back(
    dout: Array, branch: tuple[Array, ...], dy: Array, sums: Array, task: Value, image: Value, row: Value, c: Value
) -> None:
    y, bias, gamma, scales = branch
    passed = dout[row, c] * scales.element(image).in_every_lane(y.lanes)
    gradient = passed * gamma[c,]
    dy[row, c] = gradient
    sums[task, 0, c] = sums[task, 0, c] + gradient
    sums[task, 1, c] = sums[task, 1, c] + passed * (y[row, c] + bias[c,])

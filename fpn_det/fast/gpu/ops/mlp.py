"""What follows each product of ConvNeXt's MLP, in one pass that also sums the gradient of the product's bias."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.gpu.launch import blocks, kernel
from fpn_det.fast.layout import rows

ROWS, COLUMNS = 64, 64


class Gelu(torch.autograd.Function):
    """`Kernels.gelu`, of a dense map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, bias)
        y = torch.empty_like(x)
        _gelu(_grid(x), y, x, bias, None, None, *rows(x).shape, ROWS, COLUMNS)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = ctx.saved_tensors
        dx = torch.empty_like(x)
        sums = bias.new_empty(_grid(x)[0], len(bias))
        _gelu(_grid(x), dx, x, bias, dy.contiguous(), sums, *rows(x).shape, ROWS, COLUMNS)
        return dx, sums.sum(0)


class AddBranch(torch.autograd.Function):
    """`Kernels.add_branch`, of dense maps. The running sum is in float32, as under autocast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, bias: Tensor, gamma: Tensor, scales: Tensor | None) -> Tensor:
        ctx.save_for_backward(y, bias, gamma, scales)
        ctx.constants = len(rows(y)) // len(y), *rows(y).shape, ROWS, COLUMNS
        out = torch.empty_like(x, dtype=torch.float32)
        _add_branch(_grid(y), out, x, y, bias, gamma, scales, None, *ctx.constants)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        y, bias, gamma, scales = ctx.saved_tensors
        dy = torch.empty_like(y)
        sums = bias.new_empty(_grid(y)[0], 2, len(bias))
        _add_branch(_grid(y), dy, dout.contiguous(), y, bias, gamma, scales, sums, *ctx.constants)
        return dout, dy, *sums.sum(0), None


def _grid(x: Tensor) -> tuple[int, int]:
    count, channels = rows(x).shape
    return blocks(count, ROWS), blocks(channels, COLUMNS)


@kernel("count")
def _gelu(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    dy: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the result or, given `dy`, the gradient of `x` and this program's share of that of the bias."""
    program = tl.program_id(0).to(tl.int64)
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = (row < count) & (c < channels)
    value = tl.load(x + row * channels + c, real, 0).to(tl.float32) + tl.load(bias + c, c < channels, 0)
    probability = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    if dy is None:
        result = value * probability
    else:
        density = tl.exp(-0.5 * value * value) * 0.3989422804014327
        result = tl.load(dy + row * channels + c, real, 0).to(tl.float32) * (probability + value * density)
        tl.store(sums + program * channels + c, tl.sum(result, 0)[None, :], c < channels)
    tl.store(out + row * channels + c, result.to(out.dtype.element_ty), real)


@kernel("area", "count")
def _add_branch(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    area: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the result or, given `sums` and its gradient as `x`, the gradients of `y`, `bias` and `gamma`."""
    program = tl.program_id(0).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = (row < count) & (c < channels)
    index = row.to(tl.int64) * channels + c
    value = tl.load(x + index, real, 0).to(tl.float32)
    branch = tl.load(y + index, real, 0).to(tl.float32) + tl.load(bias + c, c < channels, 0)
    gain = tl.load(gamma + c, c < channels, 0)
    scale = 1.0 if scales is None else tl.load(scales + row // area, row < count, 0)
    if sums is None:
        result = value + branch * gain * scale
    else:
        result = value * scale * gain
        tl.store(sums + 2 * program * channels + c, tl.sum(result, 0)[None, :], c < channels)
        tl.store(sums + (2 * program + 1) * channels + c, tl.sum(value * scale * branch, 0)[None, :], c < channels)
    tl.store(out + index, result.to(out.dtype.element_ty), real)

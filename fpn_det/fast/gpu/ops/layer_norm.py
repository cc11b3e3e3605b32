"""LayerNorm over the last axis, straight into the precision of the next product. Autocast's goes through float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.gpu.launch import blocks, kernel
from fpn_det.fast.layout import rows

WIDEST = 4096  # a row must fit in registers
VALUES = 2048  # that a program holds at once
PROGRAM_ROWS = 32


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        columns = triton.next_power_of_2(len(weight))
        at_once = min(max(VALUES // columns, 1), PROGRAM_ROWS)
        ctx.constants = *rows(x).shape, float(eps), PROGRAM_ROWS, at_once, columns
        ctx.save_for_backward(x, weight)
        y = torch.empty_like(x, dtype=dtype)
        _layer_norm((blocks(len(rows(x)), PROGRAM_ROWS),), y, x, weight, bias, None, None, *ctx.constants)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = torch.empty_like(x)
        sums = weight.new_empty(blocks(len(rows(x)), PROGRAM_ROWS), 2, len(weight))
        _layer_norm((len(sums),), dx, x, weight, None, dy.contiguous(), sums, *ctx.constants)
        return dx, *sums.sum(0), None, None


@kernel("count")
def _layer_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dy: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the result or, given `dy`, the gradient of `x` and this program's share of the other two."""
    program = tl.program_id(0).to(tl.int64)
    c = tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + c, c < channels, 0)
    dweight = tl.full((AT_ONCE, COLUMNS), 0, tl.float32)
    dbias = dweight
    for first in range(0, ROWS, AT_ONCE):
        row = program * ROWS + first + tl.arange(0, AT_ONCE)[:, None]
        real = (row < count) & (c < channels)
        index = row * channels + c
        value = tl.load(x + index, real, 0).to(tl.float32)
        centred = tl.where(real, value - tl.sum(value, 1)[:, None] / channels, 0)
        scale = tl.where(row < count, tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / channels + eps), 0)
        normal = centred * scale
        if dy is None:
            result = normal * gain + tl.load(bias + c, c < channels, 0)
        else:
            gradient = tl.load(dy + index, real, 0).to(tl.float32)
            dweight += gradient * normal
            dbias += gradient
            gradient *= gain
            along = tl.sum(gradient, 1)[:, None] + normal * tl.sum(gradient * normal, 1)[:, None]
            result = (gradient - along / channels) * scale
        tl.store(out + index, result.to(out.dtype.element_ty), real)
    if dy is not None:
        tl.store(sums + 2 * program * channels + c, tl.sum(dweight, 0)[None, :], c < channels)
        tl.store(sums + (2 * program + 1) * channels + c, tl.sum(dbias, 0)[None, :], c < channels)

"""A depthwise 7x7 convolution, and its gradients.

A program walks down a strip of the map. Each row that it reads serves seven rows of outputs, which stay in registers.
The compiler is not told that the maps are aligned, so that a thread takes one channel of several pixels, and few taps.
Masks take their scalar conditions through `where`, since Triton's interpreter makes integers of `scalar & block`.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.gpu.launch import as_maps, blocks, kernel, new_maps
from fpn_det.fast.layout import DEPTHWISE_SIDE as SIDE

ROWS, COLUMNS, CHANNELS = 16, 16, 32  # of a strip


class Depthwise(torch.autograd.Function):
    """`x` is channels last, and may be more exact than the result, which is of `dtype`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dy = as_maps(dy, dy.dtype)
        dx = _convolve(dy, weight.flip(2, 3), None, x.dtype) if ctx.needs_input_grad[0] else None
        strips, groups = _grid(x)
        sums = weight.new_empty(strips, SIDE**2 + 1, len(weight))
        _correlate((strips, groups, SIDE), sums, x, dy, *x.shape[1:], ROWS, COLUMNS, CHANNELS, num_warps=4)
        total = sums.sum(0)
        return dx, total[:-1].T.reshape(weight.shape), total[-1], None


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = new_maps(x, *x.shape, dtype=dtype)
    taps = weight.flatten(1).T.contiguous()
    _filter(_grid(x), y, x, taps, bias, *x.shape[1:], ROWS, COLUMNS, CHANNELS, num_warps=2, num_stages=1)
    return y


def _grid(x: Tensor) -> tuple[int, int]:
    count, channels, height, width = x.shape
    return count * blocks(height, ROWS) * blocks(width, COLUMNS), blocks(channels, CHANNELS)


@kernel("y", "x", "taps", "bias", "height", "width")
def _filter(
    y: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    channels: tl.constexpr,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    across = (width + COLUMNS - 1) // COLUMNS
    down = (height + ROWS - 1) // ROWS
    image = tl.program_id(0) // (across * down)
    top = tl.program_id(0) // across % down * ROWS
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    real = c < channels
    # The sum with the number k is that of the output row which this input row reaches through the taps of row k.
    zero = tl.full((COLUMNS, CHANNELS), 0, tl.float32)
    sum0, sum1, sum2, sum3, sum4, sum5, sum6 = zero, zero, zero, zero, zero, zero, zero
    for step in range(tl.minimum(ROWS, height - top) + 6):
        row = top + step - 3
        place = (image * height + row).to(tl.int64) * width * channels + (column * channels + c)
        for tap in tl.static_range(7):
            read = column + (tap - 3)
            inside = tl.where((row >= 0) & (row < height), real & (read >= 0) & (read < width), False)
            value = tl.load(x + place + (tap - 3) * channels, inside, 0).to(tl.float32)
            sum0 += value * tl.load(taps + c + tap * channels, real, 0)
            sum1 += value * tl.load(taps + c + (tap + 7) * channels, real, 0)
            sum2 += value * tl.load(taps + c + (tap + 14) * channels, real, 0)
            sum3 += value * tl.load(taps + c + (tap + 21) * channels, real, 0)
            sum4 += value * tl.load(taps + c + (tap + 28) * channels, real, 0)
            sum5 += value * tl.load(taps + c + (tap + 35) * channels, real, 0)
            sum6 += value * tl.load(taps + c + (tap + 42) * channels, real, 0)
        if bias is not None:
            sum6 += tl.load(bias + c, real, 0)
        is_output = tl.where(step >= 6, real & (column < width), False)
        tl.store(y + place - 3 * width * channels, sum6.to(y.dtype.element_ty), is_output)
        sum0, sum1, sum2, sum3, sum4, sum5, sum6 = zero, sum0, sum1, sum2, sum3, sum4, sum5


@kernel("sums", "x", "dy", "height", "width")
def _correlate(
    sums: tl.tensor,
    x: tl.tensor,
    dy: tl.tensor,
    channels: tl.constexpr,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A strip's share of the gradients of one column of taps, and of the bias."""
    across = (width + COLUMNS - 1) // COLUMNS
    down = (height + ROWS - 1) // ROWS
    image = tl.program_id(0) // (across * down)
    top = tl.program_id(0) // across % down * ROWS
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    real = c < channels
    tap = tl.program_id(2)
    read = column + (tap - 3)
    zero = tl.full((COLUMNS, CHANNELS), 0, tl.float32)
    sum0, sum1, sum2, sum3, sum4, sum5, sum6 = zero, zero, zero, zero, zero, zero, zero
    for_bias = zero
    dy1, dy2, dy3, dy4, dy5, dy6 = zero, zero, zero, zero, zero, zero  # of the rows above `dy0`
    for step in range(tl.minimum(ROWS, height - top) + 6):
        row = top + step - 3
        start = (image * height + row).to(tl.int64) * width * channels
        inside = tl.where((row >= 0) & (row < height), real & (read >= 0) & (read < width), False)
        value = tl.load(x + start + (read * channels + c), inside, 0).to(tl.float32)
        is_output = tl.where((row + 3 < height) & (step < ROWS), real & (column < width), False)
        dy0 = tl.load(dy + start + ((column + 3 * width) * channels + c), is_output, 0).to(tl.float32)
        for_bias += dy0
        sum0 += value * dy0
        sum1 += value * dy1
        sum2 += value * dy2
        sum3 += value * dy3
        sum4 += value * dy4
        sum5 += value * dy5
        sum6 += value * dy6
        dy1, dy2, dy3, dy4, dy5, dy6 = dy0, dy1, dy2, dy3, dy4, dy5
    own = sums + tl.program_id(0).to(tl.int64) * 50 * channels + c
    tl.store(own + tap * channels, tl.sum(sum0, 0)[None, :], real)
    tl.store(own + (tap + 7) * channels, tl.sum(sum1, 0)[None, :], real)
    tl.store(own + (tap + 14) * channels, tl.sum(sum2, 0)[None, :], real)
    tl.store(own + (tap + 21) * channels, tl.sum(sum3, 0)[None, :], real)
    tl.store(own + (tap + 28) * channels, tl.sum(sum4, 0)[None, :], real)
    tl.store(own + (tap + 35) * channels, tl.sum(sum5, 0)[None, :], real)
    tl.store(own + (tap + 42) * channels, tl.sum(sum6, 0)[None, :], real)
    tl.store(own + 49 * channels, tl.sum(for_bias, 0)[None, :], tl.where(tap == 0, real, False))

"""A depthwise 7x7 convolution, and its gradients.

One vector of channels of a tile of pixels is copied with its margin, so that it is dense, stays in the L1 cache and
has its zeros in place. A run of outputs then stays in registers while the filter's rows pass over it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.jit import Kernel, Numbers, scratch
from fpn_det.fast.cpu.ops.epilogue import constant
from fpn_det.fast.cpu.pool import empty, empty_planes
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Register, Value, unrolled
from fpn_det.fast.layout import DEPTHWISE_SIDE as SIDE
from fpn_det.fast.layout import pixels

MARGIN = SIDE // 2
RUN = 8  # neighbours in a row
TILE = 16  # the side of a task's square of pixels; RUN divides it
GROUP = 96  # a task's channels

Pixel = tuple[Value, Value, Value, Value]  # image, row, column and channel


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dy = dy.contiguous(memory_format=torch.channels_last)
        channels = len(weight)
        dx = _convolve(dy, weight.flip(2, 3), constant(0, (channels,), dy.dtype)) if ctx.needs_input_grad[0] else None
        sums = empty(x, _count_tiles(x), SIDE**2 + 1, channels)
        _correlate(len(sums) * math.ceil(channels / GROUP), pixels(x), pixels(dy), sums, _space(x, 2))
        total = sums.sum(0)
        return dx, total[:-1].T.reshape(weight.shape), total[-1]


def _convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = empty_planes(x, *x.shape)
    tasks = _count_tiles(x) * math.ceil(len(weight) / GROUP)
    _filter(tasks, pixels(x), weight.flatten(1).T.contiguous(), bias, pixels(y), _space(x, 1))
    return y


def _count_tiles(x: Tensor) -> int:
    count, _, height, width = x.shape
    return count * math.ceil(height / TILE) * math.ceil(width / TILE)


def _space(x: Tensor, copies: int) -> Tensor:
    side = TILE + 2 * MARGIN
    return scratch(x.dtype, copies * torch.get_num_threads(), side, side, VECTOR_BYTES // x.itemsize)


def _locate(task: int, x: Numbers) -> tuple[int, int, int, int, int]:
    """A task's tile; that tile's image, top and left; and the task's first channel."""
    _, height, width, channels = x.shape
    groups = math.ceil(channels / GROUP)
    across = math.ceil(width / TILE)
    down = math.ceil(height / TILE)
    tile = task // groups
    return tile, tile // (across * down), tile // across % down * TILE, tile % across * TILE, task % groups * GROUP


def _pack(x: Numbers, corner: tuple[int, ...], height: int, width: int, space: Numbers, slot: int) -> None:
    image, top, left, c = corner
    for i in range(height):
        for j in range(width):
            _copy(x, (image, top + i, left + j, c), space, slot, i, j)


@Kernel
def _filter(task: int, thread: int, x: Numbers, taps: Numbers, bias: Numbers, y: Numbers, space: Numbers) -> None:
    _, image, top, left, first = _locate(task, x)
    height = min(TILE, x.shape[1] - top)
    runs = math.ceil(min(TILE, x.shape[2] - left) / RUN)
    for c in range(first, min(first + GROUP, x.shape[3]), VECTOR_BYTES // x.itemsize):
        _pack(x, (image, top - MARGIN, left - MARGIN, c), height + 2 * MARGIN, runs * RUN + 2 * MARGIN, space, thread)
        for i in range(height):
            for j in range(0, runs * RUN, RUN):
                _filter_run(space, thread, i, j, taps, bias, y, (image, top + i, left + j, c))


@Kernel
def _correlate(task: int, thread: int, x: Numbers, dy: Numbers, sums: Numbers, space: Numbers) -> None:
    """Each tile's share of the gradients of the taps, and after them of the bias."""
    tile, image, top, left, first = _locate(task, x)
    height = min(TILE, x.shape[1] - top)
    runs = math.ceil(min(TILE, x.shape[2] - left) / RUN)
    slot = 2 * thread
    for c in range(first, min(first + GROUP, x.shape[3]), VECTOR_BYTES // x.itemsize):
        _pack(x, (image, top - MARGIN, left - MARGIN, c), height + 2 * MARGIN, runs * RUN + 2 * MARGIN, space, slot)
        _pack(dy, (image, top, left, c), height, runs * RUN, space, slot + 1)
        for tap_row in range(SIDE):
            _correlate_row(space, slot, height, runs, tap_row, sums, tile, c)


@unrolled
def _copy(x: Array, pixel: Pixel, space: Array, slot: Value, i: Value, j: Value) -> None:
    """Zeros for a pixel outside the image."""
    image, row, column, c = pixel
    value = Register(x)
    with (row.is_index_of(x.shape[1]) & column.is_index_of(x.shape[2])).when():
        value.set(x[pixel])
        x.prefetch(image, row, column, c + x.lanes)
    space[slot, i, j, 0] = value.get()


@unrolled
def _filter_run(
    space: Array, slot: Value, i: Value, j: Value, taps: Array, bias: Array, y: Array, pixel: Pixel
) -> None:
    image, row, column, c = pixel
    totals = [Register(y) for _ in range(RUN)]
    for place, total in enumerate(totals):
        total.set(bias[c,])
        y.prefetch(image, row, column + place, c + y.lanes)
    with i.constant(SIDE).times() as tap_row:
        inputs = _neighbours(space, slot, i + tap_row, j, RUN + SIDE - 1)
        for tap in range(SIDE):
            weight = taps[tap_row * SIDE + tap, c]
            for total, value in zip(totals, inputs[tap:], strict=False):
                total.set(total.get() + weight * value)
    for place, total in enumerate(totals):
        with (column + place).is_index_of(y.shape[2]).when():
            y[image, row, column + place, c] = total.get()


@unrolled
def _correlate_row(
    space: Array, slot: Value, height: Value, runs: Value, tap_row: Value, sums: Array, tile: Value, c: Value
) -> None:
    """The sum for the bias is the same for every row of taps, and costs less than a pass of its own."""
    totals = [Register(sums) for _ in range(SIDE)]
    for_bias = Register(sums)
    with height.times() as i, runs.times() as run:
        inputs = _neighbours(space, slot, i + tap_row, run * RUN, RUN + SIDE - 1)
        for place, gradient in enumerate(_neighbours(space, slot + 1, i, run * RUN, RUN)):
            for_bias.set(for_bias.get() + gradient)
            for total, value in zip(totals, inputs[place:], strict=False):
                total.set(total.get() + gradient * value)
    for tap, total in enumerate(totals):
        sums[tile, tap_row * SIDE + tap, c] = total.get()
    sums[tile, SIDE**2, c] = for_bias.get()


def _neighbours(space: Array, slot: Value, i: Value, j: Value, count: int) -> list[Value]:
    """Indexed along the dense last axis, so that their distances are constants of the code."""
    return [space[slot, i, j, place * space.lanes] for place in range(count)]

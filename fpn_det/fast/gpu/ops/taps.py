"""Weighted sums of a pyramid's pixels: RoIAlign, and the patches under the RPN's sampled anchors."""

from itertools import chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.gpu.launch import blocks, kernel, new_maps
from fpn_det.fast.gpu.ops.sharing import collected, hand_over, share_of
from fpn_det.fast.taps import Taps, constant

TILE = 8  # pixels a side, in the pyramid's gradient
REGIONS = 512  # that a tile looks at in one go


class SumTaps(torch.autograd.Function):
    """`fast.taps.sum_taps`, of dense channels-last maps and as many bins and taps along both axes."""

    @staticmethod
    def forward(ctx: Any, level: Tensor, rows: Taps, columns: Taps, *pyramid: Tensor) -> Tensor:
        count, regions, bins, taps = rows.pixel.shape
        channels = pyramid[0].shape[1]
        ctx.level = level.contiguous()
        ctx.taps = [part.contiguous() for part in (*rows, *columns)]
        ctx.shapes = [features.shape for features in pyramid]
        ctx.shares = list(map(share_of, pyramid))
        sizes = constant(tuple(chain(*(shape[2:] for shape in ctx.shapes))), level.device)
        sums = pyramid[0].new_empty(count, regions, bins, bins, channels)
        span = min(triton.next_power_of_2(channels), 256)
        grid = count * regions * bins, blocks(channels, span)
        shape = regions, channels, bins, taps, triton.next_power_of_2(bins), span
        _gather(grid, sums, pyramid, sizes, ctx.level, *ctx.taps, *shape)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dsums: Tensor) -> tuple[Tensor | None, ...]:
        rows, _, columns, _ = ctx.taps
        count, regions, bins, taps = rows.shape
        channels = dsums.shape[-1]
        reach = [end for axis in (rows, columns) for end in axis.flatten(2).aminmax(dim=2)]
        bounds = torch.stack([ctx.level, *reach], 1).int()

        earlier = list(map(collected, ctx.shares))
        gradients = tuple(
            new_maps(dsums, *shape) if total is None else total
            for total, shape in zip(earlier, ctx.shapes, strict=True)
        )
        table = []
        tiles = 0
        for total, (_, _, height, width) in zip(earlier, ctx.shapes, strict=True):
            table += [tiles, height, width, int(total is not None)]
            tiles += count * blocks(height, TILE) * blocks(width, TILE)
        span = min(max(triton.next_power_of_2(channels), 16), 128)
        step = 16 if bins <= 4 or dsums.dtype == torch.float32 else 64
        levels = constant(tuple(table), dsums.device)
        shape = (regions, channels, bins, taps, REGIONS, step, span, TILE)
        grid = (tiles * blocks(channels, span),)
        _spread(grid, dsums.contiguous(), gradients, levels, bounds, *ctx.taps, *shape, num_stages=1)
        return None, None, None, *map(hand_over, ctx.shares, gradients)


@triton.jit
def _choose(maps: tl.tuple, level: tl.tensor) -> tl.tensor:
    chosen = maps[0]
    for k in tl.static_range(1, len(maps)):
        chosen = tl.where(level == k, maps[k], chosen)
    return chosen


@kernel("regions")
def _gather(
    sums: tl.tensor,
    pyramid: tl.tuple,
    sizes: tl.tensor,
    levels: tl.tensor,
    ys: tl.tensor,
    y_weights: tl.tensor,
    xs: tl.tensor,
    x_weights: tl.tensor,
    regions: tl.tensor,
    channels: tl.tensor,
    BINS: tl.constexpr,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One row of one region's bins."""
    row = tl.program_id(0).to(tl.int64)
    region = row // BINS
    level = tl.load(levels + region)
    height = tl.load(sizes + 2 * level)
    width = tl.load(sizes + 2 * level + 1)
    image = _choose(pyramid, level) + region // regions * height * width * channels
    column = tl.arange(0, COLUMNS)
    channel = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    real = (column < BINS)[:, None] & (channel < channels)[None, :]
    total = tl.zeros((COLUMNS, SPAN), tl.float32)
    for j in range(TAPS):
        x = tl.load(xs + (region * BINS + column) * TAPS + j, column < BINS, 0)
        x_weight = tl.load(x_weights + (region * BINS + column) * TAPS + j, column < BINS, 0)
        for i in tl.static_range(TAPS):
            y = tl.load(ys + row * TAPS + i)
            y_weight = tl.load(y_weights + row * TAPS + i)
            values = tl.load(image + (y * width + x)[:, None] * channels + channel[None, :], real, 0)
            total += (y_weight * x_weight)[:, None] * values.to(tl.float32)
    there = sums + (row * BINS + column)[:, None] * channels + channel[None, :]
    tl.store(there, total.to(sums.dtype.element_ty), real)


@triton.jit
def _weights(
    pixels: tl.tensor, weights: tl.tensor, bins: tl.tensor, real: tl.tensor, places: tl.tensor, TAPS: tl.constexpr
) -> tl.tensor:
    """[places, bins]: along one axis, how much of each place each bin reads."""
    total = tl.zeros((places.shape[0], bins.shape[0]), tl.float32)
    for tap in tl.static_range(TAPS):
        pixel = tl.load(pixels + bins * TAPS + tap, real, -1).to(tl.int32)
        total += tl.where(pixel[None, :] == places[:, None], tl.load(weights + bins * TAPS + tap, real, 0)[None, :], 0)
    return total


@kernel("regions")
def _spread(
    dsums: tl.tensor,
    gradients: tl.tuple,
    levels: tl.tensor,
    bounds: tl.tensor,
    ys: tl.tensor,
    y_weights: tl.tensor,
    xs: tl.tensor,
    x_weights: tl.tensor,
    regions: tl.tensor,
    channels: tl.tensor,
    BINS: tl.constexpr,
    TAPS: tl.constexpr,
    REGIONS: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of the gradient collects from the regions that touch it, in their order, by small matrix products.

    `levels` holds each level's first tile, height and width, and whether there is a gradient to add to.
    """
    task = tl.num_programs(0) - 1 - tl.program_id(0)  # coarse tiles have the most work, and go first
    spans = tl.cdiv(channels, SPAN)
    tile, channel = task // spans, task % spans * SPAN + tl.arange(0, SPAN)
    level = 0
    for k in tl.static_range(1, len(gradients)):
        level += (tile >= tl.load(levels + 4 * k)).to(tl.int32)
    tile -= tl.load(levels + 4 * level).to(tl.int32)
    height = tl.load(levels + 4 * level + 1).to(tl.int32)
    width = tl.load(levels + 4 * level + 2).to(tl.int32)
    down, across = tl.cdiv(height, TILE), tl.cdiv(width, TILE)
    image = (tile // (down * across)).to(tl.int64)
    top = tile // across % down * TILE
    left = tile % across * TILE
    y = top + tl.arange(0, TILE * TILE) // TILE
    x = left + tl.arange(0, TILE * TILE) % TILE

    total = tl.zeros((TILE * TILE, SPAN), tl.float32)
    touched = 0
    for first in range(0, regions, REGIONS):
        index = first + tl.arange(0, REGIONS)
        own = bounds + image * 5 * regions + index
        exists = index < regions
        touches = tl.load(own, exists, -1) == level
        touches &= (tl.load(own + regions, exists) < top + TILE) & (tl.load(own + 2 * regions, exists) >= top)
        touches &= (tl.load(own + 3 * regions, exists) < left + TILE) & (tl.load(own + 4 * regions, exists) >= left)
        pending = tl.where(touches, index, regions)
        now = tl.min(pending)
        while now < regions:
            region = image * regions + now
            for start in range(0, BINS * BINS, STEP):
                cell = start + tl.arange(0, STEP)
                real = cell < BINS * BINS
                source = dsums + (region * BINS * BINS + cell)[:, None] * channels + channel[None, :]
                values = tl.load(source, real[:, None] & (channel < channels)[None, :], 0)
                by_row = _weights(ys, y_weights, region * BINS + cell // BINS, real, top + tl.arange(0, TILE), TAPS)
                by_column = _weights(xs, x_weights, region * BINS + cell % BINS, real, left + tl.arange(0, TILE), TAPS)
                weights = tl.reshape(by_row[:, None, :] * by_column[None, :, :], (TILE * TILE, STEP))
                total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
            pending = tl.where(pending == now, regions, pending)
            now = tl.min(pending)
            touched = touched + 1

    adds = tl.load(levels + 4 * level + 3) != 0
    there = _choose(gradients, level) + ((image * height + y) * width + x)[:, None] * channels + channel[None, :]
    # Triton's interpreter makes integers of `scalar & block`, and refuses those as a mask.
    inside = ((y < height) & (x < width))[:, None] & (channel < channels)[None, :]
    inside = tl.where((touched > 0) | ~adds, inside, False)
    total += tl.load(there, tl.where(adds, inside, False), 0).to(tl.float32)
    tl.store(there, total.to(dsums.dtype.element_ty), inside)

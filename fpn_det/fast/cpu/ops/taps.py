"""Weighted sums of a pyramid's pixels, read from each level where it lies."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.jit import Kernel, Numbers
from fpn_det.fast.cpu.pool import empty, empty_planes
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Place, Value, channels_per_thread, unrolled
from fpn_det.fast.layout import pixels

TASK_REGIONS = 8


class SumTaps(torch.autograd.Function):
    """`fast.taps.sum_taps` on the CPU. `taps` are the level, the image, the rows and the columns."""

    @staticmethod
    def forward(ctx: Any, taps: tuple[Tensor, ...], *pyramid: Tensor) -> Tensor:
        ctx.taps = taps
        ctx.shapes = [features.shape for features in pyramid]
        _, _, rows, _, columns, _ = taps
        count = len(rows)
        channels = pyramid[0].shape[1]
        sums = empty(pyramid[0], count, rows.shape[1], columns.shape[1], channels).zero_()
        for level, features in enumerate(pyramid):
            _transfer(
                math.ceil(count / TASK_REGIONS), pixels(features), sums, False, TASK_REGIONS, channels, level, *taps
            )
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dsums: Tensor) -> tuple[Tensor | None, ...]:
        dsums, (count, _, _, channels) = dsums.contiguous(), dsums.shape
        span = channels_per_thread(channels)
        gradients = [empty_planes(dsums, *shape).zero_() for shape in ctx.shapes]
        for level, gradient in enumerate(gradients):
            _transfer(math.ceil(channels / span), pixels(gradient), dsums, True, count, span, level, *ctx.taps)
        return None, *gradients


@Kernel
def _transfer(
    task: int,
    thread: int,
    features: Numbers,
    sums: Numbers,
    backward: bool,
    group: int,
    span: int,
    level: int,
    levels: Numbers,
    images: Numbers,
    ys: Numbers,
    y_weights: Numbers,
    xs: Numbers,
    x_weights: Numbers,
) -> None:
    """Add each tapped pixel to its bin or, backward, each bin to its pixels: `span` channels of `group` regions."""
    spans = math.ceil(sums.shape[3] / span)
    first, channel = task // spans * group, task % spans * span
    vectors = min(span, sums.shape[3] - channel) * sums.itemsize // VECTOR_BYTES
    for r in range(first, min(first + group, len(levels))):
        for i in range(ys.shape[1] if levels[r] == level else 0):
            for p in range(ys.shape[2]):
                for j in range(xs.shape[1]):
                    for q in range(xs.shape[2]):
                        weight = y_weights[r, i, p] * x_weights[r, j, q]
                        pixel = (images[r], ys[r, i, p], xs[r, j, q])
                        if weight != 0 and backward:
                            _add(features, pixel, sums, (r, i, j), weight, channel, vectors)
                        elif weight != 0:
                            _add(sums, (r, i, j), features, pixel, weight, channel, vectors)


@unrolled
def _add(to: Array, place: Place, source: Array, start: Place, weight: Value, first: Value, vectors: Value) -> None:
    factor = weight.in_every_lane(to.lanes)
    with vectors.times() as vector:
        channel = first + vector * to.lanes
        to[(*place, channel)] += factor * source[(*start, channel)]

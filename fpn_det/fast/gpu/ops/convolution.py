"""Convolution as a matrix product that applies its epilogue as it writes, and the same epilogue for cuDNN's results."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fpn_det.fast.gpu.launch import blocks, kernel, new_maps

BLOCK = 2048  # values, in a pass without a product


class Epilogue(NamedTuple):
    """relu(result + bias + addend), and zero wherever `gate` is not positive. An addend of half the size is doubled."""

    bias: Tensor | None = None
    addend: Tensor | None = None
    relu: bool = False
    gate: Tensor | None = None

    def arguments(self, y: Tensor) -> tuple[object, ...]:
        halved = self.addend is not None and self.addend.shape != y.shape
        return self.bias, self.addend, self.gate, int(halved), 0.0 if self.relu else -float("inf")


class Tile(NamedTuple):
    pixels: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, so that two tiles can share a core


def convolve(x: Tensor, filters: Tensor, stride: int, epilogue: Epilogue, tile: Tile, back: bool = False) -> Tensor:
    """Square filters of an odd side, padded by half of it. `back` gives the input's gradient, for a stride of 1."""
    count, inputs, height, width = x.shape
    outputs, side = filters.shape[1 if back else 0], filters.shape[2]
    y = new_maps(x, count, outputs, blocks(height, stride), blocks(width, stride))
    pixels = y.numel() // outputs
    grid = (blocks(pixels, tile.pixels) * blocks(outputs, tile.outputs),)
    shape = pixels, height, width, stride, outputs, inputs, side, back, *tile[:3]
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
    _convolve(grid, y, x, filters, *epilogue.arguments(y), *shape, **options)
    return y


def finish_(y: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.relu or any(part is not None for part in (epilogue.bias, epilogue.addend, epilogue.gate)):
        channels = y.shape[1]
        pixels = y.numel() // channels
        span = min(triton.next_power_of_2(channels), 64)
        grid = (blocks(pixels, BLOCK // span) * blocks(channels, span),)
        _finish(grid, y, *epilogue.arguments(y), pixels, y.shape[3], channels, BLOCK // span, span)
    return y


def halve(x: Tensor) -> Tensor:
    """The sum of each 2x2 pixels: the gradient of doubling."""
    count, channels, height, width = x.shape
    y = new_maps(x, count, channels, height // 2, width // 2)
    pixels = y.numel() // channels
    _halve((blocks(pixels, BLOCK // 64), blocks(channels, 64)), y, x, pixels, width // 2, channels, BLOCK // 64, 64)
    return y


@triton.jit
def _write(
    y: tl.tensor,
    total: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    epilogue: tl.tuple,
    bias: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
) -> None:
    """Apply the epilogue to the [pixels m, channels n] of a result, and store them."""
    halved, floor, pixels, width, channels = epilogue
    real = (m < pixels)[:, None] & (n < channels)[None, :]
    here = m.to(tl.int64)[:, None] * channels + n[None, :]
    if bias is not None:
        total += tl.load(bias + n, n < channels, 0).to(tl.float32)[None, :]
    if addend is not None:
        source = m
        if halved:
            source = m // width // 2 * (width // 2) + m % width // 2
        total += tl.load(addend + source.to(tl.int64)[:, None] * channels + n[None, :], real, 0).to(tl.float32)
    total = tl.maximum(total, floor, propagate_nan=tl.PropagateNan.ALL)
    if gate is not None:
        total = tl.where(tl.load(gate + here, real, 0) <= 0, 0, total)
    tl.store(y + here, total.to(y.dtype.element_ty), real)


@kernel("halved", "pixels", "height", "width", "stride")
def _convolve(
    y: tl.tensor,
    x: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    halved: tl.tensor,
    floor: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    SIDE: tl.constexpr,
    BACK: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    spans = tl.cdiv(outputs, OUTPUTS)
    m = tl.program_id(0) // spans * PIXELS + tl.arange(0, PIXELS)
    n = tl.program_id(0) % spans * OUTPUTS + tl.arange(0, OUTPUTS)
    k = tl.arange(0, INPUTS)
    down, across = tl.cdiv(height, stride), tl.cdiv(width, stride)
    row, column = m // across % down * stride, m % across * stride
    centres = x + ((m // (down * across) * height + row).to(tl.int64) * width + column)[:, None] * inputs + k[None, :]
    total = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for step in range(SIDE * SIDE * (inputs // INPUTS)):
        tap, first = step % (SIDE * SIDE), step // (SIDE * SIDE) * INPUTS
        dy, dx = tap // SIDE - SIDE // 2, tap % SIDE - SIDE // 2
        inside = m < pixels
        if SIDE > 1:
            inside &= (row + dy >= 0) & (row + dy < height) & (column + dx >= 0) & (column + dx < width)
        values = tl.load(centres + ((dy * width + dx) * inputs + first), inside[:, None], 0)
        if BACK:
            own = ((first + k + 1)[:, None] * SIDE * SIDE - 1 - tap) * outputs + n[None, :]
        else:
            own = (n[None, :] * SIDE * SIDE + tap) * inputs + (first + k)[:, None]
        total = tl.dot(values, tl.load(filters + own, (n < outputs)[None, :], 0), total, input_precision="tf32x3")
    _write(y, total, m, n, (halved, floor, pixels, across, outputs), bias, addend, gate)


@kernel("halved", "pixels", "width")
def _finish(
    y: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    halved: tl.tensor,
    floor: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    spans = tl.cdiv(channels, SPAN)
    m = tl.program_id(0) // spans * PIXELS + tl.arange(0, PIXELS)
    n = tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    total = tl.load(y + m.to(tl.int64)[:, None] * channels + n[None, :], (m < pixels)[:, None] & (n < channels), 0)
    _write(y, total.to(tl.float32), m, n, (halved, floor, pixels, width, channels), bias, addend, gate)


@kernel("pixels", "width")
def _halve(
    y: tl.tensor,
    x: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    m = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    n = (tl.program_id(1) * SPAN + tl.arange(0, SPAN))[None, :]
    real = (m < pixels) & (n < channels)
    corner = x + ((m // width).to(tl.int64) * 4 * width + m % width * 2) * channels + n
    total = tl.zeros((PIXELS, SPAN), tl.float32)
    for i in tl.static_range(4):
        total += tl.load(corner + (i // 2 * 2 * width + i % 2) * channels, real, 0).to(tl.float32)
    tl.store(y + m.to(tl.int64) * channels + n, total.to(y.dtype.element_ty), real)

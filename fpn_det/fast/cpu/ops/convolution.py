"""Convolution on the CPU: the algorithms, and the choice of one from the shapes.

An algorithm works on dense [B, H, W, C] images and [out, rows, columns, in] weights, and writes into given tensors.
`backward` takes `x` to write `dweight`, and the prepared `filters` to write `dx`. Either pair may be None.
The filters are the forward product's right operand, which `forward` also takes packed.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fpn_det.fast.cpu.ops.epilogue import Epilogue
from fpn_det.fast.cpu.ops.formats import Format
from fpn_det.fast.cpu.ops.matmul import Packed, matmul
from fpn_det.fast.cpu.ops.tiles import INPUT, TILE_SIDES, list_tiles, to_pixels, to_points
from fpn_det.fast.cpu.ops.winograd import Winograd
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.derived import Convolution
from fpn_det.fast.layout import MULTIPLE, pixels, rows

# The costs of moving data, in multiplications that would take as long.
READ_COST = 25  # for each weight that is read
TRANSFORM_COST = 35  # for each transformed weight that has to be made first
PIXEL_COST = 40  # for each transformed input or output
ROUNDED_COST = 0.6  # of a multiplication in 16 bits


@dataclass(frozen=True)
class Pointwise:
    """A 1x1 convolution, or a linear layer, is one matrix product."""

    stride: int = 1
    format: Format = Format.EXACT

    def prepare(self, weight: Tensor) -> Tensor:
        return rows(weight).T

    def forward(self, x: Tensor, filters: Tensor | Packed, y: Tensor, epilogue: Epilogue) -> None:
        matmul(rows(self._read(x)), filters, self.format, epilogue, rows(y))

    def backward(self, dy: Tensor, x: Any, dweight: Tensor | None, filters: Any, dx: Tensor | None) -> None:
        if dweight is not None:
            matmul(rows(dy).T, rows(self._read(x)), self.format, out=rows(dweight))
        if dx is not None and self.stride == 1:
            matmul(rows(dy), filters.T, self.format, out=rows(dx))
        elif dx is not None:
            dread = matmul(rows(dy), filters.T, self.format)
            dx.zero_()[:, :: self.stride, :: self.stride].copy_(dread.view(*dy.shape[:3], -1))

    def _read(self, x: Tensor) -> Tensor:
        if self.stride == 1:
            return x
        read = x[:, :: self.stride, :: self.stride]
        return empty(x, *read.shape).copy_(read)


@dataclass(frozen=True)
class Direct:
    """A 3x3 convolution as one matrix product with all of its patches."""

    stride: int
    format: Format = Format.EXACT

    def prepare(self, weight: Tensor) -> Tensor:
        return weight.flatten(1).T

    def forward(self, x: Tensor, filters: Tensor | Packed, y: Tensor, epilogue: Epilogue) -> None:
        matmul(self._patches(x).flatten(1), filters, self.format, epilogue, rows(y))

    def backward(self, dy: Tensor, x: Any, dweight: Tensor | None, filters: Any, dx: Tensor | None) -> None:
        if dweight is not None:
            matmul(rows(dy).T, self._patches(x).flatten(1), self.format, out=dweight.flatten(1))
        if dx is not None:
            dpatches = matmul(rows(dy), filters.T, self.format).view(-1, 9, dx.shape[3])
            centres = list_tiles(*dx.shape[:3], self.stride)
            to_pixels(1, INPUT, dpatches.transpose(0, 1), centres, dx.zero_(), Epilogue(addend=dx))

    def _patches(self, x: Tensor) -> Tensor:
        """-> [outputs, 9, C]"""
        centres = list_tiles(*x.shape[:3], self.stride)
        patches = empty(x, len(centres), 9, x.shape[3])
        to_points(1, INPUT, x, centres, patches.transpose(0, 1))
        return patches


Algorithm = Pointwise | Direct | Winograd


def choose(layer: Convolution, shape: torch.Size, rounds: bool) -> Algorithm | None:
    """The cheapest algorithm for an input of this shape, or None to leave the layer to the library.

    With `rounds`, its operands have 16 bits. Winograd's transforms magnify the rounding, too much for bfloat16's 8
    digits, so there they are integers.
    """
    outputs, inputs = layer.weight.shape[:2]
    if inputs % MULTIPLE or outputs % MULTIPLE or layer.groups > 1 or layer.dilation != (1, 1):
        return None
    direct = Format.BFLOAT16 if rounds else Format.EXACT
    geometry = layer.weight.shape[2:], layer.padding, layer.stride
    if geometry in (((1, 1), (0, 0), (1, 1)), ((1, 1), (0, 0), (2, 2))):
        return Pointwise(layer.stride[0], direct)
    if geometry == ((3, 3), (1, 1), (2, 2)):
        return Direct(2, direct)
    if geometry != ((3, 3), (1, 1), (1, 1)):
        return None
    count, _, height, width = shape
    per_tile = (ROUNDED_COST if rounds else 1) + PIXEL_COST * (1 / inputs + 1 / outputs)
    costs: dict[Algorithm, float] = {Direct(1, direct): 9 * (count * height * width * per_tile + READ_COST)}
    for side in TILE_SIDES:
        tiles = count * math.ceil(height / side) * math.ceil(width / side)
        winograd = Winograd(side, Format.INT16 if rounds else Format.EXACT)
        costs[winograd] = (side + 2) ** 2 * (tiles * per_tile + READ_COST + layer.is_training * TRANSFORM_COST)
    return min(costs, key=costs.__getitem__)


def prepare(algorithm: Algorithm, weight: Tensor) -> Tensor:
    return algorithm.prepare(pixels(weight.detach()))

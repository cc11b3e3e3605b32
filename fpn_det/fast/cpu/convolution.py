"""Convolution on the CPU: the choice of an algorithm from the shapes, and its gradient.

An algorithm works on dense [B, H, W, C] images and [out, rows, columns, in] weights, and writes into given tensors.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.ending import Ending, pass_back
from fpn_det.fast.cpu.layout import empty_planes, pixels
from fpn_det.fast.cpu.matmul import matmul
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import MULTIPLE
from fpn_det.fast.cpu.tiles import INPUT, TILE_SIDES, list_tiles, to_pixels, to_points
from fpn_det.fast.cpu.winograd import Winograd

# The costs of moving data, in multiplications that would take as long.
READ_COST = 25  # for each weight that is read
TRANSFORM_COST = 35  # for each transformed weight that has to be made first
PIXEL_COST = 40  # for each transformed input or output


@dataclass(frozen=True)
class Pointwise:
    """A 1x1 convolution, or a linear layer, is one matrix product."""

    stride: int = 1

    def prepare(self, weight: Tensor) -> Tensor:
        return _rows(weight)

    def forward(self, x: Tensor, filters: Tensor, y: Tensor, ending: Ending) -> None:
        matmul(_rows(self._read(x)), filters.T, ending, _rows(y))

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None, dweight: Tensor) -> None:
        matmul(_rows(dy).T, _rows(self._read(x)), out=_rows(dweight))
        if dx is not None and self.stride == 1:
            matmul(_rows(dy), _rows(weight), out=_rows(dx))
        elif dx is not None:
            self._read(dx.zero_()).copy_(matmul(_rows(dy), _rows(weight)).view(*dy.shape[:3], -1))

    def _read(self, x: Tensor) -> Tensor:
        return x if self.stride == 1 else x[:, :: self.stride, :: self.stride]


@dataclass(frozen=True)
class Direct:
    """A 3x3 convolution as one matrix product with all of its patches."""

    stride: int

    def prepare(self, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def forward(self, x: Tensor, filters: Tensor, y: Tensor, ending: Ending) -> None:
        matmul(self._patches(x).flatten(1), filters.T, ending, _rows(y))

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None, dweight: Tensor) -> None:
        patches = self._patches(x)
        matmul(_rows(dy).T, patches.flatten(1), out=dweight.flatten(1))
        if dx is not None:
            matmul(_rows(dy), weight.flatten(1), out=patches.flatten(1))
            centres = list_tiles(*x.shape[:3], self.stride)
            to_pixels(1, INPUT, patches.transpose(0, 1), centres, dx.zero_(), Ending(addend=dx))

    def _patches(self, x: Tensor) -> Tensor:
        """-> [outputs, 9, C]"""
        centres = list_tiles(*x.shape[:3], self.stride)
        patches = empty(x, len(centres), 9, x.shape[3])
        to_points(1, INPUT, x, centres, patches.transpose(0, 1))
        return patches


Algorithm = Pointwise | Direct | Winograd


def choose(layer: nn.Conv2d, shape: torch.Size, training: bool) -> Algorithm | None:
    """The cheapest algorithm for an input of this shape, or None to leave the layer to the library."""
    if layer.in_channels % MULTIPLE or layer.out_channels % MULTIPLE or layer.groups > 1 or layer.dilation != (1, 1):
        return None
    geometry = layer.kernel_size, layer.padding, layer.stride
    if geometry in (((1, 1), (0, 0), (1, 1)), ((1, 1), (0, 0), (2, 2))):
        return Pointwise(layer.stride[0])
    if geometry == ((3, 3), (1, 1), (2, 2)):
        return Direct(2)
    if geometry != ((3, 3), (1, 1), (1, 1)):
        return None
    count, _, height, width = shape
    per_tile = 1 + PIXEL_COST * (1 / layer.in_channels + 1 / layer.out_channels)
    costs: dict[Algorithm, float] = {Direct(1): 9 * (count * height * width * per_tile + READ_COST)}
    for side in TILE_SIDES:
        tiles = count * -(-height // side) * -(-width // side)
        costs[Winograd(side)] = (side + 2) ** 2 * (tiles * per_tile + READ_COST + training * TRANSFORM_COST)
    return min(costs, key=costs.__getitem__)


class Convolve(torch.autograd.Function):
    """relu(scale * conv2d(x, weight) + bias + addend), where the [out] `scale` has no gradient.

    `filters` is `prepare(algorithm, weight)`. It can be several times the size of the weights and is quick to make, so
    the backward pass makes it again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
        scale: Tensor | None,
        relu: bool,
        algorithm: Algorithm,
        filters: Tensor,
    ) -> Tensor:
        y = empty_planes(x, x.shape[0], weight.shape[0], *(-(-side // algorithm.stride) for side in x.shape[2:]))
        ending = Ending(scale, bias, None if addend is None else pixels(addend), relu)
        algorithm.forward(pixels(x), filters, pixels(y), ending)
        ctx.algorithm = algorithm
        ctx.save_for_backward(x, weight, scale, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, y = ctx.saved_tensors
        need_dx, _, need_dbias, need_daddend, *_ = ctx.needs_input_grad
        dresult, dsum = pixels(dy), dy  # the gradients of the convolution itself, and of all that ReLU sees
        if y is not None and (need_dbias or need_daddend):
            dsum = empty_planes(dy, *dy.shape)
        if y is not None or scale is not None:
            gate, into = None if y is None else _rows(pixels(y)), None if dsum is dy else _rows(pixels(dsum))
            dresult = pass_back(_rows(dresult), gate, scale, into).view(dresult.shape)
        dx, dweight = empty_planes(x, *x.shape) if need_dx else None, empty_planes(x, *weight.shape)
        ctx.algorithm.backward(dresult, pixels(x), pixels(weight), None if dx is None else pixels(dx), pixels(dweight))
        dbias = _rows(pixels(dsum)).sum(0) if need_dbias else None
        return dx, dweight, dbias, dsum if need_daddend else None, None, None, None, None


def prepare(algorithm: Algorithm, weight: Tensor) -> Tensor:
    return algorithm.prepare(pixels(weight.detach()))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])

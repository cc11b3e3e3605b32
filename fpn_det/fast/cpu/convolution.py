"""Convolution on the CPU: the choice of an algorithm from the shapes, and its gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.layout import empty_planes, pixels
from fpn_det.fast.cpu.matmul import matmul
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import MULTIPLE
from fpn_det.fast.cpu.tiles import TILE_SIDES
from fpn_det.fast.cpu.winograd import Winograd

# The costs of moving data, in multiplications that would take as long.
FILTER_COST = 40  # for each transformed weight
PIXEL_COST = 40  # for each transformed input or output


@dataclass(frozen=True)
class Pointwise:
    """A 1x1 convolution, or a linear layer, is one matrix product."""

    stride: int = 1

    def prepare(self, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def forward(
        self, x: Tensor, filters: Tensor, y: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool
    ) -> None:
        matmul(_rows(self._read(x)), filters.T, bias, None if addend is None else _rows(addend), relu, out=_rows(y))

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None, dweight: Tensor) -> None:
        matmul(_rows(dy).T, _rows(self._read(x)), out=_rows(dweight))
        if dx is not None and self.stride == 1:
            matmul(_rows(dy), _rows(weight), out=_rows(dx))
        elif dx is not None:
            self._read(dx.zero_()).copy_(matmul(_rows(dy), _rows(weight)).view(*dy.shape[:3], -1))

    def _read(self, x: Tensor) -> Tensor:
        return x[:, :: self.stride, :: self.stride]


@dataclass(frozen=True)
class Direct:
    """A 3x3 convolution as one matrix product with all of its patches."""

    stride: int

    def prepare(self, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def forward(
        self, x: Tensor, filters: Tensor, y: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool
    ) -> None:
        Pointwise().forward(self._patches(x), filters, y, bias, addend, relu)

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None, dweight: Tensor) -> None:
        patches = self._patches(x)
        matmul(_rows(dy).T, _rows(patches), out=dweight.flatten(1))
        if dx is not None:
            matmul(_rows(dy), weight.flatten(1), out=_rows(patches))
            dx.zero_()
            for in_patches, in_image in self._overlaps(patches, dx):
                in_image += in_patches

    def _patches(self, x: Tensor) -> Tensor:
        """[B, H, W, C] -> [B, H / stride, W / stride, 9 C]"""
        count, height, width, channels = x.shape
        patches = empty(x, count, -(-height // self.stride), -(-width // self.stride), 9 * channels)
        patches[:, [0, -1]] = patches[:, :, [0, -1]] = 0  # only these can reach into the padding
        for in_patches, in_image in self._overlaps(patches, x):
            in_patches.copy_(in_image)
        return patches

    def _overlaps(self, patches: Tensor, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each of the nine taps, its part of the patches and the pixels that it reads."""
        for tap, part in enumerate(patches.chunk(9, 3)):
            image = x
            for axis, offset in (1, tap // 3 - 1), (2, tap % 3 - 1):
                skipped = int(offset < 0)
                image = image[(slice(None),) * axis + (slice(offset + skipped * self.stride, None, self.stride),)]
                length = min(image.shape[axis], part.shape[axis] - skipped)
                image, part = image.narrow(axis, 0, length), part.narrow(axis, skipped, length)
            yield part, image


Algorithm = Pointwise | Direct | Winograd


def choose(layer: nn.Conv2d, shape: torch.Size) -> Algorithm | None:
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
    costs: dict[Algorithm, float] = {Direct(1): 9 * (count * height * width + FILTER_COST)}
    for side in TILE_SIDES:
        tiles = count * -(-height // side) * -(-width // side)
        costs[Winograd(side)] = (side + 2) ** 2 * (tiles * per_tile + FILTER_COST)
    return min(costs, key=costs.__getitem__)


class Convolve(torch.autograd.Function):
    """relu(scale * conv2d(x, weight) + bias + addend), where `scale` is [out, 1, 1, 1] and has no gradient.

    `filters` is `prepare(algorithm, weight, scale)`. It is several times the size of the weights and quick to make, so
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
        y = empty_planes(x, len(x), len(weight), *(-(-side // algorithm.stride) for side in x.shape[2:]))
        algorithm.forward(pixels(x), filters, pixels(y), bias, None if addend is None else pixels(addend), relu)
        ctx.algorithm = algorithm
        ctx.save_for_backward(x, weight, scale, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, y = ctx.saved_tensors
        need_dx, _, need_dbias, need_daddend, *_ = ctx.needs_input_grad
        if y is not None:
            dy = torch.ops.aten.threshold_backward(dy, y, 0, grad_input=empty_planes(y, *y.shape))
        dx, dweight, dense = empty_planes(x, *x.shape) if need_dx else None, empty_planes(x, *weight.shape), pixels(dy)
        scaled = _scaled(weight, scale)
        ctx.algorithm.backward(dense, pixels(x), scaled, None if dx is None else pixels(dx), pixels(dweight))
        dweight = dweight if scale is None else dweight.mul_(scale)
        return dx, dweight, _rows(dense).sum(0) if need_dbias else None, dy if need_daddend else None, *[None] * 4


def prepare(algorithm: Algorithm, weight: Tensor, scale: Tensor | None) -> Tensor:
    return algorithm.prepare(_scaled(weight.detach(), scale))


def _scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return pixels(weight if scale is None else torch.mul(weight, scale, out=empty_planes(weight, *weight.shape)))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])

"""Convolution on the CPU: the choice of an algorithm from the shapes, and its gradient."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.matmul import matmul
from fpn_det.fast.cpu.simd import MULTIPLE
from fpn_det.fast.cpu.tiles import TILE_SIDES
from fpn_det.fast.cpu.winograd import Winograd

# The costs of moving data, in multiplications that would take as long.
FILTER_COST = 40  # for each transformed weight
PIXEL_COST = 40  # for each transformed input or output


@dataclass(frozen=True)
class Pointwise:
    """A 1x1 convolution, or a linear layer, is one matrix product."""

    def prepare(self, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool) -> Tensor:
        y = x.new_empty(*x.shape[:3], len(filters))
        matmul(_rows(x), filters.T, bias, None if addend is None else _rows(addend), relu, out=_rows(y))
        return y

    def backward(self, dy: Tensor, x: Tensor, filters: Tensor, need_dx: bool) -> tuple[Tensor | None, Tensor]:
        dx = matmul(_rows(dy), filters).view(x.shape) if need_dx else None
        return dx, matmul(_rows(dy).T, _rows(x))[:, None, None]


@dataclass(frozen=True)
class Direct:
    """The library's 3x3 convolution, but for its slow weight gradient."""

    stride: int

    def prepare(self, weight: Tensor) -> Tensor:
        return planes(weight)

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool) -> Tensor:
        y = pixels(F.conv2d(planes(x), filters, bias, self.stride, 1))
        y = y if addend is None else y.add_(addend)
        return y.relu_() if relu else y

    def backward(self, dy: Tensor, x: Tensor, filters: Tensor, need_dx: bool) -> tuple[Tensor | None, Tensor]:
        dx = None
        if need_dx:
            geometry = [self.stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
            dx = torch.ops.aten.convolution_backward(
                planes(dy), planes(x), filters, None, *geometry, [True, False, False]
            )
            dx = pixels(dx[0])
        patches = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, self.stride).unfold(2, 3, self.stride)
        rows = patches.movedim(3, 5).reshape(-1, 9 * x.shape[3])
        return dx, matmul(_rows(dy).T, rows).view(len(filters), 3, 3, -1)


Algorithm = Pointwise | Direct | Winograd


def choose(layer: nn.Conv2d, shape: torch.Size) -> Algorithm | None:
    """The cheapest algorithm for an input of this shape, or None to leave the layer to the library."""
    if layer.in_channels % MULTIPLE or layer.out_channels % MULTIPLE or layer.groups > 1 or layer.dilation != (1, 1):
        return None
    geometry = layer.kernel_size, layer.padding, layer.stride
    if geometry in (((1, 1), (0, 0), (1, 1)), ((1, 1), (0, 0), (2, 2))):
        return Pointwise()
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
    """relu(x * weight + bias + addend) on dense [B, H, W, C] tensors. `filters` is `algorithm.prepare(weight)`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
        relu: bool,
        algorithm: Algorithm,
        filters: Tensor,
    ) -> Tensor:
        y = algorithm.forward(x, filters, bias, addend, relu)
        ctx.algorithm = algorithm
        ctx.save_for_backward(x, filters, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, filters, y = ctx.saved_tensors
        need_dx, _, need_dbias, need_daddend, *_ = ctx.needs_input_grad
        dy = (dy if y is None else torch.ops.aten.threshold_backward(dy, y, 0)).contiguous()
        dx, dweight = ctx.algorithm.backward(dy, x, filters, need_dx)
        return dx, dweight, _rows(dy).sum(0) if need_dbias else None, dy if need_daddend else None, None, None, None


def pixels(x: Tensor) -> Tensor:
    """[B, C, H, W] -> dense [B, H, W, C]; free for a channels-last tensor."""
    return x.permute(0, 2, 3, 1).contiguous()


def planes(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])

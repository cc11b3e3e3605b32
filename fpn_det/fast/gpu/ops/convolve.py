"""A convolution with its epilogue as one node of autograd.

The gradient of a ReLU is applied by the next convolution, as that writes the gradient of its input. So the gradient
that is seen between two such nodes is already zero wherever the map is.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.gpu.launch import as_maps, new_maps
from fpn_det.fast.gpu.ops import tiles
from fpn_det.fast.gpu.ops.convolution import Epilogue, convolve, finish_, halve
from fpn_det.fast.gpu.ops.sharing import collected, hand_over, rectifier_of, share_of
from fpn_det.fast.layout import pixels, rows


class Convolve(torch.autograd.Function):
    """relu(scale * conv2d(x, weight) + bias + addend), for square filters that are padded by half their odd side.

    `filters` is `prepare(weight, scale, x.dtype)`. `x` and `addend` are dense and channels-last.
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
        stride: int,
        filters: Tensor,
    ) -> Tensor:
        epilogue = Epilogue(bias, addend, relu)
        side = filters.shape[2]
        if tile := tiles.choose(x, len(filters), side):
            y = convolve(x, filters, stride, epilogue, tile)
        else:
            y = finish_(as_maps(F.conv2d(x, filters, None, stride, side // 2), x.dtype), epilogue)
        ctx.stride = stride
        ctx.doubles = addend is not None and addend.shape != y.shape
        ctx.is_rectifier = relu
        ctx.gated = None
        ctx.source = rectifier_of(x)
        ctx.shares = (share_of(x), share_of(addend))
        ctx.save_for_backward(x, filters, scale, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, filters, scale, y = ctx.saved_tensors
        need_dx, need_dweight, need_dbias, need_daddend, *_ = ctx.needs_input_grad
        gated = ctx.gated
        ctx.gated = None
        if y is not None and dy is not gated:  # a sum of several readers' gradients is another tensor
            dy = torch.ops.aten.threshold_backward(dy, y, 0)
        dy = as_maps(dy, x.dtype)
        gated = None

        dx = dweight = dbias = daddend = None
        if need_dweight:
            dweight = _weight_gradient(dy, x, filters, scale, ctx.stride)
        if need_dx:
            epilogue = Epilogue(addend=collected(ctx.shares[0]), gate=x if ctx.source else None)
            dx = _input_gradient(dy, x, filters, ctx.stride, epilogue)
            if ctx.source:
                ctx.source.gated = dx
            dx = hand_over(ctx.shares[0], dx)
        summed = halve(dy) if ctx.doubles and need_daddend else dy
        if need_dbias:
            dbias = rows(pixels(summed)).sum(0, dtype=torch.float32)
        if need_daddend:
            earlier = collected(ctx.shares[1])
            daddend = hand_over(ctx.shares[1], summed if earlier is None else summed + earlier)
        return dx, dweight, dbias, daddend, None, None, None, None


def prepare(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The filters with the scale in them."""
    return _scaled(weight.detach(), scale, dtype)


def _scaled(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return as_maps(weight, dtype)
    return torch.mul(weight, scale.view(-1, 1, 1, 1), out=new_maps(weight, *weight.shape, dtype=dtype))


def _input_gradient(dy: Tensor, x: Tensor, filters: Tensor, stride: int, epilogue: Epilogue) -> Tensor:
    if stride == 1 and (tile := tiles.choose(dy, x.shape[1], filters.shape[2])):
        return convolve(dy, filters, 1, epilogue, tile, back=True)
    return finish_(as_maps(_by_cudnn(dy, x, filters, stride, wanted=0), x.dtype), epilogue)


def _weight_gradient(dy: Tensor, x: Tensor, filters: Tensor, scale: Tensor | None, stride: int) -> Tensor:
    if filters.shape[2] == stride == 1:
        gradient = (rows(pixels(dy)).T @ rows(pixels(x)))[..., None, None]
    else:
        gradient = _by_cudnn(dy, x, filters, stride, wanted=1)
    return _scaled(gradient, scale, torch.float32)


def _by_cudnn(dy: Tensor, x: Tensor, filters: Tensor, stride: int, wanted: int) -> Tensor:
    """The gradient of the input (0) or of the filters (1)."""
    geometry = [stride] * 2, [filters.shape[2] // 2] * 2, [1, 1], False, [0, 0], 1
    return torch.ops.aten.convolution_backward(dy, x, filters, None, *geometry, [k == wanted for k in range(3)])[wanted]

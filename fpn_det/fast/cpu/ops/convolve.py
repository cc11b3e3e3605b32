"""A convolution with its epilogue as one node of autograd, and what that keeps for the backward pass.

Half of a ResNet's activations are the wide outputs of narrow 1x1 convolutions. Where such an output is large, no node
keeps it: those that need it keep its maker, the node that can compute it again.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fpn_det.fast.cpu.ops.convolution import Algorithm, Pointwise, prepare
from fpn_det.fast.cpu.ops.epilogue import Epilogue, pass_back
from fpn_det.fast.cpu.ops.matmul import Packed
from fpn_det.fast.cpu.pool import empty_planes, has_room
from fpn_det.fast.layout import pixels, rows

CHEAP_INPUTS = 256  # channels, and so multiplications for each value that is computed again
LARGE_OUTPUT = 2**21  # values


class Convolve(torch.autograd.Function):
    """relu(scale * conv2d(x, weight) + bias + addend), where the [out] `scale` has no gradient.

    An addend of half the height and width is doubled, by repeating its pixels. `filters` is
    `prepare(algorithm, weight)`. It can be several times the size of the weights and is quick to make, so the backward
    pass makes it again unless memory is plentiful. They may be packed only where no backward pass follows.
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
        filters: Tensor | Packed,
    ) -> Tensor:
        y = _compute(algorithm, x, filters, Epilogue(scale, bias, addend, relu))
        ctx.algorithm = algorithm
        ctx.relu = relu
        ctx.shape = x.shape
        ctx.doubles = addend is not None and addend.shape != y.shape
        ctx.filters = filters if has_room() else None
        ctx.is_maker = isinstance(algorithm, Pointwise) and x.shape[1] <= CHEAP_INPUTS and y.numel() >= LARGE_OUTPUT
        ctx.is_maker = ctx.is_maker and not saving_is_hooked()
        ctx.output = None
        ctx.version = None if y.is_inference() else y._version
        # A maker keeps what it takes to compute y. Another node keeps y, for ReLU's gradient.
        other = addend if ctx.is_maker else y if relu else None
        ctx.makers = _maker(x), _maker(other)
        ctx.save_for_backward(None if ctx.makers[0] else x, weight, scale, bias, None if ctx.makers[1] else other)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, _, y = ctx.saved_tensors
        need_dx, _, need_dbias, need_daddend, *_ = ctx.needs_input_grad
        if ctx.is_maker:
            y = _output(ctx) if ctx.relu else None
            ctx.output = None  # all that read it have had their turn
        dresult = pixels(dy)
        dsum = dy  # the gradients of the convolution itself, and of all that ReLU sees
        if y is not None and (need_dbias or need_daddend):
            dsum = empty_planes(dy, *dy.shape)
        if y is not None or scale is not None:
            into = None if dsum is dy else rows(pixels(dsum))
            dresult = pass_back(rows(dresult), None if y is None else rows(pixels(y)), scale, into).view(dresult.shape)
        del y
        dweight = empty_planes(dy, *weight.shape)
        maker = ctx.makers[0]
        for_weight: tuple[Any, Any] = pixels(_recall(x, maker)), pixels(dweight)
        if maker and not maker.relu:  # nothing else wants x, so its gradient can take its place
            ctx.algorithm.backward(dresult, *for_weight, None, None)
            for_weight = (None, None)
            maker.output = None
        dx = empty_planes(dy, *ctx.shape) if need_dx else None
        filters = prepare(ctx.algorithm, weight) if need_dx and ctx.filters is None else ctx.filters
        ctx.filters = None
        ctx.algorithm.backward(dresult, *for_weight, filters, None if dx is None else pixels(dx))
        dbias = rows(pixels(dsum)).sum(0) if need_dbias else None
        daddend = _halve(dsum) if ctx.doubles and need_daddend else dsum
        return dx, dweight, dbias, daddend if need_daddend else None, None, None, None, None


def keep(x: Tensor) -> Tensor:
    """Hold on to a map that is needed early in the backward pass. Computing it again would bring back all before it."""
    if maker := _maker(x):
        maker.output = x.detach()
    return x


def _compute(algorithm: Algorithm, x: Tensor, filters: Tensor | Packed, epilogue: Epilogue) -> Tensor:
    y = empty_planes(x, x.shape[0], filters.shape[-1], *(math.ceil(side / algorithm.stride) for side in x.shape[2:]))
    out = pixels(y)
    addend = None if epilogue.addend is None else pixels(epilogue.addend)
    if addend is not None and addend.shape != out.shape:
        count, height, width, channels = addend.shape
        out.view(count, height, 2, width, 2, channels).copy_(addend[:, :, None, :, None])
        addend = out
    algorithm.forward(pixels(x), filters, out, epilogue._replace(addend=addend))
    return y


def _halve(x: Tensor) -> Tensor:
    """The sum of each 2x2 pixels."""
    x, y = pixels(x), empty_planes(x, x.shape[0], x.shape[1], x.shape[2] // 2, x.shape[3] // 2)
    torch.add(x[:, ::2, ::2], x[:, ::2, 1::2], out=pixels(y)).add_(x[:, 1::2, ::2]).add_(x[:, 1::2, 1::2])
    return y


def saving_is_hooked() -> bool:
    """As under torch.utils.checkpoint, which computes maps again in its own way, and hands each out only once."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("they are in use"):
            return False
    except RuntimeError:
        return True


def _maker(x: Tensor | None) -> Any:
    """The node that can compute `x` again, if there is one and `x` has not been written to since."""
    node: Any = None if x is None else x.grad_fn
    intact = x is not None and getattr(node, "is_maker", False) and node.version == x._version
    return node if intact and not saving_is_hooked() else None


def _recall(kept: Any, maker: Any) -> Any:
    return _output(maker) if maker else kept


def _output(maker: Any) -> Tensor:
    if maker.output is None:
        x, weight, scale, bias, addend = maker.saved_tensors
        x, addend = map(_recall, (x, addend), maker.makers)
        epilogue = Epilogue(scale, bias, addend, maker.relu)
        maker.output = _compute(maker.algorithm, x, prepare(maker.algorithm, weight), epilogue)
    return maker.output

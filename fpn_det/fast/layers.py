"""A convolution or linear layer with what follows it, as one call: frozen BatchNorm, a residual and ReLU."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.fast.derived import Convolution
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.kernels import TORCH, epilogue
from fpn_det.fast.layout import MULTIPLE
from fpn_det.models.layers import FrozenBatchNorm2d


def conv(
    x: Tensor, layer: nn.Conv2d, norm: nn.Module | None = None, addend: Tensor | None = None, relu: bool = False
) -> Tensor:
    """relu(norm(layer(x)) + addend). An addend of half the height and width is doubled, by repeating its pixels."""
    if norm is not None and type(norm) is not FrozenBatchNorm2d:
        return epilogue(norm(conv(x, layer)), addend, relu)
    return kernels_for(x).convolve(x, Convolution.of(layer, norm), addend, relu)


def conv_relu(x: Tensor, layer: Any) -> Tensor:
    """Of a layer from `models.layers.convolution`."""
    return conv(x, layer, getattr(layer, "norm", None), relu=True)


def widened_conv(x: Tensor, layer: nn.Conv2d) -> Tensor:
    """layer(x), with outputs of zero added where the kernels cannot take the layer's own number."""
    kernels, spare = kernels_for(x), -layer.out_channels % MULTIPLE
    if kernels is TORCH or not spare:
        return conv(x, layer)
    weight = F.pad(layer.weight, (0,) * 7 + (spare,))
    bias = None if layer.bias is None else F.pad(layer.bias, (0, spare))
    wider = Convolution.of(layer)._replace(weight=weight, bias=bias, owner=None)
    return kernels.convolve(x, wider, None, False)[:, :-spare]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """relu(x @ weight.T + bias)"""
    return kernels_for(x).linear(x, weight, bias, relu)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for two matrices or two batches of them, without gradients."""
    return kernels_for(left, always_float32=True).product(left, right)

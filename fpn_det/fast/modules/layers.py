"""A convolution or linear layer with what follows it, as one call: frozen BatchNorm, a residual and ReLU."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.fast.derived import Convolution
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.guard import can_bypass, is_unedited, restates
from fpn_det.fast.kernels import TORCH, epilogue
from fpn_det.fast.layout import MULTIPLE
from fpn_det.models.layers import ConvNorm, FrozenBatchNorm2d


def _pads_zeros(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros"


class FastConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _fused(input, self, None, None, False) if _pads_zeros(self) else super().forward(input)


class FastConvNorm(ConvNorm):
    @restates(only_if=_pads_zeros)
    def forward(self, input: Tensor) -> Tensor:
        return _fused(input, self, self.norm, None, False)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FastGroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return kernels_for(input).group_norm(input, self)


def conv(
    x: Tensor, layer: Any, norm: nn.Module | None = None, addend: Tensor | None = None, relu: bool = False
) -> Tensor:
    """relu(norm(layer(x)) + addend). An addend of half the height and width is doubled, by repeating its pixels."""
    if is_plain_conv(layer):
        return _fused(x, layer, norm, addend, relu)
    has_own_norm = norm is None and type(layer) is FastConvNorm and _pads_zeros(layer)
    if has_own_norm and can_bypass(layer) and is_unedited(layer, ConvNorm, "forward"):
        return _fused(x, layer, layer.norm, addend, relu)
    return _after_others(layer(x) if norm is None else norm(layer(x)), addend, relu)


def _fused(x: Tensor, layer: nn.Conv2d, norm: nn.Module | None, addend: Tensor | None, relu: bool) -> Tensor:
    if norm is None or is_plain_frozen_norm(norm):
        return kernels_for(x).convolve(x, Convolution.of(layer, norm), addend, relu)
    y = norm(_fused(x, layer, None, None, False))
    is_library_norm = type(norm) in (nn.BatchNorm2d, FastGroupNorm) and can_bypass(norm)
    return epilogue(y, addend, relu) if is_library_norm else _after_others(y, addend, relu)


def _after_others(y: Tensor, addend: Tensor | None, relu: bool) -> Tensor:
    """A hook, or autograd on another's behalf, may have kept `y`, so it is not written to."""
    return epilogue(y.clone(), addend, relu) if relu or addend is not None else y


def is_plain_conv(layer: Any, side: int | None = None) -> bool:
    """Whether its weights and geometry say all that calling the layer would do. With `side`, it keeps the size."""
    if type(layer) not in (nn.Conv2d, FastConv2d) or not _pads_zeros(layer) or not can_bypass(layer):
        return False
    geometry = layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.groups, layer.bias is not None
    return side is None or geometry == ((side,) * 2, (side // 2,) * 2, (1, 1), (1, 1), 1, True)


def is_plain_frozen_norm(norm: nn.Module) -> bool:
    return type(norm) is FrozenBatchNorm2d and can_bypass(norm) and is_unedited(norm, FrozenBatchNorm2d, "forward")


def widened_conv(x: Tensor, layer: nn.Conv2d) -> Tensor:
    """layer(x), with outputs of zero added where the kernels cannot take the layer's own number."""
    kernels = kernels_for(x)
    if kernels is TORCH or not is_plain_conv(layer) or layer.groups > 1 or not layer.out_channels % MULTIPLE:
        return conv(x, layer)
    spare = -layer.out_channels % MULTIPLE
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

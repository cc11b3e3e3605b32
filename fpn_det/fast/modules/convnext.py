"""ConvNeXt's block. Each bias of its MLP is added by the kernel that follows, which also sums that bias's gradient."""

from typing import Any, cast

from torch import Tensor, nn

from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.guard import can_bypass, is_unedited, restates
from fpn_det.fast.modules.layers import FastLinear, is_plain_conv
from fpn_det.models.convnext import ConvNeXtBlock, LayerNorm2d
from fpn_det.models.drop_path import DropPath


def _scales_and_shifts(norm: LayerNorm2d) -> bool:
    return norm.weight is not None and norm.bias is not None and norm.weight.ndim == 1


class FastLayerNorm2d(LayerNorm2d):
    @restates(only_if=_scales_and_shifts)
    def forward(self, input: Tensor) -> Tensor:
        y = kernels_for(input).layer_norm(input.permute(0, 2, 3, 1), self.weight, self.bias, self.eps)
        return y.permute(0, 3, 1, 2)


def _has_plain_branch(block: Any) -> bool:
    mlp = block.mlp
    if type(mlp) is not nn.Sequential or len(mlp) != 3 or not can_bypass(mlp, *mlp, block.drop_path):
        return False
    first, activation, second = mlp
    if block.use_conv_mlp:
        has_products = is_plain_conv(first, 1) and is_plain_conv(second, 1)
    else:
        has_products = all(type(layer) is FastLinear and layer.bias is not None for layer in (first, second))
    has_gelu = type(activation) is nn.GELU and activation.approximate == "none"
    return has_products and has_gelu and _is_plain_drop_path(block.drop_path)


def _is_plain_drop_path(layer: nn.Module) -> bool:
    return type(layer) is nn.Identity or (type(layer) is DropPath and is_unedited(layer, DropPath, "forward"))


class FastConvNeXtBlock(ConvNeXtBlock):
    @restates(only_if=_has_plain_branch)
    def forward(self, x: Tensor) -> Tensor:
        kernels = kernels_for(x)
        first, _, second = cast(Any, self.mlp)
        y = self.norm(self.conv_dw(x)).permute(0, 2, 3, 1)
        y = kernels.gelu(kernels.linear(y, first.weight.flatten(1), None, False), first.bias)
        y = kernels.linear(y, second.weight.flatten(1), None, False)
        scales = getattr(self.drop_path, "scales", None)
        return kernels.add_branch(x.permute(0, 2, 3, 1), y, second.bias, self.gamma, scales).permute(0, 3, 1, 2)

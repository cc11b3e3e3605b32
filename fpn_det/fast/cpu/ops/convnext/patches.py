"""A convolution whose stride is its side, as in ConvNeXt's stem and between its stages, is a linear layer."""

from torch import Tensor

from fpn_det.fast.derived import Convolution
from fpn_det.fast.layout import MULTIPLE, pixels


def is_patchwise(x: Tensor, layer: Convolution) -> bool:
    outputs, inputs, height, width = layer.weight.shape
    if height == 1 or (layer.stride, layer.padding, layer.dilation) != ((height, width), (0, 0), (1, 1)):
        return False
    covers = x.ndim == 4 and x.shape[1] == inputs and x.shape[2] % height == x.shape[3] % width == 0
    return covers and layer.scale is None and layer.groups == 1 and outputs % MULTIPLE == 0


def patches(x: Tensor, height: int, width: int) -> Tensor:
    """[B, C, H, W] -> [B, H / height, W / width, height * width * C]"""
    grid = pixels(x).flatten(2).unflatten(2, (-1, width * x.shape[1])).unflatten(1, (-1, height))
    return grid.transpose(2, 3).flatten(3)

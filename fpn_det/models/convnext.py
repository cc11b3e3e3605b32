"""ConvNeXt's block (Liu et al., 2022). timm builds the network, and its blocks and norms then become these."""

import torch.nn.functional as F
from torch import Tensor, nn


class LayerNorm2d(nn.LayerNorm):
    """Over the channels of each pixel of [B, C, H, W]."""

    def forward(self, input: Tensor) -> Tensor:
        by_pixel = input.permute(0, 2, 3, 1)
        return F.layer_norm(by_pixel, self.normalized_shape, self.weight, self.bias, self.eps).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(
        self, conv_dw: nn.Module, norm: nn.Module, mlp: nn.Sequential, gamma: nn.Parameter, drop_path: nn.Module
    ) -> None:
        super().__init__()
        self.conv_dw = conv_dw  # depthwise
        self.norm = norm
        self.mlp = mlp  # fc1, act and fc2: linear layers, or in the smaller networks 1x1 convolutions
        self.gamma = gamma  # the layer scale
        self.drop_path = drop_path
        self.use_conv_mlp = isinstance(mlp.fc1, nn.Conv2d)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv_dw(x))
        y = self.mlp(y) if self.use_conv_mlp else self.mlp(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return x + self.drop_path(y * self.gamma[:, None, None])

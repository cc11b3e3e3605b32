"""Plain ResNets, with each convolution, its BatchNorm, the residual and ReLU as one call."""

from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.fast.cpu.convolve import keep
from fpn_det.fast.cpu.layout import empty_planes
from fpn_det.fast.cpu.support import kernels_suit
from fpn_det.fast.layers import conv
from fpn_det.models.backbone import Backbone
from fpn_det.models.layers import FrozenBatchNorm2d
from fpn_det.models.resnet import STAGES, BasicBlock, Bottleneck
from fpn_det.structures import Images

STEM = {"conv1": nn.Conv2d, "act1": nn.ReLU, "maxpool": nn.MaxPool2d}
BAND_PIXELS, FEWEST_ROWS = 160_000, 24
MARGIN = 2  # pooled rows, of 4 px each, that cover the reach of a 7x7 convolution and a 3x3 maximum


class FastResNet(Backbone):
    body: Any

    def forward(self, images: Images) -> list[Tensor]:
        in_bands = kernels_suit(self.mean) and type(self.body.bn1) is FrozenBatchNorm2d
        maps = [self._stem_in_bands(images) if in_bands else self._stem(images)]
        for stage in STAGES[: len(self.stages)]:
            maps.append(keep(self.body[stage](maps[-1])))
        return maps[1:]

    def _stem(self, images: Images) -> Tensor:
        # ReLU and the maximum commute, and the pooled map is a quarter of the size.
        return self.body.maxpool(conv(self.normalise(images), self.body.conv1, self.body.bn1)).relu_()

    def _stem_in_bands(self, images: Images) -> Tensor:
        """The map before pooling is the largest of all. A band of it stays in the cache, and needs no fresh pages."""
        count, height, width, _ = images.pixels.shape
        rows = max(BAND_PIXELS // (count * width * 4), FEWEST_ROWS)
        if height <= 4 * rows:
            return self._stem(images)
        whole = empty_planes(self.mean, count, self.body.conv1.out_channels, -(-height // 4), -(-width // 4))
        for top in range(0, whole.shape[2], rows):
            first = max(top - MARGIN, 0)
            pixels = images.pixels[:, 4 * first : 4 * (top + rows + MARGIN)]
            band = self._stem(Images(pixels, images.sizes - torch.tensor([4 * first, 0])))
            whole[:, :, top : top + rows] = band[:, :, top - first :][:, :, :rows]
        return whole


class FastBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        y = conv(x, self.conv1, self.bn1, relu=True)
        return conv(y, self.conv2, self.bn2, _shortcut(self.downsample, x), relu=True)


class FastBottleneck(Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        y = conv(x, self.conv1, self.bn1, relu=True)
        y = conv(y, self.conv2, self.bn2, relu=True)
        return conv(y, self.conv3, self.bn3, _shortcut(self.downsample, x), relu=True)


def _shortcut(downsample: Any, x: Tensor) -> Tensor:
    if downsample is None:
        return x
    *pooling, projection, norm = downsample
    for pool in pooling:
        x = pool(x)
    return conv(x, projection, norm)


def has_plain_stem(backbone: Any) -> bool:
    layers = dict(backbone.body.named_children())
    return list(layers) == ["conv1", "bn1", "act1", "maxpool", *STAGES[: len(backbone.stages)]] and all(
        type(layers[name]) is kind for name, kind in STEM.items()
    )

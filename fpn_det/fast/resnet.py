"""timm's plain ResNets, with each convolution, its BatchNorm, the residual and ReLU as one call."""

from typing import Any

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from fpn_det.fast.layers import conv
from fpn_det.models.backbone import Backbone
from fpn_det.structures import Images

STEM = {"conv1": nn.Conv2d, "act1": nn.ReLU, "maxpool": nn.MaxPool2d}
STAGES = ["layer1", "layer2", "layer3", "layer4"]


class FastResNet(Backbone):
    def forward(self, images: Images) -> list[Tensor]:
        body = self.body
        # ReLU and the maximum commute, and the pooled map is a quarter of the size.
        maps = [body.maxpool(conv(self.normalise(images), body.conv1, body.bn1)).relu_()]
        for stage in STAGES:
            maps.append(body[stage](maps[-1]))
        return maps[1:]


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
    return list(layers) == ["conv1", "bn1", "act1", "maxpool", *STAGES] and all(
        type(layers[name]) is kind for name, kind in STEM.items()
    )


def is_plain_block(block: nn.Module) -> bool:
    """No attention, anti-aliasing, stochastic depth or other activation, which the fast blocks would skip."""
    return all(
        name.startswith(("conv", "bn", "downsample"))
        or type(part) is (nn.ReLU if name.startswith("act") else nn.Identity)
        for name, part in block.named_children()
    )

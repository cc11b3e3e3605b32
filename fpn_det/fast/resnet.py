"""Plain ResNets, with each convolution, its BatchNorm, the residual and ReLU as one call."""

from typing import Any

from torch import Tensor, nn

from fpn_det.fast.derived import Convolution
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.layers import conv
from fpn_det.models.backbone import Backbone
from fpn_det.models.layers import FrozenBatchNorm2d
from fpn_det.models.resnet import STAGES, BasicBlock, Bottleneck
from fpn_det.structures import Images

STEM = {"conv1": nn.Conv2d, "act1": nn.ReLU, "maxpool": nn.MaxPool2d}


class FastResNet(Backbone):
    body: Any

    def forward(self, images: Images) -> list[Tensor]:
        body, kernels = self.body, kernels_for(self.mean)
        if type(body.bn1) is FrozenBatchNorm2d:
            maps = [kernels.stem(self, images, Convolution.of(body.conv1, body.bn1))]
        else:
            maps = [body.maxpool(conv(self.normalise(images), body.conv1, body.bn1)).relu_()]
        for stage in STAGES[: len(self.stages)]:
            maps.append(kernels.keep(body[stage](maps[-1])))
        return maps[1:]


class FastBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        x = kernels_for(x).share(x)
        y = conv(x, self.conv1, self.bn1, relu=True)
        return conv(y, self.conv2, self.bn2, _shortcut(self.downsample, x), relu=True)


class FastBottleneck(Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        x = kernels_for(x).share(x)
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

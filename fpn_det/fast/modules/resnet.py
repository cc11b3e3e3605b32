"""Plain ResNets, with each convolution, its BatchNorm, the residual and ReLU as one call."""

from typing import Any, cast

from torch import Tensor, nn

from fpn_det.fast.derived import Convolution
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.guard import can_bypass, is_unedited, restates
from fpn_det.fast.modules.layers import conv, is_plain_conv, is_plain_frozen_norm
from fpn_det.models.backbone import Backbone
from fpn_det.models.resnet import BasicBlock, Bottleneck, ResNet, ResNetLayers, resnet_layers
from fpn_det.structures import Images


def has_plain_stem(backbone: Any) -> bool:
    body = backbone.body
    if not (layers := resnet_layers(body, len(backbone.stages))):
        return False
    first, _, activation, pool, _ = layers
    if type(activation) is not nn.ReLU or type(pool) is not nn.MaxPool2d or not is_plain_conv(first):
        return False
    usual = (first.kernel_size, first.stride, first.padding, first.dilation) == ((7, 7), (2, 2), (3, 3), (1, 1))
    usual &= (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode) == (3, 2, 1, 1, False)
    unedited = type(body) is not ResNet or is_unedited(body, ResNet, "forward")
    return usual and unedited and can_bypass(body, activation, pool)


class FastResNet(Backbone):
    @restates("normalise", "_for_the_neck", only_if=has_plain_stem)
    def forward(self, images: Images) -> list[Tensor]:
        kernels = kernels_for(self.mean)
        first, norm, _, pool, stages = cast(ResNetLayers, resnet_layers(self.body, len(self.stages)))
        if is_plain_frozen_norm(norm):
            maps = [kernels.stem(self, images, Convolution.of(first, norm))]
        else:
            maps = [pool(conv(self.normalise(images), first, norm)).relu_()]
        for stage in stages:
            maps.append(kernels.keep(stage(maps[-1])))
        return maps[1:]


class FastBasicBlock(BasicBlock):
    @restates()
    def forward(self, x: Tensor) -> Tensor:
        x = kernels_for(x).share(x)
        y = conv(x, self.conv1, self.bn1, relu=True)
        return conv(y, self.conv2, self.bn2, _shortcut(self.downsample, x), relu=True)


class FastBottleneck(Bottleneck):
    @restates()
    def forward(self, x: Tensor) -> Tensor:
        x = kernels_for(x).share(x)
        y = conv(x, self.conv1, self.bn1, relu=True)
        y = conv(y, self.conv2, self.bn2, relu=True)
        return conv(y, self.conv3, self.bn3, _shortcut(self.downsample, x), relu=True)


def _shortcut(downsample: Any, x: Tensor) -> Tensor:
    if downsample is None:
        return x
    if type(downsample) is not nn.Sequential or len(downsample) < 2 or not can_bypass(downsample):
        return downsample(x)
    *pooling, projection, norm = downsample
    for pool in pooling:
        x = pool(x)
    return conv(x, projection, norm)

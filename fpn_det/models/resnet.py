"""The paper's backbone (He et al., 2016). Its weights have the names that timm and torchvision give them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fpn_det.models.body import Body

# The blocks in each stage, and whether they are bottlenecks.
RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
# Built here, because importing timm takes as long as importing torch. It has the same networks under other tags.
NAMES = {f"{name}{tag}" for name in RESNETS for tag in ("", ".tv_in1k", ".a1_in1k")}
STAGES = ["layer1", "layer2", "layer3", "layer4"]
STEM = ["conv1", "bn1", "act1", "maxpool"]
WIDTHS = 64, 128, 256, 512
EXPANSION = 4


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv_and_norm(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _conv_and_norm(outputs, outputs, 3)
        self.downsample = _projection(inputs, outputs, stride)
        nn.init.zeros_(self.bn2.weight)  # a new block passes its input on

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y))
        return y.add_(x if self.downsample is None else self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // EXPANSION
        self.conv1, self.bn1 = _conv_and_norm(inputs, width, 1)
        self.conv2, self.bn2 = _conv_and_norm(width, width, 3, stride)
        self.conv3, self.bn3 = _conv_and_norm(width, outputs, 1)
        self.downsample = _projection(inputs, outputs, stride)
        nn.init.zeros_(self.bn3.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        return y.add_(x if self.downsample is None else self.downsample(x)).relu_()


class ResNet(nn.ModuleDict):
    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for name, layer in self.items():
            x = layer(x)
            if name in STAGES:
                maps.append(x)
        return maps


class ResNetLayers(NamedTuple):
    conv: Any
    norm: Any
    activation: Any
    pool: Any
    stages: list[Any]


def resnet_layers(network: nn.Module, maps: int) -> ResNetLayers | None:
    """The layers of a body that gives this many maps, if it is laid out as a ResNet, ours or timm's."""
    children = dict(network.named_children())
    if list(children) != STEM + STAGES[:maps]:
        return None
    conv, norm, activation, pool, *stages = children.values()
    return ResNetLayers(conv, norm, activation, pool, stages)


def resnet(name: str) -> Body:
    depths, bottlenecks = RESNETS[name.partition(".")[0]]
    block, expansion = (Bottleneck, EXPANSION) if bottlenecks else (BasicBlock, 1)
    inputs = WIDTHS[0]
    channels = [expansion * width for width in WIDTHS]
    conv, norm = _conv_and_norm(3, inputs, 7, 2)
    network = ResNet({"conv1": conv, "bn1": norm, "act1": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)})
    weights = [set(network.parameters())]
    for stage, depth, outputs, stride in zip(STAGES, depths, channels, (1, 2, 2, 2), strict=True):
        blocks = [block(inputs, outputs, stride), *(block(outputs, outputs, 1) for _ in range(depth - 1))]
        network[stage] = nn.Sequential(*blocks)
        inputs = outputs
        weights.append(set(network[stage].parameters()))
    return Body(network, [0, 1, 2, 3], channels, weights, STAGES[-1])


def _conv_and_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.normal_(conv.weight, std=(2 / (outputs * kernel**2)) ** 0.5)  # He et al., 2015
    return conv, nn.BatchNorm2d(outputs)


def _projection(inputs: int, outputs: int, stride: int) -> nn.Sequential | None:
    return None if (inputs, stride) == (outputs, 1) else nn.Sequential(*_conv_and_norm(inputs, outputs, 1, stride))

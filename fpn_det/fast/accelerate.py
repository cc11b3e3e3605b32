"""Swap the fast kernels into a plain model."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fpn_det.fast import heads, masks, resnet, retina
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.layers import conv, linear
from fpn_det.models.backbone import Backbone
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.fpn import FPN
from fpn_det.models.layers import ConvNorm
from fpn_det.models.losses import FocalLoss
from fpn_det.models.mask_head import MaskHead
from fpn_det.models.mask_rcnn import MaskRCNN
from fpn_det.models.resnet import BasicBlock, Bottleneck
from fpn_det.models.retinanet import RetinaHead
from fpn_det.models.rpn import RPNHead
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign

Model = TypeVar("Model", bound=nn.Module)


class FastConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return conv(input, self)


class FastConvNorm(ConvNorm):
    def forward(self, input: Tensor) -> Tensor:
        return conv(input, self, self.norm)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FastGroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return kernels_for(input).group_norm(input, self)


# A plain class, its fast subclass, and when that may stand in. A subclass of somebody else's is left alone.
SWAPS: dict[type, tuple[type, Callable[[Any], bool] | None]] = {
    nn.Conv2d: (FastConv2d, lambda layer: layer.padding_mode == "zeros"),
    ConvNorm: (FastConvNorm, None),
    nn.Linear: (FastLinear, None),
    nn.GroupNorm: (FastGroupNorm, None),
    BasicBlock: (resnet.FastBasicBlock, None),
    Bottleneck: (resnet.FastBottleneck, None),
    Backbone: (resnet.FastResNet, resnet.has_plain_stem),
    FPN: (heads.FastFPN, None),
    RPNHead: (heads.SparseRPNHead, None),
    RetinaHead: (retina.FastRetinaHead, None),
    FocalLoss: (retina.FastFocalLoss, None),
    MaskHead: (masks.FastMaskHead, None),
    FasterRCNN: (heads.SharedPyramid, None),
    MaskRCNN: (masks.FastMaskRCNN, None),
    PyramidRoIAlign: (heads.FastRoIAlign, lambda pool: pool.sampling_ratio > 0),
    Matcher: (heads.FastMatcher, None),
    NMS: (heads.FastNMS, None),
}


def accelerate(model: Model) -> Model:
    """Make the model faster, in place. Its parameters, its state dict and, to rounding, its results stay the same.

    Weights derived for inference are kept until a parameter is written to. A write through `.data` goes unseen.
    """
    for module in model.modules():
        if type(module) in SWAPS:
            fast, applies = SWAPS[type(module)]
            if applies is None or applies(module):
                module.__class__ = fast
    for weight in model.parameters():
        if weight.ndim == 4:  # model.to would fail on a weight with five axes
            weight.data = weight.data.to(memory_format=torch.channels_last)
    return model


def is_accelerated(model: nn.Module) -> bool:
    return any(isinstance(module, FastConv2d) for module in model.modules())

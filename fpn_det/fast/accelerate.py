"""Swap the fast kernels into a plain model."""

import torch
from torch import nn

from fpn_det.fast.modules import convnext, heads, masks, resnet, retina
from fpn_det.fast.modules.layers import FastConv2d, FastConvNorm, FastGroupNorm, FastLinear
from fpn_det.models.backbone import Backbone
from fpn_det.models.convnext import ConvNeXtBlock, LayerNorm2d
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

# Each plain class, and its fast subclass. A subclass of somebody else's is left alone.
SWAPS: dict[type, type] = {
    nn.Conv2d: FastConv2d,
    ConvNorm: FastConvNorm,
    nn.Linear: FastLinear,
    nn.GroupNorm: FastGroupNorm,
    BasicBlock: resnet.FastBasicBlock,
    Bottleneck: resnet.FastBottleneck,
    Backbone: resnet.FastResNet,
    ConvNeXtBlock: convnext.FastConvNeXtBlock,
    LayerNorm2d: convnext.FastLayerNorm2d,
    FPN: heads.FastFPN,
    RPNHead: heads.SparseRPNHead,
    RetinaHead: retina.FastRetinaHead,
    FocalLoss: retina.FastFocalLoss,
    MaskHead: masks.FastMaskHead,
    FasterRCNN: heads.SharedPyramid,
    MaskRCNN: masks.FastMaskRCNN,
    PyramidRoIAlign: heads.FastRoIAlign,
    Matcher: heads.FastMatcher,
    NMS: heads.FastNMS,
}


def accelerate[Model: nn.Module](model: Model) -> Model:
    """Make the model faster, in place. Its parameters, its state dict and, to rounding, its results stay the same.

    Weights derived for inference are kept until a parameter is written to. A write through `.data` goes unseen.
    """
    for module in model.modules():
        module.__class__ = SWAPS.get(type(module), type(module))
    for weight in model.parameters():
        if weight.ndim == 4:  # model.to would fail on a weight with five axes
            weight.data = weight.data.to(memory_format=torch.channels_last)
    return model


def is_accelerated(model: nn.Module) -> bool:
    return any(isinstance(module, FastConv2d) for module in model.modules())

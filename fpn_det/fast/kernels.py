"""The few operations that the fast classes are made of, on torch's own operators.

`cpu.kernels` and `gpu.kernels` override them, and hand back here whatever shapes their own code does not take.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.fast.derived import Convolution, uncached
from fpn_det.fast.layout import DEPTHWISE_SIDE
from fpn_det.fast.taps import Taps, sum_taps
from fpn_det.models.losses import FocalLoss
from fpn_det.ops.masks import crop_masks
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.structures import Images, Masks, Targets


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched. Its whole set has been turned off, so the work can be done again."""


class Kernels:
    fixed_shapes = False  # whether work on padding costs less than waiting to learn how much of it there is
    masks_at_once = 32  # at inference, so that memory does not grow with the detections

    def convolve(self, x: Tensor, layer: Convolution, addend: Tensor | None, relu: bool) -> Tensor:
        """relu(layer(x) + addend). An addend of half the height and width is doubled, by repeating its pixels."""
        weight, scale = layer.weight, layer.scale
        filters = layer.filters(None, lambda: uncached(weight) if scale is None else weight * scale.view(-1, 1, 1, 1))
        y = F.conv2d(x, filters, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        return epilogue(y, addend, relu)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return epilogue(F.linear(x, weight, bias), None, relu)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return exact_product(left, right)

    def stem(self, backbone: Any, images: Images, layer: Convolution) -> Tensor:
        """A ResNet from the pixels to its first stage. `layer` is the first convolution with its frozen BatchNorm."""
        # ReLU and the maximum commute, and the pooled map is a quarter of the size.
        return F.max_pool2d(self.convolve(backbone.normalise(images), layer, None, False), 3, 2, 1).relu_()

    def group_norm(self, x: Tensor, layer: nn.GroupNorm) -> Tensor:
        return nn.GroupNorm.forward(layer, x)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Over the last axis."""
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def gelu(self, x: Tensor, bias: Tensor) -> Tensor:
        """gelu(x + bias). Where no gradient is wanted, `x` may be overwritten."""
        return F.gelu(x + bias.to(x.dtype))

    def add_branch(self, x: Tensor, y: Tensor, bias: Tensor, gamma: Tensor, scales: Tensor | None) -> Tensor:
        """x + (y + bias) * gamma * scales, for [B, H, W, C] maps. There is one of the `scales` for each image."""
        factor = gamma if scales is None else gamma * scales.to(gamma.dtype).view(-1, 1, 1, 1)
        return x + (y + bias) * factor

    def keep(self, x: Tensor) -> Tensor:
        """Mark a map that is needed early in the backward pass."""
        return x

    def share(self, x: Tensor) -> Tensor:
        """Mark a map that has several readers. Ask for the gradient of `x` itself, never for that of the result."""
        return x

    def sum_taps(self, pyramid: Sequence[Tensor], level: Tensor, rows: Taps, columns: Taps) -> Tensor:
        return sum_taps(pyramid, level, rows, columns)

    def overlaps(self, matcher: Matcher, boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        return Matcher.overlaps(matcher, boxes, targets)

    def survivors(self, nms: NMS, boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, cap: int) -> Tensor:
        return NMS.survivors(nms, boxes, groups, order, counts, cap)

    def focal_loss(self, loss: FocalLoss, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return FocalLoss.forward(loss, logits, labels, weights)

    def crop_masks(self, masks: Masks, sizes: Tensor, owners: Tensor, rois: Tensor, side: int, aligned: bool) -> Tensor:
        return crop_masks(masks, sizes, owners, rois, side, aligned)


TORCH = Kernels()


def is_depthwise(x: Tensor, layer: Convolution) -> bool:
    """ConvNeXt's: 7x7 with a bias, and it keeps the size."""
    shape = layer.groups, 1, DEPTHWISE_SIDE, DEPTHWISE_SIDE
    geometry = (1, 1), (DEPTHWISE_SIDE // 2,) * 2, (1, 1)
    fits = layer.weight.shape == shape and (layer.stride, layer.padding, layer.dilation) == geometry
    return fits and layer.bias is not None and layer.scale is None and x.ndim == 4 and x.shape[1] == layer.groups


def epilogue(y: Tensor, addend: Tensor | None, relu: bool) -> Tensor:
    if addend is not None:
        y = y.add_(addend if addend.shape == y.shape else F.interpolate(addend, y.shape[2:]))
    return y.relu_() if relu else y


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, with all of float32's digits. A GPU may be set to round such a product to 10 bits."""
    return torch.matmul(left, right) if left.is_cpu else torch.matmul(left.double(), right.double()).to(left.dtype)

"""The GPU's side of `fast.kernels`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpn_det.fast.derived import Convolution
from fpn_det.fast.gpu.graphs import stop_graphs
from fpn_det.fast.gpu.launch import as_maps
from fpn_det.fast.gpu.ops import boxes as box_kernels
from fpn_det.fast.gpu.ops import masks as mask_kernels
from fpn_det.fast.gpu.ops.convolve import Convolve, prepare
from fpn_det.fast.gpu.ops.depthwise import Depthwise
from fpn_det.fast.gpu.ops.focal import Focal
from fpn_det.fast.gpu.ops.layer_norm import WIDEST, LayerNorm
from fpn_det.fast.gpu.ops.matmul import matmul
from fpn_det.fast.gpu.ops.mlp import AddBranch, Gelu
from fpn_det.fast.gpu.ops.sharing import Share, share_of
from fpn_det.fast.gpu.ops.stem import fold_filters, stem
from fpn_det.fast.gpu.ops.taps import SumTaps
from fpn_det.fast.gpu.support import precision_of
from fpn_det.fast.kernels import KernelError, Kernels, epilogue, is_depthwise
from fpn_det.fast.layout import MULTIPLE
from fpn_det.fast.taps import Taps
from fpn_det.models.losses import FocalLoss
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.structures import Images, Masks, Targets

SHORT_SUM = 256  # inputs of a linear layer, up to which its epilogue costs about as much as its product


class GpuKernels(Kernels):
    fixed_shapes = True
    masks_at_once = 1024

    def convolve(self, x: Tensor, layer: Convolution, addend: Tensor | None, relu: bool) -> Tensor:
        dtype = precision_of(x)
        if layer.owner is not None and layer.owner.training and layer.weight.requires_grad:
            layer = layer._replace(owner=None)  # filters that were kept would become constants of a graph
        if is_depthwise(x, layer) and layer.weight.dtype == torch.float32:
            return epilogue(Depthwise.apply(as_maps(x, x.dtype), layer.weight, layer.bias, dtype), addend, relu)
        if not _is_regular(layer) or x.ndim != 4:
            return super().convolve(x, layer, addend, relu)
        filters = layer.filters(dtype, lambda: prepare(layer.weight, layer.scale, dtype))
        x = as_maps(x, dtype)
        addend = None if addend is None else as_maps(addend, dtype)
        return Convolve.apply(x, layer.weight, layer.bias, addend, layer.scale, relu, layer.stride[0], filters)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        outputs, inputs = weight.shape
        if not relu or inputs > SHORT_SUM or x.ndim != 4:
            return super().linear(x, weight, bias, relu)
        layer = Convolution(weight.view(outputs, inputs, 1, 1), bias)
        return self.convolve(x.permute(0, 3, 1, 2), layer, None, relu).permute(0, 2, 3, 1)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        if left.ndim == 3:
            try:
                return matmul(left, right)
            except KernelError:  # here, because an optimiser cannot start its step again
                stop_graphs(None)
        return super().product(left, right)

    def stem(self, backbone: Any, images: Images, layer: Convolution) -> Tensor:
        weight, scale, bias = layer.weight, layer.scale, layer.bias
        learns = weight.requires_grad and (torch.is_grad_enabled() or backbone.training)
        if len(weight) != 64 or learns or any(side % 4 for side in images.pixels.shape[1:3]):
            return super().stem(backbone, images, layer)
        assert scale is not None and bias is not None, "frozen BatchNorm gives both"
        dtype = precision_of(backbone.mean)
        filters = layer.filters(("stem", dtype), lambda: fold_filters(weight * scale.view(-1, 1, 1, 1), dtype))
        return stem(images, backbone.mean, backbone.std, filters, bias)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if weight.dtype != torch.float32 or not len(weight) == x.shape[-1] <= WIDEST:
            return super().layer_norm(x, weight, bias, eps)
        return LayerNorm.apply(x.contiguous(), weight, bias, eps, precision_of(x))

    def gelu(self, x: Tensor, bias: Tensor) -> Tensor:
        return Gelu.apply(x.contiguous(), bias) if bias.dtype == torch.float32 else super().gelu(x, bias)

    def add_branch(self, x: Tensor, y: Tensor, bias: Tensor, gamma: Tensor, scales: Tensor | None) -> Tensor:
        if gamma.dtype != torch.float32 or x.shape != y.shape:
            return super().add_branch(x, y, bias, gamma, scales)
        return AddBranch.apply(x.contiguous(), y.contiguous(), bias, gamma, scales)

    def share(self, x: Tensor) -> Tensor:
        x = as_maps(x, precision_of(x))
        return Share.apply(x) if x.requires_grad and not share_of(x) else x

    def sum_taps(self, pyramid: Sequence[Tensor], level: Tensor, rows: Taps, columns: Taps) -> Tensor:
        dtype = precision_of(pyramid[0])
        return SumTaps.apply(level, rows, columns, *(as_maps(features, dtype) for features in pyramid))

    def overlaps(self, matcher: Matcher, boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        return box_kernels.overlaps(boxes, targets.boxes, targets.valid, matcher.keep_best)

    def survivors(self, nms: NMS, boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, cap: int) -> Tensor:
        return box_kernels.survivors(boxes, groups, order, counts, nms.iou, cap)

    def focal_loss(self, loss: FocalLoss, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        logits, labels, weights = (part.contiguous() for part in (logits.flatten(0, -2), labels, weights))
        return Focal.apply(logits, labels, weights, loss.alpha, loss.gamma)

    def crop_masks(self, masks: Masks, sizes: Tensor, owners: Tensor, rois: Tensor, side: int, aligned: bool) -> Tensor:
        return mask_kernels.crop_masks(masks, sizes, owners, rois, side, aligned)


def _is_regular(layer: Convolution) -> bool:
    outputs, inputs, height, width = layer.weight.shape
    square = height == width and height % 2 == 1 and layer.stride[0] == layer.stride[1]
    dense = layer.groups == 1 and layer.dilation == (1, 1) and outputs % MULTIPLE == inputs % MULTIPLE == 0
    return square and dense and layer.padding == (height // 2, width // 2) and layer.weight.dtype == torch.float32

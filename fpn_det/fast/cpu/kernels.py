"""The CPU's side of `fast.kernels`."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from fpn_det.fast.cpu.ops import boxes as box_kernels
from fpn_det.fast.cpu.ops.convnext.branch import AddBranch
from fpn_det.fast.cpu.ops.convnext.depthwise import Depthwise
from fpn_det.fast.cpu.ops.convnext.gelu import Gelu, gelu
from fpn_det.fast.cpu.ops.convnext.layer_norm import LayerNorm
from fpn_det.fast.cpu.ops.convnext.patches import is_patchwise, patches
from fpn_det.fast.cpu.ops.convolution import Algorithm, Pointwise, choose, prepare
from fpn_det.fast.cpu.ops.convolve import Convolve, keep
from fpn_det.fast.cpu.ops.focal import Focal
from fpn_det.fast.cpu.ops.formats import Format
from fpn_det.fast.cpu.ops.matmul import Packed, matmul, pack
from fpn_det.fast.cpu.ops.norm import Normalise, has_narrow_groups
from fpn_det.fast.cpu.ops.taps import SumTaps
from fpn_det.fast.cpu.pool import empty_planes, has_room
from fpn_det.fast.cpu.support import rounds
from fpn_det.fast.derived import Convolution
from fpn_det.fast.kernels import TORCH, KernelError, Kernels, epilogue, is_depthwise
from fpn_det.fast.layout import MULTIPLE, pixels
from fpn_det.fast.taps import Taps
from fpn_det.models.losses import FocalLoss
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.structures import Images, Targets

BAND_PIXELS, FEWEST_ROWS = 160_000, 24
MARGIN = 2  # pooled rows, of 4 px each, that cover the reach of a 7x7 convolution and a 3x3 maximum


def or_torch[Method: Callable[..., Any]](method: Method) -> Method:
    """A kernel is compiled at its first call. If that fails, torch takes the call."""

    @wraps(method)
    def attempt(self: Kernels, *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except KernelError:
            return getattr(TORCH, method.__name__)(*arguments)

    return cast(Method, attempt)


def _filters(layer: Convolution, algorithm: Algorithm) -> Tensor | Packed:
    if algorithm.format is Format.EXACT or torch.is_grad_enabled() or layer.owner is None:
        return layer.filters(algorithm, lambda: prepare(algorithm, layer.weight), has_room())
    return layer.filters((algorithm, Packed), lambda: pack(prepare(algorithm, layer.weight), algorithm.format))


class CpuKernels(Kernels):
    @or_torch
    def convolve(self, x: Tensor, layer: Convolution, addend: Tensor | None, relu: bool) -> Tensor:
        if is_depthwise(x, layer) and not layer.groups % MULTIPLE:
            x = x.contiguous(memory_format=torch.channels_last)
            return epilogue(Depthwise.apply(x, layer.weight, layer.bias), addend, relu)
        if addend is None and is_patchwise(x, layer):
            y = self.linear(patches(x, *layer.stride), pixels(layer.weight).flatten(1), layer.bias, relu)
            return y.permute(0, 3, 1, 2)
        if (algorithm := choose(layer, x.shape, rounds(x))) is None:
            return super().convolve(x, layer, addend, relu)
        filters = _filters(layer, algorithm)
        return Convolve.apply(x, layer.weight, layer.bias, addend, layer.scale, relu, algorithm, filters)

    @or_torch
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        outputs, inputs = weight.shape
        if outputs % MULTIPLE or inputs % MULTIPLE:
            return super().linear(x, weight, bias, relu)
        rows = x.reshape(-1, inputs, 1, 1)
        weight = weight[..., None, None]
        algorithm = Pointwise(1, Format.BFLOAT16 if rounds(x) else Format.EXACT)
        y = Convolve.apply(rows, weight, bias, None, None, relu, algorithm, prepare(algorithm, weight))
        return y.view(*x.shape[:-1], outputs)

    @or_torch
    def product(self, left: Tensor, right: Tensor) -> Tensor:
        in_vectors = all(
            1 in part.stride()[-2:] and part.shape[-2] % MULTIPLE == part.shape[-1] % MULTIPLE == 0
            for part in (left, right)
        )
        return matmul(left, right) if in_vectors else super().product(left, right)

    def stem(self, backbone: Any, images: Images, layer: Convolution) -> Tensor:
        """The map before pooling is the largest of all. A band of it stays in the cache, and needs no fresh pages."""
        count, height, width, _ = images.pixels.shape
        rows = max(BAND_PIXELS // (count * width * 4), FEWEST_ROWS)
        if height <= 4 * rows:
            return super().stem(backbone, images, layer)
        whole = empty_planes(backbone.mean, count, len(layer.weight), math.ceil(height / 4), math.ceil(width / 4))
        for top in range(0, whole.shape[2], rows):
            first = max(top - MARGIN, 0)
            pixels = images.pixels[:, 4 * first : 4 * (top + rows + MARGIN)]
            band = super().stem(backbone, Images(pixels, images.sizes - torch.tensor([4 * first, 0])), layer)
            whole[:, :, top : top + rows] = band[:, :, top - first :][:, :, :rows]
        return whole

    def group_norm(self, x: Tensor, layer: nn.GroupNorm) -> Tensor:
        if has_narrow_groups(layer) and x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
            return Normalise.apply(x, layer.weight, layer.bias, layer.num_groups, layer.eps)
        return super().group_norm(x, layer)

    @or_torch
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if len(weight) % MULTIPLE or len(weight) != x.shape[-1]:
            return super().layer_norm(x, weight, bias, eps)
        return LayerNorm.apply(x.contiguous(), weight, bias, eps)

    @or_torch
    def gelu(self, x: Tensor, bias: Tensor) -> Tensor:
        if len(bias) % MULTIPLE or x.dtype != torch.float32:
            return super().gelu(x, bias)
        x = x.contiguous()
        learns = torch.is_grad_enabled() and (x.requires_grad or bias.requires_grad)
        return Gelu.apply(x, bias) if learns else gelu(x, bias, out=x)

    @or_torch
    def add_branch(self, x: Tensor, y: Tensor, bias: Tensor, gamma: Tensor, scales: Tensor | None) -> Tensor:
        if len(bias) % MULTIPLE or x.shape != y.shape:
            return super().add_branch(x, y, bias, gamma, scales)
        scales = x.new_ones(1) if scales is None else scales.to(x.dtype)
        return AddBranch.apply(x.contiguous(), y.contiguous(), bias, gamma, scales)

    def keep(self, x: Tensor) -> Tensor:
        return keep(x)

    @or_torch
    def sum_taps(self, pyramid: Sequence[Tensor], level: Tensor, rows: Taps, columns: Taps) -> Tensor:
        if pyramid[0].shape[1] % MULTIPLE:
            return super().sum_taps(pyramid, level, rows, columns)
        image = torch.arange(len(level))[:, None].expand_as(level)
        axes = (part for index, weight in (rows, columns) for part in (index, weight.to(pyramid[0].dtype)))
        taps = tuple(part.flatten(0, 1) for part in (level, image, *axes))
        return SumTaps.apply(taps, *pyramid).unflatten(0, level.shape)

    @or_torch
    def overlaps(self, matcher: Matcher, boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        return box_kernels.overlaps(boxes, targets.boxes, targets.valid, matcher.keep_best)

    @or_torch
    def survivors(self, nms: NMS, boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, cap: int) -> Tensor:
        return box_kernels.survivors(boxes, groups, order, counts, nms.iou, cap)

    def focal_loss(self, loss: FocalLoss, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        if not logits.requires_grad:
            return super().focal_loss(loss, logits, labels, weights)
        return Focal.apply(logits.flatten(0, -2), labels.flatten(), weights.flatten(), loss.alpha, loss.gamma)

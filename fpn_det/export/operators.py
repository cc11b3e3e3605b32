"""What the exporter cannot trace, in ONNX's standard operators, and swapping that into a plain model.

Each is a torch operator that has only an output shape, and a function that writes its ONNX nodes. So no size in the
trace depends on the data. All of them serve a batch of one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_expand
from timm.layers import unfreeze_batch_norm_2d
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from fpn_det.ops.nms import NMS
from fpn_det.ops.resize import COARSEST_STRIDE
from fpn_det.ops.roi_align import PyramidRoIAlign

OPSET = 18
LOWEST_SCORE = -1e30  # of a box that takes no part in NMS
GROUPS_IN_A_ROW = 8

op: Any = opset18
TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _operator(schema: str, shaped_like: Callable[..., Tensor]) -> Callable[[Callable[..., Any]], Callable[..., Tensor]]:
    def define(nodes: Callable[..., Any]) -> Callable[..., Tensor]:
        torch.library.define(f"fpn_det_onnx::{nodes.__name__}", schema)
        torch.library.register_fake(f"fpn_det_onnx::{nodes.__name__}", shaped_like)
        operator = getattr(torch.ops.fpn_det_onnx, nodes.__name__).default
        TRANSLATIONS[operator] = nodes
        return operator

    return define


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=values)


@_operator("(Tensor image, Tensor size, Tensor like, bool antialias) -> Tensor", lambda *a: torch.empty_like(a[2]))
def resize_and_pad(image: Any, size: Any, like: Any, antialias: bool) -> Any:
    """A uint8 [H, W, 3] image at the [2] `size`, as `ops.resize` makes it: float [1, H', W', 3]."""
    # Three planes to resize, and whole rows to pad: a last axis of 3 makes OpenVINO go pixel by pixel.
    planes = op.Cast(op.Transpose(image, perm=[2, 0, 1]), to=TensorProto.FLOAT)
    resized = op.Resize(planes, None, None, op.Concat(_ints(3), size, axis=0), mode="linear", antialias=int(antialias))
    rows = op.Flatten(op.Transpose(resized, perm=[1, 2, 0]))
    stride = _ints(COARSEST_STRIDE)
    margins = op.Mod(op.Sub(stride, op.Mod(size, stride)), stride)
    padded = op.Pad(rows, op.Concat(_ints(0, 0), op.Mul(margins, _ints(1, 3)), axis=0))
    return op.Reshape(padded, op.Concat(_ints(1), op.Add(size, margins), _ints(3), axis=0))


@_operator(
    "(Tensor boxes, Tensor scores, float iou, int cap) -> Tensor",
    lambda boxes, scores, iou, cap: boxes.new_empty(cap, dtype=torch.int64),
)
def suppress(boxes: Any, scores: Any, iou: float, cap: int) -> Any:
    """The [cap] indices of the survivors among [1, N, 4] boxes, best first, and then -1."""
    limits = _ints(cap), op.Constant(value_floats=[iou]), op.Constant(value_floats=[LOWEST_SCORE / 2])
    selected = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, _ints(0)), *limits)
    index = op.Concat(op.Gather(selected, op.Constant(value_int=2), axis=1), _ints(*[-1] * cap), axis=0)
    return op.Gather(index, _ints(*range(cap)))


@_operator(
    "(Tensor[] pyramid, Tensor boxes, Tensor levels, int finest, int size, int sampling_ratio, bool aligned) -> Tensor",
    lambda pyramid, boxes, levels, finest, size, *_: boxes.new_empty(boxes.shape[0], size, size, pyramid[0].shape[1]),
)
def pool(pyramid: Sequence[Any], boxes: Any, levels: Any, finest: int, size: int, ratio: int, aligned: bool) -> Any:
    """[N, 4] boxes, each from its own level -> [N, size, size, C]."""
    grid = {"output_height": size, "output_width": size, "sampling_ratio": ratio}
    mode = "half_pixel" if aligned else "output_half_pixel"
    bins, places = [], []
    for level, features in enumerate(pyramid, finest):
        index = op.Squeeze(op.NonZero(op.Equal(levels, _ints(level))), _ints(0))
        rois, images = op.Gather(boxes, index), op.Mul(index, _ints(0))
        own = op.RoiAlign(
            features, rois, images, spatial_scale=2.0**-level, coordinate_transformation_mode=mode, **grid
        )
        bins.append(op.Transpose(own, perm=[0, 2, 3, 1]))  # free just here, where OpenVINO has the channels last
        places.append(index)
    _, back = op.TopK(op.Concat(*places, axis=0), op.Shape(levels), largest=0)
    return op.Gather(op.Concat(*bins, axis=0), back)


def _expand(values: Any, size: Sequence[Any], implicit: bool = False) -> Any:
    """New axes are added apart, since OpenVINO drops an Expand that repeats nothing, and those axes with it."""
    if new := len(size) - len(values.shape):
        values = op.Unsqueeze(values, _ints(*range(new)))
    return aten_expand(values, size)


TRANSLATIONS[torch.ops.aten.expand.default] = _expand


class OnnxNMS(NMS):
    def forward(self, boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, cap: int) -> tuple[Tensor, Tensor]:
        boxes = torch.where(valid[..., None], boxes, 0)
        # Each group moves to a cell of its own. In a grid, not a line: small coordinates keep float32's digits.
        row = (groups / GROUPS_IN_A_ROW).floor()
        cells = torch.stack([groups - GROUPS_IN_A_ROW * row, row] * 2, 2)
        index = suppress(boxes + cells * boxes.max(), torch.where(valid, scores, LOWEST_SCORE), self.iou, cap)[None]
        return index.clamp(min=0), index >= 0


class OnnxRoIAlign(PyramidRoIAlign):
    def forward(self, pyramid: Sequence[Tensor], boxes: Tensor) -> Tensor:
        levels = self.levels(pyramid, boxes[0])
        return pool(list(pyramid), boxes[0], levels, self.finest, self.size, self.sampling_ratio, self.aligned)[None]


SWAPS = {NMS: OnnxNMS, PyramidRoIAlign: OnnxRoIAlign}


def make_traceable(model: nn.Module) -> None:
    """Change a plain model in place. It can then be exported, and no longer run."""
    for module in model.modules():
        module.__class__ = SWAPS.get(type(module), type(module))
    # The exporter folds BatchNorm into the convolution before it, but not the frozen form's scale and shift.
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d):  # timm expects two attributes that only its own freezing sets
            module.num_features, module.affine = len(module.weight), True
    unfreeze_batch_norm_2d(model).eval()

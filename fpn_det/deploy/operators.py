"""What the exporter cannot trace, in ONNX's standard operators.

Each is a torch operator that has only an output shape, and a function that writes its ONNX nodes. All of them serve a
batch of one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18
from torch import Tensor

from fpn_det.ops.resize import COARSEST_STRIDE

OPSET = 18
LOWEST_SCORE = -1e30  # of a box that takes no part in NMS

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


def _places(wanted: Any) -> Any:
    return op.Squeeze(op.NonZero(wanted), _ints(0))


@_operator(
    "(Tensor like, Tensor image, Tensor size, Tensor mean, Tensor std, bool antialias) -> Tensor",
    lambda like, *_: torch.empty_like(like),
)
def prepare(like: Any, image: Any, size: Any, mean: Any, std: Any, antialias: bool) -> Any:
    """A uint8 [H, W, 3] image resized to the [2] `size`, normalised and padded: [1, 3, H', W']."""
    # As three planes without a batch, or OpenVINO puts the 3 channels last and goes pixel by pixel.
    planes = op.Cast(op.Transpose(image, perm=[2, 0, 1]), to=TensorProto.FLOAT)
    resized = op.Resize(planes, None, None, op.Concat(_ints(3), size, axis=0), mode="linear", antialias=int(antialias))
    stride = _ints(COARSEST_STRIDE)
    margins = op.Mod(op.Sub(stride, op.Mod(size, stride)), stride)
    padded = op.Pad(op.Div(op.Sub(resized, mean), std), op.Concat(_ints(0, 0, 0, 0), margins, axis=0))
    return op.Unsqueeze(padded, _ints(0))


# Traced as two or more, so that no layer makes a special case of one.
@_operator(
    "(Tensor wanted) -> Tensor",
    lambda wanted: wanted.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64),
)
def places(wanted: Any) -> Any:
    """The indices of what is true among [N]."""
    return _places(wanted)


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
    lambda pyramid, boxes, levels, finest, size, *_: boxes.new_empty(boxes.shape[0], pyramid[0].shape[1], size, size),
)
def pool(pyramid: Sequence[Any], boxes: Any, levels: Any, finest: int, size: int, ratio: int, aligned: bool) -> Any:
    """[N, 4] boxes, each from its own level -> [N, C, size, size]."""
    mode = "half_pixel" if aligned else "output_half_pixel"
    how = {"output_height": size, "output_width": size, "sampling_ratio": ratio, "coordinate_transformation_mode": mode}
    # From the top down, so that a box finds in the cache what the last one read.
    _, order = op.TopK(op.Gather(boxes, op.Constant(value_int=1), axis=1), op.Shape(levels), largest=0)
    ordered_levels = op.Gather(levels, order)
    bins = []
    indices = []
    for level, features in enumerate(pyramid, finest):
        indices.append(index := op.Gather(order, _places(op.Equal(ordered_levels, _ints(level)))))
        bins.append(
            op.RoiAlign(features, op.Gather(boxes, index), op.Mul(index, _ints(0)), spatial_scale=2.0**-level, **how)
        )
    _, back = op.TopK(op.Concat(*indices, axis=0), op.Shape(levels), largest=0)
    return op.Gather(op.Concat(*bins, axis=0), back)


# torch 2.9 passes over a translation whose required parameters have other names than the operator's, and fails on a
# parameter called `size` that holds no fixed number.
def _expand(values: Any = None, wanted: Any = None, implicit: bool = False) -> Any:
    """New axes are added apart, since OpenVINO drops an Expand that repeats nothing, and those axes with it."""
    if new := len(wanted) - len(values.shape):
        values = op.Unsqueeze(values, _ints(*range(new)))
    sides = [1 if isinstance(side, int) and side == -1 else side for side in wanted]  # ONNX keeps an axis by 1
    if all(isinstance(side, int) for side in sides):
        return op.Expand(values, _ints(*sides)) if sides else op.Identity(values)
    shape = [_ints(side) if isinstance(side, int) else op.Reshape(side, _ints(-1)) for side in sides]
    return op.Expand(values, op.Concat(*shape, axis=0))


TRANSLATIONS[torch.ops.aten.expand.default] = _expand

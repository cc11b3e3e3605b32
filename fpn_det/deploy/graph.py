"""Trace a plain model, with its resizing, into an ONNX graph for an image of any size."""

from typing import cast

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnxscript import ir
from torch import Tensor, nn
from torch.export import Dim

from fpn_det.deploy.operators import OPSET, TRANSLATIONS, places, prepare
from fpn_det.deploy.sizes import ResizedSize
from fpn_det.deploy.swaps import OnnxSelection, make_traceable
from fpn_det.errors import UserError, in_brief
from fpn_det.ops.boxes import clip_boxes
from fpn_det.ops.resize import COARSEST_STRIDE
from fpn_det.structures import Images
from fpn_det.weights.checkpoint import Checkpoint

OUTPUTS = "boxes", "scores", "labels", "masks"  # the last for a model that has them


class WholeDetector(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.model = checkpoint.build()
        self.antialias = checkpoint.input_settings.antialias
        self.resized_size = ResizedSize(checkpoint.input_settings)
        make_traceable(self.model)

    def forward(self, image: Tensor, planes: Tensor, score_floor: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
        """`planes` stands in for the first output, and `trace` joins the two.

        The network is thus traced at plain multiples of 32, not at formulas of the image's sides.
        """
        size = self.resized_size(image)
        own = torch.tensor(image.shape[:2])
        backbone = self.model.backbone
        statistics = backbone.mean[:, None, None], backbone.std[:, None, None]
        cast(OnnxSelection, self.model.select).limit(score_floor, thresholds)
        boxes, scores, labels, valid, masks = self.model.detect(Images(planes.permute(0, 2, 3, 1), size[None]))
        boxes = clip_boxes(boxes * own.flip(0).repeat(2) / size.flip(0).repeat(2), own[None])
        kept = places(valid[0])
        found = (part[0].index_select(0, kept) for part in (boxes, scores, labels, masks) if part is not None)
        return prepare(planes, image, size, *statistics, self.antialias), *found


def trace(checkpoint: Checkpoint) -> onnx.ModelProto:
    """The graph has two constants that `with_constant` can change: `score_floor`, and `thresholds` for each class."""
    constants = {
        "score_floor": torch.tensor([checkpoint.model_settings.detect.score_threshold]),
        "thresholds": torch.zeros(len(checkpoint.classes)),
    }
    image = torch.zeros(37, 53, 3, dtype=torch.uint8)
    planes = torch.zeros(1, 3, 7 * COARSEST_STRIDE, 9 * COARSEST_STRIDE)
    rows, columns = (COARSEST_STRIDE * Dim(name, min=1) for name in ("rows", "columns"))
    whole = WholeDetector(checkpoint).eval()
    try:
        program = torch.onnx.export(
            whole,
            (image, planes, *constants.values()),
            input_names=["image", "planes", *constants],
            dynamic_shapes=({0: Dim("height"), 1: Dim("width")}, {2: rows, 3: columns}, None, None),
            custom_translation_table=TRANSLATIONS,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = in_brief(error.__cause__ or error)
        raise UserError(
            f"torch cannot export {checkpoint.model_settings.backbone.name} for images of any size ({reason}). "
            "Use the checkpoint itself, or train with another model.backbone.name, such as resnet50."
        ) from error
    assert program is not None
    graph = program.model.graph
    _, stand_in, *settable = graph.inputs
    del graph.inputs[1:]
    ir.convenience.replace_all_uses_with(stand_in, graph.outputs.pop(0))
    for value, tensor in zip(settable, constants.values(), strict=True):
        value.const_value = ir.tensor(tensor.numpy(), name=value.name)
        graph.register_initializer(value)
    for output, name in zip(graph.outputs, OUTPUTS, strict=False):
        assert output.shape is not None
        output.name = name
        output.shape = ir.Shape(["detections", *output.shape[1:]])
    graph.sort()
    return _without_notes(ir.to_proto(program.model))


def with_constant(model: onnx.ModelProto, name: str, values: ArrayLike) -> bytes:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    [constant] = (tensor for tensor in copy.graph.initializer if tensor.name == name)
    constant.CopyFrom(onnx.numpy_helper.from_array(np.full(constant.dims, values, np.float32), name))
    return copy.SerializeToString()


def _without_notes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter notes each node's stack trace, with the paths of this machine."""
    graph = model.graph
    for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer:
        del part.metadata_props[:]
    return model

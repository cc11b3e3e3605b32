"""Trace a plain model, with its resizing, into an ONNX graph for an image of any size."""

from dataclasses import replace

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnxscript import ir
from torch import Tensor, nn
from torch.export import Dim

from fpn_det.errors import UserError
from fpn_det.export.operators import OPSET, TRANSLATIONS, make_traceable, resize_and_pad
from fpn_det.export.sizes import ResizedSize
from fpn_det.ops.boxes import clip_boxes
from fpn_det.ops.resize import COARSEST_STRIDE
from fpn_det.structures import Images
from fpn_det.weights.checkpoint import Checkpoint

OUTPUTS = {"boxes": [4], "scores": [], "labels": []}  # the shape of each, for one detection


class WholeDetector(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.model, self.antialias = checkpoint.build(), checkpoint.input_settings.antialias
        self.resized_size = ResizedSize(checkpoint.input_settings)
        make_traceable(self.model)

    def forward(self, image: Tensor, padded: Tensor, score_floor: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
        """`padded` stands in for the last output, and `trace` joins the two.

        The network is thus traced at plain multiples of 32, not at formulas of the image's sides.
        """
        size, own = self.resized_size(image), torch.tensor(image.shape[:2])
        head = self.model.select
        head.settings = replace(head.settings, score_threshold=score_floor)  # type: ignore[arg-type]
        boxes, scores, labels, valid = (part[0] for part in self.model.detect(Images(padded, size[None]))[:4])
        boxes = clip_boxes(boxes[None] * own.flip(0).repeat(2) / size.flip(0).repeat(2), own[None])[0]
        kept = (valid & (scores >= thresholds[labels])).nonzero()[:, 0]
        found = (part.index_select(0, kept) for part in (boxes, scores, labels))
        return *found, resize_and_pad(image, size, padded, self.antialias)


def trace(checkpoint: Checkpoint) -> onnx.ModelProto:
    """The graph has two constants that `with_constant` can change: `score_floor`, and `thresholds` for each class."""
    constants = {
        "score_floor": torch.tensor([checkpoint.model_settings.detect.score_threshold]),
        "thresholds": torch.zeros(len(checkpoint.classes)),
    }
    image, padded = (
        torch.zeros(37, 53, 3, dtype=torch.uint8),
        torch.zeros(1, 7 * COARSEST_STRIDE, 9 * COARSEST_STRIDE, 3),
    )
    rows, columns = (COARSEST_STRIDE * Dim(name, min=1) for name in ("rows", "columns"))
    whole = WholeDetector(checkpoint).eval()
    try:
        program = torch.onnx.export(
            whole,
            (image, padded, *constants.values()),
            input_names=["image", "padded", *constants],
            output_names=[*OUTPUTS, "prepared"],
            dynamic_shapes=({0: Dim("height"), 1: Dim("width")}, {1: rows, 2: columns}, None, None),
            custom_translation_table=TRANSLATIONS,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = " ".join(str(error.__cause__ or error).split())[:200]
        raise UserError(
            f"torch cannot export {checkpoint.model_settings.backbone.name} for images of any size ({reason}). "
            "Use the checkpoint itself, or train with another model.backbone.name, such as resnet50."
        ) from error
    assert program is not None
    graph = program.model.graph
    _, stand_in, *settable = graph.inputs
    del graph.inputs[1:]
    ir.convenience.replace_all_uses_with(stand_in, graph.outputs.pop())
    for value, tensor in zip(settable, constants.values(), strict=True):
        value.const_value = ir.tensor(tensor.numpy(), name=value.name)
        graph.register_initializer(value)
    for output, shape in zip(graph.outputs, OUTPUTS.values(), strict=True):
        output.shape = ir.Shape(["detections", *shape])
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

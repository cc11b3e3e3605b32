"""Post-training int8 quantisation with NNCF: weights per channel, and activations calibrated on the user's images."""

import logging
from collections.abc import Iterator, Sequence

import nncf
import numpy as np
import onnx
from numpy.typing import NDArray
from onnxscript import ir, optimizer

from fpn_det.data.images import to_pixels
from fpn_det.data.tiles import lay_grid
from fpn_det.deploy.rounding import tune
from fpn_det.records import Split
from fpn_det.schema.input import InputSettings

LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
NOT_FEATURES = {"Shape", "NonZero", "RoiAlign"}  # sizes, levels and boxes pass through these


def calibration_images(split: Split, sizes: InputSettings, most: int) -> Iterator[NDArray[np.uint8]]:
    """Images from all over the split, as the graph will see them: of a tiled one, some of its tiles."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(split))[:most].tolist()
    for index in chosen:
        pixels = to_pixels(split[index], sizes)
        height, width = pixels.shape[:2]
        windows = lay_grid(height, width, sizes.tile or max(height, width), sizes.tile_overlap).windows
        for x1, y1, x2, y2 in rng.permutation(windows)[: most // len(chosen)]:
            yield pixels[y1:y2, x1:x2].copy()


def quantise(model: onnx.ModelProto, images: Sequence[NDArray[np.uint8]]) -> onnx.ModelProto:
    logging.getLogger("nncf").setLevel(logging.ERROR)  # its own function would also mute handlers that it shares
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # which NNCF imports, and it misses CUDA
    # NNCF fails on a cast of a constant, and the exporter leaves those of large ones in the graph.
    folded = ir.from_proto(model)
    optimizer.fold_constants(folded, should_fold=lambda node: node.op_type == "Cast")
    model = ir.to_proto(folded)
    inner = _network(model.graph)
    # Weights get 7 bits. With 8, sums overflow on processors without VNNI, and the AP found here may not hold there.
    options = nncf.AdvancedQuantizationParameters(disable_bias_correction=True, overflow_fix=nncf.OverflowFix.ENABLE)
    model = nncf.quantize(
        model,
        nncf.Dataset(images, lambda image: {"image": image}),
        subset_size=len(images),
        ignored_scope=nncf.IgnoredScope(names=[node.name for node in model.graph.node if node.name not in inner]),
        advanced_parameters=options,
    )
    changed = ir.from_proto(model)
    tune(changed.graph)
    optimizer.remove_unused_nodes(changed)
    return ir.to_proto(changed)


def _network(graph: onnx.GraphProto) -> set[str]:
    """The layers and the nodes between them. Resizing and all arithmetic on boxes stay in float32."""
    pooled = {node.output[0] for node in graph.node if node.op_type == "RoiAlign"}
    # RoIs count as features once their levels are joined: a level may get none, and then has no range of its own.
    joins = [node for node in graph.node if node.op_type == "Concat" and node.input[0] in pooled]
    nodes = [node for node in graph.node if node.op_type not in NOT_FEATURES and node not in joins]
    after = pooled | {node.output[0] for node in joins}
    before: set[str] = set()
    for node in nodes:
        if node.op_type in LAYERS or after.intersection(node.input):
            after.update(node.output)
    for node in reversed(nodes):
        if node.op_type in LAYERS or before.intersection(node.output):
            before.update(node.input)
    between = after & before
    return {node.name for node in nodes if node.op_type in LAYERS or between.intersection(node.output)}

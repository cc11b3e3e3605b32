"""An int8 graph with a pyramid and a head gives the float one's result on both runtimes."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from fpn_det.deploy.quantisation import quantise
from fpn_det.inference.runtimes.exported import SESSIONS

GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
small (uint8[height, width, 3] image) => (float[rois, 16, 3, 3] result)
<int64[1] first = {0}, float grey = {128}, float[4] twice = {1, 1, 2, 2}>
{
    [transpose] planes = Transpose<perm = [2, 0, 1]>(image)
    [cast] floats = Cast<to = 1>(planes)
    [centre] centred = Sub(floats, grey)
    [batch] batch = Unsqueeze(centred, first)
    [c2] c2 = Conv(batch, stem)
    [c3] c3 = Conv<strides = [2, 2]>(batch, stem)
    [enlarge] enlarged = Resize<mode = "nearest">(c3, "", twice)
    [merge] merged = Add(c2, enlarged)
    [p2] p2 = Conv<pads = [1, 1, 1, 1]>(merged, output)
    [rpn] hidden = Conv<pads = [1, 1, 1, 1]>(p2, head)
    [score] scores = Conv(hidden, narrow)
    [flatten] flat = Flatten(scores)
    [best] best, places = TopK(flat, four)
    [any] nonzero = NonZero(best)
    [order] order = Gather(nonzero, one)
    [choose] boxes = Gather(corners, order)
    [zeros] zeros = Mul(order, first)
    [pool2] bins2 = RoiAlign<output_height = 5, output_width = 5, sampling_ratio = 2>(p2, boxes, zeros)
    [pool3] bins3 = RoiAlign<output_height = 5, output_width = 5, sampling_ratio = 2>(c3, boxes, zeros)
    [join] joined = Concat<axis = 0>(bins2, bins3)
    [back] pooled = Gather(joined, back)
    [head] inner = Conv(pooled, head)
    [last] result = Conv(inner, last)
}
"""


@pytest.fixture(scope="module")
def image():
    return np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def models(image):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(GRAPH)
    shapes = {"stem": (16, 3, 1, 1), "output": (16, 16, 3, 3), "head": (16, 16, 3, 3), "narrow": (1, 16, 1, 1)}
    weights = {name: rng.normal(size=shape) for name, shape in (shapes | {"last": (16, 16, 1, 1)}).items()}
    constants = {name: (w - w.mean(1, keepdims=True)).astype("f") / w[0].size ** 0.5 for name, w in weights.items()}
    constants |= {"corners": np.float32([[1, 1, 6, 7]]) + rng.random((4, 1), "f") * 4, "back": rng.permutation(8)}
    constants |= {"four": np.array([4]), "one": np.array(1)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model, quantise(model, [image])


def test_both_runtimes_differ_from_float_alike_and_only_by_rounding(models, image):
    files, errors = [SimpleNamespace(content=model.SerializeToString()) for model in models], []
    for open_session in SESSIONS.values():
        exact, rounded = (open_session(file, False)(image)[0] for file in files)
        errors.append((rounded - exact).std() / exact.std())
    assert 0 < max(errors) < min(0.04, 1.25 * min(errors))


def test_onnxruntime_leaves_only_the_last_layers_in_float(models, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(models[1].SerializeToString(), options)
    nodes = onnx.load(tmp_path / "optimised.onnx").graph.node
    assert {node.name for node in nodes if node.op_type == "Conv"} == {"score", "last"}


def test_two_products_fit_in_16_bits_as_processors_without_vnni_need(models):
    tensors = [onnx.numpy_helper.to_array(tensor) for tensor in models[1].graph.initializer]
    largest = max(abs(weight.astype(int)).max() for weight in tensors if weight.ndim == 4 and weight.dtype == np.int8)
    assert 2**14 < 2 * 255 * largest < 2**15

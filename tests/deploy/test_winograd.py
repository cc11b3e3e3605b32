"""OpenVINO's graph gives the same results with Winograd's convolution as with its own."""

import numpy as np
import openvino
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openvino import opset15 as op

import fpn_det
from fpn_det.inference.runtimes.exported import _openvino_core
from fpn_det.inference.runtimes.openvino_winograd import TILE_SIDES, choose_side, use_winograd
from tests.deploy.conftest import winograd_everywhere

CHANNELS = 5
ENDINGS = st.sampled_from(["", "bias", "relu", "bias relu", "skip relu", "bias shared relu"])
GEOMETRIES = st.sampled_from([(3, 1, 1, 1), (3, 1, 1, 1), (1, 0, 1, 1), (3, 1, 2, 1), (3, 2, 1, 2), (5, 2, 1, 1)])


def chain(rng, batch, layers):
    """Convolutions in a row, on copies of an image that differ in scale, and then RoIAlign."""
    image = op.parameter([-1, -1, 3], np.float32)
    planes = op.unsqueeze(op.transpose(image, [2, 0, 1]), 0)
    x, outputs = op.multiply(planes, rng.normal(size=(batch, 1, 1, 1)).astype("f")), []
    for (kernel, margin, stride, dilation), ending, width in layers:
        inputs = x.get_output_partial_shape(0)[1].get_length()
        weight = rng.normal(size=(width, inputs, kernel, kernel)).astype("f") / kernel
        y = op.convolution(x, weight, [stride] * 2, [margin] * 2, [margin] * 2, [dilation] * 2)
        y = op.add(y, rng.normal(size=(1, width, 1, 1)).astype("f")) if "bias" in ending else y
        y = op.add(y, x) if "skip" in ending and (inputs, stride) == (width, 1) else y
        outputs += [op.negative(y)] if "shared" in ending else []
        x = op.relu(y) if "relu" in ending else y
    box = np.array([[0, 0, 4, 3]], np.float32), np.array([batch - 1], np.int32)
    return openvino.Model([*outputs, x, op.roi_align(x, *box, 2, 2, 2, 1.0, "avg")], [image])


def kinds(model):
    return [node.get_type_name() for node in model.get_ordered_ops()]


def run(model, image):
    return _openvino_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image).to_tuple()


@settings(max_examples=40)
@given(
    st.sampled_from(TILE_SIDES),
    st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)),
    st.lists(st.tuples(GEOMETRIES, ENDINGS, st.sampled_from([CHANNELS, CHANNELS, 2])), max_size=3),
    ENDINGS,
)
def test_any_chain_of_layers_gives_the_same_maps(side, shape, layers, ending):
    rng, (batch, *size) = np.random.default_rng(0), shape
    layers = [((3, 1, 1, 1), ending, CHANNELS), *layers]
    model, image = chain(rng, batch, layers), rng.normal(size=(*size, 3)).astype("f")
    expected = run(model, image)
    with winograd_everywhere(side):
        use_winograd(model, 30)
    assert kinds(model).count("Convolution") <= sum(geometry != (3, 1, 1, 1) for geometry, *_ in layers)
    for found, wanted in zip(run(model, image), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-4 * max(1, abs(wanted).max()), rtol=0)


def test_only_wide_layers_on_large_maps_change():
    assert choose_side(256, 1, 256, 200, 304) == 6
    assert choose_side(512, 1, 512, 25, 38) == 4
    assert choose_side(64, 1, 64, 200, 304) is None
    assert choose_side(256, 1, 256, 7, 10) is None


@pytest.mark.parametrize("fast", [True, False])
def test_fast_chooses_it(exported, fast):
    with winograd_everywhere() as asked:
        fpn_det.load(exported, fast=fast)
    assert asked.called == fast

"""The CPU kernels in 16 bits, against the library in float64 and under autocast."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu import support
from fpn_det.fast.cpu.ops import winograd
from fpn_det.fast.cpu.ops.convolution import Direct, Pointwise, prepare
from fpn_det.fast.cpu.ops.convolve import Convolve
from fpn_det.fast.cpu.ops.epilogue import Epilogue
from fpn_det.fast.cpu.ops.formats import Format
from fpn_det.fast.cpu.ops.matmul import matmul, pack
from fpn_det.fast.cpu.ops.winograd import Winograd
from tests.fast.test_kernels import assert_same, channels, sides, with_gradients
from tests.ops.random_boxes import seeds

pytestmark = pytest.mark.skipif(not support.has_bfloat16(), reason="this processor has no bfloat16 instructions")
lengths = st.lists(st.integers(1, 600), min_size=3, max_size=3)
formats = pytest.mark.parametrize("format", [Format.BFLOAT16, Format.INT16, Format.FINE_INT16], ids=str)
few = settings(max_examples=30)


def operands(seed, lengths, left_turned, right_turned):
    """Each is surrounded by NaN, which shows any read outside it."""
    torch.manual_seed(seed)
    dense = left_turned, right_turned, True
    m, k, n = (length + -length % 16 if whole else length for length, whole in zip(lengths, dense, strict=True))

    def matrix(rows, columns, turned):
        if turned:
            return matrix(columns, rows, False).mT
        return torch.full((2, rows + 1, columns + 16), torch.nan)[:, :rows, :columns].normal_()

    return matrix(m, k, left_turned), matrix(k, n, right_turned)


def error(result, exact):
    return ((result - exact).norm() / exact.norm()).item()


@few
@given(seeds, lengths, st.booleans(), st.booleans())
def test_a_bfloat16_product_is_that_of_the_rounded_operands(seed, lengths, left_turned, right_turned):
    left, right = operands(seed, lengths, left_turned, right_turned)
    product = left.bfloat16().float() @ right.bfloat16().float()
    scale, bias = torch.randn(2, product.shape[2])
    addend = torch.randn_like(product)
    result = matmul(left, right, Format.BFLOAT16, Epilogue(scale, bias, addend, relu=True))
    assert_same([result], [(product * scale + bias + addend).relu()])


@given(seeds, lengths, st.booleans(), st.booleans(), st.sampled_from(["normal", "constant", "sparse"]))
def test_an_integer_product_is_accurate_at_any_scale(seed, lengths, left_turned, right_turned, kind):
    """Constant lines give the largest sums, and sparse ones the largest values."""
    left, right = operands(seed, lengths, left_turned, right_turned)
    for lines in left, right.mT:
        if kind == "constant":
            lines.fill_(1)
        if kind == "sparse":
            lines *= torch.rand(lines.shape) < 0.01
        lines *= 10 ** torch.empty(*lines.shape[:2], 1).uniform_(-12, 12)
    result = matmul(left, right, Format.INT16)
    left, right = left.double(), right.double()
    largest = left.norm(dim=2, keepdim=True) * right.norm(dim=1, keepdim=True)
    assert ((result - left @ right).abs() <= 4e-4 * largest).all()


@formats
@few
@given(seeds, lengths, st.booleans(), st.booleans())
def test_packing_an_operand_beforehand_changes_nothing(format, seed, lengths, left_turned, right_turned):
    left, right = operands(seed, lengths, left_turned, right_turned)
    assert torch.equal(matmul(left, pack(right, format)), matmul(left, right, format))


@formats
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("turned", [False, True])
def test_a_value_that_is_not_finite_spoils_its_own_line(format, value, turned):
    left, right = operands(0, [32, 48, 32], turned, turned)
    left[0, 3, 5] = right[1, 40, 17] = value
    assert_close(matmul(left, right, format).isfinite(), (left @ right).isfinite())


@pytest.mark.parametrize(
    "algorithm",
    [kind(stride, Format.BFLOAT16) for kind in (Pointwise, Direct) for stride in (1, 2)]
    + [Winograd(side, Format.INT16) for side in (2, 4, 6)],
    ids=str,
)
@pytest.mark.parametrize("signed", [False, True])
@few
@example(0, 7, 7, 256, 256)
@given(seeds, sides, sides, channels, channels)
def test_a_convolution_is_as_accurate_as_autocast_in_all_directions(
    algorithm, signed, request, seed, height, width, inputs, outputs
):
    if signed and algorithm == Winograd(6, Format.INT16):
        request.applymarker(pytest.mark.xfail(reason="on 256 channels it has 1.05 times that error", strict=True))
    torch.manual_seed(seed)
    side = 1 if isinstance(algorithm, Pointwise) else 3
    noise = torch.randn(2, inputs, height + 5, width + 5)
    x = (noise if signed else noise.relu()).requires_grad_()
    weight = torch.randn(outputs, inputs, side, side, requires_grad=True)
    y = Convolve.apply(x, weight, None, None, None, False, algorithm, prepare(algorithm, weight))
    dy = torch.randn_like(y)

    def gradients(y):
        return y, *torch.autograd.grad(y, [x, weight], dy.to(y.dtype))

    exact, autocast = (
        gradients(F.conv2d(x.to(dtype), weight.to(dtype), None, algorithm.stride, side // 2))
        for dtype in (torch.float64, torch.bfloat16)
    )
    for ours, theirs, truth in zip(gradients(y), autocast, exact, strict=True):
        assert 1e-5 < error(ours, truth) <= error(theirs, truth)


@pytest.mark.parametrize("algorithm", [Direct(1, Format.BFLOAT16), Winograd(4, Format.INT16)], ids=str)
def test_the_result_is_the_same_on_any_number_of_threads(algorithm, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_ELEMENTS", 1)
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(2, 48, 67, 75), (64, 48, 3, 3)])
    results = []
    threads = torch.get_num_threads()
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            y = Convolve.apply(x, weight, None, None, None, False, algorithm, prepare(algorithm, weight))
            results.append(with_gradients([y], [x, weight]))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)
    assert max(map(error, results[0], with_gradients([F.conv2d(x, weight, padding=1)], [x, weight]))) < 2**-8


def test_only_the_thread_that_asks_rounds_and_never_in_float64():
    torch.manual_seed(0)
    layer = accelerate(torch.nn.Linear(32, 32))
    x = torch.randn(5, 32)
    exact = layer(x)
    with support.in_bfloat16(), ThreadPoolExecutor() as pool:
        assert 1e-4 < error(layer(x), exact) < 2**-8
        assert torch.equal(pool.submit(layer, x).result(), exact)
        assert error(layer.double()(x.double()), exact) < 1e-6
    assert torch.equal(layer.float()(x), exact)


@pytest.mark.parametrize("side", [1, 3])
def test_packed_filters_follow_the_weights_and_stay_out_of_training(side):
    torch.manual_seed(0)
    layer = accelerate(torch.nn.Conv2d(32, 32, side, padding=side // 2).requires_grad_(False))
    x = torch.randn(1, 32, 24, 24, requires_grad=True)
    for _ in range(2):
        with support.in_bfloat16():
            with torch.no_grad():
                inferred = layer(x)
            y = layer(x)
        expected = F.conv2d(x, layer.weight, layer.bias, padding=side // 2)
        assert torch.equal(inferred, y)
        assert max(map(error, with_gradients([y], [x]), with_gradients([expected], [x]))) < 2**-8
        layer.weight.neg_()

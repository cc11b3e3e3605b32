"""Each kernel against the library call that it replaces, over odd shapes."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu import compiler, pool, support
from fpn_det.fast.cpu.jit import Kernel
from fpn_det.fast.cpu.ops import convolve, winograd
from fpn_det.fast.cpu.ops.convolution import Direct, Pointwise, prepare
from fpn_det.fast.cpu.ops.convolve import Convolve
from fpn_det.fast.cpu.ops.epilogue import Epilogue
from fpn_det.fast.cpu.ops.matmul import matmul
from fpn_det.fast.cpu.ops.winograd import Winograd
from fpn_det.fast.modules.layers import product
from fpn_det.models.rpn import RPNHead
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign
from tests.ops.random_boxes import random_boxes, random_targets, seeds

needs_kernels = pytest.mark.skipif(not support.is_enabled(), reason="the CPU kernels do not run on this platform")
dtypes = st.sampled_from([torch.float32, torch.float64])
channels = st.sampled_from([16, 32, 80])
sides = st.integers(1, 21)


def assert_same(ours, theirs):
    """To rounding, relative to the largest value."""
    for a, b in zip(ours, theirs, strict=True):
        tolerance = 1e-4 if b.dtype == torch.float32 else 1e-12
        assert_close(a, b, rtol=0, atol=tolerance * max(b.abs().max().item(), 1))


def with_gradients(outputs, inputs, mask=1):
    torch.manual_seed(0)
    weights = [torch.randn(output.shape, dtype=output.dtype) * mask for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)]


@needs_kernels
@given(
    seeds,
    dtypes,
    st.integers(1, 3),
    st.lists(st.integers(1, 600), min_size=3, max_size=3),
    st.lists(st.booleans(), min_size=5, max_size=5),
)
def test_matmul(seed, dtype, batch, lengths, flags):
    torch.manual_seed(seed)
    left_turned, right_turned, with_bias, with_addend, relu = flags
    m, k, n = (
        -(-length // 16) * 16 if dense else length
        for length, dense in zip(lengths, (left_turned, right_turned, True), strict=True)
    )
    left, right, addend = (torch.randn(batch, *shape, dtype=dtype) for shape in [(m, k), (k, n), (m, n)])
    scale, bias = torch.randn(2, n, dtype=dtype)
    expected = left @ right * scale + bias * with_bias + addend * with_addend
    left, right = left.mT.contiguous().mT if left_turned else left, right.mT.contiguous().mT if right_turned else right
    epilogue = Epilogue(scale, bias if with_bias else None, addend if with_addend else None, relu)
    result = matmul(left, right, epilogue=epilogue)
    assert_same([result], [expected.relu() if relu else expected])


@given(seeds, st.lists(st.sampled_from([1, 15, 16, 48]), min_size=3, max_size=3), st.booleans(), st.integers(1, 2))
def test_the_product_of_any_two_matrices(seed, lengths, turned, step):
    torch.manual_seed(seed)
    m, k, n = lengths
    left, right = torch.randn(m, k * step)[:, ::step], torch.randn(n, k).T if turned else torch.randn(k, n)
    assert_same([product(left, right)], [left @ right])


@needs_kernels
def test_matmul_refuses_what_it_would_read_out_of_bounds():
    with pytest.raises(ValueError, match="cannot multiply"):
        matmul(torch.ones(4, 16), torch.ones(16, 15))


@needs_kernels
@pytest.mark.parametrize(
    "algorithm", [Pointwise(1), Pointwise(2), Direct(1), Direct(2), Winograd(2), Winograd(4), Winograd(6)], ids=str
)
@given(seeds, dtypes, st.integers(1, 3), sides, sides, channels, channels, st.sampled_from([0, 0.02, 1]))
def test_convolution_in_all_three_directions(algorithm, seed, dtype, batch, height, width, inputs, outputs, density):
    torch.manual_seed(seed)
    side, relu = 1 if isinstance(algorithm, Pointwise) else 3, dtype == torch.float64  # rounding would flip float32's
    shapes = (batch, inputs, height, width), (outputs, inputs, side, side), (outputs,)
    x, weight, bias = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    scale = torch.randn(outputs, dtype=dtype)
    expected = F.conv2d(x, weight * scale.view(-1, 1, 1, 1), bias, algorithm.stride, side // 2)
    addend = torch.randn(expected.shape, dtype=dtype, requires_grad=True)
    expected = (expected + addend).relu() if relu else expected + addend
    result = Convolve.apply(x, weight, bias, addend, scale, relu, algorithm, prepare(algorithm, weight))
    mask, leaves = torch.rand(expected[:, :1].shape) < density, [x, weight, bias, addend]
    assert_same(with_gradients([result], leaves, mask), with_gradients([expected], leaves, mask))


@needs_kernels
@given(seeds, sides, sides, st.lists(st.tuples(*[st.booleans()] * 2, st.integers(0, 3)), min_size=2, max_size=6))
def test_outputs_that_are_computed_again_give_the_same_gradients(seed, height, width, layers):
    """In any graph, and in a second backward pass. The first addend is doubled."""
    torch.manual_seed(seed)
    shapes = [(2, 16, 2 * height, 2 * width), (2, 16, height, width), (len(layers), 16, 16, 3, 3), (16,)]
    x, coarse, weights, bias = leaves = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
    scale = torch.rand(16, dtype=torch.float64) / 4
    ours, theirs = [coarse, x], [F.interpolate(coarse, scale_factor=2), x]
    with mock.patch.object(convolve, "LARGE_OUTPUT", 0), mock.patch.object(pool, "ROOM", 0):
        for weight, (relu, adds, kind) in zip(weights, layers, strict=True):
            algorithm, weight = (Pointwise(), weight[..., :1, :1]) if kind else (Winograd(2), weight)
            y = F.conv2d(theirs[-1], weight * scale.view(-1, 1, 1, 1), bias, padding="same") + adds * theirs[-2]
            theirs.append(y.relu() if relu else y)
            addend, filters = ours[-2] if adds else None, prepare(algorithm, weight)
            y = Convolve.apply(ours[-1], weight, bias, addend, scale, relu, algorithm, filters)
            ours.append(convolve.keep(y) if kind == 3 else y)
    expected = torch.autograd.grad(theirs[-1].sin().sum(), leaves, materialize_grads=True)
    for _ in range(2):
        gradients = torch.autograd.grad(ours[-1].sin().sum(), leaves, retain_graph=True, materialize_grads=True)
        assert_same([ours[-1], *gradients], [theirs[-1], *expected])


@needs_kernels
def test_winograd_in_chunks_is_the_same_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_ELEMENTS", 1)
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(2, 48, 67, 75), (64, 48, 3, 3)])
    results, threads = [], torch.get_num_threads()
    try:
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            y = Convolve.apply(x, weight, None, None, None, False, Winograd(4), prepare(Winograd(4), weight))
            results.append(with_gradients([y], [x, weight]))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[0], with_gradients([F.conv2d(x, weight, padding=1)], [x, weight]))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@given(seeds, st.integers(1, 3), st.integers(1, 9), st.integers(1, 4), st.integers(2, 21), sides)
def test_group_norm(seed, batch, groups, members, height, width):
    torch.manual_seed(seed)
    layer = torch.nn.GroupNorm(groups, groups * members).double()
    x = (torch.randn(batch, height, width + 3, groups * members, dtype=torch.float64) + 1).permute(0, 3, 1, 2)
    leaves = [x.requires_grad_(), *map(torch.nn.init.normal_, layer.parameters())]
    expected = with_gradients([layer(x)], leaves)
    assert_same(with_gradients([accelerate(layer)(x)], leaves), expected)


def random_pyramid(seed, width, size, levels):
    """With 16 channels it meets the CPU kernel, with 3 the table that every device can use."""
    torch.manual_seed(seed)
    shapes = [[-(-side >> level) for side in size] for level in range(levels)]
    return [torch.randn(2, width, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@given(
    seeds, st.sampled_from([3, 16, 48]), st.tuples(sides, sides), st.integers(1, 7), st.integers(1, 3), st.booleans()
)
def test_roi_align_also_outside_the_map(seed, width, size, bins, ratio, aligned):
    pyramid = random_pyramid(seed, width, size, 4)
    corners = torch.rand(2, 9, 2, dtype=torch.float64) * 100 - 20
    boxes = torch.cat([corners, corners + torch.rand_like(corners) ** 2 * 120], 2)
    boxes[0, 0] = 0  # as padding is
    plain = PyramidRoIAlign(bins, ratio, aligned, canonical_side=30)
    expected = with_gradients([plain(pyramid, boxes)], pyramid)
    assert_same(with_gradients([accelerate(plain)(pyramid, boxes)], pyramid), expected)


@given(seeds, st.sampled_from([3, 16]), st.tuples(sides, sides), st.integers(1, 4))
def test_the_sparse_rpn_pass_has_the_dense_ones_gradient(seed, width, size, shapes):
    pyramid, head = random_pyramid(seed, width, size, 5), RPNHead(width, shapes).double()
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    count = shapes * sum(features[0, 0].numel() for features in pyramid)
    index = torch.cat([torch.randint(count, (2, 20)), torch.tensor([[0], [count - 1]])], 1)

    def run(head):
        dense, sampled = head.with_sample(pyramid, index)
        return [*dense, *with_gradients(sampled, [*pyramid, *head.parameters()])]

    expected = run(head)
    assert_same(run(accelerate(head)), expected)


@given(seeds, dtypes, st.integers(1, 300), st.integers(1, 40), st.booleans())
def test_matching_with_ties(seed, dtype, count, objects, keep_best):
    boxes, targets = random_boxes(seed, 2, count).to(dtype), random_targets(seed + 1, 2, objects)
    matcher = Matcher(0.5, 0.25, keep_best)
    expected = matcher(boxes, targets)
    assert_close(accelerate(matcher)(boxes, targets), expected)


@given(seeds, st.integers(1, 300), st.integers(1, 5), st.integers(1, 200), st.sampled_from([0, 0.25, 0.5, 1]))
def test_nms_with_ties(seed, count, groups, cap, iou):
    boxes, plain = random_boxes(seed, 3, count), NMS(iou)
    arguments = (
        boxes,
        torch.randint(30, (3, count)).float(),
        torch.randint(groups, [3, count]),
        torch.rand(3, count) < 0.8,
    )
    expected, real = plain(*arguments, cap)
    kept, valid = accelerate(plain)(*arguments, cap)
    assert torch.equal(valid, real) and torch.equal(kept[valid], expected[real])


def square(task, thread, values, factor):
    values[task] = task * task * factor


def squares():
    Kernel(square)(4, (values := torch.zeros(8))[::2], 0.5)
    return values[::2].tolist()


@needs_kernels
def test_kernels_run_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert squares() == [0, 0.5, 2, 4.5]


@needs_kernels
def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with mock.patch.object(compiler, "compile_worker", wraps=compiler.compile_worker) as compiling:
        assert squares() == squares() and compiling.call_count == 1
        for file in tmp_path.glob("fpn_det/kernels/*/*"):
            file.write_bytes(file.read_bytes()[:-100])
        assert squares() == squares() == [0, 0.5, 2, 4.5] and compiling.call_count == 2


def test_a_kernel_refuses_memory_that_is_not_the_cpus():
    with pytest.raises(TypeError, match="on meta"):
        Kernel(square)(1, torch.zeros(1, device="meta"), 1.0)

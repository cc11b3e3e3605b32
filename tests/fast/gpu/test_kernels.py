"""Each kernel against the plain operator, over odd shapes and strides."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.derived import Convolution
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.gpu.kernels import GpuKernels
from fpn_det.fast.gpu.ops import taps, tiles
from fpn_det.fast.gpu.ops.convolution import Epilogue, Tile, convolve
from fpn_det.fast.kernels import TORCH
from fpn_det.models.backbone import Backbone
from fpn_det.models.losses import FocalLoss
from fpn_det.models.rpn import RPNHead
from fpn_det.ops.masks import crop_masks
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.structures import Images, to_device
from tests.fast.gpu.devices import DEVICE, ON_GPU, PRECISIONS, slow_in_interpreter
from tests.models.small import random_batch, with_masks
from tests.ops.random_boxes import random_boxes, random_targets, seeds

KERNELS = GpuKernels()
TILES = [tile for tile in vars(tiles).values() if isinstance(tile, Tile)]

few = settings(max_examples=12)
precisions = pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
sides, batches = st.integers(1, 13), st.integers(1, 3)


def randn(*shape, dtype=torch.float32):
    """In float32, of values that `dtype` holds exactly."""
    return torch.randn(shape).to(dtype).to(DEVICE, torch.float32).requires_grad_()


def autocast(dtype):
    return torch.autocast(DEVICE.type, dtype, dtype != torch.float32)


def assert_same(ours, theirs, dtype=torch.float32):
    """To rounding, relative to the largest value."""
    for a, b in zip(ours, theirs, strict=True):
        tolerance = max(1e-4, 2 * torch.finfo(dtype).eps) * max(b.abs().max().item(), 1)
        assert_close(a.to(b.dtype), b, rtol=0, atol=tolerance)


def with_gradients(outputs, inputs, dtype=torch.float32):
    torch.manual_seed(0)
    slopes = [randn(*output.shape, dtype=dtype).to(output.dtype) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, slopes, materialize_grads=True)]


def test_these_tests_reach_the_kernels():
    assert isinstance(kernels_for(randn(1)), GpuKernels)


@precisions
@pytest.mark.parametrize("side", [1, 3])
@settings(max_examples=20)
@given(seeds, batches, sides, sides, st.sampled_from([16, 64, 192]), st.sampled_from([16, 64, 80, 256]), st.data())
def test_convolution_in_all_three_directions(dtype, side, seed, batch, height, width, inputs, outputs, data):
    torch.manual_seed(seed)
    stride, relu, adds = data.draw(st.tuples(st.integers(1, 2), st.booleans(), st.integers(0, 2)))
    height, width = (2 * stride * height, 2 * stride * width) if adds == 2 else (height, width)
    x, weight = randn(batch, inputs, height, width, dtype=dtype), randn(outputs, inputs, side, side, dtype=dtype)
    bias, scale = randn(outputs), 2.0 ** torch.randint(-4, -1, [outputs]).to(DEVICE)
    expected = F.conv2d(x, weight * scale.view(-1, 1, 1, 1), bias, stride, side // 2)
    addend = randn(batch, outputs, *(length // max(adds, 1) for length in expected.shape[2:]), dtype=dtype)
    expected = expected + bool(adds) * F.interpolate(addend, expected.shape[2:])
    with autocast(dtype):
        layer = Convolution(weight, bias, scale, (stride, stride), (side // 2, side // 2))
        result = KERNELS.convolve(x, layer, addend if adds else None, relu)
    assert_same([result], [expected.relu() if relu else expected], dtype)
    expected, leaves = expected * (result > 0) if relu else expected, [x, weight, bias, addend]  # rounding flips a few
    assert_same(with_gradients([result], leaves, dtype), with_gradients([expected], leaves, dtype), dtype)


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("side", [1, slow_in_interpreter(3)])
@settings(max_examples=4)
@given(seeds, batches, sides, sides, st.sampled_from([48, 272]), st.booleans())
def test_every_tile_gives_the_same_convolution(tile, side, seed, batch, height, width, outputs, back):
    torch.manual_seed(seed)
    dtype = torch.float32 if tile is tiles.FLOAT32 else torch.float16
    weight = randn(*((128, outputs) if back else (outputs, 128)), side, side, dtype=dtype)
    x, addend, gate = (randn(batch, count, height, width, dtype=dtype) for count in (128, outputs, outputs))
    expected = ((F.conv_transpose2d if back else F.conv2d)(x, weight, None, 1, side // 2) + addend) * (gate > 0)
    x, weight, addend, gate = (t.to(dtype, memory_format=torch.channels_last) for t in (x, weight, addend, gate))
    assert_same([convolve(x, weight, 1, Epilogue(addend=addend, gate=gate), tile, back)], [expected], dtype)


@few
@given(seeds, st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), *[st.booleans()] * 3), min_size=2, max_size=6))
def test_shared_and_gated_gradients_are_right_in_any_graph(seed, layers):
    """Also where torch's own operators read the same maps, and in a second backward pass."""
    torch.manual_seed(seed)
    x, weights = leaves = randn(2, 16, 3, 5), randn(len(layers), 16, 16, 1, 1)
    ours, theirs, extras = [x] * 3, [x] * 3, []
    for weight, (source, addend, relu, shared, read) in zip(weights / 4, layers, strict=True):
        y = F.conv2d(theirs[-1 - source], weight) + (theirs[-addend] if addend else 0)
        theirs.append(y.relu() if relu else y)
        y = KERNELS.convolve(ours[-1 - source], Convolution(weight, None), ours[-addend] if addend else None, relu)
        ours.append(KERNELS.share(y) if shared else y)
        extras += [len(ours) - 1] if read else []

    def gradients(maps):
        loss = sum(maps[index].cos().sum() + maps[index].sum() for index in [-1, *extras])
        return torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)

    for _ in range(2):
        assert_same(gradients(ours), gradients(theirs))


@precisions
@settings(max_examples=5)
@given(seeds, batches, st.integers(1, 5), st.integers(1, 40), st.sampled_from([torch.uint8, torch.float32]))
def test_the_stem(dtype, seed, batch, height, width, pixel_type):
    torch.manual_seed(seed)
    backbone, shape = Backbone("resnet18").to(DEVICE), (4 * height, 4 * width)
    body = backbone.body
    body.bn1.weight.normal_(), body.bn1.bias.normal_()
    sizes = torch.stack([torch.randint(1, length + 1, [batch]) for length in shape], 1)
    images = to_device(Images(torch.randint(256, (batch, *shape, 3)).to(pixel_type), sizes), DEVICE)
    with autocast(dtype):
        result = KERNELS.stem(backbone, images, Convolution.of(body.conv1, body.bn1))
    assert_same([result], [body.maxpool(body.bn1(body.conv1(backbone.normalise(images))).relu())], dtype)


def random_pyramid(seed, batch, channels, size, levels, dtype=torch.float32):
    torch.manual_seed(seed)
    return [randn(batch, channels, *(-(-side >> level) for side in size), dtype=dtype) for level in range(levels)]


@precisions
@settings(max_examples=6)
@example(0, 1, 272, (21, 9), (7, 2, 4), True)
@given(
    seeds,
    st.integers(1, 2),
    st.sampled_from([3, 48]),
    st.tuples(sides, sides),
    st.sampled_from([(1, 1, 1), (3, 3, 3), (7, 2, 4), (14, 2, 4)]),
    st.booleans(),
)
def test_roi_align_also_outside_the_map(dtype, seed, batch, channels, size, shape, aligned):
    bins, ratio, levels = shape
    pyramid = random_pyramid(seed, batch, channels, size, levels, dtype)
    corners = torch.rand(batch, 5, 2) * 70 - 20
    boxes = torch.cat([corners, corners + torch.rand_like(corners) ** 2 * 120], 2).to(DEVICE)
    boxes[0, 0] = 0  # as padding is
    plain = PyramidRoIAlign(bins, ratio, aligned, canonical_side=30)
    expected = with_gradients([plain(pyramid, boxes)], pyramid, dtype)
    with autocast(dtype):
        result = accelerate(plain)(pyramid, boxes)
    assert_same(with_gradients([result], pyramid, dtype), expected, dtype)


def test_several_poolings_of_many_rois_fill_one_gradient():
    pyramid, boxes = random_pyramid(0, 2, 16, (27, 19), 3), random_boxes(1, 2, 37).to(DEVICE)

    def run(pool, maps):
        return with_gradients([pool(maps, boxes), pool(maps[:2], boxes[:, :2]), maps[1].sin()], pyramid)

    plain = PyramidRoIAlign(2, 1, canonical_side=30)
    expected = run(plain, pyramid)
    with mock.patch.object(taps, "REGIONS", 16):
        assert_same(run(accelerate(plain), list(map(KERNELS.share, pyramid))), expected)


@settings(max_examples=4)
@given(seeds, st.integers(1, 2), st.tuples(sides, sides), st.integers(1, 4))
def test_the_sparse_rpn_pass_has_the_dense_ones_gradient(seed, batch, size, shapes):
    pyramid, head = random_pyramid(seed, batch, 16, size, 5), RPNHead(16, shapes).to(DEVICE)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    count = shapes * sum(features[0, 0].numel() for features in pyramid)
    index = torch.cat([torch.randint(count, (batch, 6)), torch.tensor([[0, count - 1]] * batch)], 1).to(DEVICE)

    def run(head):
        dense, sampled = head.with_sample(pyramid, index)
        return [*dense, *with_gradients(sampled, [*pyramid, *head.parameters()])]

    expected = run(head)
    assert_same(run(accelerate(head)), expected)


@few
@example(0, 1, 40, 2000, True, False, 1)
@example(0, 2, 2500, 3, True, True, 0)
@given(seeds, batches, st.integers(1, 2500), st.integers(1, 20), st.booleans(), st.booleans(), st.just(1))
def test_matching_with_ties(seed, batch, count, objects, keep_best, shared, any_valid):
    boxes, targets = random_boxes(seed, batch, 2 * count).to(DEVICE), random_targets(seed + 1, batch, objects)
    boxes = boxes[:1, :count].expand(batch, -1, -1) if shared else boxes[:, ::2]
    targets = to_device(targets._replace(valid=targets.valid & bool(any_valid)), DEVICE)
    matcher = Matcher(0.5, 0.25, keep_best)
    expected = matcher(boxes, targets)
    assert_close(accelerate(matcher)(boxes, targets), expected)


@settings(max_examples=25)
@example(0, 1, 4000, 5, 2000, 0.75, 0.9)
@example(0, 2, 9, 1, 5, 0.5, 0)
@given(
    seeds,
    batches,
    st.integers(1, 400),
    st.integers(1, 5),
    st.integers(1, 300),
    st.sampled_from([0, 0.25, 0.5, 1]),
    st.just(0.8),
)
def test_nms_with_ties(seed, batch, count, groups, cap, iou, share):
    boxes, plain, shape = random_boxes(seed, batch, 2 * count)[:, ::2], NMS(iou), (batch, count)
    arguments = boxes, torch.randint(30, shape).float(), torch.randint(groups, shape), torch.rand(shape) < share
    expected, real = plain(*arguments, cap)
    kept, valid = (part.cpu() for part in accelerate(plain)(*to_device(arguments, DEVICE), cap))
    assert torch.equal(valid, real) and torch.equal(kept[valid], expected[real])


@precisions
@few
@given(seeds, batches, st.integers(1, 900), st.sampled_from([1, 7, 80]), st.sampled_from([0, 0.5, 2]), st.booleans())
def test_the_focal_loss(dtype, seed, batch, anchors, classes, gamma, any_objects):
    torch.manual_seed(seed)
    leaf = randn(batch, anchors, 2 * classes, dtype=dtype)
    logits, weights = 8 * leaf[..., ::2], torch.rand(batch, anchors).to(DEVICE)
    labels, plain = torch.randint(-1, classes * any_objects, (batch, anchors)).to(DEVICE), FocalLoss(0.25, gamma)
    expected = 3 * plain(logits.double(), labels, weights)
    result = 3 * accelerate(plain)(logits.to(dtype), labels, weights)
    assert_same([result], [expected])
    assert_same(torch.autograd.grad(result, leaf, retain_graph=True), torch.autograd.grad(expected, leaf), dtype)


def test_the_focal_loss_keeps_the_digits_of_easy_anchors_and_passes_nan_on():
    logits = torch.linspace(-12, -4, 500, device=DEVICE).view(1, -1, 1)
    rest = torch.full((1, 500), -1, device=DEVICE), torch.ones(1, 500, device=DEVICE)
    plain, fast = FocalLoss(0.25, 2), accelerate(FocalLoss(0.25, 2))
    assert_close(fast(logits, *rest).double(), plain(logits.double(), *rest), rtol=1e-5, atol=0)
    logits[0, 3] = torch.nan
    assert fast(logits, *rest).isnan()


@few
@given(seeds, st.sampled_from([1, 7]), st.booleans())
def test_the_crops_of_masks(seed, side, aligned):
    torch.manual_seed(seed)
    batch = random_batch(((40, 97), (33, 21)), (3, 2), torch.float32)
    limits, targets = batch.images.sizes.flip(1).repeat(1, 2), batch.targets
    grown = targets.boxes + torch.randint(20, (2, 3, 4)) * torch.tensor([-1, -1, 1, 1])  # some reach the edge
    batch, _ = with_masks(batch._replace(targets=targets._replace(boxes=grown.clamp(min=0).minimum(limits[:, None]))))
    owners = torch.stack([torch.randint(2, [4]), torch.randint(3, [4])], 1)
    rois = (1.2 * torch.rand(4, 2, 2)).clamp(max=1).sort(1).values.flatten(1) * limits[owners[:, 0]]
    arguments = batch.targets.masks, batch.images.sizes, owners, rois
    result = KERNELS.crop_masks(*to_device(arguments, DEVICE), side, aligned)
    assert_same([result.cpu()], [crop_masks(*arguments, side, aligned)])


@few
@given(seeds, batches, st.integers(1, 70), st.sampled_from([1, 45, 2100]), st.integers(1, 70), st.booleans())
def test_the_product_keeps_float32s_digits(seed, batch, height, depth, width, turned):
    torch.manual_seed(seed)
    left = randn(batch, height, 2 * depth)[..., ::2]
    right = randn(batch, width, depth).mT if turned else randn(batch, depth, width)
    expected = left.double() @ right.double()
    assert_close(KERNELS.product(left, right).double(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("dtype", PRECISIONS if ON_GPU else [torch.float16], ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 2, 3, 5), slow_in_interpreter((1, 18, 17, 8)), slow_in_interpreter((1, 1, 2, 80))]
)
def test_convnexts_kernels(dtype, shape):
    torch.manual_seed(0)
    batch, _, _, channels = shape
    x, y = (randn(*shape, dtype=dtype) for _ in range(2))
    bias, gamma, weight = randn(channels), randn(channels), randn(channels, 1, 7, 7)
    layer = Convolution(weight, bias, padding=(3, 3), groups=channels)
    scales = torch.rand(batch, device=DEVICE) if batch > 1 else None
    for work, inputs in [
        (lambda kernels, _: kernels.convolve(x.permute(0, 3, 1, 2), layer, None, False), [x, weight, bias]),
        (lambda kernels, own: kernels.layer_norm(x.to(own), gamma, bias, 0.1), [x, gamma, bias]),
        (lambda kernels, own: kernels.gelu(x.to(own), bias), [x, bias]),
        (lambda kernels, own: kernels.add_branch(x, y.to(own), bias, gamma, scales), [x, y, bias, gamma]),
    ]:
        with autocast(dtype):
            ours = work(KERNELS, dtype)
        assert isinstance(ours.grad_fn, torch.autograd.function.BackwardCFunction), "torch did the work"
        theirs = work(TORCH, torch.float32)
        assert_same(with_gradients([ours], inputs, dtype), with_gradients([theirs], inputs, dtype), dtype)

"""Assigning anchors by distance."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.ops.anchors import Anchors
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nearest import gaussian_distance, with_nearest
from fpn_det.structures import Images, Targets, to_device
from tests.models.small import lively_model, losses_and_gradients, random_batch, small_settings
from tests.ops.random_boxes import random_boxes, random_targets, seeds

STRIDES = 4, 16, 64  # the last map is smaller than the window
ANCHORS = Anchors([[16.0], [64.0], [256.0]], [0.5, 1.0, 2.0], STRIDES)
IMAGES = Images(torch.empty(2, 64, 128, 3), torch.tensor([[64, 128]] * 2))
PYRAMID = [torch.empty(2, 1, 64 // stride, 128 // stride) for stride in STRIDES]
EVERY, _ = ANCHORS.over(PYRAMID, IMAGES)


def centres(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def assign(targets, count):
    candidates = ANCHORS.around(targets.boxes, PYRAMID, IMAGES)
    return with_nearest(Matcher(0.7, 0.3)(EVERY, targets), EVERY, candidates, targets, count)


@given(seeds)
def test_the_distance_is_the_divergence_of_two_gaussians(seed):
    pair = random_boxes(seed, 2, 20).double()
    gaussians = [Normal(centres(boxes), (boxes[:, 2:] - boxes[:, :2]) / 2) for boxes in pair]
    assert_close(gaussian_distance(*pair), kl_divergence(*gaussians).sum(1))


@given(seeds)
def test_the_candidates_are_distinct_and_hold_the_nearest_of_all_anchors(seed):
    boxes = random_boxes(seed, 2, 10)  # some lie beyond the last row
    candidates = ANCHORS.around(boxes, PYRAMID, IMAGES)
    assert candidates.sort(2).values.diff().min() > 0
    distances = gaussian_distance(EVERY[:, None], boxes[:, :, None])
    assert torch.equal(distances.gather(2, candidates).amin(2), distances.amin(2))


@given(seeds, st.integers(1, 9))
def test_claims_are_settled_by_rank_and_then_by_size(seed, count):
    targets = random_targets(seed, 2, 12)
    target, positive, negative = Matcher(0.7, 0.3)(EVERY, targets)
    candidates = ANCHORS.around(targets.boxes, PYRAMID, IMAGES)
    claims = []
    for image, row in targets.valid.nonzero().tolist():
        box, own = targets.boxes[image, row], candidates[image, row]
        ranked = sorted(zip(gaussian_distance(EVERY[image, own], box).tolist(), own.tolist(), strict=True))
        area = float((box[2:] - box[:2]).prod())
        claims += [(rank, area, row, image, anchor) for rank, (_, anchor) in enumerate(ranked[:count])]
    for _, _, row, image, anchor in sorted(claims, reverse=True):
        target[image, anchor], positive[image, anchor], negative[image, anchor] = row, True, False
    assert_close(tuple(assign(targets, count)), (target, positive, negative))


def test_a_tiny_object_beside_a_larger_one_gets_the_anchors_on_it():
    boxes = torch.tensor([[[40.0, 28, 44, 32], [45, 20, 65, 40]]] * 2)
    targets = Targets(boxes, torch.zeros(2, 2, dtype=torch.int64), torch.ones(2, 2, dtype=torch.bool))
    by_iou, by_distance = Matcher(0.7, 0.3, keep_best=True)(EVERY, targets), assign(targets, 4)
    own = [EVERY[0, matches.positive[0] & (matches.target[0] == 0)] for matches in (by_iou, by_distance)]
    assert (centres(own[0]) - torch.tensor([42, 30])).abs().max() >= 6
    assert centres(own[1]).tolist() == [[40, 28], [44, 28], [40, 32], [44, 32]]


def test_no_shape_depends_on_a_value():
    """So a GPU need not wait for the host, and the step can be a CUDA graph."""
    targets, anchors = to_device((random_targets(0, 2, 500), EVERY), torch.device("meta"))
    candidates = ANCHORS.around(targets.boxes, PYRAMID, IMAGES)
    assert with_nearest(Matcher(0.7, 0.3)(anchors, targets), anchors, candidates, targets, 4).target.is_meta


@pytest.mark.parametrize("counts", [(5, 3), (0, 0)])
@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_both_detectors_use_it_on_the_plain_and_the_fast_path(kind, counts):
    settings, batch = small_settings("test_resnet", kind), random_batch(counts=counts)
    settings.rpn.box_loss = "giou"
    by_iou = lively_model(settings)(batch)
    settings.rpn.nearest_anchors = settings.retina.nearest_anchors = 4
    plain = lively_model(settings)
    fast = accelerate(copy.deepcopy(plain))
    losses, gradients = losses_and_gradients(plain, batch)
    assert (sum(losses.values()) != sum(by_iou.values())) == any(counts)
    assert_close(losses_and_gradients(fast, batch), (losses, gradients), rtol=1e-8, atol=1e-10)

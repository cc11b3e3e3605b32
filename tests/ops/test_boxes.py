"""Properties of the coder, the matcher, the sampler, NMS and resizing."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import box_iou, nms

from fpn_det.ops import matching
from fpn_det.ops.boxes import pairwise_iou
from fpn_det.ops.coder import BoxCoder
from fpn_det.ops.matching import Matcher, Matches
from fpn_det.ops.nms import NMS
from fpn_det.ops.resize import resized_shape
from fpn_det.ops.sampling import sample_matches
from fpn_det.structures import Targets
from tests.ops.random_boxes import random_boxes, random_targets, seeds


@given(seeds)
def test_decoding_undoes_encoding(seed):
    boxes, references = random_boxes(seed, 2, 20).double()
    coder = BoxCoder(10, 5)
    assert_close(coder.decode(coder.encode(boxes, references), references), boxes)


@given(seeds)
def test_iou_is_the_librarys(seed):
    first, second = random_boxes(seed, 2, 20)
    assert_close(pairwise_iou(first, second), box_iou(first, second))


def test_an_objects_best_anchor_is_positive_but_padding_and_far_objects_claim_none():
    anchors = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 20], [40, 40, 50, 50], [80, 80, 90, 90]]])
    boxes = torch.tensor([[[0.0, 0, 10, 9], [48, 48, 52, 52], [500, 500, 510, 510], [80, 80, 90, 90]]])
    targets = Targets(boxes, torch.zeros(1, 4, dtype=torch.int64), torch.tensor([[True, True, True, False]]))
    matches = Matcher(0.7, 0.3, keep_best=True)(anchors, targets)
    assert matches.positive.tolist() == [[True, False, True, False]]
    assert matches.negative.tolist() == [[False, False, False, True]]
    assert matches.target[matches.positive].tolist() == [0, 1]


def test_matching_2000_objects_in_parts_gives_the_same_assignment(monkeypatch):
    boxes, targets, matcher = random_boxes(0, 2, 500), random_targets(1, 2, 2000), Matcher(0.7, 0.3, keep_best=True)
    whole, sizes = matcher(boxes, targets), []

    def measured(*arguments):
        sizes.append((iou := pairwise_iou(*arguments)).numel())
        return iou

    monkeypatch.setattr(matching, "MAX_PAIRS", 70_000)
    monkeypatch.setattr(matching, "pairwise_iou", measured)
    assert_close(matcher(boxes, targets), whole)
    assert max(sizes) <= 70_000


def matches_of(positives, negatives, ignored, images=1):
    kinds = torch.tensor([1] * positives + [0] * negatives + [-1] * ignored).expand(images, -1)
    return Matches(torch.arange(kinds.shape[1]).expand_as(kinds), kinds == 1, kinds == 0)


@given(seeds, st.integers(0, 40), st.integers(0, 100), st.integers(1, 9))
def test_a_sample_fills_its_quotas_without_repeats(seed, positives, negatives, ignored):
    matches = matches_of(positives, negatives, ignored)
    sample = sample_matches(matches, torch.tensor([seed]), 64, 0.25)
    chosen = sample.chosen[sample.valid]
    assert len(chosen.unique()) == len(chosen) == min(min(positives, 16) + negatives, 64)
    assert sample.positive.sum() == min(positives, 16)
    assert matches.positive[0, sample.chosen[sample.positive]].all()
    assert matches.negative[0, sample.chosen[sample.valid & ~sample.positive]].all()
    assert torch.equal(sample.target, sample.chosen)


def test_sampling_is_uniform_and_depends_on_the_seed_alone():
    sample = sample_matches(matches_of(20, 60, 0, images=4000), torch.arange(4000), 20, 0.25)
    # Each box has a chance of one in four: 1,000 draws, with a standard deviation of 27.
    assert (sample.chosen.flatten().bincount() - 1000).abs().max() < 110
    assert torch.equal(sample_matches(matches_of(20, 60, 0), torch.tensor([17]), 20, 0.25).chosen[0], sample.chosen[17])


@given(seeds, st.integers(1, 80))
def test_nms_is_the_librarys_in_each_group_of_each_image(seed, cap):
    boxes = random_boxes(seed, 2, 60).double()
    scores, groups, valid = torch.rand(2, 60).double(), torch.randint(3, [2, 60]), torch.rand(2, 60) < 0.8
    kept, real = NMS(0.3)(boxes, scores, groups, valid, cap)
    for image in range(2):
        members = [(valid[image] & (groups[image] == group)).nonzero()[:, 0] for group in range(3)]
        expected = torch.cat([rows[nms(boxes[image, rows], scores[image, rows], 0.3)] for rows in members])
        assert torch.equal(kept[image, real[image]], expected[scores[image, expected].argsort(descending=True)][:cap])


@given(st.integers(1, 6000), st.integers(1, 6000))
def test_resizing_meets_one_limit_exactly_and_passes_neither(height, width):
    short, long = sorted(resized_shape(height, width, 800, 1333))
    assert 1 <= short <= 800 and long <= 1333 and (short == 800 or long == 1333)

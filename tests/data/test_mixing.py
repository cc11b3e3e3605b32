"""Mosaic and copy-paste. Each object is painted in its class's colour, so the pixels say where the labels belong."""

from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.data.load.augment import Sample
from fpn_det.data.load.loader import TrainingData
from fpn_det.data.load.mixer import Mixer
from fpn_det.data.load.mosaic import copy_paste, mosaic
from fpn_det.data.load.sampler import Draw, Sampler
from fpn_det.masks.rle import NO_MASK, Patch
from fpn_det.records import Federated
from fpn_det.schema.input import MixSettings
from tests.data.test_loader import CPU, settings, split, steps  # noqa: F401
from tests.masks.test_rle import whole

rngs = st.integers(0, 2**31).map(np.random.default_rng)
MOSAIC = MixSettings(mosaic=1)


def triangles(first_label, rng):
    """Two triangles side by side, each with the grey of its label plus 200."""
    height, width = rng.integers(30, 70, 2).tolist()
    image, boxes, masks = np.zeros((height, width, 3), np.uint8), [], []
    for number in range(2):
        side = int(rng.integers(4, 15))
        left, top = number * (width - side), int(rng.integers(height - side))
        masks.append(Patch(np.tri(side, dtype=np.uint8), left, top))
        boxes.append(masks[-1].window)
        image[whole(masks[-1], height, width) > 0] = 200 + first_label + number
    return Sample(image, np.array(boxes, np.float32), first_label + np.arange(2), masks)


def assert_labels_fit_pixels(sample, originals):
    height, width, _ = sample.image.shape
    for box, label, patch in zip(*sample[1:], strict=True):
        painted = sample.image[..., 0] == 200 + label
        rows, columns = painted.nonzero()
        assert np.array_equal(whole(patch, height, width), painted)
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    for original in originals:  # an object without a label is a sliver
        for label, patch in zip(original.labels, original.masks, strict=True):
            assert label in sample.labels or (sample.image[..., 0] == 200 + label).sum() <= 0.4 * patch.pixels.sum()


@given(rngs)
def test_a_mosaic_labels_what_it_shows(rng):
    parts = [triangles(2 * number, rng) for number in range(4)]
    mixed = mosaic([(part, 1.0) for part in parts], 80, 100, rng)
    assert mixed.image.shape == (80, 100, 3)
    assert_labels_fit_pixels(mixed, parts)


@given(rngs)
def test_pasted_objects_hide_what_lies_under_them(rng):
    own, donor = triangles(0, rng), triangles(2, rng)
    before = own.image.copy()
    assert_labels_fit_pixels(copy_paste(own, (donor, 1.0), rng), [own, donor])
    assert np.array_equal(own.image, before)


def test_an_object_without_a_mask_is_never_pasted_and_is_lost_when_covered():
    box = np.array([[0, 0, 20, 20]], np.float32)
    plain = Sample(np.zeros((20, 20, 3), np.uint8), box, np.array([0]), [NO_MASK])
    solid = Sample(plain.image + 9, box, np.array([1]), [Patch(np.ones((20, 20), np.uint8))])
    for own, donor, outcomes in (plain, solid, {(0, 0), (9, 1)}), (solid, plain, {(9, 1)}):
        mixes = [copy_paste(own, (donor, 1.0), np.random.default_rng(seed)) for seed in range(10)]
        assert {(mixed.image.mean(), *mixed.labels) for mixed in mixes} == outcomes


@pytest.mark.parametrize("tile", [None, 64])
def test_zoomed_mosaics_keep_the_batchs_shape_and_the_boxes_on_their_objects(split, tile):  # noqa: F811
    mixed, plain = settings(mix=MOSAIC), settings()
    mixed.input.tile = plain.input.tile = tile
    counts = []
    for [batch], [alone] in zip(steps(split, mixed, 10), steps(split, plain, 10), strict=True):
        assert torch.equal(batch.images.sizes, alone.images.sizes)
        for pixels, boxes, valid in zip(batch.images.pixels, batch.targets.boxes, batch.targets.valid, strict=True):
            counts.append(int(valid.sum()))
            for x1, y1, x2, y2 in boxes[valid].round().long().tolist():
                assert (pixels[y1:y2, x1:x2] > 100).all()
    assert max(counts) > 1


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_mixing_ends_at_the_same_step_with_workers_and_after_a_late_start(split):  # noqa: F811
    def run(workers, first):
        data = TrainingData(split, settings(workers, mix=replace(MOSAIC, until=0.5)), CPU)
        with closing(data.stream(first, lambda step: step / 8)) as stream:
            return list(islice(stream, 8 - first))

    mixed, plain = run(0, 0), steps(split, settings(), 8)
    torch.testing.assert_close(run(2, 1), mixed[1:], rtol=0, atol=0)
    same = [
        torch.equal(ours.images.pixels, theirs.images.pixels) for [ours], [theirs] in zip(mixed, plain, strict=True)
    ]
    assert same == [False] * 4 + [True] * 4


def test_partners_label_the_same_classes_and_come_as_often_as_the_sampler_draws_them(split):  # noqa: F811
    lists = Federated(np.array(["0", "2", "4"]), np.zeros(3, np.int64), np.array([[0, 1]]), False)
    sampler = Sampler(split.sizes, 2, 0, np.arange(4), np.array([1.0, 1, 3, 1, 1]))
    mixer = Mixer(MixSettings(mosaic=1, copy_paste=1), replace(split, federated=lists), sampler, has_masks=False)
    rng = np.random.default_rng(0)
    for image, shares in (0, [0.25, 0, 0.75, 0, 0]), (1, [0, 0.5, 0, 0.5, 0]):
        partners = [mixer.partners(Draw(0, image), rng) for _ in range(500)]
        images = [draw.image for own in partners for draw in own.mosaic]
        assert set(images) == set(np.flatnonzero(shares))
        assert np.bincount(images, minlength=5) / 1500 == pytest.approx(shares, abs=0.05)
        assert not any(own.donors for own in partners)

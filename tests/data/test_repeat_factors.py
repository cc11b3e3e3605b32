"""Repeat-factor sampling."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.data.load.loader import TrainingData
from fpn_det.data.load.repeats import repeat_factors, round_repeats
from fpn_det.data.load.sampler import Sampler
from tests.data.test_loader import CPU, make_split, settings


def test_an_image_is_repeated_for_its_rarest_class_and_crowds_do_not_count():
    split = make_split(["a.png"] * 10, [(50, 50)] * 10, [[0, 0, 9, 9]] * 12, [3, 2, 1, 1, 1, 1, 1, 1, 1, 0])
    labels = np.array([0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1])
    split = replace(split, objects=replace(split.objects, labels=labels, crowd=np.arange(12) == 3))
    assert repeat_factors(split, 0.4).tolist() == [2] + [1] * 9  # class 0 is in a tenth of the images
    assert repeat_factors(split, 1.0) == pytest.approx([10**0.5] + [(10 / 9) ** 0.5] * 8 + [1])
    assert TrainingData(split, settings(repeat_threshold=0.9), CPU).sampler.steps_per_epoch == 6


@given(st.lists(st.floats(1, 5), min_size=1, max_size=20).map(np.array), st.integers(1, 5), st.integers(0, 30))
def test_an_epoch_has_room_for_every_repeat_and_can_start_anywhere(factors, batch_size, first):
    sampler = Sampler(np.full((len(factors), 2), 50), batch_size, 0, repeats=factors)
    draws = [draw for step in islice(sampler.steps(0), sampler.steps_per_epoch) for draw in step]
    counts = Counter(draw.image for draw in draws)
    assert all(counts[image] >= int(factor) for image, factor in enumerate(factors))
    assert len(set(draws)) == len(draws) < factors.sum() + batch_size
    assert next(sampler.steps(first)) == next(islice(sampler.steps(0), first, None))


def test_rounding_is_right_on_average_and_keeps_the_total():
    factors, rng = np.array([1, 1.1, 1.5, 2.9, 3.75]), np.random.default_rng(0)
    counts = np.array([round_repeats(factors, rng) for _ in range(2000)])
    assert counts.mean(0) == pytest.approx(factors, abs=0.04)
    assert set(counts.sum(1)) == {10, 11}

from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.data.load.sampler import Sampler

sizes = st.lists(st.tuples(st.integers(1, 4000), st.integers(1, 4000)), min_size=1, max_size=30).map(np.array)


@given(sizes, st.integers(1, 9), st.integers(0, 99))
def test_every_epoch_shows_every_image_in_full_batches(sizes, batch_size, seed):
    sampler = Sampler(sizes, batch_size, seed)
    steps = list(islice(sampler.steps(0), sampler.steps_per_epoch))
    draws = [draw for step in steps for draw in step]
    assert {len(step) for step in steps} == {batch_size}
    assert {draw.image for draw in draws} == set(range(len(sizes)))
    assert len(set(draws)) == len(draws) < len(sizes) + batch_size


@given(sizes, st.integers(1, 9), st.integers(0, 70))
def test_starting_late_gives_the_same_steps(sizes, batch_size, first):
    sampler = Sampler(sizes, batch_size, seed=1)
    assert list(islice(sampler.steps(first), 5)) == list(islice(sampler.steps(0), first, first + 5))


def test_batches_hold_one_shape_and_change_with_the_epoch_and_the_seed():
    sizes = np.array([[480, 640], [640, 480], [500, 500]] * 20)
    epoch = Sampler(sizes, 4, seed=0).epoch(0)
    assert all(len(set(batch % 3)) == 1 for batch in epoch)
    assert (np.diff(epoch[:, 0] % 3) != 0).sum() > 2  # the shapes do not come one after another
    for other in Sampler(sizes, 4, seed=0).epoch(1), Sampler(sizes, 4, seed=1).epoch(0):
        assert set(map(frozenset, other)) != set(map(frozenset, epoch))

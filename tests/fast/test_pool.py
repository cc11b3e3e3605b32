from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.fast.cpu import pool

FLOAT = torch.empty(0)


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 300_000)), max_size=30))
def test_live_tensors_never_share_memory_and_all_of_it_comes_back(requests):
    memory, live = pool.Pool(), {}
    for number, (slot, size) in enumerate(requests):
        with mock.patch.object(pool, "LARGE", 2**20):
            live[slot] = number, memory.empty(FLOAT, 2, size).fill_(number)[1]  # a view keeps its block
        assert all((tensor == value).all() for value, tensor in live.values())
    live.clear()
    whole = memory.empty(FLOAT, pool.REGION // pool.GRAIN * pool.GRAIN // 4)
    assert memory.used == whole.nbytes
    assert len(memory.regions) == 1 and whole.is_contiguous()


def test_a_tensor_larger_than_a_region_gets_its_own(monkeypatch):
    monkeypatch.setattr(pool, "REGION", 2**20)
    memory = pool.Pool()
    small, large = (
        memory.empty(FLOAT, 100_000).zero_(),
        memory.empty(FLOAT, 3, 16, 101, 99, channels_last=True).fill_(1),
    )
    assert large.is_contiguous(memory_format=torch.channels_last) and large.sum() == large.numel() and not small.any()

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fpn_det.distributed import _fresh_prefix, pick_device
from fpn_det.errors import UserError


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_each_process_takes_its_own_gpu(two_gpus, monkeypatch):
    assert [str(pick_device(name)) for name in (None, "cpu", "cuda:1")] == ["cuda:0", "cpu", "cuda:1"]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert str(pick_device(None)) == "cuda:1"
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        pick_device("cuda:0")


@pytest.mark.parametrize(("name", "words"), [("cuda:2", "sees 2"), ("gpu", "not known"), ("cuda:x", "not known")])
def test_a_device_that_is_not_there_is_named(two_gpus, name, words):
    with pytest.raises(UserError, match=words):
        pick_device(name)


def test_restarted_processes_agree_on_a_new_name_whatever_their_order_and_number():
    store, names = torch.distributed.HashStore(), set()

    def join(rank, size):
        time.sleep(0.05 * rank)  # the first process is early, and sees the dead ones' keys
        return _fresh_prefix(store, rank, size)

    for size in 3, 3, 2, 4:
        with ThreadPoolExecutor(size) as pool:
            [name] = set(pool.map(join, range(size), [size] * size))
        names.add(name)
    assert len(names) == 4

"""Multi-GPU training: the processes that `torchrun` starts, and their devices. It all works for one process too."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist

from fpn_det.errors import UserError


def _grouped() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _grouped() else 0


def world_size() -> int:
    return dist.get_world_size() if _grouped() else 1


def pick_device(name: str | None) -> torch.device:
    """The named device, or else a GPU if there is one. Under `torchrun`, each process takes its own GPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    kind, _, number = (name or ("cuda" if gpus else "cpu")).partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise UserError(f"device={name} is not known. Use cpu, cuda or a numbered GPU such as cuda:1.")
    if kind == "cpu":
        return torch.device("cpu")
    if number and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"device={name} would put all processes on one GPU. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= gpus:
        raise UserError(
            f"There is no GPU cuda:{index}: PyTorch sees {gpus}. "
            "Use device=cpu, or another GPU, and start no more processes than there are GPUs."
        )
    return torch.device("cuda", index)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes of a `torchrun` launch, if there are any."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if _grouped() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    store, own_rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_fresh_prefix(store, own_rank, size), store)
    # With gloo beside NCCL, the processes can agree on small things without waiting for their GPUs.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=size)
    yield
    dist.destroy_process_group()  # not after an error: it could wait for a peer that has died


def _fresh_prefix(store: Any, own_rank: int, size: int) -> str:
    """Agree on a name that no earlier attempt has used.

    torchrun's store outlives a restart, with the addresses of the dead processes in it. Its count of restarts will not
    do for a name, because each machine keeps its own.
    """
    token = uuid4().hex
    if own_rank:
        store.set(f"asking/{own_rank}", token)
        prefix = store.get(f"answer/{token}").decode()
        store.add(f"{prefix}/told", 1)
        return prefix
    while store.add(f"{token}/told", 0) < size - 1:  # a request may come from a dead process, so keep answering
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", token)
        time.sleep(0.02)
    return token


def gather[T](item: T) -> list[T]:
    """Every process's item, in the order of their ranks, on every process."""
    if world_size() == 1:
        return [item]
    items: list[Any] = [None] * world_size()
    dist.all_gather_object(items, item)
    return items


def largest(*numbers: float) -> list[float]:
    """The largest of each number over the processes. It is cheap enough for every step."""
    if world_size() == 1:
        return list(numbers)
    values = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def on_first[T](job: Callable[[], T]) -> T:
    """Do a job on the first process alone. Every process gets its result, or its `UserError`."""
    if world_size() == 1:
        return job()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [job()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]

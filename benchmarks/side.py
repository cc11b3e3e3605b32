"""One side of a row, in a process of its own, so that it has its own peak memory and allocator."""

import importlib
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.workload import Workload


def serve(side: str, work: Workload, pipe: Connection) -> None:
    """For each request, take a turn and answer with its seconds and the peak memory so far."""
    with (work.folder / f"{side}.log").open("w") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    turn = getattr(importlib.import_module(f"benchmarks.{side}"), work.row.task)(work)
    pipe.send(None)
    while pipe.recv():
        begun = time.perf_counter()
        turn()
        if work.device != "cpu":
            torch.cuda.synchronize(work.device)
        seconds = time.perf_counter() - begun
        peak = _peak_bytes(work)
        reserved = torch.cuda.max_memory_reserved(work.device) if peak and work.device != "cpu" else None
        pipe.send((seconds, peak, reserved))


def _peak_bytes(work: Workload) -> int | None:
    """None off Linux, for the commands that a side only starts, and where exporting would set the peak."""
    if work.row.task in ("start", "epoch", "run", "onnx"):
        return None
    if work.device != "cpu":
        return torch.cuda.max_memory_allocated(work.device)
    status = Path("/proc/self/status")  # getrusage would count the memory of the process that started this one
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 if status.exists() else None

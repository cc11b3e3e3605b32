"""A function of tensors as CUDA graphs: one for each set of shapes that recurs, all in one pool of memory."""

import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from fpn_det.errors import in_brief
from fpn_det.fast.derived import holding
from fpn_det.fast.kernels import KernelError
from fpn_det.structures import map_tensors, tensors_of

log = logging.getLogger(__name__)

MOST_GRAPHS = 128  # COCO's sizes give about 80 shapes. Any further ones run as ordinary calls


_everyone: "WeakSet[Graphs[Any]]" = WeakSet()
_lock = threading.RLock()  # graphs share a stream, and a replay's results last only until the next


class Recorder:
    """All that is particular to CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def stream(self) -> Iterator[None]:
        """A capture needs a stream of its own. Ordinary calls use it too, so that they set the libraries up for it."""
        outer = torch.cuda.current_stream(self.device)
        own = _side_stream(self.device)
        own.wait_stream(outer)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(own):
                yield
        finally:
            outer.wait_stream(own)

    def record[T](self, work: Callable[[], T], last: bool) -> tuple[Callable[[], None], T]:
        """Note the kernels that `work` launches, and run none. Returns their replay, and where its results will be."""
        if last or is_crowded(self.device):
            torch.cuda.empty_cache()  # what ordinary calls have left cached is of no use to a graph
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph in the middle of a capture would spoil it
        try:
            _begin(graph, self.pool)
            try:
                result = work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        finally:
            if collecting:
                gc.enable()
        return graph.replay, result

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After a spoilt capture, torch's allocator and random generator believe that it goes on.
            with suppress(AttributeError, RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self.pool)
                torch._C._cuda_releasePool(self.device.index, self.pool)
            whole = torch.cuda.CUDAGraph()
            _begin(whole, None)
            torch.zeros(1, device=self.device)
            whole.capture_end()


@torch.inference_mode(False)  # or the random generator's state could not be written outside that mode
def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads pin memory meanwhile


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    result: Any
    constants: list[Any]


class Graphs[T]:
    """Calls `work`, which takes and returns structures of tensors, and must do the same for the same shapes.

    New shapes get an ordinary call, which also compiles kernels and fills caches. When they come again they are
    captured. Both give the same bits, so it never matters which a call was.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device = device
        self.enabled = enabled
        self.clear()
        _everyone.add(self)

    def clear(self) -> None:
        self.recorder: Recorder | None = None
        self.graphs: dict[Hashable, Graph] = {}
        self.seen: set[Hashable] = set()
        self.buffers: dict[tuple[int, torch.dtype], Tensor] = {}

    def __call__(self, work: Callable[..., T], *inputs: Any) -> T:
        """`work` is the same at every call. It is not kept, so that its owner is freed as soon as it is dropped."""
        if not self.enabled:
            return work(*inputs)
        given = tensors_of(inputs)
        key = tuple((tensor.shape, tensor.dtype) for tensor in given)
        with _lock:
            self.recorder = self.recorder or Recorder(self.device)
            with self.recorder.stream():
                if key in self.seen and key not in self.graphs and len(self.graphs) < MOST_GRAPHS:
                    self._capture(key, work, inputs)
                if key not in self.graphs:
                    result = work(*inputs)
                    self.seen.add(key)
                    return result
                graph = self.graphs[key]
                for kept, tensor in zip(graph.inputs, given, strict=True):
                    kept.copy_(tensor)
                graph.replay()
                return map_tensors(Tensor.clone, graph.result)

    def _capture(self, key: Hashable, work: Callable[..., T], inputs: Any) -> None:
        assert self.recorder
        try:
            places = iter(range(len(tensors_of(inputs))))
            kept = map_tensors(lambda tensor: self._buffer(next(places), tensor), inputs)
            with holding() as constants:
                replay, result = self.recorder.record(lambda: work(*kept), last=len(self.seen) == len(self.graphs) + 1)
            self.graphs[key] = Graph(replay, tensors_of(kept), result, constants)
            return
        except Exception as error:  # nothing has run, so the ordinary call can still be made
            reason = "they do not fit in memory" if isinstance(error, torch.OutOfMemoryError) else in_brief(error)
        stop_graphs(reason)

    def _buffer(self, place: int, like: Tensor) -> Tensor:
        """Where a graph reads one of its inputs. Graphs of smaller shapes use the start of the same memory."""
        key = place, like.dtype
        if key not in self.buffers or len(self.buffers[key]) < like.numel():
            with torch.inference_mode(False):
                self.buffers[key] = torch.empty(like.numel(), dtype=like.dtype, device=self.device)
        return self.buffers[key][: like.numel()].view(like.shape)


def with_fallback[T](job: Callable[[], T]) -> T:
    """Do a job that can be repeated. Where a kernel fails, or graphs hold the memory that it needs, do without them."""
    while True:
        reason = None
        try:
            return job()
        except KernelError:
            pass
        except torch.OutOfMemoryError:
            if not any(owner.graphs for owner in _everyone):
                raise
            reason = "they do not fit in memory"
        stop_graphs(reason)  # out here, where the error no longer holds the job's tensors


def stop_graphs(reason: str | None) -> None:
    if reason:
        log.warning(f"Running without CUDA graphs, which is slower: {reason}.")
    for owner in _everyone:
        owner.enabled = False
    _release()


def make_room(device: torch.device) -> None:
    """Before other work on a card that is nearly full, give the graphs' memory back. They are captured again later."""
    if device.type == "cuda" and is_crowded(device):
        _release()


def is_crowded(device: torch.device) -> bool:
    return torch.cuda.mem_get_info(device)[0] < 2 * torch.cuda.max_memory_allocated(device)


def _release() -> None:
    with _lock:
        for owner in _everyone:
            owner.clear()
        torch.cuda.empty_cache()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

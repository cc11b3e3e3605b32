"""Where a step's gradients add up: over its forward passes, and over the processes."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from fpn_det.distributed import world_size

ALIGNMENT = 64  # values; fused optimisers are slower on a tensor that starts between two vectors
BUCKET_BYTES = 2**25


class Gradients:
    """On one CPU process, autograd makes each weight's `grad` as it goes, which takes the least memory."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def all_reduce(self) -> None:
        """Sum over the processes, after the last pass."""

    def clear(self) -> None:
        for weight in self.weights:
            weight.grad = None


class FlatGradients(Gradients):
    """Every `grad` is a fixed part of one buffer, which CUDA graphs can write to and processes can sum in buckets.

    On a GPU, an event marks the place in the backward pass where each bucket is complete. Its sum starts there, while
    the pass goes on. The sums are no part of a graph, so each process may capture whatever shapes it meets.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(weights[::-1])  # about the order of the backward pass
        starts = [0, *accumulate(weight.numel() + -weight.numel() % ALIGNMENT for weight in self.weights)]
        self.buffer = weights[0].new_zeros(starts[-1])
        self.buckets: list[Tensor] = []
        self.members: list[int] = []  # how many weights each bucket has
        first = 0
        for index, weight in enumerate(self.weights, 1):
            weight.grad = self.buffer[starts[index - 1] :].as_strided(weight.shape, weight.stride())
            if (starts[index] - starts[first]) * weight.element_size() >= BUCKET_BYTES or index == len(weights):
                self.buckets.append(self.buffer[starts[first] : starts[index]])
                self.members.append(index - first)
                first = index
        self.overlaps = self.buffer.is_cuda and world_size() > 1
        if self.overlaps:
            self._watch()

    def _watch(self) -> None:
        self.stream = torch.cuda.Stream(self.buffer.device)
        self.complete = [torch.cuda.Event(external=True) for _ in self.buckets]  # a graph's replay records them too
        owners = (bucket for bucket, count in enumerate(self.members) for _ in range(count))
        for weight, bucket in zip(self.weights, owners, strict=True):
            weight.register_post_accumulate_grad_hook(partial(self._arrive, bucket))

    def _arrive(self, bucket: int, _: Tensor) -> None:
        self.missing[bucket] -= 1
        if not self.missing[bucket]:
            self.complete[bucket].record()

    def backward(self, loss: Tensor) -> None:
        self.missing = list(self.members)
        loss.backward()
        if self.overlaps:
            for event, missing in zip(self.complete, self.missing, strict=True):
                if missing:  # a weight that took no part
                    event.record()

    def all_reduce(self) -> None:
        if self.overlaps:
            sums = []
            with torch.cuda.stream(self.stream):
                for bucket, event in zip(self.buckets, self.complete, strict=True):
                    self.stream.wait_event(event)
                    sums.append(dist.all_reduce(bucket, async_op=True))
            for work in sums:
                work.wait()
        elif world_size() > 1:
            dist.all_reduce(self.buffer)

    def clear(self) -> None:
        self.buffer.zero_()

"""Copying batches to a GPU while it works on the step before."""

from collections import deque
from collections.abc import Sequence

import torch

from fpn_det.structures import Batch, tensors_of, to_device

STEPS_AHEAD = 2  # that the host may queue; each holds its batches in pinned memory and on the GPU


class Prefetch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.queued: deque[torch.cuda.Event] = deque()

    def __call__(self, batches: Sequence[Batch]) -> list[Batch]:
        main = torch.cuda.current_stream(self.device)
        self.queued.append(main.record_event())  # the end of the step before
        if len(self.queued) >= STEPS_AHEAD:
            self.queued.popleft().synchronize()
        with torch.cuda.stream(self.stream):
            moved = [to_device(batch, self.device) for batch in batches]
        main.wait_stream(self.stream)
        for tensor in tensors_of(moved):
            tensor.record_stream(main)  # or the next copy could take its memory before this step has read it
        return moved

"""A head that predicts for every anchor of the pyramid, as the RPN's and RetinaNet's do, and the best of those."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fpn_det.ops.boxes import full_precision, take
from fpn_det.structures import Detections, Proposals


class DenseOutputs(NamedTuple):
    """A head's predictions for each anchor."""

    logits: Tensor  # [B, A], or [B, A, K] with classes
    deltas: Tensor  # [B, A, 4]


class DenseHead(nn.Module):
    """Logits and deltas for every anchor, in the order level, row, column, shape."""

    def forward(self, pyramid: Sequence[Tensor]) -> DenseOutputs:
        levels = [self.guess(level, features) for level, features in enumerate(pyramid)]
        return DenseOutputs(*(torch.cat(parts, 1) for parts in zip(*levels, strict=True)))

    def with_sample(self, pyramid: Sequence[Tensor], index: Tensor) -> tuple[DenseOutputs, DenseOutputs]:
        """The outputs for every anchor, and those for the [B, S] sampled ones. Only the second need a gradient."""
        outputs = self(pyramid)
        return outputs, DenseOutputs(*(take(part, index) for part in outputs))

    def guess(self, level: int, features: Tensor) -> DenseOutputs:
        """The logits and deltas of one level."""
        raise NotImplementedError


class TopCandidates(nn.Module):
    """What a one-stage detector passes to NMS: each level's best pairs of anchor (or position) and class."""

    def forward(
        self, logits: Tensor, counts: Sequence[int], decode: Callable[[Tensor], Tensor], most: int, /
    ) -> tuple[Proposals, Detections]:
        """Take the `most` best of each level from [B, A, K] logits, of which the levels have `counts` anchors.

        The pairs lie among a level's best anchors, and `decode` gives only their boxes: [B, N] indices -> [B, N, 4].
        """
        classes = logits.shape[2]
        highest = full_precision(logits.amax(2))
        index = torch.cat(best_of_levels(highest, counts, most), 1)
        boxes = decode(index)
        logits = full_precision(take(logits, index)).flatten(1)
        pairs = torch.cat(best_of_levels(logits, [classes * min(most, count) for count in counts], most), 1)
        every = torch.ones_like(pairs, dtype=torch.bool)
        candidates = Detections(take(boxes, pairs // classes), take(logits, pairs).sigmoid(), pairs % classes, every)
        return Proposals(boxes, take(highest, index), torch.ones_like(index, dtype=torch.bool)), candidates


def best_of_levels(scores: Tensor, counts: Sequence[int], most: int) -> list[Tensor]:
    """For each level, the indices of its `most` best among [B, A] scores, of which the levels have `counts`."""
    return [
        own.topk(min(most, counts[level])).indices + sum(counts[:level])
        for level, own in enumerate(scores.split(list(counts), 1))
    ]

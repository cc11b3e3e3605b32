"""A head that answers for every anchor of the pyramid, as the RPN's and RetinaNet's do."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fpn_det.ops.boxes import take


class Guesses(NamedTuple):
    """What a head says of each anchor."""

    logits: Tensor  # [B, A], or [B, A, K] with classes
    deltas: Tensor  # [B, A, 4]


class DenseHead(nn.Module):
    """Guesses for every anchor, in the order level, row, column, shape."""

    def forward(self, pyramid: Sequence[Tensor]) -> Guesses:
        levels = [self.guess(level, features) for level, features in enumerate(pyramid)]
        return Guesses(*(torch.cat(parts, 1) for parts in zip(*levels, strict=True)))

    def with_sample(self, pyramid: Sequence[Tensor], index: Tensor) -> tuple[Guesses, Guesses]:
        """The guesses for every anchor, and those for the [B, S] sampled ones. Only the second need a gradient."""
        guesses = self(pyramid)
        return guesses, Guesses(*(take(part, index) for part in guesses))

    def guess(self, level: int, features: Tensor) -> Guesses:
        raise NotImplementedError


def best_of_levels(scores: Tensor, counts: Sequence[int], most: int) -> list[Tensor]:
    """For each level, the indices of its `most` best among [B, A] scores, of which the levels have `counts`."""
    return [
        own.topk(min(most, counts[level])).indices + sum(counts[:level])
        for level, own in enumerate(scores.split(list(counts), 1))
    ]

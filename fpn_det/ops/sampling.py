"""The random choice of anchors or RoIs for the loss, with fixed shapes and no random state."""

from typing import NamedTuple

import torch
from torch import Tensor

from fpn_det.ops.boxes import take
from fpn_det.ops.matching import Matches

KEY_LIMIT = 2**62


class Sample(NamedTuple):
    chosen: Tensor  # [B, S] indices of boxes, positives first
    target: Tensor  # [B, S] the object that each was matched to
    positive: Tensor  # [B, S] bool
    valid: Tensor  # [B, S] bool: false where an image had too few boxes


def random_keys(seeds: Tensor, count: int) -> Tensor:
    """[B] -> [B, count] integers below KEY_LIMIT, hashed from the seed and the position with SplitMix64's constants.

    An image draws the same keys on any device and in any batch.
    """
    keys = (seeds[:, None] * 0x2545F4914F6CDD1D + torch.arange(count, device=seeds.device)) * -0x61C8864680B583EB
    for shift, multiplier in (30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15):
        keys = (keys ^ (keys >> shift)) * multiplier
    return (keys ^ (keys >> 31)) & (KEY_LIMIT - 1)


def sample_matches(matches: Matches, seeds: Tensor, count: int, positive_fraction: float) -> Sample:
    """Choose `count` boxes an image: positives up to their share, and negatives for the rest."""
    total = matches.target.shape[1]
    keys = random_keys(seeds, total)
    positives, first = torch.where(matches.positive, keys, -1).topk(min(int(count * positive_fraction), total))
    negatives, second = torch.where(matches.negative, keys, -1).topk(min(count, total))
    ranks = torch.cat([torch.where(positives < 0, -1, positives + KEY_LIMIT), negatives], 1)
    rank, chosen = ranks.topk(min(count, total))
    index = take(torch.cat([first, second], 1), chosen)
    return Sample(index, take(matches.target, index), rank >= KEY_LIMIT, rank >= 0)

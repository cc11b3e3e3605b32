"""Assigning anchors by distance, which still ranks them where IoU cannot (RFLA: Xu et al., 2022).

All anchors that enclose a tiny object have the same IoU with it, however far off centre it lies, and a larger neighbour
can take every one of them. An object between two anchor sizes gets a single one.
"""

import torch
from torch import Tensor

from fpn_det.ops.boxes import box_area, box_sides, take
from fpn_det.ops.matching import Matches
from fpn_det.structures import Targets


def gaussian_distance(anchors: Tensor, objects: Tensor) -> Tensor:
    """KL(anchor || object) for [..., 4] boxes, each taken as a Gaussian whose deviations are half its sides."""
    sides = box_sides(objects)
    variances = (box_sides(anchors) / sides).square()
    offsets = anchors - objects
    shifts = ((offsets[..., :2] + offsets[..., 2:]) / sides).square()  # of the centres, in deviations
    return (variances + shifts - variances.log() - 1).sum(-1) / 2


def with_nearest(matches: Matches, anchors: Tensor, candidates: Tensor, targets: Targets, count: int) -> Matches:
    """Also give each object the `count` nearest of its [B, G, C] candidates, which index the [B, A, 4] anchors.

    An anchor that several objects want goes to the one that ranks it highest, and then to the smallest.
    """
    boxes = take(anchors, candidates.flatten(1)).view(*candidates.shape, 4)
    distances = gaussian_distance(boxes, targets.boxes[:, :, None])
    nearest = candidates.gather(2, distances.argsort(dim=2, stable=True)[..., :count])

    # A claim is one integer, the anchor's rank and then the object's place by size, so the least claim wins.
    objects = targets.valid.shape[1]
    by_size = box_area(targets.boxes).argsort(dim=1, stable=True)
    ranks = torch.arange(nearest.shape[2], device=nearest.device)
    unclaimed = count * objects
    claims = torch.where(targets.valid[..., None], ranks * objects + by_size.argsort(dim=1)[..., None], unclaimed)
    least = torch.full_like(matches.target, unclaimed).scatter_reduce_(1, nearest.flatten(1), claims.flatten(1), "amin")

    claimed = least < unclaimed
    target = torch.where(claimed, take(by_size, least % objects), matches.target)
    return Matches(target, matches.positive | claimed, matches.negative & ~claimed)

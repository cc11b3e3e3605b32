"""Which object each anchor or RoI answers for, if any."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fpn_det.ops.boxes import pairwise_iou
from fpn_det.structures import Targets

MAX_PAIRS = 2**25  # IoUs held at once, so that thousands of objects need no more memory than a hundred


class Matches(NamedTuple):
    target: Tensor  # [B, N] the object with the highest IoU
    positive: Tensor  # [B, N] bool
    negative: Tensor  # [B, N] bool; a box that is neither takes no part in the loss


class Matcher(nn.Module):
    """With `keep_best`, an object's best boxes are positive whatever their IoU, so long as they touch it."""

    def __init__(self, positive_iou: float, negative_iou: float, keep_best: bool = False) -> None:
        super().__init__()
        self.positive_iou = positive_iou
        self.negative_iou = negative_iou
        self.keep_best = keep_best

    def forward(self, boxes: Tensor, targets: Targets) -> Matches:
        """Match [B, N, 4] boxes."""
        iou, target, is_best = self.overlaps(boxes, targets)
        positive = (iou >= self.positive_iou) & (iou > 0)
        if self.keep_best:
            positive |= is_best
        return Matches(target, positive, (iou < self.negative_iou) & ~positive)

    def overlaps(self, boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """For each box: its highest IoU, the first object that gives it, and whether it is some object's best."""
        highest = boxes.new_zeros(boxes.shape[:2])
        target = torch.zeros_like(highest, dtype=torch.int64)
        is_best = torch.zeros_like(highest, dtype=torch.bool)
        objects = torch.where(targets.valid[..., None], targets.boxes, 0).to(boxes.dtype)
        step = max(MAX_PAIRS // highest.numel(), 1)
        for start in range(0, objects.shape[1], step):
            iou = pairwise_iou(objects[:, start : start + step], boxes)
            value, index = iou.max(1)
            target = torch.where(value > highest, index + start, target)
            highest = torch.maximum(value, highest)
            is_best |= ((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1)
        return highest, target, is_best

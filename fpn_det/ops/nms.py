"""Non-maximum suppression on a padded batch."""

import torch
from torch import Tensor, nn

from fpn_det.ops.boxes import take


class NMS(nn.Module):
    def __init__(self, iou: float) -> None:
        super().__init__()
        self.iou = iou

    def forward(self, boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, cap: int) -> tuple[Tensor, Tensor]:
        """Keep the best `cap` of [B, N, 4] clipped boxes that no better one of their [B, N] group overlaps.

        Returns their [B, K] indices, best first, and which of those are real. Of equal scores the earlier wins.
        """
        order = torch.where(valid, scores, -torch.inf).argsort(dim=1, descending=True, stable=True)
        survives = self.survivors(boxes, groups, order, valid.sum(1), cap)
        best = (~survives).argsort(dim=1, stable=True)[:, :cap]
        return take(order, best), take(survives, best)

    def survivors(self, boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, cap: int) -> Tensor:
        """Which places of `order` survive, of each image's first `counts`. Survivors past `cap` need not be marked."""
        from torchvision.ops import batched_nms  # slow to import, and the fast path does without

        survives = torch.arange(order.shape[1], device=order.device) < counts[:, None]
        image, place = survives.nonzero(as_tuple=True)
        index = order[image, place]
        # In float64, because the library keeps groups apart by adding large offsets to their coordinates.
        apart = groups[image, index] * len(boxes) + image
        kept = batched_nms(boxes[image, index].double(), -place.double(), apart, self.iou)
        return torch.zeros_like(survives).index_put_((image[kept], place[kept]), survives.new_ones(()))

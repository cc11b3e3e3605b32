"""Pool each box from the pyramid level that suits its size (FPN paper, section 4.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fpn_det.ops.boxes import box_area, full_precision

FINEST_LEVEL = 2
CANONICAL_LEVEL = 4


def assign_levels(
    boxes: Tensor, canonical_side: float = 224.0, coarsest: int = 5, finest: int = FINEST_LEVEL
) -> Tensor:
    """The k of the level Pk that pools each box: [..., 4] -> [...] (eq. 1)."""
    # Without the epsilon, rounding could drop a box of exactly the canonical side to the level below.
    level = CANONICAL_LEVEL + torch.log2(box_area(boxes).sqrt() / canonical_side) + 1e-6
    return level.floor().clamp(finest, coarsest).long()


class PyramidRoIAlign(nn.Module):
    def __init__(
        self,
        size: int = 7,
        sampling_ratio: int = 2,
        aligned: bool = True,
        canonical_side: float = 224.0,
        finest: int = FINEST_LEVEL,
    ) -> None:
        super().__init__()
        self.size = size
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned
        self.canonical_side = canonical_side
        self.finest = finest

    def levels(self, pyramid: Sequence[Tensor], boxes: Tensor) -> Tensor:
        return assign_levels(boxes, self.canonical_side, self.finest + len(pyramid) - 1, self.finest)

    def forward(self, pyramid: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """Maps [B, C, H, W] from level `finest` up, and [B, N, 4] boxes -> [B, N, size, size, C]."""
        from torchvision.ops import roi_align  # slow to import, and the fast path does without

        levels = self.levels(pyramid, boxes)
        pooled = boxes.new_zeros(*levels.shape, self.size, self.size, pyramid[0].shape[1])
        for level, features in enumerate(pyramid, self.finest):
            image, index = (levels == level).nonzero(as_tuple=True)
            rois = torch.cat([image[:, None], boxes[image, index]], 1)
            bins = roi_align(full_precision(features), rois, self.size, 2.0**-level, self.sampling_ratio, self.aligned)
            pooled[image, index] = bins.permute(0, 2, 3, 1)
        return pooled

"""Mask R-CNN (He et al., 2017): Faster R-CNN, and a small mask for each of its boxes."""

from typing import Any

import torch
from torch import Tensor

from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.losses import mask_loss
from fpn_det.models.mask_head import MaskHead
from fpn_det.models.roi_head import Regions
from fpn_det.ops.boxes import box_area, take
from fpn_det.ops.masks import crop_masks
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.structures import Batch, Detections, Images, Masks, Proposals


class MaskRCNN(FasterRCNN):
    def __init__(self, *shared: Any, mask_pool: PyramidRoIAlign, mask_head: MaskHead, **stages: Any) -> None:
        super().__init__(*shared, **stages)
        self.mask_pool = mask_pool
        self.mask_head = mask_head

    def region_losses(self, maps: list[Tensor], regions: Regions, batch: Batch) -> dict[str, Tensor]:
        losses = super().region_losses(maps, regions, batch)
        masks = batch.targets.masks
        if masks is None:  # a validation split may have boxes alone
            return losses
        return losses | {"mask": self.mask_branch_loss(maps, regions, masks, batch.images.sizes)}

    def mask_branch_loss(self, maps: list[Tensor], regions: Regions, masks: Masks, sizes: Tensor) -> Tensor:
        used = self.used(regions, masks)
        logits = self.mask_logits(maps, regions.boxes, regions.labels, used)
        owners = torch.stack([used.nonzero()[:, 0], regions.sample.target[used]], 1)
        wanted = crop_masks(masks, sizes, owners, regions.boxes[used], logits.shape[-1], self.mask_pool.aligned)
        return mask_loss(logits, wanted, used[used])

    def used(self, regions: Regions, masks: Masks) -> Tensor:
        """Which of the [B, S] RoIs the mask head trains on: the positives whose object has a mask."""
        return regions.sample.positive & (take(box_area(masks.windows), regions.sample.target) > 0)

    def find(self, pyramid: list[Tensor], images: Images) -> tuple[Proposals, Detections]:
        proposals, found = super().find(pyramid, images)
        return proposals, found._replace(masks=self.masks_of(self.pooled(pyramid), found))

    def masks_of(self, maps: list[Tensor], found: Detections) -> Tensor:
        logits = self.mask_logits(maps, found.boxes, found.labels, found.valid)
        masks = logits.new_zeros(*found.valid.shape, *logits.shape[1:])
        masks[found.valid] = logits.sigmoid()
        return masks

    def mask_logits(self, maps: list[Tensor], boxes: Tensor, labels: Tensor, wanted: Tensor) -> Tensor:
        """[R, side, side] for those of the [B, N, 4] boxes that are `wanted`.

        A mask costs eighty times as much as a box, so leaving out the rest is worth a wait for their number.
        """
        most = max(wanted.nonzero()[:, 1].tolist(), default=0) + 1
        return self.mask_head(self.mask_pool(maps, boxes[:, :most])[wanted[:, :most]], labels[wanted])

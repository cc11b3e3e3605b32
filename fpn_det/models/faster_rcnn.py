"""Faster R-CNN with a Feature Pyramid Network."""

from typing import Any

from torch import Tensor

from fpn_det.models.detector import PyramidDetector
from fpn_det.models.roi_head import Regions, RoIHead
from fpn_det.models.rpn import RPN
from fpn_det.schema.model import BACKBONE_LEVELS
from fpn_det.structures import Batch, Detections, Images, Proposals


class FasterRCNN(PyramidDetector):
    def __init__(self, *shared: Any, rpn: RPN, roi_head: RoIHead) -> None:
        super().__init__(*shared)
        self.rpn, self.roi_head = rpn, roi_head

    def losses(self, pyramid: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        proposals, losses = self.rpn(pyramid, batch)
        return losses | self.region_losses(self.pooled(pyramid), self.roi_head.sample(proposals, batch), batch)

    def region_losses(self, maps: list[Tensor], regions: Regions, batch: Batch) -> dict[str, Tensor]:
        return self.roi_head(maps, regions)

    def find(self, pyramid: list[Tensor], images: Images) -> tuple[Proposals, Detections]:
        proposals = self.rpn.propose(pyramid, images)
        return proposals, self.select(self.roi_head.candidates(self.pooled(pyramid), proposals, images))

    def pooled(self, pyramid: list[Tensor]) -> list[Tensor]:
        """The maps up to P5. Coarser ones serve the RPN only."""
        return pyramid[: BACKBONE_LEVELS[-1] + 1 - self.first_level]

"""Faster R-CNN with a Feature Pyramid Network."""

import torch
from torch import Tensor, nn

from fpn_det.models.backbone import Backbone
from fpn_det.models.roi_head import RoIHead
from fpn_det.models.rpn import RPN
from fpn_det.structures import Batch, Detections, Images, Proposals

POOLED_LEVELS = slice(0, 4)  # P2 to P5; P6 serves the RPN only


class FasterRCNN(nn.Module):
    def __init__(self, backbone: Backbone, neck: nn.Module, rpn: RPN, roi_head: RoIHead) -> None:
        super().__init__()
        self.backbone, self.neck, self.rpn, self.roi_head = backbone, neck, rpn, roi_head

    def pyramid(self, images: Images) -> list[Tensor]:
        """P2 to P6, or the one map of a single-scale model."""
        return self.neck(self.backbone(images))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The four losses, in training and in evaluation mode alike."""
        pyramid = self.pyramid(batch.images)
        proposals, losses = self.rpn(pyramid, batch)
        return losses | self.roi_head(pyramid[POOLED_LEVELS], proposals, batch)

    @torch.no_grad()
    def propose(self, images: Images) -> Proposals:
        return self.rpn.propose(self.pyramid(images), images)

    @torch.no_grad()
    def detect(self, images: Images) -> Detections:
        return self.propose_and_detect(images)[1]

    @torch.no_grad()
    def propose_and_detect(self, images: Images) -> tuple[Proposals, Detections]:
        pyramid = self.pyramid(images)
        proposals = self.rpn.propose(pyramid, images)
        return proposals, self.roi_head.detect(pyramid[POOLED_LEVELS], proposals, images)

"""What the pyramid's detectors share: the way from pixels to maps, and from candidates to detections."""

import torch
from torch import Tensor, nn

from fpn_det.models.backbone import Backbone
from fpn_det.ops.boxes import is_larger, take
from fpn_det.ops.nms import NMS
from fpn_det.schema.model import BACKBONE_LEVELS, DetectSettings
from fpn_det.structures import Batch, Detections, Images, Proposals


class Selection(nn.Module):
    """Of candidates in any order, the best that score enough and survive NMS within their class."""

    def __init__(self, settings: DetectSettings) -> None:
        super().__init__()
        self.settings, self.nms = settings, NMS(settings.nms_iou)

    def forward(self, candidates: Detections) -> Detections:
        boxes, scores, labels, settings = candidates.boxes, candidates.scores, candidates.labels, self.settings
        valid = candidates.valid & (scores > settings.score_threshold) & is_larger(boxes, settings.min_side)
        kept, valid = self.nms(boxes, scores, labels, valid, settings.max_detections)
        return Detections(take(boxes, kept), take(scores, kept), take(labels, kept), valid)


class PyramidDetector(nn.Module):
    def __init__(self, backbone: Backbone, neck: nn.Module, first_level: int, select: Selection) -> None:
        super().__init__()
        self.backbone, self.neck, self.first_level, self.select = backbone, neck, first_level, select

    def pyramid(self, images: Images) -> list[Tensor]:
        """P2 to P6, P3 to P7, or the one map of a single-scale model."""
        return self.neck(self.backbone(images)[BACKBONE_LEVELS.index(self.first_level) :])

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The losses, in training and in evaluation mode alike."""
        return self.losses(self.pyramid(batch.images), batch)

    @torch.no_grad()
    def propose_and_detect(self, images: Images) -> tuple[Proposals, Detections]:
        return self.find(self.pyramid(images), images)

    def detect(self, images: Images) -> Detections:
        return self.propose_and_detect(images)[1]

    def losses(self, pyramid: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def find(self, pyramid: list[Tensor], images: Images) -> tuple[Proposals, Detections]:
        """The boxes that were considered, of any class, and the detections that came of them."""
        raise NotImplementedError
